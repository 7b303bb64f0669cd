"""Image interpolation and the two similarity metrics, for intensities in [0, 1]."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from examples.registration.transforms import evaluate_cubic_bspline


def interpolate(image, points):
    """Interpolates `image` linearly at `points`, one per row, with a single gather."""
    strides = [math.prod(image.shape[axis + 1 :]) for axis in range(image.ndim)]
    index, fractions = 0, []
    for x, n, stride in zip(points.T, image.shape, strides, strict=True):
        cell = x.astype(int).clip(0, n - 2)
        index += cell * stride
        fractions.append(x - cell)
    corners = np.array(list(itertools.product((0, 1), repeat=image.ndim))) @ strides
    values = image.ravel().take(corners[:, None] + index[None], mode="clip")
    for fraction in fractions:
        low, high = jnp.split(values, 2)
        values = low + fraction[None] * (high - low)
    return values[0]


def compute_mean_squares(fixed, moving, weights):
    """Returns the mean squared difference, for images of the same modality."""
    return jnp.sum(weights * (fixed - moving) ** 2)


def compute_mutual_information(fixed, moving, weights, bins=32):
    """Returns the negative mutual information, for images of any modalities.

    The joint histogram has a box window for the fixed image and a cubic one for the
    moving image, after Mattes et al. (2003).
    """
    row = (fixed * bins).astype(int).clip(0, bins - 1)
    column = moving.clip(0, 1) * (bins - 3)
    first = column.astype(int).clip(0, bins - 4)
    windows = evaluate_cubic_bspline(
        (column - first)[:, None] + np.array([[1, 0, -1, -2]], "f4")
    )
    # Adding one row of four per sample is twice as fast as adding four numbers.
    counts = jnp.zeros((bins * bins, 4), windows.dtype)
    counts = counts.at[row * bins + first].add(weights[:, None] * windows, mode="clip")
    joint = sum(jnp.roll(counts[:, k], k) for k in range(4)).reshape(bins, bins)

    def compute_entropy(p):
        return -jnp.sum(p * jnp.log(jnp.where(p > 0, p, 1)))

    return (
        compute_entropy(joint)
        - compute_entropy(joint.sum(0))
        - compute_entropy(joint.sum(1))
    )
