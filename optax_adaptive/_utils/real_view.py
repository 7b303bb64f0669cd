"""The real view of a leaf: at least float32, with complex numbers as pairs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def get_compute_dtype(*leaves: Any) -> np.dtype:
    """Returns the real dtype, at least float32, to which all `leaves` promote."""
    dtypes = (jnp.result_type(leaf) for leaf in leaves)
    return jnp.finfo(jnp.result_type(jnp.float32, *dtypes)).dtype


def is_complex(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating)


def to_real(leaf: Any, dtype: DTypeLike | None = None) -> jax.Array:
    """Casts a leaf, giving a complex one a last axis of (real, imaginary)."""
    dtype = get_compute_dtype(leaf) if dtype is None else dtype
    if is_complex(leaf):
        leaf = jnp.stack([jnp.real(leaf), jnp.imag(leaf)], axis=-1)
    return jnp.asarray(leaf, dtype)


def from_real(real: jax.Array, like: Any) -> jax.Array:
    """Inverts `to_real`, giving the result the dtype of `like`."""
    if is_complex(like):
        real = jax.lax.complex(real[..., 0], real[..., 1])
    return real.astype(jnp.result_type(like))


def create_real_zeros(leaf: Any) -> jax.Array:
    """Returns zeros with the shape, dtype and sharding of `to_real(leaf)`."""
    return to_real(jnp.zeros_like(leaf))
