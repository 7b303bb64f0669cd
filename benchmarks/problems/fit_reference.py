"""Reference optima: SciPy in float64, in coordinates that the curvature scales."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

from benchmarks.problems.fit_objective import Objective

MAX_EVALUATIONS = 3000
MAX_RESCALINGS = 20
MIN_RELATIVE_EIGENVALUE = 1e-14  # About 50 times float64's rounding error.
RELATIVE_TOLERANCE = 1e-13  # On the decrease in loss between two rescalings.
# A displacement, in standard errors, that takes SciPy off an exact saddle point.
PERTURBATION = 1e-3


class Preconditioner(NamedTuple):
    """The map `x = start + basis @ z`, under which the curvature in `z` is near 1.

    Bounds are boxes only in the original axes, so with bounds `basis` is diagonal.
    """

    scales: np.ndarray
    basis: np.ndarray


def build_preconditioner(curvature: np.ndarray, is_bounded: bool) -> Preconditioner:
    diagonal = np.abs(np.diag(curvature))
    scales = np.where(diagonal > 0, diagonal, 1) ** -0.5
    if is_bounded:
        return Preconditioner(scales, np.diag(scales))
    eigenvalues, eigenvectors = np.linalg.eigh(curvature * np.outer(scales, scales))
    eigenvalues = np.maximum(np.abs(eigenvalues), MIN_RELATIVE_EIGENVALUE)
    return Preconditioner(scales, scales[:, None] * eigenvectors * eigenvalues**-0.5)


def descend(objective: Objective, arguments, start, bounds, curvature, sigma_loss=1.0):
    """Runs L-BFGS-B to its limit of precision, and returns the best loss and point.

    Args:
        objective: The loss.
        arguments: Its data and coordinates.
        start: The starting point.
        bounds: The lower and upper bounds, as vectors.
        curvature: The matrix that defines the well-scaled coordinates.
        sigma_loss: The rise in loss at one standard error from the optimum.
    """
    is_bounded = objective.family.is_bounded
    scales, basis = build_preconditioner(curvature / sigma_loss, is_bounded)
    arguments = jax.device_put(arguments)
    best_loss, best_point = objective.evaluate(start, arguments)[0], start
    start_loss = best_loss

    def evaluate_scaled(z):
        nonlocal best_loss, best_point
        point = np.clip(start + basis @ z, *bounds)
        loss, gradient = objective.evaluate(point, arguments)
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            # The line search cannot backtrack from NaN, but can from a higher loss.
            return abs(start_loss) / sigma_loss + 1, np.zeros_like(z)
        if loss < best_loss:
            best_loss, best_point = loss, point
        return (loss - start_loss) / sigma_loss, gradient @ basis / sigma_loss

    box = scipy.optimize.Bounds(*((bound - start) / scales for bound in bounds))
    perturbation = PERTURBATION * np.random.default_rng(0).normal(size=len(start))
    scipy.optimize.minimize(
        evaluate_scaled,
        np.clip(perturbation, box.lb, box.ub),
        jac=True,
        method="L-BFGS-B",
        bounds=box,
        options={"ftol": 0, "gtol": 1e-8, "maxfun": MAX_EVALUATIONS, "maxcor": 30},
    )
    return best_loss, best_point


def solve_smooth(objective: Objective, arguments, start, bounds) -> np.ndarray:
    """Repeats `descend`, measuring the curvature anew, until the loss stops falling."""
    point, previous_loss = start, np.inf
    for _ in range(MAX_RESCALINGS):
        curvature = objective.compute_curvature(point, arguments)
        loss, point = descend(objective, arguments, point, bounds, curvature)
        if previous_loss - loss <= RELATIVE_TOLERANCE * abs(loss):
            break
        previous_loss = loss
    return point


def solve_quantile_regression(x, y, quantile) -> np.ndarray:
    """Returns the exact intercept and weights, from the linear program."""
    design, identity = np.c_[np.ones(len(y)), x], np.eye(len(y))
    size = design.shape[1]
    costs = np.r_[np.zeros(size), np.repeat([quantile, 1 - quantile], len(y))]
    bounds = [(None, None)] * size + [(0, None)] * (2 * len(y))
    constraints = np.c_[design, identity, -identity]
    return scipy.optimize.linprog(costs, A_eq=constraints, b_eq=y, bounds=bounds).x[
        :size
    ]
