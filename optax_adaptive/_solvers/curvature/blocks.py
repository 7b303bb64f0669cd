"""Partitions the parameters into blocks that are likely to be one kind of quantity.

A block is a leaf, or a row or column of a narrow matrix, such as the heights in an
array of heights and rates.
"""

import math

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.problem import FlatProblem

# An axis up to this length lists different quantities.
_MAX_FIELD_COUNT = 4


def count_blocks(problem: FlatProblem) -> int:
    return sum(_get_fields(shape)[0] for shape in problem.leaf_shapes)


def get_block_indices(problem: FlatProblem) -> jax.Array:
    """Returns the block of each parameter."""
    indices, first_index = [], 0
    for shape in problem.leaf_shapes:
        count, stride = _get_fields(shape)
        indices.append(first_index + jnp.arange(math.prod(shape)) // stride % count)
        first_index += count
    return jnp.concatenate(indices)


def has_wide_matrix(problem: FlatProblem) -> bool:
    """Whether some leaf has two long axes, as the weights of a network do."""
    return any(
        sum(length > _MAX_FIELD_COUNT for length in shape) > 1
        for shape in problem.leaf_shapes
    )


def _get_fields(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the number of blocks in a leaf, and the stride between them."""
    if len(shape) != 2 or not 1 < min(shape) <= _MAX_FIELD_COUNT:
        return 1, 1
    return min(shape), 1 if shape[1] <= shape[0] else shape[1]
