"""Image pairs with a known ground-truth warp, for evaluating registration."""

import numpy as np
from scipy import linalg, ndimage


def voxels(shape):
    """Returns the coordinates of every voxel, with shape (*shape, ndim)."""
    return np.stack(np.indices(shape, "f4"), axis=-1)


def resample(image, positions):
    """Interpolates `image` at `positions` with a cubic spline."""
    return ndimage.map_coordinates(image, np.moveaxis(positions, -1, 0), mode="nearest")


def random_warp(shape, transform, seed=0, *, bumps=6):
    """Returns the position of each voxel under a random warp of the given type.

    A rigid warp rotates by 0.1 radians and shifts by 3% of the width, and an affine one
    also stretches by about 3%. A "bspline" warp is a smooth field with `bumps` random
    values per axis, of mean length 3 voxels in 2-D and 2 in 3-D.
    """
    rng, ndim = np.random.default_rng(seed), len(shape)
    if transform == "bspline":
        coarse = rng.normal(size=(ndim, *[bumps] * ndim))
        zoom = np.divide(shape, bumps)
        field = np.stack([ndimage.zoom(c, zoom, mode="nearest") for c in coarse], -1)
        length = 3 if ndim == 2 else 2
        return voxels(shape) + field * length / np.linalg.norm(field, axis=-1).mean()
    generator = rng.normal(size=(ndim, ndim))
    matrix = linalg.expm(
        0.1 * (generator - generator.T) / np.linalg.norm(generator - generator.T, 2)
    )
    if transform == "affine":
        matrix @= np.eye(ndim) + 0.03 * rng.normal(size=(ndim, ndim))
    shift = rng.normal(size=ndim)
    shift *= 0.03 * np.mean(shape) / np.linalg.norm(shift)
    centre = (np.array(shape) - 1) / 2
    return (voxels(shape) - centre) @ matrix.T + centre + shift


def mean_error(positions, truth, mask=True):
    """Returns the mean distance to `truth`, over voxels that it maps into the image."""
    inside = ((truth >= 0) & (truth <= np.array(truth.shape[:-1]) - 1)).all(axis=-1)
    return float(np.linalg.norm(positions - truth, axis=-1)[inside & mask].mean())
