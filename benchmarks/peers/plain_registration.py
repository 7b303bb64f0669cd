"""Registration by `adaptive_sgd(**estimate_gain(...))` alone, at its defaults.

The pyramid, transforms, metrics, samples and step counts are those of the registration
example. Its momentum, averaging, gain settings and restart are left out.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_adaptive as oa
from examples.registration.method import (
    GAIN_SAMPLES,
    GRADIENTS_PER_SAMPLE,
    METRICS,
    Registration,
    build_pyramid,
)
from examples.registration.metrics import interpolate
from examples.registration.transforms import BSpline, create_lattice_points

LEVEL_COUNT = 4
MAX_STEP = 1.0  # In voxels.


@functools.partial(jax.jit, static_argnames=("metric", "counts"))
def optimize_level(images, warp, params, level, step_count, bending, metric, counts):
    shape = np.array(images[0].shape)
    voxel_size = 2.0 ** jnp.maximum(level - 1, 0)
    is_spline = isinstance(warp, BSpline)

    def get_axes(offsets):
        strata = zip(counts, offsets, shape, strict=True)
        return [(jnp.arange(n) + x) * (size - 1) / n for n, x, size in strata]

    def compute_loss(params, key):
        offsets = jax.random.uniform(key, (sum(counts),))
        axes = get_axes(jnp.split(offsets, np.cumsum(counts)[:-1]))
        points = create_lattice_points(axes), warp(params, axes)
        points = [x.reshape(-1, len(shape)) for x in points]
        is_inside = ((points[1] >= 0) & (points[1] <= shape[None] - 1)).all(axis=1)
        values = map(interpolate, images, [x / voxel_size for x in points])
        penalty = bending * warp.compute_bending_energy(params)
        return metric(*values, is_inside / is_inside.sum()) + penalty

    def compute_positions(params):
        return warp(params, get_axes([0.5] * len(shape)))

    gain_key, key = jax.random.split(jax.random.key(level))
    settings = oa.estimate_gain(
        compute_loss,
        params,
        gain_key,
        max_step=MAX_STEP / 2**level if is_spline else MAX_STEP,
        positions_fn=compute_positions,
        scales=1.0 if is_spline else oa.estimate_scales(compute_positions, params),
    )
    tx = oa.adaptive_sgd(**settings)

    def step(index, carry):
        params, state = carry
        grads = jax.grad(compute_loss)(params, jax.random.fold_in(key, index))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, step_count, step, (params, tx.init(params)))[0]


def register_like(example: Registration, warp, images, metric, bending) -> Registration:
    """Registers `images`, in [0, 1], from the identity with the budget of `example`."""
    step_counts = [len(losses) for losses in example.losses]
    estimation_count = GRADIENTS_PER_SAMPLE * GAIN_SAMPLES * len(step_counts)
    sample_count = example.samples / (sum(step_counts) + estimation_count)
    density = (sample_count / images[0].size) ** (1 / images[0].ndim)
    counts = tuple(round(size * density) for size in images[0].shape)
    pyramids = (build_pyramid(image, LEVEL_COUNT) for image in images)
    levels, params = list(enumerate(zip(*pyramids, strict=True))), warp.identity()
    for (level, pair), step_count in zip(levels[::-1], step_counts, strict=False):
        warp, params = warp.refit_to_level(level, params)
        params = optimize_level(
            pair, warp, params, level, step_count, bending, METRICS[metric], counts
        )
    return example._replace(transform=warp, params=jax.block_until_ready(params))
