"""Accepts or rejects a quasi-Newton step, and chooses the length of the next.

On a smooth loss this is a trust region, and rejected steps teach the model too. BFGS
follows a kink only if its steps cross it, so after a rejected step that taught nothing,
the next ones search the same line for the weak Wolfe conditions (Lewis and Overton
2013).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.curvature.probe import Probe
from optax_adaptive._solvers.hessian_models import Proposal

# Powell's damping: one step lowers the curvature along it by this factor at most.
_MIN_CURVATURE_RATIO = 0.1
# A step's curvature over its rise is the degree of a polynomial, and about 1 just past
# a kink. A rejected step updates the model only between these degrees. A barrier such
# as an exponential exceeds them, and counts only up to a multiple of the model.
_MIN_DEGREE, _MAX_DEGREE, _MAX_CURVATURE_RATIO = 1.6, 2.5, 20.0
# The radius after an accepted step, relative to its length, by the least fraction of
# the predicted decrease that it achieved.
_GOOD_QUALITY, _GOOD_RADIUS = 0.75, 4.0
_FAIR_QUALITY, _FAIR_RADIUS = 0.25, 2.0
# Self-scaling (Al-Baali 1998) corrects overestimated curvature in all directions at
# once, by at most this factor per step. Small models relearn them as fast without it.
_MAX_MODEL_GROWTH, _MIN_SELF_SCALED_SIZE = 1.5, 9
# A step teaches the model nothing unless it is this far above the rounding loss.
_MIN_ROUNDING_RATIO = 10.0
# The limits on the fraction of a rejected step that is tried next, and the lower limit
# where the tangents at its ends locate a kink.
_MIN_BACKTRACK, _MAX_BACKTRACK, _MIN_KINK_BACKTRACK = 0.2, 0.5, 0.01
# The weak Wolfe condition: the slope has risen by this fraction of its size.
_MIN_SLOPE_CHANGE = 0.1
# A line search ends when its limits are within this factor.
_MIN_SEARCH_RATIO = 1.01


class TrustRegion(NamedTuple):
    """Lengths in the norm of the model.

    Attributes:
        radius: The longest step allowed.
        too_short: In a line search, the longest step that left the slope unchanged.
        too_long: In a line search, the shortest rejected step; otherwise 0.
    """

    radius: jax.Array
    too_short: jax.Array
    too_long: jax.Array

    @classmethod
    def create(cls, radius: jax.Array) -> "TrustRegion":
        return cls(radius, jnp.zeros_like(radius), jnp.zeros_like(radius))


class StepDecision(NamedTuple):
    """What follows from a trial step.

    Attributes:
        is_accepted: Whether the trial point becomes the base point.
        region: The limits on the next step, in the norm of the updated model.
        weight: The weight of the measured gradient change in the model's update.
        growth: The self-scaling factor of that update.
        is_resolved: Whether the step was long enough to measure above rounding error.
    """

    is_accepted: jax.Array
    region: TrustRegion
    weight: jax.Array
    growth: jax.Array
    is_resolved: jax.Array


def decide_step(
    region: TrustRegion,
    value: jax.Array,
    proposal: Proposal,
    probe: Probe,
    rounding_loss: jax.Array,
    loss_noise: jax.Array,
) -> StepDecision:
    """Decides on the step from a base point whose loss is `value`."""
    change, curvature, length = (
        probe.trial.value - value,
        probe.curvature,
        proposal.length,
    )
    # Within rounding error of the loss, the trapezoid rule on the slopes is better.
    decrease = jnp.where(
        jnp.abs(change) > loss_noise, -change, -probe.slope - curvature / 2
    )
    is_too_short = (decrease > 0) & (region.too_long > _MIN_SEARCH_RATIO * length)
    is_too_short &= jnp.abs(curvature) < -_MIN_SLOPE_CHANGE * probe.slope
    is_accepted = (decrease > 0) & ~is_too_short

    ratio, rise = curvature / length**2, change - probe.slope
    is_informative = (
        (ratio > 1)
        & (curvature > _MIN_DEGREE * rise)
        & ((ratio < _MAX_CURVATURE_RATIO) | (curvature < _MAX_DEGREE * rise))
        & (region.too_long == 0)
    )
    damped = (1 - _MIN_CURVATURE_RATIO) / (1 - ratio)
    weight = jnp.where(ratio < _MIN_CURVATURE_RATIO, damped, 1)
    weight = jnp.where(is_accepted, weight, is_informative)
    is_resolved = (
        jnp.maximum(length**2, curvature) > _MIN_ROUNDING_RATIO * rounding_loss
    )
    weight = jnp.where(jnp.isfinite(ratio) & is_resolved, weight, 0)
    new_ratio = jnp.where(weight > 0, jnp.maximum(ratio, _MIN_CURVATURE_RATIO), 1)

    quality = decrease / (-probe.slope - length**2 / 2)
    expansion = jnp.where(quality > _FAIR_QUALITY, _FAIR_RADIUS, 1)
    expansion = jnp.where(quality > _GOOD_QUALITY, _GOOD_RADIUS, expansion)
    factor = jnp.where(
        is_accepted,
        expansion * jnp.sqrt(jnp.minimum(new_ratio, 1)),
        _compute_backtrack(probe, rise) * jnp.sqrt(new_ratio),
    )
    # A step that rounding has erased says nothing, so a longer one is tried.
    is_erased = (probe.slope == 0) & (probe.trial.value < jnp.inf)
    radius = length * jnp.where(is_erased, _GOOD_RADIUS, factor)

    is_searching = ~is_accepted & (weight == 0) & is_resolved & ~is_erased
    too_short = is_searching * jnp.where(is_too_short, length, region.too_short)
    too_long = is_searching * jnp.where(is_too_short, region.too_long, length)
    radius = jnp.where(too_short > 0, jnp.sqrt(too_short) * jnp.sqrt(too_long), radius)
    max_growth = _MAX_MODEL_GROWTH if probe.step.size >= _MIN_SELF_SCALED_SIZE else 1
    growth = jnp.clip(jax.lax.rsqrt(new_ratio), 1, max_growth)
    region = TrustRegion(radius, too_short, too_long)
    return StepDecision(is_accepted, region, weight, growth, is_resolved)


def _compute_backtrack(probe: Probe, rise: jax.Array) -> jax.Array:
    """Returns the fraction of a rejected step that is tried next."""
    # The minimum of the parabola through the base point's slope and both losses.
    parabola = jnp.fmin(
        jnp.fmax(-probe.slope / (2 * rise), _MIN_BACKTRACK), _MAX_BACKTRACK
    )
    # Just past the point where the two tangents meet, the loss is still lower.
    end_slope = probe.slope + probe.curvature
    kink = (1 - rise / probe.curvature) * (1 - probe.slope / (2 * end_slope))
    is_kink = (end_slope > 0) & (kink >= 0) & (probe.curvature < _MIN_DEGREE * rise)
    return jnp.where(
        is_kink, jnp.clip(kink, _MIN_KINK_BACKTRACK, _MAX_BACKTRACK), parabola
    )
