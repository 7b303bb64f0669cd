"""One seeded fit of a family: its data, coordinates, start, optimum and tolerance.

Every input is rounded to float32, so both precisions get the same problem and one
float64 reference serves both.
"""

import dataclasses
import functools
import pathlib
from typing import Any

import jax
import numpy as np

from benchmarks.cache import hash_sources, load_or_compute
from benchmarks.problems import fit_reference
from benchmarks.problems.fit_families import FAMILIES
from benchmarks.problems.fit_families.family import Family
from benchmarks.problems.fit_objective import (
    Coordinates,
    Objective,
    flatten_params,
    get_objective,
)

SEED_COUNT = 20
START_KINDS = ("guess", "zeros", "bound", "partly optimal", "far")
GUESS_SPREAD = 0.4  # The log-normal error of a guess.
MAX_UNIT_DECADES = 6
# Origins reach 1e5 standard errors, where float32 resolves a hundredth of one.
ORIGIN_DECADES = (1, 5)
# A far start is off by up to 1e12, or by 1e3 where that could leave the basin.
FAR_DECADES = {True: (3, 12), False: (1, 3)}
MAX_START_MAGNITUDE = 1e30  # Of the loss and gradient; float32 overflows at 3e38.
# A loss within this fraction of `sigma_loss` is within 0.1 standard errors.
STATISTICAL_TOLERANCE = 0.01
ROUNDING_SAMPLE_COUNT = 16
ROUNDING_MARGIN = 2
SOURCE_HASH = hash_sources(
    *pathlib.Path(__file__).parent.glob("fit_*.py"),
    *pathlib.Path(__file__).parent.glob("fit_families/*.py"),
)


@dataclasses.dataclass(frozen=True)
class Fit:
    """A problem in the user's coordinates. Vectors are flat, in sorted leaf order.

    Attributes:
        sigma_loss: The rise in loss at one standard error from the optimum.
        tolerances: The material difference in loss, by precision in bits.
    """

    family_name: str
    seed: int
    start_kind: str
    data: tuple[np.ndarray, ...]
    coordinates: Coordinates
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray]
    optimum: np.ndarray
    reference_loss: float
    sigma_loss: float
    tolerances: dict[int, float]

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def objective(self) -> Objective:
        return get_objective(self.family)

    @property
    def arguments(self) -> tuple:
        return self.data, self.coordinates

    def get_minimize_arguments(self) -> dict[str, Any]:
        """Returns the keywords of `minimize`, which casts them to JAX's precision."""
        unflatten = self.objective.unflatten
        keywords = {
            "fun": self.objective.compute_loss,
            "params": unflatten(self.start),
            "args": self.arguments,
        }
        if self.family.is_bounded:
            keywords["lower"], keywords["upper"] = map(unflatten, self.bounds)
        return keywords


def round_to_float32(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32).astype(float)


def solve_reference(objective: Objective, data, initial, bounds):
    """Returns the optimum, `sigma_loss` and the conditional standard errors."""
    family, size = objective.family, len(initial)
    arguments = data, Coordinates(np.ones(size), np.zeros(size), np.array(1.0))
    if family.quantile is not None:
        optimum = fit_reference.solve_quantile_regression(*data, family.quantile)
        # The loss over its mean is an asymmetric Laplace negative log-likelihood.
        mean_loss = objective.evaluate(optimum, arguments)[0] / len(data[1])
        norms = np.linalg.norm(np.c_[np.ones(len(data[1])), data[0]], axis=0)
        return optimum, mean_loss / 2, mean_loss / norms
    optimum = fit_reference.solve_smooth(objective, arguments, initial, bounds)
    sigma_loss = 0.5
    if family.residuals is not None:
        residuals = np.asarray(objective.residuals(optimum, *arguments))
        sigma_loss = residuals @ residuals / (len(residuals) - size)
    diagonal = np.diag(objective.compute_curvature(optimum, arguments))
    return optimum, sigma_loss, np.sqrt(2 * sigma_loss / diagonal)


def draw_coordinates(rng, objective: Objective, standard_errors) -> Coordinates:
    """Draws units for no, each leaf or each element, and origins for half the fits."""

    def draw_units(size=None):
        return 10 ** rng.uniform(-MAX_UNIT_DECADES, MAX_UNIT_DECADES, size)

    size = len(standard_errors)
    per_leaf = objective.broadcast_leaves(
        {k: draw_units() for k in objective.shapes}, 1
    )
    choices = (
        (np.ones(size), 1.0),
        (per_leaf, draw_units()),
        (draw_units(size), draw_units()),
    )
    units, loss_unit = choices[rng.integers(len(choices))]
    shifts = rng.choice([-1, 1], size) * 10 ** rng.uniform(*ORIGIN_DECADES, size)
    origins = units * standard_errors * shifts * rng.integers(2)
    return Coordinates(*map(round_to_float32, (units, origins, loss_unit)))


def draw_start(rng, kind, objective: Objective, guess, optimum, bounds) -> np.ndarray:
    """Returns a start of the given kind in natural coordinates, before clipping."""
    family, (lower, upper) = objective.family, bounds
    is_linear = objective.broadcast_leaves(
        dict.fromkeys(family.linear, 1), family.convex
    )
    is_selected = rng.permutation(len(guess)) < max(1, len(guess) // 2)
    match kind:
        case "zeros":
            return np.where(is_linear, 0, guess)
        case "bound":
            use_upper = np.isfinite(upper) & (rng.random(len(guess)) < 0.5)
            bound = np.where(use_upper, upper, lower)
            is_selected[rng.choice(np.flatnonzero(np.isfinite(bound)))] = True
            return np.where(is_selected & np.isfinite(bound), bound, guess)
        case "partly optimal":
            return np.where(is_selected, optimum, np.where(is_linear, 0, guess))
        case "far":
            decades = rng.choice([-1, 1, 1]) * rng.uniform(*FAR_DECADES[family.convex])
            return np.where(is_linear, guess * 10**decades, guess)
    return guess


def choose_start_kind(family: Family, seed: int) -> str:
    kind = START_KINDS[seed % len(START_KINDS)]
    lacks_bounds = kind == "bound" and not family.is_bounded
    lacks_linear = kind in ("zeros", "far") and not (family.linear or family.convex)
    return "guess" if lacks_bounds or lacks_linear else kind


def is_representable(objective: Objective, point, arguments) -> bool:
    with jax.enable_x64(False):
        loss, gradient = objective.evaluate(point, arguments)
    return bool(np.all(np.abs(np.r_[loss, gradient]) < MAX_START_MAGNITUDE))


def measure_rounding_error(rng, objective, arguments, optimum, bounds, dtype) -> float:
    """Returns how well `dtype` can determine the loss near the optimum.

    That is the largest change in loss from moving each parameter by up to one unit in
    the last place, plus the largest error of evaluating the loss in `dtype`.
    """
    reference_loss = objective.evaluate(optimum, arguments)[0]
    spacing = np.spacing(optimum.astype(dtype))
    changes, errors = [], []
    for _ in range(ROUNDING_SAMPLE_COUNT):
        offsets = spacing * rng.integers(-1, 2, len(optimum))
        point = np.clip((optimum + offsets).astype(dtype), *bounds)
        loss = objective.evaluate(point, arguments)[0]
        with jax.enable_x64(dtype == np.float64):
            errors.append(abs(objective.evaluate(point, arguments)[0] - loss))
        changes.append(abs(loss - reference_loss))
    return max(changes) + max(errors)


@jax.enable_x64()
def build_fit(family_name: str, seed: int) -> Fit:
    """Builds one fit, reference included, from its family's name and its seed."""
    family = FAMILIES[family_name]
    objective = get_objective(family)
    rng = np.random.default_rng([seed, *family_name.encode()])
    sample = family.draw_sample(rng)
    data = tuple(map(round_to_float32, sample.data))
    natural_bounds = (
        objective.broadcast_leaves(family.lower, -np.inf),
        objective.broadcast_leaves(family.upper, np.inf),
    )
    initial = np.clip(flatten_params(sample.initial), *natural_bounds)
    if family.convex and family.is_bounded:
        initial = initial + 1  # Away from a bound at which the loss may be singular.
    natural_optimum, sigma_loss, standard_errors = solve_reference(
        objective, data, initial, natural_bounds
    )

    coordinates = draw_coordinates(rng, objective, standard_errors)
    arguments = data, coordinates

    def convert(natural):
        return coordinates.origins + coordinates.units * natural

    bounds = tuple(round_to_float32(convert(bound)) for bound in natural_bounds)
    optimum = np.clip(convert(natural_optimum), *bounds)
    errors = rng.lognormal(0, GUESS_SPREAD, len(optimum))
    guess = objective.unflatten(natural_optimum * errors) | (sample.guess or {})
    kind = choose_start_kind(family, seed)
    natural_start = draw_start(
        rng, kind, objective, flatten_params(guess), natural_optimum, natural_bounds
    )
    while True:
        start = np.clip(round_to_float32(convert(natural_start)), *bounds)
        if is_representable(objective, start, arguments):
            break
        natural_start = (natural_start + natural_optimum) / 2

    sigma_loss *= float(coordinates.loss_unit)
    measure = functools.partial(
        measure_rounding_error, rng, objective, arguments, optimum, bounds
    )
    tolerances = {
        bits: STATISTICAL_TOLERANCE * sigma_loss + ROUNDING_MARGIN * measure(dtype)
        for bits, dtype in ((32, np.float32), (64, np.float64))
    }
    reference_loss = objective.evaluate(optimum, arguments)[0]
    return Fit(
        *(family_name, seed, kind, data, coordinates, start, bounds, optimum),
        *(reference_loss, sigma_loss, tolerances),
    )


def load_fits(family_name: str, seed_count: int = SEED_COUNT) -> list[Fit]:
    """Returns a family's first `seed_count` fits, from the cache if it has them."""
    return load_or_compute(
        f"fits-{family_name}-{seed_count}-{SOURCE_HASH}",
        lambda: [build_fit(family_name, seed) for seed in range(seed_count)],
    )
