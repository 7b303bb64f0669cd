"""Reductions that are correct inside `shard_map`."""

from collections import defaultdict

import jax
import jax.numpy as jnp

from optax_adaptive._utils.types import PyTree


def sum_over_devices(partial_sums: PyTree) -> jax.Array:
    """Sums one value per leaf, counting replicated leaves once in `shard_map`."""
    groups = defaultdict(list)
    for partial_sum in jax.tree.leaves(partial_sums):
        axes = jax.typeof(partial_sum).manual_axis_type.varying
        groups[tuple(sorted(axes))].append(partial_sum)
    return jnp.asarray(
        sum(jax.lax.psum(sum(group), axes) for axes, group in groups.items())
    )
