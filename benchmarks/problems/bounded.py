"""Problems of 1,000 to 100,000 parameters, many of whose bounds are active."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import skimage
from scipy.spatial.distance import cdist

from benchmarks.problems.datasets import draw_normal, load_dataset, load_image
from benchmarks.problems.models import blur_image, compute_roughness


class BoundedProblem(NamedTuple):
    loss: Callable
    start: np.ndarray
    lower: np.ndarray | float
    upper: np.ndarray | float


def build_support_vector_dual(size=1000):
    """The dual of a support vector machine with a Gaussian kernel and no intercept."""
    x, digits = (column[:size] for column in load_dataset("digits"))
    signs = np.where(digits % 2, 1.0, -1.0)
    matrix = jnp.asarray(np.outer(signs, signs) * np.exp(-(cdist(x, x) ** 2) / 10))
    return BoundedProblem(
        lambda a: a @ (matrix @ a) / 2 - a.sum(), np.zeros(size), 0.0, 1.0
    )


def build_nonnegative_factorization(rank=4):
    faces = skimage.data.lfw_subset()[:100].reshape(100, -1)

    def compute_loss(factors):
        left, right = jnp.split(factors, [len(faces)])
        # The penalty fixes the scale that the two factors could otherwise trade.
        return jnp.sum((left @ right.T - faces) ** 2) + 0.1 * jnp.sum(factors**2)

    start = 0.3 * np.abs(draw_normal(sum(faces.shape), rank))
    return BoundedProblem(compute_loss, start, 0.0, np.inf)


def build_torsion(side=100, twist=5.0):
    """The elastic-plastic torsion of a square bar, from MINPACK-2."""
    spacing = 1 / (side + 1)
    steps = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1))
    distance = spacing * np.minimum.outer(steps, steps)

    def compute_loss(u):
        return compute_roughness(jnp.pad(u, 1)) / 2 - twist * spacing**2 * u.sum()

    return BoundedProblem(compute_loss, np.zeros((side, side)), -distance, distance)


def build_photon_deconvolution(side=180):
    """Deblurs photon counts of a sparse sky, by Poisson likelihood."""
    sky = skimage.color.rgb2gray(skimage.data.hubble_deep_field())[:side, :side]
    background = 5.0
    rates = blur_image(500 * np.maximum(sky - 0.1, 0)) + background
    counts = np.random.default_rng(0).poisson(rates).astype(float)

    def compute_loss(u):
        expected = blur_image(u) + background
        negative_log_likelihood = jnp.sum(expected - counts * jnp.log(expected))
        return negative_log_likelihood + 1e-4 * compute_roughness(u)

    return BoundedProblem(compute_loss, np.ones_like(sky), 0.0, np.inf)


def build_silhouette_deblurring():
    image = load_image("horse", 1)[:316, 40:356]
    observed = blur_image(image) + 0.02 * draw_normal(312, 312)

    def compute_loss(u):
        return jnp.sum((blur_image(u) - observed) ** 2) + 0.003 * compute_roughness(u)

    return BoundedProblem(compute_loss, np.full_like(image, 0.5), 0.0, 1.0)


BOUNDED_PROBLEMS = {
    "support vector dual": build_support_vector_dual,
    "non-negative factorization": build_nonnegative_factorization,
    "elastic-plastic torsion": build_torsion,
    "photon deconvolution": build_photon_deconvolution,
    "silhouette deblurring": build_silhouette_deblurring,
}
