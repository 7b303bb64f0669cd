"""Optimistix, `curve_fit` and iminuit on a `SmallFit`, as functions of the data."""

import jax
import numpy as np
import optimistix
import scipy.optimize

from benchmarks.problems.small_fits import NOISE, SmallFit

# About the accuracy that the suite asks for; a tighter tolerance would slow Optimistix.
TOLERANCE = 1e-5


def solve_bfgs(fit: SmallFit, y):
    solver = optimistix.BFGS(TOLERANCE, TOLERANCE)
    return optimistix.minimise(
        fit.compute_loss, solver, fit.start, y, throw=False
    ).value


def solve_levenberg_marquardt(fit: SmallFit, y):
    solver = optimistix.LevenbergMarquardt(TOLERANCE, TOLERANCE)
    return optimistix.least_squares(
        fit.compute_residuals, solver, fit.start, y, throw=False
    ).value


def build_host_solvers(fit: SmallFit) -> dict:
    """Returns `curve_fit` and iminuit, each on NumPy and with JAX's derivatives."""
    import iminuit

    def predict(params):
        return fit.predict(params, fit.point_count)

    predict, jacobian = jax.jit(predict), jax.jit(jax.jacfwd(predict))
    loss, gradient = jax.jit(fit.compute_loss), jax.jit(jax.grad(fit.compute_loss))
    x = np.linspace(0, 5, fit.point_count)

    def solve_curve_fit(y, model, **options):
        return scipy.optimize.curve_fit(model, x, y, fit.start, **options)[0]

    def solve_minuit(cost, **options):
        minuit = iminuit.Minuit(cost, fit.start, **options)
        # Strategy 0 skips the Hessian, which only error estimates need.
        minuit.errordef, minuit.strategy = NOISE**2, 0
        return np.array(minuit.migrad().values)

    return {
        "curve_fit, NumPy": lambda y: solve_curve_fit(
            y, lambda x, *p: fit.model(np.array(p), x, np)
        ),
        "curve_fit, JAX": lambda y: solve_curve_fit(
            y,
            lambda _, *p: np.asarray(predict(np.array(p))),
            jac=lambda _, *p: np.asarray(jacobian(np.array(p))),
        ),
        "iminuit, NumPy": lambda y: solve_minuit(
            lambda p: np.sum((fit.model(p, x, np) - y) ** 2)
        ),
        "iminuit, JAX": lambda y: solve_minuit(
            lambda p: float(loss(p, y)), grad=lambda p: np.asarray(gradient(p, y))
        ),
    }
