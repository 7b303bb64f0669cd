"""The elementwise Rprop update, shared by every variant."""

import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._transforms.rprop.packed_state import (
    IDLE,
    MOVED,
    PAUSED,
    UNDONE,
    clip_step_size,
    decode_move,
    pack,
    unpack,
)
from optax_adaptive._utils.validation import Constraint

DECREASE_FACTOR = Constraint(lambda x: (x > 0) & (x < 1), "between 0 and 1, exclusive")
INCREASE_FACTOR = Constraint(lambda x: (x > 1) & (x < math.inf), "above 1 and finite")


class SignChangeAction(enum.Enum):
    """What a variant does on a gradient sign change, besides decreasing the step."""

    UNDO = "Rprop+"
    UNDO_IF_LOSS_INCREASED = "iRprop+"
    PAUSE = "iRprop-"
    MOVE = "Rprop-"


class StepLimits(NamedTuple):
    """Step size factors and limits. The limits have passed `clip_step_size`."""

    eta_minus: jax.Array
    eta_plus: jax.Array
    min_size: jax.Array
    max_size: jax.Array


class LossStatus(NamedTuple):
    """The effect of the last update on the loss.

    Attributes:
        increased: The loss is higher than before the last update.
        should_backtrack: The loss is not finite, but was before the last update.
        is_unrecoverable: The loss is not finite, and no finite previous loss exists.
    """

    increased: jax.Array
    should_backtrack: jax.Array
    is_unrecoverable: jax.Array


def create_loss_sentinel() -> jax.Array:
    """Returns the stored loss that means "none".

    It is finite because wrappers such as `optax.MultiSteps` multiply states by 0.
    """
    dtype = jnp.result_type(float)
    return jnp.full((), jnp.finfo(dtype).max, dtype)


def classify_loss(
    value: jax.Array | None, last_loss: jax.Array
) -> tuple[LossStatus | None, jax.Array]:
    """Compares `value` with `last_loss`. Returns the status and the loss to store."""
    if value is None:
        return None, last_loss
    if jnp.shape(value) != ():
        raise ValueError(
            f"value must be the scalar loss, got shape {jnp.shape(value)}. Pass the "
            "loss whose gradient is being applied."
        )
    value = jnp.asarray(jnp.real(value), last_loss.dtype)
    sentinel = jnp.finfo(last_loss.dtype).max
    # A checkpoint saved without x64 holds the float32 sentinel.
    has_last_loss = (last_loss < sentinel) & (last_loss != jnp.finfo("float32").max)
    is_finite = jnp.isfinite(value)
    status = LossStatus(
        increased=value > last_loss,
        should_backtrack=~is_finite & has_last_loss,
        is_unrecoverable=~is_finite & ~has_last_loss,
    )
    return status, jnp.where(is_finite, value, sentinel)


def decode_step_size(
    packed_step: jax.Array, eta_minus: jax.Array, min_size: jax.Array
) -> jax.Array:
    """Returns the step size in `packed_step`, with any pending decrease applied."""
    step, tag = unpack(packed_step)
    size = jnp.abs(step)
    return jnp.where(tag >= UNDONE, jnp.maximum(size * eta_minus, min_size), size)


def update_packed_step(
    packed_step: jax.Array,
    grad: jax.Array,
    limits: StepLimits,
    loss_status: LossStatus | None,
    action: SignChangeAction,
) -> jax.Array:
    """Performs one Rprop step. `decode_move` of the result is the update."""
    step, tag = unpack(packed_step)
    size = decode_step_size(packed_step, limits.eta_minus, limits.min_size)
    # Signs are compared because the product of two gradients can underflow.
    aligned_grad = jnp.where(tag == MOVED, jnp.where(step < 0, -grad, grad), 0)
    sign_kept, sign_changed = aligned_grad > 0, aligned_grad < 0

    increased_size = jnp.minimum(size * limits.eta_plus, limits.max_size)
    size = jnp.where(sign_kept, increased_size, size)
    if action is SignChangeAction.MOVE:
        decreased_size = jnp.maximum(size * limits.eta_minus, limits.min_size)
        size = jnp.where(sign_changed, decreased_size, size)
    result = pack(jnp.where(grad < 0, -size, size), jnp.where(grad == 0, IDLE, MOVED))

    if action is SignChangeAction.UNDO:
        result = jnp.where(sign_changed, pack(step, UNDONE), result)
    elif action is SignChangeAction.PAUSE:
        result = jnp.where(sign_changed, pack(step, PAUSED), result)
    elif action is SignChangeAction.UNDO_IF_LOSS_INCREASED:
        assert loss_status is not None
        next_tag = jnp.where(loss_status.increased, UNDONE, PAUSED)
        result = jnp.where(sign_changed, pack(step, next_tag), result)

    is_nan = jnp.isnan(grad) | jnp.isnan(step)
    packed_nan = pack(jnp.full((), jnp.nan, step.dtype), MOVED)
    if loss_status is None:
        return jnp.where(is_nan, packed_nan, result)
    result = jnp.where(is_nan | loss_status.is_unrecoverable, packed_nan, result)
    last_move = decode_move(packed_step)
    reverted = jnp.where(last_move == 0, packed_step, pack(-last_move, UNDONE))
    return jnp.where(loss_status.should_backtrack, reverted, result)


def reject_infeasible_step(
    packed_step: jax.Array, is_feasible: jax.Array, limits: StepLimits
) -> jax.Array:
    """Cancels infeasible moves and, as Shark does, decreases past `min_size`."""
    size = decode_step_size(packed_step, limits.eta_minus, limits.min_size)
    rejected = pack(clip_step_size(size * limits.eta_minus), IDLE)
    # A NaN move is never feasible, but rejecting it would hide the NaN gradient.
    return jnp.where(is_feasible | jnp.isnan(size), packed_step, rejected)
