"""NIST's 27 nonlinear regressions, each with two starts and a certified answer."""

import functools
import json
import pathlib

import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin

DATA = json.loads((pathlib.Path(__file__).parent / "nist.json").read_text())["problems"]
PARAMETER_TOLERANCE = 1e-4  # Four digits.
LOSS_TOLERANCE = 1e-6
# Lanczos1 has no noise, so its certified loss of 1e-25 is rounding error.
MIN_LOSS = 1e-18


def _predict_rational(b, x):
    numerator_size = len(b) // 2 + 1
    return jnp.polyval(b[:numerator_size][::-1], x) / (
        1 + x * jnp.polyval(b[numerator_size:][::-1], x)
    )


def _predict_cycles(b, x):
    cycles = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(
        c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in cycles
    )


def _predict_peaks(b, x):
    peaks = (
        height * exp(-(((x - center) / width) ** 2))
        for height, center, width in (b[2:5], b[5:8])
    )
    return b[0] * exp(-b[1] * x) + sum(peaks)


_FAMILIES = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _predict_cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": _predict_peaks,
    "Hahn1 Kirby2 Thurber": _predict_rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(
        b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)
    ),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: model for names, model in _FAMILIES.items() for name in names.split()}


def get_starts(name):
    return np.array(DATA[name]["starts"])


def build_residuals(name):
    """Returns the residuals as a function of the parameter vector."""
    x, y = np.array(DATA[name]["x"]), np.array(DATA[name]["y"])
    y = np.log(y) if name == "Nelson" else y
    return lambda b: MODELS[name](b, jnp.asarray(x)) - y


def build_loss(name):
    """Returns the residual sum of squares as a function of the parameter vector."""
    compute_residuals = build_residuals(name)
    return lambda b: jnp.sum(compute_residuals(b) ** 2)


def is_solved(name, b, value):
    """Tests for four digits of every parameter, or the same at an equivalent point.

    Several models are unchanged when two terms are exchanged or two signs flip.
    """
    certified, residual = np.array(DATA[name]["certified"]), DATA[name]["residual"]
    is_close = functools.partial(np.allclose, rtol=PARAMETER_TOLERANCE, atol=0)
    if is_close(b, certified):
        return True
    is_equivalent = is_close(np.sort(abs(b)), np.sort(abs(certified)))
    return bool(is_equivalent and value <= residual * (1 + LOSS_TOLERANCE) + MIN_LOSS)
