"""Matrix-free access to the Jacobian of `positions_fn`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._utils.flatten import flatten, unflatten
from optax_adaptive._utils.real_view import get_compute_dtype, to_real
from optax_adaptive._utils.types import PyTree
from optax_adaptive._utils.validation import check_params

type PositionsFn = Callable[[PyTree], jax.Array]
type LinearMap = Callable[[jax.Array], jax.Array]


def flatten_params(params: PyTree) -> jax.Array:
    """Validates the parameters, and returns them as one vector of at least float32."""
    check_params(params)
    leaves = jax.tree.leaves(params)
    if not any(map(np.size, leaves)):
        raise ValueError("params is empty, so there is nothing to estimate.")
    return flatten(params, get_compute_dtype(*leaves))


def linearize_positions(
    positions_fn: PositionsFn, params: PyTree
) -> tuple[jax.Array, LinearMap]:
    """Returns the points, one per row, and their Jacobian-vector product."""

    def compute_points(vector: jax.Array) -> jax.Array:
        points = positions_fn(unflatten(vector, params))
        if not isinstance(points, jax.Array) or not points.size:
            raise ValueError(
                "positions_fn must return one non-empty JAX array with coordinates on "
                f"its last axis, got {jax.tree.map(np.shape, points)}."
            )
        point_count = points.size // (points.shape[-1] if points.ndim > 1 else 1)
        return to_real(points, vector.dtype).reshape(point_count, -1)

    return jax.linearize(compute_points, flatten_params(params))


def sum_over_probes[Sum](
    fn: Callable[[jax.Array], Sum], like: jax.Array, key: jax.Array, num_probes: int
) -> Sum:
    """Sums a quadratic `fn` over the unit vectors of the space of `like`.

    The sum is exact when there are at most `num_probes` of them. Otherwise it is
    Hutchinson's unbiased estimate, the mean over `num_probes` Rademacher vectors.
    """
    is_exact = like.size <= num_probes

    def add_probe(index: jax.Array, total: Sum) -> Sum:
        if is_exact:
            probe = jax.nn.one_hot(index, like.size, dtype=like.dtype)
        else:
            subkey = jax.random.fold_in(key, index)
            probe = jax.random.rademacher(subkey, (like.size,), like.dtype)
        return jax.tree.map(jnp.add, total, fn(probe.reshape(like.shape)))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, like))
    total = jax.lax.fori_loop(0, min(like.size, num_probes), add_probe, zeros)
    return total if is_exact else jax.tree.map(lambda x: x / num_probes, total)
