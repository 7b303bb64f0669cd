"""Penalized linear models on finite data sets, for variance reduction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage

from benchmarks.problems.datasets import load_dataset

BATCH_SIZE = 8
LOSSES = {
    "ridge": optax.l2_loss,
    "logistic": optax.sigmoid_binary_cross_entropy,
    "softmax": optax.softmax_cross_entropy_with_integer_labels,
}


class Problem(NamedTuple):
    name: str
    kind: str
    penalty: float
    x: np.ndarray
    y: np.ndarray

    def compute_loss(self, weights, rows=...):
        x, y = jnp.asarray(self.x)[rows], jnp.asarray(self.y)[rows]
        error = LOSSES[self.kind](x @ weights, y).mean()
        return error + self.penalty / 2 * jnp.sum(weights**2)

    def init_weights(self):
        classes = (self.y.max() + 1,) if self.kind == "softmax" else ()
        return jnp.zeros((self.x.shape[1], *classes))

    def draw_batches(self, key, shuffle):
        """Returns one pass: every row once if `shuffle`, or else independent draws."""
        n = len(self.x)
        rows = jax.random.permutation(key, n), jax.random.randint(key, (n,), 0, n)
        return jnp.where(shuffle, *rows).reshape(-1, BATCH_SIZE)


def generate_problems():
    """Yields each problem, and whether our settings were chosen on its data."""

    def make_problem(name, kind, penalty, x, y):
        n = len(x) // BATCH_SIZE * BATCH_SIZE
        y = (y - y.mean()) / y.std() if kind == "ridge" else y
        x = np.c_[x - x.mean(0), np.ones(len(x))]
        return Problem(name, kind, penalty, x[:n], y[:n])

    yield make_problem("diabetes", "ridge", 1e-2, *load_dataset("diabetes")), True
    yield (
        make_problem("breast cancer", "logistic", 1e-2, *load_dataset("breast_cancer")),
        True,
    )
    yield (
        make_problem("breast cancer", "logistic", 1e-3, *load_dataset("breast_cancer")),
        True,
    )
    pixels, digits = load_dataset("digits")
    yield make_problem("digits", "softmax", 1e-3, pixels, digits), True
    yield make_problem("odd digits", "logistic", 1e-3, pixels, digits % 2), True
    yield make_problem("wine", "softmax", 1e-2, *load_dataset("wine")), False
    grass = skimage.data.grass()[:320, :320] / 64
    patches = skimage.util.view_as_blocks(grass, (5, 5)).reshape(-1, 25)
    neighbors, center = np.delete(patches, 12, axis=1), patches[:, 12]
    yield make_problem("grass pixels", "ridge", 1e-2, neighbors, center), False
