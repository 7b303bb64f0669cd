"""Compensates the rounding error of adding an update to a parameter."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def round_to(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds without changing the dtype. XLA may skip a cast to a narrower type."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(value, jnp.finfo(value.dtype).nexp, info.nmant)
