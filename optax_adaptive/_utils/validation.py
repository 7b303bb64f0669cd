"""Validates settings, parameters, gradients and optimizers."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_adaptive._utils.broadcast import (
    broadcast_to_leaves,
    format_leaf_path,
    get_concrete_value,
    is_leaf,
)
from optax_adaptive._utils.real_view import is_complex
from optax_adaptive._utils.types import KeyPath, Numeric, PyTree


class Constraint(NamedTuple):
    """The valid values of a setting, as an elementwise predicate and as text."""

    predicate: Callable[[np.ndarray], Any]
    description: str


POSITIVE = Constraint(lambda x: (x > 0) & (x < np.inf), "positive and finite")
NON_NEGATIVE = Constraint(
    lambda x: (x >= 0) & (x < np.inf), "zero or positive, and finite"
)


def check_tree(name: str, setting: PyTree, constraint: Constraint) -> None:
    """Checks a setting that may be given per leaf or per element."""
    for path, leaf in jax.tree.leaves_with_path(setting):
        label = name + jax.tree_util.keystr(path)
        if not isinstance(leaf, jax.Array) and np.asarray(leaf).dtype.kind in "OSUMm":
            remedy = " For a schedule, use optax.inject_hyperparams." * callable(leaf)
            raise ValueError(f"{label} must be a number, got {leaf!r}.{remedy}")
        value = get_concrete_value(leaf)
        if value is not None and not np.all(is_valid := constraint.predicate(value)):
            raise ValueError(
                f"{label} must be {constraint.description}, got {value[~is_valid][0]}."
            )


def check_scalar(name: str, setting: Any, constraint: Constraint) -> None:
    """Checks a setting that is one number for the whole tree."""
    if not is_leaf(setting) or setting is None or np.ndim(setting):
        raise ValueError(f"{name} must be a single number, got {setting!r}.")
    check_tree(name, setting, constraint)


def check_count(name: str, count: Any, minimum: int = 1) -> None:
    """Checks a Python integer that determines a shape or the length of a loop."""
    if not isinstance(count, int | np.integer) or count < minimum:
        remedy = " It must be static, not traced." * isinstance(count, jax.Array)
        raise ValueError(
            f"{name} must be an integer >= {minimum}, got {count!r}.{remedy}"
        )


def check_order(
    params: PyTree, lower_name: str, lower: PyTree, upper_name: str, upper: PyTree
) -> None:
    """Checks that `lower <= upper` holds for every element of `params`."""
    for (path, _), low, high in zip(
        jax.tree.leaves_with_path(params),
        map(
            get_concrete_value, broadcast_to_leaves(lower_name, lower, params, -np.inf)
        ),
        map(get_concrete_value, broadcast_to_leaves(upper_name, upper, params, np.inf)),
        strict=True,
    ):
        if low is not None and high is not None and np.any(low > high):
            raise ValueError(
                f"{lower_name} exceeds {upper_name} for {format_leaf_path(path)}: "
                f"{low} > {high}. Decrease {lower_name} or increase {upper_name}."
            )


def check_params(params: PyTree) -> None:
    """Checks that every leaf has a floating-point or complex dtype."""
    for path, leaf in jax.tree.leaves_with_path(params):
        dtype = getattr(leaf, "dtype", np.dtype(type(leaf)))
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(
                f"{format_leaf_path(path)} has dtype {dtype}, but parameters must be "
                "floating point. Cast it to a float, or exclude it with optax.masked."
            )


def check_grads(grads: PyTree, state_tree: PyTree) -> None:
    """Checks `grads` against a state tree shaped like the real view of the params."""

    def check_leaf(path: KeyPath, grad: Numeric, state_leaf: jax.Array) -> None:
        if jnp.shape(grad) + (2,) * is_complex(grad) != jnp.shape(state_leaf):
            raise ValueError(
                f"The gradient of {format_leaf_path(path)} has shape "
                f"{jnp.shape(grad)}, but its state has shape {jnp.shape(state_leaf)}. "
                "Pass gradients shaped and typed like the parameters given to init."
            )

    jax.tree.map_with_path(check_leaf, grads, state_tree)


def as_optimizer(name: str, optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Adapts any object with `init` and `update`, such as `optax.MultiSteps`.

    The result accepts all extra arguments, and forwards those that `update` declares.
    """
    if isinstance(optimizer, optax.GradientTransformation):
        return optax.with_extra_args_support(optimizer)
    if isinstance(optimizer, type) or not all(
        callable(getattr(optimizer, method, None)) for method in ("init", "update")
    ):
        raise ValueError(
            f"{name} must be an optimizer with init and update methods, such as "
            f"optax.adam(1e-3), got {optimizer!r}."
        )
    declared = inspect.signature(optimizer.update).parameters
    accepts_all = any(arg.kind is arg.VAR_KEYWORD for arg in declared.values())

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        forwarded = {
            k: v for k, v in extra_args.items() if accepts_all or k in declared
        }
        return optimizer.update(updates, state, params, **forwarded)

    return optax.GradientTransformationExtraArgs(optimizer.init, update_fn)
