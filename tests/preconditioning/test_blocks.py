import math

import jax
import numpy as np
import pytest

from optax_adaptive._preconditioning import blocks


@pytest.mark.parametrize(
    ("shape", "grid", "block_shape", "is_rotated"),
    [
        ((), (1,), (1,), (False,)),
        ((0, 3), (1,), (0,), (False,)),
        ((1, 700, 1), (1,), (700,), (False,)),
        ((3, 3, 16, 64), (1, 1), (144, 64), (True, True)),
        ((256, 4, 64), (1, 1), (256, 256), (True, True)),
        ((768, 3072), (2, 6), (384, 512), (True, True)),
        ((24, 256, 256), (12, 1), (512, 256), (True, True)),
        ((50_000, 64), (1, 1), (50_000, 64), (False, True)),
        ((1009, 128), (1, 1), (1009, 128), (False, True)),
    ],
)
def test_matrix_partition(shape, grid, block_shape, is_rotated):
    assert blocks.partition_as_matrix(shape, 512) == (grid, block_shape, is_rotated)


def test_stacks_hold_submatrices_and_unstack_inverts_them():
    shapes = [(4, 6), (), (3,), (4, 6), (2, 2, 6), (0, 2)]
    leaves = [
        100 * index + np.arange(math.prod(shape)).reshape(shape)
        for index, shape in enumerate(shapes)
    ]
    layout = blocks.build_matrix_layout(shapes, 3)
    stacks = jax.jit(layout.stack)(leaves)
    assert [stack.shape for stack in stacks] == layout.get_stack_shapes()
    np.testing.assert_array_equal(stacks[0][6], leaves[3][2:, :3])
    for actual, expected in zip(jax.jit(layout.unstack)(stacks), leaves, strict=True):
        np.testing.assert_array_equal(actual, expected.astype("int32"), strict=True)
