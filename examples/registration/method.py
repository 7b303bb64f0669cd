"""Registers two images, coarse to fine, with an automatically estimated gain."""

import functools
import math
import warnings
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import ndimage

import optax_adaptive as oa
from examples.registration.alignment import (
    get_coarse_axes,
    score_alignment,
    search_translation,
)
from examples.registration.metrics import (
    compute_mean_squares,
    compute_mutual_information,
    interpolate,
)
from examples.registration.transforms import (
    Affine,
    BSpline,
    Rigid,
    create_lattice_points,
)

METRICS = {
    "mean_squares": compute_mean_squares,
    "mutual_information": compute_mutual_information,
}
# These values were chosen on the images that the benchmark marks as tuned.
AFFINE_STEPS, AFFINE_SAMPLES = 80, {2: 1024, 3: 2048}
SPLINE_STEPS, MIN_SPLINE_SAMPLES, PARAMS_PER_SAMPLE = 144, 2048, 5
MOMENTUM = 0.9
GAIN_OFFSET = 100.0
GAIN_SAMPLES = 8
FINEST_LEVEL_FACTOR = 3
BLUR_SIGMA, BLUR_RADIUS = 0.9, 3
# The cost of each sample of `estimate_gain`.
GRADIENTS_PER_SAMPLE = 4
# Correct alignments score above MIN_SCORE, even across modalities. Local minima mostly
# score below it, but approach SEARCH_SCORE on periodic images.
MIN_SCORE, SEARCH_SCORE = 0.4, 0.9


class Registration(NamedTuple):
    """The result of `register`.

    `losses` and `gains` have one array per level run, coarsest first. `samples` counts
    the points evaluated, and `score` is that of `alignment.score_alignment`.
    """

    transform: Any
    params: Any
    losses: list[np.ndarray]
    gains: list[np.ndarray]
    samples: int
    score: float

    def positions(self):
        """Returns each fixed voxel's position in the moving image: (*shape, ndim)."""
        axes = [np.arange(n, dtype="f4") for n in self.transform.shape]
        return np.asarray(self.transform(self.params, axes))


def register(
    fixed,
    moving,
    transform="affine",
    metric="mean_squares",
    *,
    spacing=10.0,
    bending=0.01,
    levels=4,
    steps=None,
    samples=None,
    max_step=1.0,
    seed=0,
):
    """Finds the transform `T` for which `moving(T(x))` best matches `fixed(x)`.

    If the result scores low, or lower than the best translation of an exhaustive
    search, the registration runs again from that translation. A final score below
    `MIN_SCORE` issues a warning. A B-spline can overfit and score higher when wrong.

    Args:
        fixed: A 2-D or 3-D image.
        moving: An image with as many axes and the same voxel size.
        transform: "rigid", "affine" or "bspline".
        metric: "mean_squares" or "mutual_information".
        spacing: Voxels between the B-spline's control points at the finest level.
        bending: Weight of the B-spline's bending energy; intensities span [0, 1].
        levels: Levels of the pyramid, each twice as blurred as the one before.
        steps: Steps per level; the finest takes three times as many.
        samples: The approximate number of random points per step.
        max_step: The approximate maximum displacement per step, in voxels.
        seed: Seeds the sampling.

    Returns:
        A `Registration`.
    """
    fixed, moving = _normalize(fixed, moving, use_joint_range=metric == "mean_squares")
    shape, ndim = fixed.shape, fixed.ndim
    spline = functools.partial(BSpline.create, spacing=spacing)
    transforms = {"rigid": Rigid, "affine": Affine, "bspline": spline}
    if transform not in transforms or metric not in METRICS:
        raise ValueError(
            f"transform must be one of {list(transforms)} and metric one of "
            f"{list(METRICS)}, got {transform!r} and {metric!r}."
        )
    initial_warp = transforms[transform](shape)
    initial_params = initial_warp.identity()
    if transform == "bspline":
        # A spline has many parameters, and each sample affects only a few of them.
        steps = steps or SPLINE_STEPS
        samples = samples or max(
            MIN_SPLINE_SAMPLES, np.size(initial_params) // PARAMS_PER_SAMPLE
        )
    else:
        steps, samples = steps or AFFINE_STEPS, samples or AFFINE_SAMPLES[ndim]
    density = (samples / fixed.size) ** (1 / ndim)
    counts = tuple(max(2, round(n * density)) for n in shape)

    pyramids = list(
        zip(build_pyramid(fixed, levels), build_pyramid(moving, levels), strict=True)
    )
    losses, gains = [], []

    def run_pyramid(warp, params):
        """Runs all levels. Returns the transform, its parameters and their score."""
        for level, images in reversed(list(enumerate(pyramids))):
            warp, params = warp.refit_to_level(level, params)
            step_count = steps if level else FINEST_LEVEL_FACTOR * steps
            # With long steps, a coarse spline drifts in homogeneous regions.
            level_max_step = max_step / 2**level if transform == "bspline" else max_step
            params, history = _run_level(
                *images,
                warp,
                params,
                jax.random.key(seed * levels + level),
                2.0 ** max(level - 1, 0),
                step_count,
                bending,
                level_max_step,
                metric=METRICS[metric],
                counts=counts,
                history_size=FINEST_LEVEL_FACTOR * steps,
            )
            loss, gain = np.asarray(history)[:step_count].T
            losses.append(loss)
            gains.append(gain)
            if not np.isfinite(gain * loss).all():
                return warp, params, -math.inf
        positions = np.asarray(_apply_warp(warp, params, get_coarse_axes(shape)))
        return warp, params, score_alignment(fixed, moving, positions)

    warp, params, score = run_pyramid(initial_warp, initial_params)
    if score < SEARCH_SCORE:
        shift, shift_score = search_translation(fixed, moving)
        if score < max(MIN_SCORE, shift_score):
            retry = run_pyramid(
                initial_warp, initial_warp.translate(initial_params, shift)
            )
            warp, params, score = max((warp, params, score), retry, key=itemgetter(-1))
    if score == -math.inf:
        raise ValueError(
            "The loss became non-finite: the images are constant at a coarse level, or "
            f"no longer overlap. Decrease {levels=} or {max_step=}."
        )
    if score < MIN_SCORE:
        warnings.warn(
            f"The alignment probably failed: its score is {score:.2f}, below "
            f"{MIN_SCORE}. Correct any large rotation or scaling first.",
            RuntimeWarning,
            stacklevel=2,
        )
    batch_count = sum(
        len(loss) + GRADIENTS_PER_SAMPLE * GAIN_SAMPLES for loss in losses
    )
    return Registration(
        warp, params, losses, gains, batch_count * math.prod(counts), score
    )


@jax.jit
def _apply_warp(warp, params, axes):
    return warp(params, axes)


@functools.partial(jax.jit, static_argnames=("metric", "counts", "history_size"))
def _run_level(
    fixed,
    moving,
    warp,
    params,
    key,
    voxel_size,
    step_count,
    bending,
    max_step,
    *,
    metric,
    counts,
    history_size,
):
    def sample_lattice(jitter):
        """Stratified sampling: one coordinate in each of `counts` strata per axis."""
        parts = jnp.split(jitter, np.cumsum(counts)[:-1])
        return [
            (np.arange(len(part), dtype="f4") + part) * ((n - 1) / len(part))
            for n, part in zip(fixed.shape, parts, strict=True)
        ]

    def compute_loss(params, key):
        axes = sample_lattice(jax.random.uniform(key, (sum(counts),), "f4"))
        fixed_points = create_lattice_points(axes).reshape(-1, fixed.ndim)
        moving_points = warp(params, axes).reshape(-1, fixed.ndim)
        is_inside = (
            (moving_points >= 0) & (moving_points <= np.array([moving.shape]) - 1)
        ).all(axis=1)
        values = (
            interpolate(fixed, fixed_points / voxel_size),
            interpolate(moving, moving_points / voxel_size),
        )
        return metric(
            *values, is_inside / is_inside.sum()
        ) + bending * warp.compute_bending_energy(params)

    def compute_positions(params):
        return warp(params, sample_lattice(np.full(sum(counts), 0.5, "f4")))

    # Scales balance radians against voxels. A spline's parameters are all in voxels.
    scales = (
        1.0
        if isinstance(warp, BSpline)
        else oa.estimate_scales(compute_positions, params)
    )
    gain_key, key = jax.random.split(key)
    gain = oa.estimate_gain(
        compute_loss,
        params,
        gain_key,
        max_step=max_step * (1 - MOMENTUM),  # Momentum amplifies the steps.
        positions_fn=compute_positions,
        scales=scales,
        offset=0.0,  # Makes the gain that of the first step.
        noise_compensation=False,  # Averaging removes the noise.
        curvature_limit=1.0,
        num_samples=GAIN_SAMPLES,
    )["gain"]
    tx = oa.with_adaptive_gain(
        optax.chain(
            optax.stateless(lambda grads, _: jax.tree.map(jnp.divide, grads, scales)),
            optax.sgd(gain, MOMENTUM, nesterov=True),
        ),
        offset=GAIN_OFFSET,
    )

    def take_step(index, carry):
        params, state, average, history = carry
        value, grads = jax.value_and_grad(compute_loss)(
            params, jax.random.fold_in(key, index)
        )
        updates, state = tx.update(grads, state)
        params = optax.apply_updates(params, updates)
        # Tail averaging: the mean of the last half of the iterates is less noisy.
        weight = 1 / jnp.maximum(index + 1 - step_count // 2, 1).astype("f4")
        average = optax.incremental_update(params, average, weight)
        record = jnp.array([value, gain * oa.diagnostics(state).gain])
        return params, state, average, history.at[index].set(record)

    carry = params, tx.init(params), params, jnp.zeros((history_size, 2))
    return jax.lax.fori_loop(0, step_count, take_step, carry)[2:]


def build_pyramid(image, levels):
    """Yields `image` with increasing blur, downsampled by 2 from the third level on.

    Padding restores the shape, so that all levels share one compiled program.
    """
    blurred = image
    yield image
    for _ in range(levels - 1):
        blurred = ndimage.gaussian_filter(
            blurred, BLUR_SIGMA, mode="nearest", radius=BLUR_RADIUS
        )
        padding = [(0, n - m) for n, m in zip(image.shape, blurred.shape, strict=True)]
        yield np.pad(blurred, padding, mode="edge")
        blurred = blurred[(slice(None, None, 2),) * image.ndim]


def _normalize(fixed, moving, use_joint_range):
    """Checks both images and maps them to [0, 1], jointly or separately."""
    images = [np.asarray(image, "f4") for image in (fixed, moving)]
    shapes = [image.shape for image in images]
    if {len(shape) for shape in shapes} not in ({2}, {3}) or np.min(shapes) < 4:
        raise ValueError(
            f"Pass two 2-D or two 3-D images, 4 or more voxels wide, got {shapes}. "
            "Convert colour to grey first."
        )
    ranges = np.array([(image.min(), image.max()) for image in images])
    if not (np.isfinite(ranges).all() and np.diff(ranges).all()):
        raise ValueError(f"Images must be finite and not constant, got {ranges=}.")
    if use_joint_range:
        ranges[:] = ranges.min(), ranges.max()
    return [
        (image - low) / (high - low)
        for image, (low, high) in zip(images, ranges, strict=True)
    ]
