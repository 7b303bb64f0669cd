"""Data sets that load offline, and seeded noise."""

import numpy as np
import skimage
from sklearn import datasets

MAX_DIGIT_INTENSITY = 16


def load_dataset(name, standardize=True):
    """Returns the features and targets of one of scikit-learn's data sets."""
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    if standardize:
        x = x / MAX_DIGIT_INTENSITY if name == "digits" else (x - x.mean(0)) / x.std(0)
    return x, y


def load_image(name, downscale_factor):
    """Returns one of scikit-image's grayscale images, with intensities in [0, 1]."""
    image = skimage.util.img_as_float(getattr(skimage.data, name)())
    return skimage.transform.downscale_local_mean(image, downscale_factor)


def draw_normal(*shape):
    """Returns standard normal noise, seeded by its shape."""
    return np.random.default_rng(shape).standard_normal(shape)
