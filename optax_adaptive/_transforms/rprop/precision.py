"""Handles packed steps that were saved under another `jax_enable_x64` setting.

Checkpoint libraries and `jit` cast integers by value, which does not preserve the float
that the bits encode. A cast from 32 to 64 bits can be detected and inverted. A cast
from 64 to 32 bits discards the sign and the exponent, so it must be preempted
(`narrow_bits`, `embed_float32`) or refused.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._transforms.rprop.packed_state import (
    clip_step_size,
    from_bits,
    pack,
    to_bits,
    unpack,
)

_LOW_HALF_MASK = 2**32 - 1


def is_64_bit(bits: jax.Array | np.ndarray) -> bool:
    return bits.dtype == np.int64


def is_sign_extended(packed_step: jax.Array) -> jax.Array:
    """Detects 32-bit packed steps that were cast to 64 bits.

    As float64 they would be subnormal or a NaN with a payload. Rprop produces neither.
    """
    return packed_step == packed_step.astype(jnp.int32)


def repair_packed_step(packed_step: jax.Array) -> jax.Array:
    """Inverts a cast from 32 to 64 bits. Other packed steps are returned unchanged."""
    if not is_64_bit(packed_step):
        return packed_step
    step, tag = unpack(packed_step.astype(jnp.int32))
    widened = pack(step.astype(jnp.float64), tag)
    return jnp.where(is_sign_extended(packed_step), widened, packed_step)


def repair_move_bits(move_bits: jax.Array, packed_step: jax.Array) -> jax.Array:
    """`repair_packed_step` for the bits of a float stored beside `packed_step`."""
    if not is_64_bit(move_bits):
        return move_bits
    widened = to_bits(from_bits(move_bits.astype(jnp.int32)).astype(jnp.float64))
    return jnp.where(is_sign_extended(packed_step), widened, move_bits)


def embed_float32(packed_step: jax.Array) -> jax.Array:
    """Makes a cast to 32 bits yield the equivalent 32-bit packed step.

    This overwrites the low half, which changes the step by up to 1e-6 of its size.
    """
    if not is_64_bit(packed_step):
        return packed_step
    step, tag = unpack(packed_step)
    narrow = pack(step.astype(jnp.float32), tag.astype(jnp.int32)).astype(jnp.int64)
    return (packed_step & ~_LOW_HALF_MASK) | (narrow & _LOW_HALF_MASK)


def narrow_bits(bits: np.ndarray) -> np.ndarray:
    """Converts the bits of float64 values to those of the nearest finite float32."""
    if not is_64_bit(bits):
        return bits
    limit = np.finfo(np.float32).max
    return bits.view(np.float64).clip(-limit, limit).astype(np.float32).view(np.int32)


def narrow_packed_step(packed_step: np.ndarray) -> jax.Array | np.ndarray:
    """Converts a 64-bit packed step to 32 bits. Works with x64 disabled."""
    if not is_64_bit(packed_step):
        return packed_step
    step = from_bits(jnp.asarray(narrow_bits(packed_step)))
    _, tag = unpack(jnp.asarray(packed_step.astype(np.int32)))
    return pack(jnp.copysign(clip_step_size(jnp.abs(step)), step), tag)
