"""Standard errors of fitted parameters, from the Hessian of the loss."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.compile_cache import get_compiler
from optax_adaptive._solvers.curvature.hessian import (
    invert_hessian,
    trace_hessian_product,
)
from optax_adaptive._solvers.objective import Constraints, Objective
from optax_adaptive._solvers.parameters import partition_params
from optax_adaptive._solvers.problem import FlatProblem, Problem, StaticConfig
from optax_adaptive._solvers.tracing import TracedFunction, has_tracers
from optax_adaptive._utils.flatten import get_flat_shapes, normalize
from optax_adaptive._utils.real_view import is_complex
from optax_adaptive._utils.types import PyTree

# The covariance is dense: this size takes a few hundred megabytes and some seconds.
MAX_PARAMETER_COUNT = 2048
# The rise in each loss at one standard error; a sum of squares is in units of variance.
_ERROR_DEFINITIONS = {
    "negative_log_likelihood": 0.5,
    "chi_square": 1.0,
    "sum_of_squares": 1.0,
}
_MAX_PRINTED_ROWS = 50


class Uncertainty(NamedTuple):
    """Result of `estimate_uncertainty`; a pytree that prints as a table.

    Vectors and matrices list the parameters in the order of `jax.tree.leaves`, each
    leaf flattened, with a complex number as its real and then its imaginary part.

    Attributes:
        params: The point at which the loss was examined.
        standard_errors: Shaped like `params`. They are 0 for parameters that are fixed
            or on a bound, and NaN for all others unless `is_valid`.
        covariance: The covariance matrix, with the same zeros and NaNs.
        correlation: The covariance, scaled to a unit diagonal.
        is_valid: Whether the Hessian of the free parameters is positive definite.
        is_free: Whether each parameter is neither fixed nor on a bound.
        is_singular: Whether each parameter is part of a direction whose curvature is
            zero, negative or lost in rounding error.

    Examples:
        >>> import optax_adaptive as oa
        >>> loss = lambda p: (p["a"] + p["b"]) ** 2 + p["c"] ** 2
        >>> point = {"a": 0.0, "b": 0.0, "c": 0.0}
        >>> result = oa.estimate_uncertainty(loss, point, loss_type="chi_square")
        >>> print(result.is_valid, result.singular_parameters)
        False ['a', 'b']
    """

    params: PyTree
    standard_errors: PyTree
    covariance: jax.Array
    correlation: jax.Array
    is_valid: jax.Array
    is_free: jax.Array
    is_singular: jax.Array

    @property
    def names(self) -> list[str]:
        """The name of each row of `covariance`."""
        names, batch_rank = [], np.ndim(self.is_valid)
        for path, leaf in jax.tree.leaves_with_path(self.params):
            label = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
            parts = (".real", ".imag") if is_complex(leaf) else ("",)
            names += [
                f"{label}{list(index) or ''}{part}"
                for index in np.ndindex(leaf.shape[batch_rank:])
                for part in parts
            ]
        return names

    @property
    def singular_parameters(self) -> list[str]:
        """The names of the parameters for which `is_singular` is set in any fit."""
        flags = np.reshape(self.is_singular, (-1, len(self.names))).any(axis=0)
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    def __repr__(self) -> str:
        if not all(
            isinstance(x, jax.Array | np.ndarray | np.generic) for x in self[2:]
        ) or (has_tracers(self)):
            return f"Uncertainty{tuple(self)!r}"
        if np.ndim(self.is_valid):
            lines = [f"{np.sum(self.is_valid)} of {self.is_valid.size} fits are valid."]
        else:
            lines = self._format_rows()
        if not np.all(self.is_valid):
            lines.append(
                "The Hessian is singular, indefinite or not finite in "
                f"{', '.join(self.singular_parameters[:_MAX_PRINTED_ROWS])}. Check "
                "that the fit converged, fix a redundant parameter, or use float64."
            )
        return "\n".join(lines)

    def _format_rows(self) -> list[str]:
        leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(self.params)]
        values = np.concatenate([x.view(x.real.dtype) for x in leaves], dtype=float)
        errors = np.sqrt(np.diagonal(self.covariance))
        rows = [("parameter", "value", "standard error")] + [
            (name, f"{value:.6g}", f"{error:.3g}" if is_free else "fixed or on bound")
            for name, value, error, is_free in zip(
                self.names, values, errors, np.asarray(self.is_free), strict=True
            )
        ]
        omitted_count, rows = (
            len(rows) - 1 - _MAX_PRINTED_ROWS,
            rows[: 1 + _MAX_PRINTED_ROWS],
        )
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{name:<{a}}  {x:>{b}}  {error:>{c}}" for name, x, error in rows]
        return lines + [f"... and {omitted_count} more"] * (omitted_count > 0)


def estimate_uncertainty(
    fun: Callable[..., Any],
    params: PyTree,
    *,
    loss_type: Literal["negative_log_likelihood", "chi_square", "sum_of_squares"],
    args: tuple[Any, ...] = (),
    observation_count: int | jax.Array | None = None,
    fixed: PyTree = None,
    lower: PyTree = None,
    upper: PyTree = None,
    has_aux: bool = False,
) -> Uncertainty:
    """Returns standard errors from the inverse Hessian. Works under `jit` and `vmap`.

    The cost is a few Hessian-vector products per parameter, for up to 2,048 parameters.

    Args:
        fun: The loss that was minimized, `fun(params, *args)`.
        params: Its minimum, such as `result.params`.
        loss_type: What `fun` returns, which sets the covariance. With `H` the Hessian:
            `inv(H)` for a `"negative_log_likelihood"`; `2 * inv(H)` for a
            `"chi_square"`, the sum of squared residuals over their known variances;
            and that times the residual variance for a plain `"sum_of_squares"`. Each
            is a sum over the observations, not a mean.
        args: As in `minimize`.
        observation_count: For `"sum_of_squares"`, the number of residuals. The
            residual variance is the loss over this, less the free parameters.
        fixed: As in `minimize`. Fixed parameters are left out of the inverse.
        lower: As in `minimize`. So are parameters on a bound.
        upper: As in `minimize`.
        has_aux: As in `minimize`.

    Returns:
        An `Uncertainty`.

    Raises:
        ValueError: If an argument is out of range, or there are too many parameters.

    Examples:
        >>> x = jnp.array([-1.0, 0.0, 1.0, 0.0])
        >>> def loss(p):
        ...     return jnp.sum(((p["slope"] * x + p["level"] - 3 * x - 1) / 0.5) ** 2)
        >>> estimate_uncertainty(loss, {"level": 1, "slope": 3}, loss_type="chi_square")
        parameter  value  standard error
        level          1            0.25
        slope          3           0.354
    """
    if loss_type not in _ERROR_DEFINITIONS:
        raise ValueError(
            f"loss_type must be one of {list(_ERROR_DEFINITIONS)}, got {loss_type!r}."
        )
    if (loss_type == "sum_of_squares") == (observation_count is None):
        raise ValueError(
            'observation_count must be given for loss_type="sum_of_squares" and only '
            f"then, got {observation_count!r} with loss_type={loss_type!r}."
        )
    partition = partition_params(params)
    size = sum(map(math.prod, get_flat_shapes(partition.trainable)))
    if size > MAX_PARAMETER_COUNT:
        raise ValueError(
            f"params has {size} elements, but a covariance is computed for at most "
            f"{MAX_PARAMETER_COUNT}. Pass the parameters of no interest through args."
        )
    problem = Problem(
        Objective(fun, partition, args, has_aux).trace_value_and_grad(),
        partition.trainable,
        *Constraints.resolve(partition.trainable, lower, upper, fixed),
        config=StaticConfig(),
    )
    inputs = problem, trace_hessian_product(problem), observation_count
    result = get_compiler(inputs)(_estimate, _ERROR_DEFINITIONS[loss_type])(*inputs)
    if observation_count is not None and not has_tracers((result, observation_count)):
        free_count = np.sum(np.asarray(result.is_free))
        if np.ndim(observation_count) or not observation_count > free_count:
            raise ValueError(
                f"observation_count must be a number above the {free_count} free "
                f"parameters, got {observation_count!r}."
            )
    return result


def _estimate(
    error_definition: float,
    problem: Problem,
    multiply: TracedFunction,
    observation_count: jax.Array | None,
) -> Uncertainty:
    flat = FlatProblem(problem)
    x, value, _ = flat.evaluate(flat.start)
    is_free = (x > flat.lower) & (x < flat.upper)
    factor, is_singular, is_valid = invert_hessian(flat, multiply, x, is_free)
    variance = jnp.full_like(value, 2 * error_definition)
    if observation_count is not None:
        variance *= value / jnp.asarray(observation_count - is_free.sum(), value.dtype)
    is_valid &= (variance >= 0) & jnp.isfinite(variance + value)

    # Normalizing first keeps the correlation defined if a variance underflows.
    rows, lengths = jax.vmap(normalize)(factor)
    is_pair_free = is_free[:, None] & is_free[None]
    correlation = jnp.matmul(rows, rows.T, precision="highest")
    correlation = jnp.where(is_valid, jnp.clip(correlation, -1, 1), jnp.nan)
    correlation = jnp.where(
        is_pair_free, correlation, jnp.eye(flat.size, dtype=x.dtype)
    )
    errors = jnp.where(is_valid, jnp.sqrt(variance) * lengths, jnp.nan)
    errors = jnp.where(is_free, errors, 0)
    covariance = jnp.where(is_pair_free, correlation * jnp.outer(errors, errors), 0)
    return Uncertainty(
        flat.unflatten(x),
        flat.unflatten(errors),
        covariance,
        correlation,
        is_valid,
        is_free,
        is_singular,
    )
