"""Converts between a tree of parameters and one real vector."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_adaptive._utils.real_view import from_real, is_complex, to_real
from optax_adaptive._utils.slicing import split_axis
from optax_adaptive._utils.types import PyTree, Shape


def flatten(tree: PyTree, dtype: DTypeLike) -> jax.Array:
    """Concatenates all leaves. The result is never empty, which Orbax cannot save."""
    parts = [to_real(leaf, dtype).ravel() for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate(parts) if any(p.size for p in parts) else jnp.zeros(1, dtype)


def get_flat_shapes(tree: PyTree) -> list[Shape]:
    """Returns the shapes of the segments of `flatten(tree)`."""
    shapes = [jnp.shape(x) + (2,) * is_complex(x) for x in jax.tree.leaves(tree)]
    return shapes if sum(map(math.prod, shapes)) else [*shapes, (1,)]


def split_flat(flat: jax.Array, shapes: Sequence[Shape]) -> Iterator[jax.Array]:
    """Splits the last axis of `flat` into arrays of the given shapes."""
    parts = split_axis(flat, [math.prod(shape) for shape in shapes], flat.ndim - 1)
    for part, shape in zip(parts, shapes, strict=True):
        yield part.reshape(flat.shape[:-1] + shape)


def unflatten(flat: jax.Array, like: PyTree) -> PyTree:
    """Inverts `flatten`, with the shapes and dtypes of `like`."""
    leaves, treedef = jax.tree.flatten(like)
    return treedef.unflatten(
        map(from_real, split_flat(flat, get_flat_shapes(like)), leaves)
    )


def broadcast_and_flatten(
    values: Sequence[PyTree], like: PyTree, dtype: DTypeLike
) -> jax.Array:
    """Flattens the result of `broadcast_to_leaves` to match `flatten(like)`."""
    reals = (jnp.asarray(value.real, dtype) for value in values)
    return flatten(list(map(jnp.broadcast_to, reals, get_flat_shapes(like))), dtype)


def compute_max_abs(array: jax.Array) -> jax.Array:
    """Returns the infinity norm, floored so that it is a valid divisor."""
    return jnp.maximum(jnp.max(jnp.abs(array)), jnp.finfo(array.dtype).tiny)


def normalize(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the unit vector and the 2-norm, without overflow or underflow."""
    max_abs = compute_max_abs(vector)
    # XLA would merge a division with an earlier one, and the product can underflow.
    scaled = vector * (1 / max_abs)
    norm = jnp.sqrt(jnp.dot(scaled, scaled, precision="highest"))
    return scaled / jnp.where(norm > 0, norm, 1), norm * max_abs
