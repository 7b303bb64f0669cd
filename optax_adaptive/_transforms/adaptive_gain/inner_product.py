"""The inner product of the gradient and the last direction, over the full float range.

The direction is multiplied by a power of two, the scale, so that the products neither
overflow nor underflow. That is exact, so every adequate scale gives the same time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_adaptive._utils.batching import apply_if
from optax_adaptive._utils.broadcast import cast_setting
from optax_adaptive._utils.real_view import to_real
from optax_adaptive._utils.types import PyTree

type ReduceFn = Callable[[PyTree], jax.Array]

# For a smaller leaf, a temporary costs less than the compile time needed to avoid it.
LARGE_LEAF_SIZE = 2**14
# For a smaller tree, computing the norm at every step costs less than a conditional.
_LARGE_TREE_SIZE = 2**19
# The 1-norm of the rescaled direction. It is large enough that products with gradients
# of 1e-30 stay normal in float32, and small enough that those with 1e30 stay finite.
_TARGET_NORM = 2.0**14
# Limits the scale to this power of the largest float, so that it and its reciprocal
# are normal numbers with a margin of about _TARGET_NORM.
_MAX_SCALE_EXPONENT = 0.875


def compute_scaled_product(
    grads: PyTree,
    last_direction: PyTree,
    direction: PyTree,
    scale: jax.Array,
    reduce_fn: ReduceFn,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `-<grads, last_direction> * s`, the `s` used, and the next `scale`.

    A `scale` of 0 means that there is no last direction, and gives a product of 0.
    """
    product = _sum_products(grads, last_direction, scale, reduce_fn)
    limit = _get_max_float(last_direction)
    if sum(leaf.size for leaf in jax.tree.leaves(direction)) < _LARGE_TREE_SIZE:
        return product, scale, _compute_scale(direction, limit, scale.dtype, reduce_fn)

    # The norm would be one more pass over memory, so keep the scale until it fails.
    def rescale(_: object) -> tuple[jax.Array, jax.Array]:
        new_scale = _compute_scale(last_direction, limit, scale.dtype, reduce_fn)
        return _sum_products(grads, last_direction, new_scale, reduce_fn), new_scale

    is_in_range = (abs(product) > limit**-0.5) & (abs(product) < limit**0.5)
    product, scale = apply_if((scale != 0) & ~is_in_range, rescale, (product, scale))
    return product, scale, jnp.where(scale > 0, scale, 1)


def _sum_products(
    grads: PyTree, direction: PyTree, scale: jax.Array, reduce_fn: ReduceFn
) -> jax.Array:
    leaves, treedef = jax.tree.flatten(direction)
    sums = []
    for index, (grad, leaf) in enumerate(
        zip(jax.tree.leaves(grads), leaves, strict=True)
    ):
        factor = scale.astype(leaf.dtype)
        if leaf.size >= LARGE_LEAF_SIZE:
            # An identity that differs between leaves. If they shared one broadcast of
            # the scale, XLA on a CPU would write it to memory.
            factor = jnp.maximum(factor, -1.0 - index)
        # The negation stands between the factors so that XLA cannot move the scale out
        # of the sum, which then overflows. It does so on a CPU in JAX 0.11.1.
        sums.append(jnp.sum(to_real(grad, leaf.dtype) * -(leaf * factor)))
    return cast_setting(reduce_fn(treedef.unflatten(sums)), scale.dtype)


def _compute_scale(
    direction: PyTree, max_float: float, dtype: DTypeLike, reduce_fn: ReduceFn
) -> jax.Array:
    """Returns the power of two that takes the 1-norm to about `_TARGET_NORM`."""
    norms = jax.tree.map(lambda leaf: jnp.sum(jnp.abs(leaf)), direction)
    norm = jax.lax.stop_gradient(cast_setting(reduce_fn(norms), dtype))
    limit = max_float**_MAX_SCALE_EXPONENT
    scale = jnp.clip(_TARGET_NORM / norm, 1 / limit, limit)
    return jax.lax.reduce_precision(scale, jnp.finfo(dtype).nexp, 0)


def _get_max_float(tree: PyTree) -> float:
    """Returns the largest number that every leaf can represent."""
    maxima = (float(jnp.finfo(leaf.dtype).max) for leaf in jax.tree.leaves(tree))
    return min(maxima, default=1.0)
