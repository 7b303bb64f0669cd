"""Broadcasts settings given per leaf or per element to the parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_adaptive._utils.real_view import is_complex
from optax_adaptive._utils.types import KeyPath, Numeric, PyTree

NUMERIC_TYPES = (int, float, np.generic, np.ndarray, jax.Array)


def get_concrete_value(value: Any) -> np.ndarray | None:
    """Returns `value` as a float64 NumPy array, or None if it is a tracer."""
    if isinstance(value, jax.core.Tracer):
        return None
    # inject_hyperparams gives settings the dtype of the parameters, even complex.
    return np.real(np.asarray(value)).astype(float)


def cast_setting(setting: Numeric, dtype: DTypeLike) -> jax.Array:
    """Casts a setting to a real dtype; values that overflow become infinite."""
    with np.errstate(over="ignore"):
        return jnp.asarray(setting.real, dtype)


def broadcast_to_leaves(
    name: str, setting: PyTree, params: PyTree, default: float | None = None
) -> list[Any]:
    """Returns one number or array for each leaf of `params`, in leaf order.

    Entries are matched by key, not by tree structure, because `optax.masked` removes
    leaves from `params` and Flax NNX wraps leaves in some calls only. An entry applies
    to the whole subtree below it, and None stands for `default`. Each array broadcasts
    against `to_real` of its leaf.
    """

    def expand_dims(entry: Any, leaf: Numeric) -> Numeric:
        if np.ndim(entry) == 0:
            return entry
        padding = (1,) * (np.ndim(leaf) - entry.ndim)
        return entry.reshape(padding + entry.shape + (1,) * is_complex(leaf))

    entries = _match_entries(name, setting, params, default, ())
    return list(map(expand_dims, entries, jax.tree.leaves(params)))


def resolve_setting(
    name: str, setting: PyTree, params: PyTree, default: float | None = None
) -> PyTree:
    """Returns an equivalent setting that holds numbers and arrays only.

    Call it before passing a setting to `jit`, which rejects pandas data and would
    trace each element of a list separately.
    """
    if setting is None or isinstance(setting, NUMERIC_TYPES):
        return setting
    entries = _match_entries(name, setting, params, default, ())
    return jax.tree.structure(params).unflatten(entries)


def _match_entries(
    name: str, setting: PyTree, node: PyTree, default: float | None, path: KeyPath
) -> list[Numeric]:
    if node is not None and is_leaf(node):
        return [_convert_entry(name, setting, node, default, path)]
    if isinstance(node, Mapping) and _has_string_labels(setting):
        setting = dict(setting.items())
    entries = {} if is_leaf(setting) else get_children(setting)
    matched = []
    for label, (key, child) in get_children(node).items():
        if label in entries:
            entry = entries[label][1]
        elif is_leaf(setting) or _is_variable(node) or not jax.tree.leaves(child):
            entry = setting
        else:
            raise ValueError(
                f"{name} has no entry for {format_leaf_path((*path, key))}. Pass one "
                "number, or a tree with the same keys as the parameters."
            )
        matched += _match_entries(name, entry, child, default, (*path, key))
    return matched


def _convert_entry(
    name: str, entry: PyTree, leaf: Numeric, default: float | None, path: KeyPath
) -> Numeric:
    """Converts the entry of one leaf to a number or an array that broadcasts to it."""
    if _is_variable(entry):
        _, entry = get_children(entry)["value"]
    entry = jax.tree.map(
        lambda x: default if x is None else x, entry, is_leaf=lambda x: x is None
    )
    if isinstance(entry, list | tuple):
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entry))
        entry = jnp.asarray(entry) if is_traced else np.asarray(entry)
    elif not isinstance(entry, NUMERIC_TYPES) and hasattr(entry, "__array__"):
        entry = np.asarray(entry)
    shape = jnp.shape(leaf)
    if not isinstance(entry, NUMERIC_TYPES) or getattr(entry, "dtype", "") == "O":
        raise ValueError(
            f"{name} must hold a number or a numeric array for "
            f"{format_leaf_path(path)}, got {entry!r}."
        )
    sizes = zip(np.shape(entry)[::-1], shape[::-1], strict=False)
    if np.ndim(entry) > len(shape) or any(n not in (1, m) for n, m in sizes):
        raise ValueError(
            f"{name} has shape {np.shape(entry)}, which does not broadcast to the "
            f"shape {shape} of {format_leaf_path(path)}."
        )
    return entry


def is_leaf(node: PyTree) -> bool:
    return node is None or jax.tree_util.all_leaves([node])


def _has_string_labels(setting: PyTree) -> bool:
    """Whether `setting` is a pandas Series or DataFrame with named entries."""
    return (
        is_leaf(setting)
        and hasattr(setting, "items")
        and all(isinstance(label, str) for label, _ in setting.items())
    )


def _is_variable(node: PyTree) -> bool:
    """Whether `node` only wraps a `.value` attribute, as Flax variables do."""
    if is_leaf(node) or isinstance(node, tuple):
        return False
    keys = [key for key, _ in get_children(node).values()]
    return keys == [jax.tree_util.GetAttrKey("value")]


def get_children(node: PyTree) -> dict[str, tuple[Any, PyTree]]:
    """Returns the key and subtree of each direct child, indexed by the key's text."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {
        jax.tree_util.keystr(path, simple=True): (path[0], child)
        for path, child in children
    }


def format_leaf_path(path: KeyPath) -> str:
    """Formats the path of a leaf for an error message."""
    return f"params{jax.tree_util.keystr(path)}"
