"""Decides whether some parameters are fitted before the others.

If amplitudes are far off, the parameters that they multiply have misleading gradients
and scales. So the first stage fits the amplitudes alone, as in variable projection, and
the scales are then measured again.
"""

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.conclusion import MAX_RESTART_COUNT
from optax_adaptive._solvers.problem import FlatProblem, Iterate
from optax_adaptive._solvers.quasi_newton_state import UNSTARTED, Carry

# A partial stage is run if it is predicted to remove this fraction of the loss.
_MIN_RELATIVE_DECREASE = 0.5


def plan_stage(flat: FlatProblem, carry: Carry) -> tuple[jax.Array, jax.Array]:
    """Returns the scales, and whether the next stage holds each parameter fixed."""
    point, state, blocks = carry.point, carry.state, carry.linear_blocks
    scales = carry.scaling.get_scales(flat, point)
    goes_first = carry.scaling.select_first_parameters(point, scales)
    is_first = state.stage == UNSTARTED
    if blocks is not None:
        is_linear = blocks.scales > 0
        uses_blocks = is_first & ~is_linear.all()
        uses_blocks &= _is_far_off(flat, point, blocks.scales)
        scales = jnp.where(uses_blocks & is_linear, blocks.scales, scales)
        goes_first = jnp.where(uses_blocks, is_linear, goes_first)
    is_far_off = _is_far_off(flat, point, jnp.where(goes_first, scales, 0))
    if blocks is None:
        # The last restart repeats the first attempt with the opposite choice.
        is_far_off ^= state.restart_count == MAX_RESTART_COUNT
    return scales, is_first & is_far_off & ~goes_first


def _is_far_off(flat: FlatProblem, point: Iterate, scales: jax.Array) -> jax.Array:
    """Whether the parameters with nonzero `scales` account for much of the loss."""
    is_active = flat.is_active(point.params, -point.grad)
    decrement = jnp.sum(jnp.where(is_active, 0, scales * point.grad) ** 2) / 2
    return decrement > _MIN_RELATIVE_DECREASE * jnp.abs(point.value)
