"""Scores an alignment, and searches for a translation when the optimizer has failed.

Both compare edge orientations (normalized gradient fields, Haber and Modersitzki 2006),
so they assume no relation between the intensities of the two images.
"""

import itertools
import math

import numpy as np
from scipy import ndimage, signal

# Images are downsampled to about this many voxels, which keeps the cost negligible.
COARSE_VOXEL_COUNT = {2: 64**2, 3: 24**3}
# A translation must leave this fraction of the image overlapping to be considered.
MIN_OVERLAP = 0.25


def get_stride(shape):
    ratio = math.prod(shape) / COARSE_VOXEL_COUNT[len(shape)]
    return max(1, min(round(ratio ** (1 / len(shape))), min(shape) // 4))


def get_coarse_axes(shape):
    """Returns the coordinates of the voxel centres of `downsample`, per axis."""
    stride = get_stride(shape)
    return [
        np.arange(n // stride, dtype="f4") * stride + (stride - 1) / 2 for n in shape
    ]


def downsample(image, stride):
    """Averages blocks of voxels, one axis at a time."""
    for axis in range(image.ndim):
        size = image.shape[axis]
        stop, lines = size - size % stride, image.swapaxes(0, axis)
        image = (
            sum(lines[i:stop:stride] for i in range(stride)).swapaxes(0, axis) / stride
        )
    return image


def compute_orientations(image):
    """Returns the traceless outer product of the normalized gradient, as channels."""
    grads = np.array(np.gradient(image))
    squared_norm = np.sum(grads**2, axis=0)
    # Gradients below the mean are mostly noise, so they get less weight.
    denominator = squared_norm + squared_norm.mean() + np.finfo("f4").tiny
    pairs = itertools.product(range(image.ndim), repeat=2)
    channels = [
        grads[i] * grads[j] - (i == j) * squared_norm / image.ndim for i, j in pairs
    ]
    return np.array(channels) / denominator[None]


def score_alignment(fixed, moving, positions):
    """Returns the correlation of edge orientations: 1 if aligned, 0 if unrelated.

    `positions` holds the point of `moving` for each voxel of the downsampled `fixed`.
    """
    stride = get_stride(fixed.shape)
    coarse_moving = downsample(moving, stride)
    is_inside = ((positions >= 0) & (positions <= np.array(moving.shape) - 1)).all(-1)
    if is_inside.mean() < MIN_OVERLAP * min(1, moving.size / fixed.size):
        return 0.0
    coordinates = (np.moveaxis(positions, -1, 0) - (stride - 1) / 2) / stride
    warped = ndimage.map_coordinates(
        coarse_moving, coordinates, order=1, mode="nearest"
    )
    a, b = (
        compute_orientations(x)[:, is_inside]
        for x in (downsample(fixed, stride), warped)
    )
    a, b = (x - x.mean(axis=1, keepdims=True) for x in (a, b))
    return float(np.sum(a * b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def search_translation(fixed, moving):
    """Returns the best translation, by exhaustive search with FFTs, and its score."""
    stride = min(get_stride(fixed.shape), get_stride(moving.shape))
    a, b = (compute_orientations(downsample(x, stride)) for x in (fixed, moving))
    spatial_axes = tuple(range(1, a.ndim))
    a, b = (x - x.mean(axis=spatial_axes, keepdims=True) for x in (a, b))
    a_mask, b_mask = np.ones(a.shape[1:]), np.ones(b.shape[1:])
    products = sum(map(signal.correlate, b, a))
    energies = signal.correlate(b_mask, np.sum(a**2, axis=0)) * signal.correlate(
        np.sum(b**2, axis=0), a_mask
    )
    overlap = signal.correlate(b_mask, a_mask) / min(a_mask.size, b_mask.size)
    # The factor sqrt(overlap) equalizes the variance of chance correlations.
    scores = products * np.sqrt(overlap.clip(0) / energies.clip(np.finfo("f4").eps))
    best = np.argmax(np.where(overlap >= MIN_OVERLAP, scores, -np.inf))
    lag = np.array(np.unravel_index(best, scores.shape)) - np.array(a_mask.shape) + 1
    shift = np.float32(lag * stride)
    axes = [x + dx for x, dx in zip(get_coarse_axes(fixed.shape), shift, strict=True)]
    positions = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return shift, score_alignment(fixed, moving, positions)
