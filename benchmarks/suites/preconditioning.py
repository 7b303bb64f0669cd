"""`estimate_scales` against the diagonal preconditioner of Qiao et al. (2019)."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.harness import compute_geometric_mean, format_table
from benchmarks.problems.datasets import load_image
from examples.registration import mean_error, random_warp, resample
from examples.registration.metrics import interpolate
from examples.registration.transforms import Affine

SIDE, MARGIN = 64, 6  # In pixels. Samples keep the margin from the edges.
TRANSFORM, AXES = Affine((SIDE, SIDE)), [jnp.arange(float(SIDE))] * 2
IMAGES = "camera", "moon", "brick", "gravel"
STEP_COUNT, WARP_COUNT = 200, 10


def compute_positions(x, axes=AXES):
    return TRANSFORM({"matrix": x[:4].reshape(2, 2), "shift": x[4:]}, axes)


def compute_qiao_scales(jacobian, grad, kappa=0.8):
    """Returns one over elastix's default preconditioner, up to a factor."""
    columns = jnp.abs(jacobian).sum(axis=1)
    displacements = columns * jnp.abs(grad)[None]
    differences = jnp.abs(columns[:, :, None] - columns[:, None])
    width = differences.min(
        2, where=differences > 0, initial=jnp.inf
    ) / differences.max(2)
    weights = (
        jnp.exp(-((differences / width[..., None]) ** 2) / 2) * (1 - jnp.eye(6))[None]
    )
    smoothed = jnp.einsum("ijl,il->ij", weights, displacements) / weights.sum(2)
    displacements = kappa * displacements + (1 - kappa) * jnp.where(
        jnp.isnan(smoothed), displacements, smoothed
    )
    return displacements.mean(0) + 2 * displacements.std(0)


@jax.jit
def register_images(fixed, moving, key):
    """Returns the positions found with no scales, with ours, and with Qiao's."""

    def compute_loss(x, key, count=16):
        i, j = jax.random.randint(key, (2, count), MARGIN, SIDE - MARGIN)
        points = compute_positions(x, [AXES[0][i], AXES[1][j]]).reshape(-1, 2)
        return jnp.mean((interpolate(moving, points) - fixed[i][:, j].ravel()) ** 2)

    def optimize(scales):
        tx = oa.adaptive_sgd(
            **oa.estimate_gain(
                compute_loss,
                start,
                key,
                max_step=1.0,
                positions_fn=compute_positions,
                scales=scales,
            )
        )

        def step(carry, key):
            update, state = tx.update(jax.grad(compute_loss)(carry[0], key), carry[1])
            return (optax.apply_updates(carry[0], update), state), None

        keys = jax.random.split(key, STEP_COUNT)
        return compute_positions(
            jax.lax.scan(step, (start, tx.init(start)), keys)[0][0]
        )

    start = jnp.array([1.0, 0, 0, 1, 0, 0])
    jacobian = jax.jacfwd(compute_positions)(start).reshape(-1, 2, 6)
    qiao_scales = compute_qiao_scales(jacobian, jax.grad(compute_loss)(start, key, 32))
    ours = oa.estimate_scales(compute_positions, start)
    return jax.vmap(optimize)(jnp.stack([jnp.ones(6), ours, qiao_scales]))


def run(quick: bool, output_directory: pathlib.Path) -> str:
    rows = []
    for name in IMAGES[: 1 if quick else None]:
        moving, errors = load_image(name, 8), []
        for seed in range(WARP_COUNT):
            truth = random_warp(moving.shape, "affine", seed)
            found = register_images(
                resample(moving, truth), moving, jax.random.key(seed)
            )
            errors.append([mean_error(np.asarray(x), truth) for x in found])
        rows.append([name, *map(compute_geometric_mean, np.transpose(errors))])
    return format_table(["Image", "No scales", "estimate_scales", "Qiao 2019"], rows)
