"""Rprop's state for one parameter, packed into one integer.

A packed step is the bit pattern of the signed step size, with a tag in the two lowest
bits. The update is a function of the new packed step alone, so XLA overwrites the state
in place; if the update read the old state, XLA would copy the state first. This needs
two things. A step size decrease is applied one step late, so that backtracking can read
the size of the move that it reverts. And the state is an integer, because XLA
simplifies casts between floats.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

IDLE = 0  # No move, and no stored gradient sign.
MOVED = 1  # Moved by -step. The sign of step is that of the gradient.
UNDONE = 2  # Moved by +step. A step size decrease is pending.
PAUSED = 3  # No move. A step size decrease is pending.
_TAG_MASK = 0b11
# Half the spacing of packed values, so that masking rounds to nearest.
_ROUNDING_OFFSET = 2


def get_float_dtype(packed_step: jax.Array) -> np.dtype:
    return np.dtype(f"f{packed_step.dtype.itemsize}")


@jax.custom_jvp
def to_bits(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, np.dtype(f"i{value.dtype.itemsize}"))


@to_bits.defjvp
def _raise_on_jvp(*_: object) -> NoReturn:
    # JAX would treat the cast as a constant and return a derivative of zero.
    raise ValueError(
        "Rprop stores its step sizes as integers, so it cannot be differentiated with "
        "respect to them, their settings or a bounded move. Use jax.lax.stop_gradient "
        "on those, or compare settings with jax.vmap."
    )


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, get_float_dtype(bits))


def pack(step: jax.Array, tag: jax.Array | int) -> jax.Array:
    """Stores `tag` in the lowest bits of `step`, which changes by at most 2 ulp."""
    return ((to_bits(step) + _ROUNDING_OFFSET) & ~_TAG_MASK) | tag


def unpack(packed_step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the signed step and the tag."""
    return from_bits(packed_step & ~_TAG_MASK), packed_step & _TAG_MASK


def decode_move(packed_step: jax.Array) -> jax.Array:
    """Returns the parameter update of the step that produced `packed_step`."""
    step, tag = unpack(packed_step)
    return jnp.where(tag == MOVED, -step, jnp.where(tag == UNDONE, step, 0))


def clip_step_size(size: jax.Array) -> jax.Array:
    """Clips a step size to where it can still increase and its square is finite."""
    info = jnp.finfo(size.dtype)
    # The margin covers the rounding in `pack`.
    max_size = np.sqrt(info.max) * (1 - _ROUNDING_OFFSET * info.eps)
    return jnp.clip(size, info.smallest_normal, max_size)
