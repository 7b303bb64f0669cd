"""Partitions leaves into blocks, and stacks the blocks of equally shaped leaves.

Arithmetic on the stacks compiles once per distinct shape instead of once per leaf.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._utils.flatten import split_flat
from optax_adaptive._utils.slicing import unstack_array
from optax_adaptive._utils.types import Shape

# A tree of up to this many parameters is one block with a full rotation matrix.
MAX_FULL_MATRIX_SIZE = 256
# Limits the entries of a rotation per parameter that it serves, and so the state.
_MAX_FACTOR_ENTRIES_PER_PARAMETER = 256
# A matrix block is at most this elongated, unless it is short enough to be cheap.
_MAX_BLOCK_ASPECT_RATIO, _CHEAP_AXIS_SIZE = 4, 64
# A long axis with this aspect ratio indexes a vocabulary. Neighbouring rows are then
# unrelated, so blocks of them have no correlation worth a rotation.
_VOCABULARY_ASPECT_RATIO = 16
# An axis with no divisor this close to the size limit would give inefficient blocks.
_MAX_BLOCK_SHRINKAGE = 16


class Partition(NamedTuple):
    """How one shape is split into equal blocks.

    Attributes:
        grid: The number of blocks along each axis of the reshaped leaf.
        block_shape: The shape of one block.
        is_rotated: For each axis of a block, whether it has a Kronecker factor.
    """

    grid: Shape
    block_shape: Shape
    is_rotated: tuple[bool, ...]


def partition_as_tensor(shape: Shape, max_axis_size: int) -> Partition:
    """Returns a single block with a factor for each axis that is short enough."""
    max_entry_count = _MAX_FACTOR_ENTRIES_PER_PARAMETER * math.prod(shape)
    is_rotated = (1 < n <= max_axis_size and n * n <= max_entry_count for n in shape)
    return Partition((1,) * len(shape), shape, tuple(is_rotated))


def partition_as_matrix(shape: Shape, max_axis_size: int) -> Partition:
    """Splits the most nearly square matrix view of `shape`. Vectors get no factor."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape))]
    rows, columns = max(reversed(splits), key=min, default=(1, 1))
    if min(rows, columns) <= 1:
        return Partition((1,), (rows * columns,), (False,))

    def choose_block_size(size: int, other_size: int) -> int | None:
        if size in shape and size > max(
            max_axis_size, _VOCABULARY_ASPECT_RATIO * other_size
        ):
            return None
        limit = max(_CHEAP_AXIS_SIZE, _MAX_BLOCK_ASPECT_RATIO * other_size)
        limit = min(limit, max_axis_size, size)
        divisor = next(n for n in range(limit, 0, -1) if size % n == 0)
        return divisor if divisor > max(1, limit / _MAX_BLOCK_SHRINKAGE) else None

    height, width = choose_block_size(rows, columns), choose_block_size(columns, rows)
    block_shape = height or rows, width or columns
    grid = rows // block_shape[0], columns // block_shape[1]
    return Partition(grid, block_shape, (height is not None, width is not None))


class BlockLayout:
    """Converts between leaves and stacks, whose first axis indexes blocks.

    Attributes:
        shapes: The shape of each leaf.
        groups: For each stack, the indices of its leaves.
        partitions: For each stack, the partition of its leaves.
    """

    def __init__(
        self, shapes: Sequence[Shape], partition_fn: Callable[[Shape], Partition]
    ):
        indices_by_shape = defaultdict(list)
        for index, shape in enumerate(shapes):
            indices_by_shape[shape].append(index)
        self.shapes = shapes
        self.groups = list(indices_by_shape.values())
        self.partitions = list(map(partition_fn, indices_by_shape))

    def get_stack_shapes(self) -> list[Shape]:
        return [
            (len(group) * math.prod(partition.grid), *partition.block_shape)
            for group, partition in zip(self.groups, self.partitions, strict=True)
        ]

    def stack(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        stacks = []
        for group, (grid, block_shape, _), stack_shape in zip(
            self.groups, self.partitions, self.get_stack_shapes(), strict=True
        ):
            rank = len(grid)
            interleaved = (
                n for pair in zip(grid, block_shape, strict=True) for n in pair
            )
            parts = [leaves[index] for index in group]
            stack = jnp.concatenate(parts) if parts[0].ndim else jnp.stack(parts)
            stack = stack.reshape(len(group), *interleaved)
            order = 0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2)
            stacks.append(stack.transpose(order).reshape(stack_shape))
        return stacks

    def unstack(self, stacks: Sequence[jax.Array]) -> list[jax.Array]:
        leaves = {}
        for group, (grid, block_shape, _), stack in zip(
            self.groups, self.partitions, stacks, strict=True
        ):
            rank, shape = len(grid), self.shapes[group[0]]
            order = (axis + i for axis in range(1, rank + 1) for i in (0, rank))
            stack = stack.reshape(len(group), *grid, *block_shape).transpose(0, *order)
            parts = unstack_array(stack.reshape(len(group), *shape))
            leaves.update(zip(group, parts, strict=True))
        return [leaves[index] for index in range(len(self.shapes))]

    def stack_vector(self, vector: jax.Array) -> list[jax.Array]:
        """`stack` for the concatenation of the raveled leaves."""
        return self.stack(list(split_flat(vector, self.shapes)))

    def unstack_vector(self, stacks: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate([leaf.ravel() for leaf in self.unstack(stacks)])


def build_tensor_layout(shapes: Sequence[Shape], max_axis_size: int) -> BlockLayout:
    """One block per leaf, or one for the whole of a small tree; use `stack_vector`."""
    size = sum(map(math.prod, shapes))
    if size <= min(MAX_FULL_MATRIX_SIZE, max_axis_size):
        shapes = [(size,)]
    return BlockLayout(shapes, lambda shape: partition_as_tensor(shape, max_axis_size))


def build_matrix_layout(shapes: Sequence[Shape], max_axis_size: int) -> BlockLayout:
    return BlockLayout(shapes, lambda shape: partition_as_matrix(shape, max_axis_size))
