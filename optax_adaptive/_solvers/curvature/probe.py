"""Measures curvature along one direction, from the gradient at a displaced point.

Differences of gradients need no second derivative of the loss, and they see kinks and
plateaus, which a Hessian does not. Their accuracy depends on the displacement, so each
direction gets a search for the length at which the loss responds by a target amount.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.problem import FlatProblem, Iterate
from optax_adaptive._utils.types import Scalar

# A response within these multiples of the target needs no further search.
MIN_RESPONSE_RATIO, MAX_RESPONSE_RATIO = 1 / 10, 30.0
# The two estimates of curvature differ by 1/3 on a cubic.
_QUADRATIC_TOLERANCE = 0.25
# At a long distance, rounding often passes that test, but seldom this one.
MAX_FAR_NONLINEARITY = 0.02
# If they differ by under this many roots of epsilon, the gradient is linear.
_LINEARITY_TOLERANCE = 10
# Cancellation, as in a deviance, costs a loss up to half its digits and this factor.
_MAX_JUMP_FACTOR = 10.0
# Along a probe that changes the slope by less than this fraction, the loss is linear.
_MAX_LINEAR_SLOPE_CHANGE = 0.1
# On a polynomial, the curvature is the degree times the rise.
_MAX_POLYNOMIAL_DEGREE = 6.5
# A probe starts at a singularity if its slope falls to this fraction.
_MAX_SINGULAR_SLOPE_RATIO = 0.01
# The target exceeds rounding error in the loss by this factor, so that gradient
# differences have about two correct digits.
_SIGNAL_TO_NOISE = 30.0
# Losses from adaptive integrators and iterative solvers are noisier than float64.
_MIN_RELATIVE_TARGET = 1e-6
# Mean squared rounding error of a float, in units of (eps * value)**2, with a margin.
_ROUNDING_VARIANCE = 1 / 8
# Without a usable slope, the length changes by this factor, squared at each trial.
_FIRST_EXPANSION, _MAX_EXPANSION_DOUBLINGS = 16.0, 3
# The search ends when its limits are within this factor.
_MIN_BRACKET_RATIO = 3.0
# A displacement of fewer epsilons of its parameter is a staircase, not a curve.
MIN_PROBE_ULPS = 64
# A probe must change the slope by this fraction, or its difference is inaccurate.
_MIN_SLOPE_CHANGE = 0.03
# Four expansions span 18 decades; the rest are for bisection.
MAX_EXPANSION_COUNT, MAX_TRIAL_COUNT = 4, 14


class Probe(NamedTuple):
    """The change from a base point to a displaced one.

    Attributes:
        trial: The displaced point.
        step: The displacement, after clipping and rounding.
        grad_change: The change in gradient.
        change: The change in loss, without any jump that the gradients contradict.
        slope: The first-order change in loss.
        curvature: `step @ grad_change`.
        response: The larger of two estimates of the second-order change in loss;
            infinite if the displaced point is not finite.
        is_quadratic: Whether the two estimates agree.
        nonlinearity: Their difference, relative to `curvature`.
        is_barrier: Whether the loss rose faster than a polynomial, as an exponential
            does. The gradient there says nothing about the base point.
    """

    trial: Iterate
    step: jax.Array
    grad_change: jax.Array
    change: jax.Array
    slope: jax.Array
    curvature: jax.Array
    response: jax.Array
    is_quadratic: jax.Array
    nonlinearity: jax.Array
    is_barrier: jax.Array


class Bracket(NamedTuple):
    """The search for a probe's length: the next one, and the known limits."""

    length: jax.Array
    too_short: jax.Array
    too_long: jax.Array
    trial_count: jax.Array

    @classmethod
    def create(cls, length: jax.Array) -> "Bracket":
        zero = jnp.zeros_like(length)
        return cls(length, zero, zero + jnp.inf, zero)

    @property
    def is_exhausted(self) -> jax.Array:
        is_unbounded = (self.trial_count > MAX_EXPANSION_COUNT) & (
            self.too_long == jnp.inf
        )
        return (
            (self.too_long < _MIN_BRACKET_RATIO * self.too_short)
            | (self.trial_count >= MAX_TRIAL_COUNT)
            | is_unbounded
        )


def evaluate_probe(
    problem: FlatProblem,
    base: Iterate,
    x: jax.Array,
    rounding_loss: Scalar = 0.0,
) -> Probe:
    trial = problem.evaluate(x)
    is_finite = trial.value < jnp.inf
    step = jnp.where(is_finite, trial.params - base.params, 0)
    grad_change = jnp.where(is_finite, trial.grad - base.grad, 0)
    slope, curvature = jnp.sum(step * base.grad), jnp.sum(step * grad_change)
    change, trapezoid = trial.value - base.value, slope + curvature / 2
    from_values = 2 * (change - slope)
    # A jump that is small, or that leaves the slope as it was, may be rounding.
    is_linear = jnp.abs(curvature) < _MAX_LINEAR_SLOPE_CHANGE * jnp.abs(slope)
    is_small = jnp.abs(change - trapezoid) < get_max_jump(problem.eps, base.value)
    change = jnp.where(is_linear | is_small, trapezoid, change)
    noise = 2 * estimate_loss_noise(problem.eps, base.value, rounding_loss)
    response = jnp.maximum(jnp.abs(curvature), 2 * jnp.abs(change - slope) - noise)
    response = jnp.where(response < jnp.inf, response, jnp.inf)
    # Negative curvature must be followed until it shows in the loss.
    response = jnp.where((curvature < 0) & (trial.value == base.value), 0, response)
    error = jnp.abs(from_values - curvature)
    is_quadratic = error - noise < _QUADRATIC_TOLERANCE * jnp.abs(curvature)
    is_quadratic &= curvature != 0
    return Probe(
        trial,
        step,
        grad_change,
        change,
        slope,
        curvature,
        response,
        is_quadratic,
        error / jnp.abs(curvature),
        2 * curvature > _MAX_POLYNOMIAL_DEGREE * (jnp.abs(from_values) + noise),
    )


def update_bracket(
    bracket: Bracket,
    response_ratio: jax.Array,
    is_too_long: jax.Array,
    is_quadratic: jax.Array,
) -> Bracket:
    """Chooses the next length, given the last response over its target."""
    length, count = bracket.length, bracket.trial_count
    too_short = jnp.where(is_too_long, bracket.too_short, length)
    too_long = jnp.where(is_too_long, length, bracket.too_long)
    doublings = jnp.where(
        is_quadratic,
        _MAX_EXPANSION_DOUBLINGS,
        jnp.minimum(count, _MAX_EXPANSION_DOUBLINGS),
    )
    limit = jnp.exp2(jnp.log2(_FIRST_EXPANSION) * jnp.exp2(doublings))
    factor = jnp.clip(jax.lax.rsqrt(response_ratio), 1 / limit, limit)
    # Where the response has saturated, its ratio says nothing about the distance.
    factor = jnp.where(is_too_long & ~is_quadratic, 1 / limit, factor)
    proposed = length * factor
    is_inside = (proposed > 2 * too_short) & (2 * proposed < too_long)
    has_limits = (too_short > 0) & (too_long < jnp.inf)
    midpoint = jnp.sqrt(too_short) * jnp.sqrt(too_long)
    length = jnp.where(has_limits & ~(is_inside & is_quadratic), midpoint, proposed)
    return Bracket(length, too_short, too_long, count + 1)


def is_exactly_quadratic(eps: float, probe: Probe) -> jax.Array:
    """Whether the loss along the probe is a convex parabola, to rounding error."""
    tolerance = _LINEARITY_TOLERANCE * eps**0.5
    return (probe.curvature > 0) & (probe.nonlinearity < tolerance)


def is_near_rounding(eps: float, base: Iterate, probe: Probe) -> jax.Array:
    """Whether the probe moved the parameters that it measured by only some ulps."""
    rounding = jnp.sum(jnp.abs(probe.grad_change * base.params), where=probe.step != 0)
    return jnp.abs(probe.curvature) < MIN_PROBE_ULPS * eps * rounding


def is_descent_hidden(base: Iterate, probe: Probe) -> jax.Array:
    """Whether the gradients show negative curvature that the loss does not.

    Rounding inside `fun` has no bound where its terms cancel, so only a longer probe
    can tell that from a rise.
    """
    return (probe.curvature < 0) & (
        probe.trial.value - base.value > (probe.slope + probe.curvature) / 4
    )


def create_bracket(eps: float, value: jax.Array, rounding_loss: jax.Array) -> Bracket:
    """Starts at the length at which a direction of unit curvature meets the target."""
    return Bracket.create(jnp.sqrt(compute_target_response(eps, value, rounding_loss)))


def estimate_decrement(probe: Probe) -> jax.Array:
    """Returns the decrease along a probe that its two gradients predict."""
    ratio = jnp.abs(probe.slope / probe.curvature)
    return jnp.abs(probe.slope) / 2 * jnp.fmin(ratio, 1 / _MAX_LINEAR_SLOPE_CHANGE)


def estimate_sensitivities(probe: Probe) -> jax.Array:
    """Returns a lower bound on the root of the diagonal of a convex Hessian."""
    # Next to a singularity, the first slope dwarfs the rest of the probe.
    is_singular = (
        jnp.abs(probe.slope + probe.curvature)
        < -_MAX_SINGULAR_SLOPE_RATIO * probe.slope
    )
    is_singular &= probe.nonlinearity > _QUADRATIC_TOLERANCE
    is_usable = (probe.curvature > 0) & ~probe.is_barrier & ~is_singular
    root = jnp.sqrt(jnp.where(is_usable, probe.curvature, jnp.inf))
    return jnp.abs(probe.grad_change) / root


def estimate_rounding_loss(
    eps: float, x: jax.Array, sensitivities: jax.Array
) -> jax.Array:
    """Returns the second-order change in loss from rounding `x`."""
    return _ROUNDING_VARIANCE * jnp.sum((eps * x * sensitivities) ** 2)


def estimate_loss_noise(
    eps: float, value: jax.Array, rounding_loss: Scalar
) -> jax.Array:
    """Returns the rounding error of a loss, as if it were a sum of squares."""
    size = jnp.abs(value)
    return 2 * eps * size + jnp.sqrt(size) * jnp.sqrt(rounding_loss) + rounding_loss


def get_max_jump(eps: float, value: jax.Array) -> jax.Array:
    """Returns the largest error that is put down to cancellation inside `fun`."""
    return _MAX_JUMP_FACTOR * eps**0.5 * jnp.abs(value)


def compute_target_response(
    eps: float,
    value: jax.Array,
    rounding_loss: jax.Array,
    step_rounding_loss: Scalar = 0.0,
) -> jax.Array:
    """Returns the smallest change in loss that can be measured accurately.

    `step_rounding_loss` is the rounding loss of the probe's step. It is large along a
    narrow valley, where the terms of the slope cancel.
    """
    floor = jnp.maximum(rounding_loss, jnp.finfo(value.dtype).tiny)
    relative = min(max(_SIGNAL_TO_NOISE**2 * eps, _MIN_RELATIVE_TARGET), 0.1)
    slope_noise = jnp.sqrt(jnp.abs(value)) * jnp.sqrt(step_rounding_loss)
    return relative * jnp.abs(value) + _SIGNAL_TO_NOISE * (
        _SIGNAL_TO_NOISE * floor + slope_noise
    )


def classify_scaling_probe(
    problem: FlatProblem, point: Iterate, probe: Probe
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the target response, the response over it, and whether that suffices."""
    # The cross terms of a long probe are inflated, so only moved parameters count.
    is_usable = probe.is_quadratic & (probe.step != 0)
    sensitivities = jnp.where(is_usable, estimate_sensitivities(probe), 0)
    rounding_loss = estimate_rounding_loss(problem.eps, point.params, sensitivities)
    target = compute_target_response(problem.eps, point.value, rounding_loss)
    target = jnp.maximum(target, _MIN_SLOPE_CHANGE * jnp.abs(probe.slope))
    ratio = jnp.where(probe.response < jnp.inf, probe.response / target, jnp.inf)
    return target, ratio, ratio >= MIN_RESPONSE_RATIO
