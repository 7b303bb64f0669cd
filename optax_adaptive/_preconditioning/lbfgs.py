"""The two-loop recursion of L-BFGS, in the matrix form of Byrd et al. (1994).

The caller applies its own initial inverse Hessian between the two loops.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class LbfgsMemory(NamedTuple):
    """A ring buffer of secant pairs: steps, and the gradient changes that they caused.

    Attributes:
        moves: One step per row, as a unit vector; zero where the row is empty.
        changes: The gradient changes, likewise.
        inverse: Inverse of `moves @ changes.T`, kept only where a step is no newer
            than the change. Setting it to zero discards every pair.
        weights: For each row, `moves @ changes` times the ratio of their true lengths.
    """

    moves: jax.Array
    changes: jax.Array
    inverse: jax.Array
    weights: jax.Array


def init_memory(row_count: int, size: int, dtype: DTypeLike) -> LbfgsMemory:
    shapes = (row_count, size), (row_count, size), (row_count, row_count), (row_count,)
    return LbfgsMemory(*(jnp.zeros(shape, dtype) for shape in shapes))


def append_secant_pair(
    memory: LbfgsMemory,
    count: jax.Array,
    step: jax.Array,
    grad_change: jax.Array,
    weight: jax.Array,
) -> LbfgsMemory:
    """Overwrites the oldest row. A `weight` of 0 leaves the row empty."""
    row_count = len(memory.weights)
    row = count % row_count
    is_newest = jnp.arange(row_count) == row
    steps = memory.moves.at[row].set(step)
    products = steps @ grad_change
    # Removing or appending a column of a triangular matrix does so to its inverse too.
    inverse = jnp.where(is_newest[:, None] | is_newest[None], 0, memory.inverse)
    column = (is_newest - inverse @ products) / products[row]
    return LbfgsMemory(
        steps,
        memory.changes.at[row].set(grad_change),
        jnp.where(is_newest[None] & (weight > 0), column[:, None], inverse),
        jnp.where(is_newest, weight, memory.weights),
    )


def apply_first_loop(
    memory: LbfgsMemory, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the coefficient of each gradient change in `grad`, and the residual."""
    alphas = memory.inverse @ (memory.moves @ grad)
    return alphas, grad - alphas @ memory.changes


def apply_second_loop(
    memory: LbfgsMemory, alphas: jax.Array, direction: jax.Array, scale: jax.Array
) -> jax.Array:
    """Corrects `scale * direction` by the secant pairs; returns that over `scale`."""
    coefficients = memory.weights / scale * alphas - memory.changes @ direction
    return direction + (coefficients @ memory.inverse) @ memory.moves
