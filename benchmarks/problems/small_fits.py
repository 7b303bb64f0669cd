"""Curve fits of 2 to 30 parameters, for timing. The decay and sines were profiled.

Parameters are near 1, so that no peer suffers from scaling. Each model takes NumPy or
`jax.numpy` as `xp`, so that each solver gets its fastest form.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

NOISE = 0.02
PEAK_COUNT = 10


class SmallFit(NamedTuple):
    """A model whose true parameters are `start` plus normal noise of `spread`."""

    name: str
    model: Callable
    start: np.ndarray
    spread: np.ndarray | float
    point_count: int
    batch_size: int = 10_000

    def predict(self, params, point_count, xp=jnp):
        return self.model(params, np.linspace(0, 5, point_count), xp)

    def compute_residuals(self, params, y, xp=jnp):
        return self.predict(params, len(y), xp) - y

    def compute_loss(self, params, y, xp=jnp):
        return xp.sum(self.compute_residuals(params, y, xp) ** 2)

    def draw_data(self, fit_count, extra_points=0):
        rng, point_count = np.random.default_rng(0), self.point_count + extra_points
        truths = rng.normal(self.start, self.spread, (fit_count, len(self.start)))
        curves = np.array([self.predict(truth, point_count, np) for truth in truths])
        return rng.normal(curves, NOISE)


def predict_saturation(p, x, xp):
    return p[0] * xp.tanh(p[1] * x)


def predict_decay(p, x, xp):
    return p[0] * xp.exp(-p[1] * x) + p[2]


def predict_step(p, x, xp):
    return p[0] / (1 + xp.exp(p[1] * (p[2] - x))) + p[3] + p[4] * x


def predict_beats(p, x, xp):
    heights, rates, frequencies, phases = p.reshape(4, 2, 1)
    waves = heights * xp.exp(-rates * x[None]) * xp.sin(frequencies * x[None] + phases)
    return waves.sum(axis=0)


def predict_spectrum(p, x, xp):
    heights, centers, widths = p.reshape(3, PEAK_COUNT, 1)
    return xp.sum(heights / (1 + (10 * (x[None] - centers) / widths) ** 2), axis=0)


SMALL_FITS = [
    SmallFit("saturation", predict_saturation, np.r_[2, 0.7], np.r_[0.4, 0.12], 16),
    SmallFit("decay", predict_decay, np.r_[2, 1, 0.5], np.r_[0.4, 0.2, 0.2], 32),
    SmallFit("step on a slope", predict_step, np.r_[2, 4, 2.5, 1, 0.1], 0.25, 32),
    SmallFit(
        "two damped sines",
        predict_beats,
        np.r_[2, 1, 0.5, 0.4, 3, 7, 0.5, 1],
        np.repeat([0.15, 0.08, 0.15, 0.2], 2),
        48,
        batch_size=2000,
    ),
    SmallFit(
        "ten Lorentzians",
        predict_spectrum,
        np.r_[
            np.ones(PEAK_COUNT), np.linspace(0.3, 4.7, PEAK_COUNT), np.ones(PEAK_COUNT)
        ],
        np.repeat([0.15, 0.02, 0.12], PEAK_COUNT),
        128,
        batch_size=200,
    ),
]
