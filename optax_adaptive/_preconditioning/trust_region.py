"""A trust region that needs no model of the loss, in place of a line search.

It is iRprop+ along the step: a step that increased the loss is rejected and the radius
shrinks; the radius grows while the directional derivative keeps its sign. Lengths are
in units of the initial step size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_SHRINK_FACTOR, _GROWTH_FACTOR = 0.4, 2.0
# Applies when the step kept over half of the initial directional derivative.
_FAST_GROWTH_FACTOR = 4.0
# After this many consecutive rejections a step is accepted, so that a loss which has
# changed, or was once rounded down, cannot block all progress.
_MAX_REJECTION_COUNT = 10
# Powell's damping: a step may lower the curvature along it tenfold at most.
_DAMPING = 0.1
# Upper bound on the change in directional derivative, relative to its initial value,
# for a rejected step. A larger ratio overestimates the local curvature.
_MAX_OVERSHOOT = 1e4
# A relative change in the loss below this many eps may be rounding error.
_LOSS_RESOLUTION = 8
# The radius stays below this root of the largest float, so that products are finite.
_MAX_RADIUS_EXPONENT = 0.25


class TrustRegionState(NamedTuple):
    """The last accepted point, called the base, and the limit on steps from it.

    Attributes:
        base_grad: The gradient at the base, in units.
        base_loss: The loss at the base, if one was given.
        radius: The maximum step length.
        fraction: The last step's length over its proposed length.
        undos: The number of consecutive rejected steps.
    """

    base_grad: jax.Array
    base_loss: jax.Array
    radius: jax.Array
    fraction: jax.Array
    undos: jax.Array


def init_trust_region(size: int, dtype: DTypeLike) -> TrustRegionState:
    return TrustRegionState(
        base_grad=jnp.zeros(size, dtype),
        base_loss=jnp.zeros((), float),
        radius=jnp.full((), size**0.5, dtype),
        fraction=jnp.ones((), dtype),
        undos=jnp.zeros((), jnp.int32),
    )


def update_trust_region(
    state: TrustRegionState,
    direction: jax.Array,
    length: jax.Array,
    grad: jax.Array,
    value: jax.Array | None,
    is_valid: jax.Array,
) -> tuple[TrustRegionState, jax.Array, jax.Array]:
    """Accepts or rejects the point at `length * direction` from the base.

    Returns the new state, whether that point is accepted, and the change in gradient
    along the step, damped to a positive curvature.
    """
    base_slope, trial_slope = state.base_grad @ direction, grad @ direction
    # The trapezoid rule gives the sign of the change where `value` cannot.
    increased, loss = base_slope + trial_slope > 0, state.base_loss
    if value is not None:
        eps = max(jnp.finfo(jnp.result_type(x, 1.0)).eps for x in (value, grad))
        loss = jnp.asarray(jnp.real(value), loss.dtype)
        loss_change = loss - state.base_loss
        is_resolved = abs(loss_change) > _LOSS_RESOLUTION * float(eps) * abs(loss)
        increased = jnp.where(is_resolved, loss_change > 0, increased)
    increased = ~is_valid | (increased & (length > 0))
    accepted = is_valid & (~increased | (state.undos >= _MAX_REJECTION_COUNT))

    actual, predicted = trial_slope - base_slope, -state.fraction * base_slope
    needs_damping = (actual <= 0) | ((actual < _DAMPING * predicted) & ~increased)
    theta = jnp.where(
        needs_damping, (1 - _DAMPING) * predicted / (predicted - actual), 1
    )
    grad_change = (
        theta * (grad - state.base_grad)
        - (1 - theta) * state.fraction * state.base_grad
    )
    overshoot = jnp.where(increased & (base_slope < 0), actual / -base_slope, 0)
    grad_change *= _MAX_OVERSHOOT / jnp.maximum(overshoot, _MAX_OVERSHOOT)

    growth = jnp.where(
        trial_slope < base_slope / 2, _FAST_GROWTH_FACTOR, _GROWTH_FACTOR
    )
    radius = jnp.where(
        increased,
        jnp.minimum(state.radius, _SHRINK_FACTOR * length),
        jnp.maximum(state.radius, growth * (trial_slope < 0) * length),
    )
    info = jnp.finfo(radius.dtype)
    new_state = TrustRegionState(
        base_grad=jnp.where(accepted, grad, state.base_grad),
        base_loss=jnp.where(accepted, loss, state.base_loss),
        radius=jnp.clip(radius, info.tiny / info.eps, info.max**_MAX_RADIUS_EXPONENT),
        fraction=state.fraction,
        undos=jnp.where(accepted, 0, state.undos + 1),
    )
    return new_state, accepted, grad_change


def clip_step_length(
    state: TrustRegionState, proposed_length: jax.Array
) -> tuple[TrustRegionState, jax.Array]:
    """Returns the next step's length; the radius if `proposed_length` is invalid."""
    is_valid = (proposed_length > 0) & (proposed_length < jnp.inf)
    proposed_length = jnp.where(is_valid, proposed_length, state.radius)
    length = jnp.minimum(proposed_length, state.radius)
    return state._replace(fraction=length / proposed_length), length
