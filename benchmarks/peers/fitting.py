"""SciPy's and iminuit's solvers on a `Fit`, with exact derivatives from JAX."""

import functools
import warnings
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

from benchmarks.problems.fit_instances import Fit

MAX_EVALUATIONS = 5000  # The default step limit of `minimize`.


class Solution(NamedTuple):
    point: np.ndarray
    converged: bool
    stop_reason: str
    steps: int


def solve_lbfgsb(fit: Fit, **options) -> Solution:
    result = scipy.optimize.minimize(
        fit.objective.evaluate,
        fit.start,
        args=(jax.device_put(fit.arguments),),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(*fit.bounds),
        options={"maxfun": MAX_EVALUATIONS, **options},
    )
    return Solution(result.x, result.success, result.message, result.nfev)


def solve_least_squares(fit: Fit) -> Solution:
    """Runs the trust-region reflective method, scaled by the Jacobian's columns."""
    objective, arguments = fit.objective, jax.device_put(fit.arguments)
    result = scipy.optimize.least_squares(
        lambda x: np.array(objective.residuals(x, *arguments)),
        fit.start,
        lambda x: np.array(objective.jacobian(x, *arguments)),
        bounds=fit.bounds,
        x_scale="jac",
        max_nfev=MAX_EVALUATIONS,
    )
    return Solution(result.x, result.success, result.message, result.nfev)


def solve_minuit(fit: Fit) -> Solution:
    """Runs MIGRAD, given the rise in loss at one standard error as `errordef`."""
    import iminuit

    arguments = jax.device_put(fit.arguments)
    minuit = iminuit.Minuit(
        lambda x: fit.objective.evaluate(x, arguments)[0],
        fit.start,
        grad=lambda x: fit.objective.evaluate(x, arguments)[1],
    )
    minuit.errordef = fit.sigma_loss
    minuit.limits = np.transpose(fit.bounds)
    minuit.migrad()
    return Solution(np.array(minuit.values), minuit.valid, "", minuit.nfcn)


SOLVERS = {
    "SciPy L-BFGS-B": solve_lbfgsb,
    "SciPy L-BFGS-B, ftol=gtol=0": functools.partial(solve_lbfgsb, ftol=0, gtol=0),
    "SciPy least_squares": solve_least_squares,
    "iminuit": solve_minuit,
}


def solve_with_peer(name: str, fit: Fit) -> Solution:
    """Runs a peer in float64. An error on non-finite values is a reported failure."""
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        try:
            return SOLVERS[name](fit)
        except ValueError as error:
            return Solution(fit.start, False, str(error), 0)
