"""The peers on NIST's regressions. Each returns a point and its claim of success."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

from benchmarks.problems import nist

MAX_STEPS = 5000  # The default of `minimize`.
TOLERANCE = 1e-14  # Near float64's limit, since four digits of each parameter count.


def build_scipy_bfgs(name):
    evaluate = jax.jit(jax.value_and_grad(nist.build_loss(name)))

    def solve(start):
        options = {"gtol": 0, "maxiter": MAX_STEPS}
        result = scipy.optimize.minimize(evaluate, start, jac=True, options=options)
        return result.x, result.success

    return solve


def build_scipy_levenberg_marquardt(name):
    residuals = nist.build_residuals(name)
    residuals, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
    tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), TOLERANCE)

    def solve(start):
        result = scipy.optimize.least_squares(
            residuals, start, jacobian, method="lm", max_nfev=MAX_STEPS, **tolerances
        )
        return result.x, result.success

    return solve


def build_optimistix_levenberg_marquardt(name):
    residuals = nist.build_residuals(name)
    solver = optimistix.LevenbergMarquardt(TOLERANCE**0.75, TOLERANCE)

    @jax.jit
    def solve(start):
        solution = optimistix.least_squares(
            lambda b, _: residuals(b), solver, start, max_steps=MAX_STEPS, throw=False
        )
        return solution.value, solution.result == optimistix.RESULTS.successful

    return solve


def build_optax_lbfgs(name):
    """Takes all `MAX_STEPS` steps unless the point stops moving. It claims nothing."""
    loss, tx = nist.build_loss(name), optax.lbfgs()

    def step(carry):
        count, _, params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        moved = params + updates
        return count + 1, params, jnp.where(jnp.isnan(moved), params, moved), state

    def is_running(carry):
        count, previous, params, _ = carry
        return (count < MAX_STEPS) & jnp.any(previous != params)

    @jax.jit
    def solve(start):
        carry = 0, jnp.full_like(start, jnp.inf), start, tx.init(start)
        return jax.lax.while_loop(is_running, step, carry)[2], False

    return solve


SOLVERS = {
    "SciPy Levenberg-Marquardt": build_scipy_levenberg_marquardt,
    "Optimistix Levenberg-Marquardt": build_optimistix_levenberg_marquardt,
    "SciPy BFGS, gtol=0": build_scipy_bfgs,
    "optax.lbfgs": build_optax_lbfgs,
}


def solve_from_starts(solver, name, starts) -> list[tuple[np.ndarray, bool]]:
    solve = SOLVERS[solver](name)
    with warnings.catch_warnings(action="ignore"):
        return [(np.array(x), bool(success)) for x, success in map(solve, starts)]
