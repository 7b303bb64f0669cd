"""Splits an array into many parts without compiling a kernel for each."""

from collections.abc import Sequence

import jax
import numpy as np

# Up to this many static slices compile quickly, and XLA can simplify them further.
_MAX_STATIC_SLICE_COUNT = 8


def split_axis(
    array: jax.Array, sizes: Sequence[int], axis: int
) -> Sequence[jax.Array]:
    """Returns consecutive parts of `array` with the given `sizes` along `axis`."""
    if len(sizes) <= _MAX_STATIC_SLICE_COUNT:
        return jax.lax.split(array, sizes, axis)
    # XLA compiles identical kernels once, but a static slice embeds its offset in the
    # kernel. Behind the barrier, each offset is an operand instead.
    starts = jax.lax.optimization_barrier(
        list(np.cumsum([0, *sizes[:-1]], dtype="uint32"))
    )
    return [
        jax.lax.dynamic_slice_in_dim(array, start, size, axis)
        for start, size in zip(starts, sizes, strict=True)
    ]


def unstack_array(array: jax.Array) -> list[jax.Array]:
    """Like `jnp.unstack`."""
    return [
        part.reshape(array.shape[1:]) for part in split_axis(array, [1] * len(array), 0)
    ]
