"""Builds a `Problem`'s loss, bounds and parameters from what the user passed."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.arguments import bind_args, check_integer_range
from optax_adaptive._solvers.parameters import Partition, resolve_partial_setting
from optax_adaptive._solvers.tracing import TracedFunction, has_tracers
from optax_adaptive._utils.bounds import Bounds, check_bounds
from optax_adaptive._utils.types import PyTree
from optax_adaptive._utils.validation import check_order


class Objective:
    """The user's `fun` as a function of the trainable leaves, to be minimized."""

    def __init__(
        self,
        fun: Callable[..., Any],
        partition: Partition,
        args: tuple[Any, ...],
        has_aux: bool,
        sign: int = 1,
    ):
        if not callable(fun):
            raise ValueError(f"fun must be callable, got {fun!r}.")
        self._fun, self._partition, self._get_args = fun, partition, bind_args(args)
        self._has_aux, self._sign = has_aux, sign

    def compute_loss_and_aux(self, params: PyTree, *key: Any) -> tuple[jax.Array, Any]:
        output = self._fun(self._partition.combine(params), *key, *self._get_args())
        if self._has_aux and not (
            isinstance(output, tuple | list) and len(output) == 2
        ):
            raise ValueError(
                "With has_aux=True, fun must return (loss, aux), got "
                f"{_describe(output)}."
            )
        pair: Any = output if self._has_aux else (output, None)
        value, aux = pair
        is_real = isinstance(value, jax.Array | float) and jnp.issubdtype(
            jnp.result_type(value), jnp.floating
        )
        if not is_real or jnp.shape(value) != ():
            remedy = (
                "Pass has_aux=True" if isinstance(value, tuple) else "Sum the losses"
            )
            raise ValueError(
                f"fun must return one real scalar, got {_describe(value)}. {remedy}."
            )
        value = jnp.asarray(value)
        return (value if self._sign > 0 else -value), aux

    def compute_loss(self, params: PyTree, *key: Any) -> jax.Array:
        return self.compute_loss_and_aux(params, *key)[0]

    def trace_value_and_grad(self, *key: Any) -> TracedFunction:
        params = self._partition.trainable
        traced = TracedFunction.trace(
            jax.value_and_grad(self.compute_loss), params, *key
        )
        if _may_hold_wrapped_integers(traced):
            self._check_closed_over_integers(traced, *key)
        return traced

    def _check_closed_over_integers(self, traced: TracedFunction, *key: Any) -> None:
        """Finds their original values in a trace that does not narrow them."""
        try:
            with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
                params = self._partition.trainable
                wide_params = jax.tree.map(_widen, params)
                wide = TracedFunction.trace(self.compute_loss, wide_params, *key)
        except TypeError:
            return  # A loss that is written for 32 bits need not trace in 64.
        for constant in wide.constants:
            if isinstance(constant, np.ndarray):
                check_integer_range("An array that fun reads", constant)
        # A scalar has become a float by now, with the value that it wrapped around to.
        for value in _get_large_integers(wide):
            wrapped = np.float32(value.astype(np.int32))
            if wrapped in _get_large_integers(traced):
                check_integer_range("A scalar that fun reads", value)


class Constraints(NamedTuple):
    """Bounds and `fixed` flags with one entry per leaf, or None where not given."""

    bounds: Bounds
    fixed: PyTree

    @classmethod
    def resolve(
        cls, params: PyTree, lower: PyTree, upper: PyTree, fixed: PyTree
    ) -> "Constraints":
        check_bounds(lower, upper)
        lower = resolve_partial_setting("lower", lower, params, -math.inf)
        upper = resolve_partial_setting("upper", upper, params, math.inf)
        check_order(params, "lower", lower, "upper", upper)
        for path, flag in jax.tree.leaves_with_path(fixed):
            dtype = flag.dtype if hasattr(flag, "dtype") else np.asarray(flag).dtype
            if not jnp.issubdtype(dtype, jnp.bool_):
                raise ValueError(
                    f"fixed{jax.tree_util.keystr(path)} must be True or False, got "
                    f"{flag!r}. A fixed parameter keeps its value in params."
                )
        fixed = resolve_partial_setting("fixed", fixed, params, False)
        return cls(jax.tree.map(_as_float, Bounds(lower, upper)), fixed)

    def select(self, trainable: PyTree) -> "Constraints":
        """Keeps the entries of the leaves that are still in `trainable`."""

        def select_entries(tree: PyTree) -> PyTree:
            if tree is None:
                return None
            return jax.tree.map(
                lambda leaf, entry: None if leaf is None else entry,
                trainable,
                tree,
                is_leaf=lambda leaf: leaf is None,
            )

        fixed = select_entries(self.fixed)
        flags = jax.tree.leaves(fixed)
        has_fixed = any(has_tracers(f) or np.any(f) for f in flags)
        return Constraints(
            Bounds(*map(select_entries, self.bounds)), fixed if has_fixed else None
        )


def _widen(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, jnp.promote_types(leaf.dtype, "float64"))


def _as_float(bound: Any) -> Any:
    if isinstance(bound, jax.Array):
        return bound
    with np.errstate(over="ignore"):
        return np.asarray(np.real(bound), jax.dtypes.canonicalize_dtype(float))


def _describe(output: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.typeof(x) if isinstance(x, jax.Array) else x, output
    )


def _may_hold_wrapped_integers(traced: TracedFunction) -> bool:
    arrays = (x for x in traced.constants if isinstance(x, np.ndarray))
    return not jax.config.read("jax_enable_x64") and (
        any(x.dtype.kind in "iu" for x in arrays)
        or _get_large_integers(traced).size > 0
    )


def _get_large_integers(traced: TracedFunction) -> np.ndarray:
    """Returns the literals that are whole numbers beyond 16 bits, as int64."""
    values = np.concatenate([[], *(x.real.astype(float) for x in traced.literals)])
    values = values[(np.abs(values) > 2**16) & (np.abs(values) < 2**63)]
    return values[values % 1 == 0].astype(np.int64)
