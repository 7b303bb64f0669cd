"""The stopping rules, and the decision on what a test for descent has found."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.probe import (
    estimate_loss_noise,
)
from optax_adaptive._solvers.problem import Iterate, Problem
from optax_adaptive._solvers.result import RUNNING, StopReason
from optax_adaptive._utils.broadcast import broadcast_to_leaves, cast_setting
from optax_adaptive._utils.real_view import to_real
from optax_adaptive._utils.types import PyTree

DEFAULT_STALL_TIMEOUT = 20
# Stopping rules that read every parameter are tested at this interval of steps.
CHECK_INTERVAL = 10
# A quasi-Newton model can crawl along a valley that a test would cross in one step.
_TEST_INTERVAL = 1000
# A relative decrease in loss of fewer epsilons is rounding error.
_LOSS_ULPS = 4
# The least relative decrease that refutes a minimum. Near a kink, smaller ones can be
# found again and again.
_MIN_MATERIAL_DECREASE = 1e-8
# Gradients can realize a decrease that is too small to show in a loss with a large
# constant term, so the tolerance on a decrement is below the loss's resolution.
_DECREMENT_ULPS = 0.1
# A smaller relative decrement changes no parameter in its fifth digit.
_MIN_DECREMENT_TOLERANCE = 1e-11
# Steps confirm a decrement if they realize this share of it.
_MIN_REALIZED_SHARE = 0.25
# Rounding decides the result if it hides a decrease of this fraction of the loss.
_MAX_HIDDEN_DECREASE = 1e-2
# Rounding the parameters alone explains a loss of this multiple of the rounding loss.
_MAX_PARAMETER_ROUNDING = 30.0
# A loss under this multiple of the rounding loss has about one correct digit.
_MIN_LOSS_TO_ROUNDING = 300.0
# Under this multiple, a probe must change the loss by 0.3% to be accurate.
_MIN_LOSS_TO_COARSE_ROUNDING = 3e5
# Under this scaled singular value, in epsilons, rounding can pass for curvature, unless
# the loss is under this multiple of the rounding loss: probes then change it by 10%.
_MIN_SINGULAR_VALUE_ULPS, _MAX_LOSS_TO_SINGULAR_ROUNDING = 100.0, 1e4
# A parameter or a loss beyond this power of the largest float has diverged.
_DIVERGENCE_EXPONENT = 0.9
# An exact fit leaves at most this many epsilons of the signal.
_MAX_EXACT_FIT_ULPS = 10.0


class StallState(NamedTuple):
    """Counts the steps without progress.

    Attributes:
        reference_loss: The loss at the last progress.
        reference_slope: A norm of the gradient at the last progress.
        stall_step_count: Steps since then.
    """

    reference_loss: jax.Array
    reference_slope: jax.Array
    stall_step_count: jax.Array

    @classmethod
    def create(cls, dtype: DTypeLike) -> "StallState":
        largest = jnp.full((), jnp.finfo(dtype).max, dtype)
        return cls(largest, largest, jnp.int32(0))

    def update(
        self,
        problem: Problem,
        value: jax.Array,
        slope: jax.Array,
        step_count: jax.Array | int,
    ) -> "StallState":
        margin = _get_loss_tolerance(problem) * jnp.abs(self.reference_loss)
        has_progress = value < self.reference_loss - margin
        if problem.tolerances.loss is None:
            # A loss with a large constant term is flat long before its gradient is.
            has_progress |= slope < self.reference_slope / 2
        return StallState(
            jnp.where(
                has_progress,
                jnp.minimum(value, self.reference_loss),
                self.reference_loss,
            ),
            jnp.where(has_progress, slope, self.reference_slope),
            jnp.where(has_progress, 0, self.stall_step_count + step_count),
        )

    def has_stalled(
        self,
        problem: Problem,
        timeout_count: int = 1,
        default_timeout: int = DEFAULT_STALL_TIMEOUT,
    ) -> jax.Array:
        timeout = problem.tolerances.patience
        limit = timeout_count * (default_timeout if timeout is None else timeout)
        return (self.stall_step_count >= limit) & (_get_loss_tolerance(problem) > 0)


def is_within(name: str, tree: PyTree, tolerance: PyTree) -> jax.Array:
    """Whether every element is below its tolerance; never, at a tolerance of 0."""
    sizes = jax.tree.map(lambda x: to_real(jnp.abs(x)), tree)
    limits = broadcast_to_leaves(name, tolerance, sizes, jnp.inf)
    pairs = zip(jax.tree.leaves(sizes), limits, strict=True)
    return jnp.array([jnp.all(x < cast_setting(y, x.dtype)) for x, y in pairs]).all()


def get_material_decrease(
    problem: Problem, value: jax.Array, rounding_loss: jax.Array
) -> jax.Array:
    """Returns the least measured decrease in loss that refutes a minimum."""
    relative = jnp.maximum(
        max(problem.eps**0.75, _MIN_MATERIAL_DECREASE), _get_loss_tolerance(problem)
    )
    noise = estimate_loss_noise(problem.eps, value, rounding_loss)
    return relative * jnp.abs(value) + noise + get_underflow_limit(problem)


def get_confirming_decrease(
    problem: Problem, value: jax.Array, evidence: Evidence
) -> jax.Array:
    """Returns the least decrease in loss that confirms a test's Newton decrement.

    The noise of a loss is only a bound. Rounding changes the decrement far less, so a
    decrease that it predicted is real even where that bound is larger.
    """
    floor = get_material_decrease(problem, value, jnp.zeros_like(value))
    share = evidence.rounding_loss + _MIN_REALIZED_SHARE * evidence.decrement
    # A test says nothing about a point with half its loss.
    return floor + jnp.fmin(share, jnp.abs(value))


def get_decrement_tolerance(
    problem: Problem, value: jax.Array, rounding_loss: jax.Array
) -> jax.Array:
    """Returns the largest Newton decrement that needs no attempt to realize it."""
    tolerance = problem.tolerances.loss
    relative = jnp.maximum(
        max(_DECREMENT_ULPS * problem.eps, _MIN_DECREMENT_TOLERANCE),
        0.0 if tolerance is None else tolerance,
    )
    return relative * jnp.abs(value) + rounding_loss + get_underflow_limit(problem)


def get_underflow_limit(problem: Problem) -> float:
    """Returns the loss below which squares lose digits."""
    return _MIN_LOSS_TO_ROUNDING * float(jnp.finfo(problem.loss_dtype).tiny)


def is_precision_limited(
    problem: Problem, point: Iterate, evidence: Evidence, initial_loss: jax.Array
) -> jax.Array:
    """Whether rounding error may hide a material decrease at `point`."""
    size = jnp.abs(point.value)
    is_ill_conditioned = evidence.is_ill_conditioned(problem.eps)
    is_near_rounding = size <= _MIN_LOSS_TO_ROUNDING * evidence.rounding_loss
    # Rounding has forced the probes to be so long that they missed finer structure.
    is_coarse = size < _MIN_LOSS_TO_COARSE_ROUNDING * evidence.rounding_loss
    # A loss may also be near zero by chance, or by rounding inside `fun`.
    is_nonzero = ~is_near_rounding & (size > problem.eps * jnp.abs(initial_loss))
    is_singular = evidence.min_curvature < (_MIN_SINGULAR_VALUE_ULPS * problem.eps) ** 2
    is_verified = (evidence.decrement <= evidence.rounding_loss) & (
        size < _MAX_LOSS_TO_SINGULAR_ROUNDING * evidence.rounding_loss
    )
    # Steps have failed to realize this decrement, if it is above rounding.
    resolution = evidence.rounding_loss + _LOSS_ULPS * problem.eps * size
    is_unrealized = evidence.decrement > resolution
    is_limited = (
        (evidence.is_irregular & (is_ill_conditioned | is_coarse))
        | (is_near_rounding & is_ill_conditioned)
        | (size <= _MAX_PARAMETER_ROUNDING * evidence.rounding_loss)
        | (is_unrealized & (evidence.min_curvature < problem.eps))
        | (is_singular & ~is_verified)
        | (is_nonzero & (evidence.decrement > _MAX_HIDDEN_DECREASE * size))
    )
    return is_limited & ~is_exact_fit(problem, point, evidence, initial_loss)


def has_diverged(point: Iterate) -> jax.Array:
    limit = float(jnp.finfo(point.value.dtype).max) ** _DIVERGENCE_EXPONENT
    return jnp.maximum(jnp.max(jnp.abs(point.params)), -point.value) > limit


def is_exact_fit(
    problem: Problem, point: Iterate, evidence: Evidence, initial_loss: jax.Array
) -> jax.Array:
    """Whether the loss is rounding error, and negligible beside the fitted signal."""
    # The further the loss has fallen, the more rounding inside `fun` is plausible.
    limit = jnp.zeros_like(point.value)
    for reduction, multiple in (
        (1.0, _MAX_PARAMETER_ROUNDING),
        (problem.eps**0.5, _MIN_LOSS_TO_ROUNDING),
        (problem.eps, _MIN_LOSS_TO_COARSE_ROUNDING),
    ):
        limits = reduction * jnp.abs(initial_loss), multiple * evidence.rounding_loss
        limit = jnp.maximum(limit, jnp.minimum(*limits))
    # A loss such as a sum of absolute values is first order in the rounding.
    slope = jnp.sum(jnp.abs(point.params * point.grad))
    limit = jnp.maximum(limit, _MAX_EXACT_FIT_ULPS * problem.eps * slope)
    limit = jnp.minimum(limit, _MAX_EXACT_FIT_ULPS * problem.eps * evidence.signal)
    # Without a decrement, the rounding loss is in doubt too.
    limit = jnp.where(jnp.isnan(evidence.decrement), 0, limit)
    return jnp.abs(point.value) <= limit + get_underflow_limit(problem)


def _get_loss_tolerance(problem: Problem) -> jax.Array:
    tolerance = problem.tolerances.loss
    return cast_setting(
        _LOSS_ULPS * problem.eps if tolerance is None else tolerance, problem.dtype
    )


def is_test_due(problem: Problem, total_steps: jax.Array) -> jax.Array:
    """Whether a long run should measure its curvature, unless the loss rule is off."""
    return (total_steps % _TEST_INTERVAL == 0) & (_get_loss_tolerance(problem) > 0)


def select_status(
    gradient_converged: jax.Array, step_converged: jax.Array, loss_converged: jax.Array
) -> jax.Array:
    status = jnp.where(loss_converged, StopReason.NO_PROGRESS, jnp.int32(RUNNING))
    status = jnp.where(step_converged, StopReason.MIN_STEP_SIZE, status)
    return jnp.where(gradient_converged, StopReason.GRADIENT_TOLERANCE, status)
