"""Photographs and brain templates under known warps."""

import itertools
from typing import NamedTuple

import numpy as np
import skimage

from examples.registration import random_warp, resample

TRANSFORMS = ("rigid", "affine", "bspline")
METRICS = ("mean_squares", "mutual_information")
PHOTOGRAPH_SHAPE = (256, 256)
BRAIN_THRESHOLD = 0.1  # The intensity below which a voxel is background.
BENDING_WEIGHT = 0.01
# The example's settings were chosen on these images or on one of their pair, and on
# scikit-image's coins and chelsea.
TUNING_IMAGES = ("camera", "MNI T1", "MNI grey matter to T1")
# Each photograph's noise, and the random values per axis of its smooth warp.
PHOTOGRAPHS = {
    "camera": (0.0, 6),
    "astronaut": (0.0, 6),
    "coffee": (0.01, 6),
    "immunohistochemistry": (0.0, 12),
    "rocket": (0.01, 8),
}


class Case(NamedTuple):
    name: str
    transform: str
    metric: str
    fixed: np.ndarray
    moving: np.ndarray
    truth: np.ndarray
    mask: np.ndarray

    @property
    def spacing(self) -> int:
        """elastix's default of 10 mm, for pixels of 1 mm and voxels of 2 mm."""
        return 10 if self.fixed.ndim == 2 else 5


def build_case(
    name, transform, metric, moving, other_contrast=None, noise=0.0, knot_count=6
) -> Case:
    """Warps `moving`, or an `other_contrast` that is aligned with it."""
    rng = np.random.default_rng(list((name + transform + metric).encode()))
    truth = random_warp(moving.shape, transform, rng, bumps=knot_count)
    fixed = resample(moving if other_contrast is None else other_contrast, truth)
    if other_contrast is None and metric == "mutual_information":
        # A non-monotonic intensity map simulates another modality.
        fixed = (1 + np.cos(4.5 * fixed)) / 2
    # A brain is scored without its background.
    mask = True if moving.ndim == 2 else resample(moving, truth) > BRAIN_THRESHOLD
    fixed, moving = (
        np.ascontiguousarray((x + rng.normal(0, noise, x.shape)).clip(0, 1), "f4")
        for x in (fixed, moving)
    )
    return Case(name, transform, metric, fixed, moving, truth, mask)


def load_photograph(name: str) -> np.ndarray:
    image = getattr(skimage.data, name)()
    image = skimage.color.rgb2gray(image) if image.ndim == 3 else image
    side = min(image.shape)
    image = skimage.transform.resize(image[:side, :side], PHOTOGRAPH_SHAPE)
    return skimage.exposure.rescale_intensity(image, out_range=(0, 1))


def generate_cases():
    for metric, transform, name in itertools.product(METRICS, TRANSFORMS, PHOTOGRAPHS):
        yield build_case(
            name, transform, metric, load_photograph(name), None, *PHOTOGRAPHS[name]
        )
    from nilearn import datasets

    t1 = datasets.load_mni152_template(resolution=2).get_fdata()
    grey = datasets.load_mni152_gm_template(resolution=2).get_fdata()
    for transform in TRANSFORMS:
        yield build_case("MNI T1", transform, "mean_squares", t1)
    for transform in TRANSFORMS:
        yield build_case(
            "MNI grey matter to T1", transform, "mutual_information", t1, grey
        )
