"""Splits what users pass as `params` into trainable arrays and everything else."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.arguments import (
    is_number_sequence,
    is_pandas,
    stack_numbers,
)
from optax_adaptive._solvers.tracing import has_tracers
from optax_adaptive._utils.broadcast import (
    NUMERIC_TYPES,
    format_leaf_path,
    get_children,
    is_leaf,
    resolve_setting,
)
from optax_adaptive._utils.types import KeyPath, PyTree

# Linen's collection of BatchNorm statistics, which sits beside "params".
_LINEN_STATISTICS = "batch_stats"


class Partition(NamedTuple):
    """The trainable leaves of a tree, and the way back.

    Attributes:
        trainable: Floating-point arrays, with None in place of all other leaves.
        combine: `combine(trainable, restores_lists=False)` puts the other leaves back.
            A list of numbers is one array, unless `restores_lists`.
    """

    trainable: PyTree
    combine: Callable[..., PyTree]


def partition_params(params: PyTree) -> Partition:
    partition = _partition(params, (), None)
    if not jax.tree.leaves(partition.trainable):
        raise ValueError(
            f"params has no trainable leaves, got {params!r}. Pass the starting point "
            "as numbers or arrays."
        )
    return partition


def exclude_fixed_leaves(partition: Partition, fixed: PyTree) -> Partition:
    """Removes each wholly fixed leaf, so that it costs no gradient and no state."""
    leaves, treedef = jax.tree.flatten(partition.trainable)
    flags = treedef.flatten_up_to(fixed)
    excluded = [not has_tracers(f) and np.all(f) for f in flags]
    if all(excluded):
        return partition

    def combine(trainable: PyTree, restores_lists: bool = False) -> PyTree:
        remaining = iter(jax.tree.leaves(trainable))
        pairs = zip(leaves, excluded, strict=True)
        whole = treedef.unflatten(x if flag else next(remaining) for x, flag in pairs)
        return partition.combine(whole, restores_lists)

    pairs = zip(leaves, excluded, strict=True)
    return Partition(treedef.unflatten(None if f else x for x, f in pairs), combine)


def resolve_partial_setting(
    name: str, setting: PyTree, params: PyTree, default: Any
) -> PyTree:
    """Returns one entry per leaf, from a setting that may name only some keys."""
    if setting is None:
        return None
    resolved = resolve_setting(
        name, _fill_keys(name, setting, params, ()), params, default
    )
    if is_leaf(resolved) and not is_leaf(params):
        return resolve_setting(
            name, jax.tree.map(lambda _: resolved, params), params, default
        )
    return resolved


def _fill_keys(name: str, setting: PyTree, node: PyTree, path: KeyPath) -> PyTree:
    """Sets the entries that a dictionary leaves out to None, and rejects extra ones."""
    if is_pandas(setting) and isinstance(node, Mapping):
        setting = dict(setting.items())
    if is_leaf(setting) or is_leaf(node):
        return setting
    children = get_children(node)
    entries = {label: entry for label, (_, entry) in get_children(setting).items()}
    if not isinstance(setting, Mapping | list | tuple):
        return setting
    if unknown := [label for label in entries if label not in children]:
        raise ValueError(
            f"{name} has the key {unknown[0]!r}, but {format_leaf_path(path)} has only "
            f"{list(children)}. Correct or remove that key."
        )
    return {
        label: _fill_keys(name, entries.get(label), child, (*path, key))
        for label, (key, child) in children.items()
        if label in entries or isinstance(setting, Mapping)
    }


def _partition(node: PyTree, path: KeyPath, model: Any) -> Partition:
    """`model` is the innermost Equinox module around `node`, if any."""
    # A model's library has been imported by whoever built the model.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(node, nnx.Module):
        graph, trainable, rest = nnx.split(node, nnx.Param, ...)
        # A copy keeps a loss that updates statistics from changing the user's model.
        return Partition(
            trainable, lambda new, _=False: nnx.merge(graph, new, rest, copy=True)
        )
    if nnx and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
        return _freeze(node)
    if equinox and isinstance(node, equinox.nn.State | equinox.nn.StateIndex):
        return _freeze(node)
    if equinox and isinstance(node, equinox.Module):
        model = node
    if model is None and is_number_sequence(node):
        return Partition(
            _convert_leaf(stack_numbers(node)),
            lambda new, restores_lists=False: (
                _unstack(new, node) if restores_lists else new
            ),
        )
    if node is not None and is_leaf(node):
        return _partition_leaf(node, path, model)

    children, treedef = jax.tree.flatten_with_path(node, lambda x: x is not node)
    is_linen = isinstance(node, Mapping) and "params" in node
    parts = [
        _freeze(child)
        if is_linen and key == (jax.tree_util.DictKey(_LINEN_STATISTICS),)
        else _partition(child, (*path, *key), model)
        for key, child in children
    ]

    def combine(new: PyTree, restores_lists: bool = False) -> PyTree:
        pairs = zip(parts, treedef.flatten_up_to(new), strict=True)
        return treedef.unflatten(part.combine(x, restores_lists) for part, x in pairs)

    return Partition(treedef.unflatten(part.trainable for part in parts), combine)


def _partition_leaf(leaf: Any, path: KeyPath, model: Any) -> Partition:
    leaf = np.asarray(leaf) if is_pandas(leaf) else leaf
    is_numeric = isinstance(leaf, (*NUMERIC_TYPES, complex))
    dtype = getattr(leaf, "dtype", np.dtype(type(leaf) if is_numeric else object))
    if model is not None:
        # In Equinox's own layers, a Python float is a setting such as a dropout rate.
        is_setting = type(model).__module__.startswith("equinox.") and isinstance(
            leaf, float
        )
        if is_setting or not jnp.issubdtype(dtype, jnp.inexact):
            return _freeze(leaf)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key) or jnp.issubdtype(dtype, jnp.bool_):
        return _freeze(leaf)
    if not jnp.issubdtype(dtype, jnp.number):
        raise ValueError(
            f"{format_leaf_path(path)} must be a number or a numeric array, got "
            f"{leaf!r}. Pass other values through args."
        )
    return Partition(_convert_leaf(leaf), lambda new, _=False: new)


def _freeze(node: PyTree) -> Partition:
    return Partition(None, lambda *_: node)


def _convert_leaf(leaf: Any) -> Any:
    """Returns a strongly typed floating-point array, without compiling if possible."""
    leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    is_inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return leaf.astype(
        jax.dtypes.canonicalize_dtype(leaf.dtype if is_inexact else float)
    )


def _unstack(array: Any, like: Any) -> Any:
    if not isinstance(like, list | tuple):
        return array
    return type(like)(map(_unstack, array, like))
