"""Large bounded problems, against SciPy's L-BFGS-B on the same compiled gradient."""

import functools

import jax
import numpy as np
import scipy.optimize

import optax_adaptive as oa
from benchmarks.harness import format_table, time_interleaved
from benchmarks.problems.bounded import BOUNDED_PROBLEMS, BoundedProblem

MAX_EVALUATIONS = 5000  # The default step limit of `minimize`.
# These two are relative to the decrease from the start to the lowest loss found.
SOLVED_EXCESS = 1e-6
EQUAL_ACCURACY_SLACK = 1e-9
EQUAL_ACCURACY, DEFAULTS = "L-BFGS-B at equal accuracy", "L-BFGS-B at its defaults"


def build_lbfgsb(problem: BoundedProblem):
    """Returns `solve(target)`, which stops at that loss and returns its final loss."""
    shape = problem.start.shape
    evaluate = jax.jit(jax.value_and_grad(lambda x: problem.loss(x.reshape(shape))))
    limits = (np.broadcast_to(x, shape).ravel() for x in (problem.lower, problem.upper))
    bounds = scipy.optimize.Bounds(*limits)

    def solve(target=-np.inf, **options):
        def stop_at_target(intermediate_result):
            if intermediate_result.fun <= target:
                raise StopIteration

        return scipy.optimize.minimize(
            lambda x: jax.device_get(evaluate(x)),
            problem.start.ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            callback=stop_at_target,
            options={"maxfun": MAX_EVALUATIONS, **options},
        ).fun

    return solve


def measure_problem(problem: BoundedProblem, rounds: int):
    """Returns each solver's time and relative excess loss."""
    bounds = {"lower": problem.lower, "upper": problem.upper}
    solve = jax.jit(lambda start: oa.minimize(problem.loss, start, **bounds).value)
    initial, ours = float(problem.loss(problem.start)), float(solve(problem.start))
    lbfgsb = build_lbfgsb(problem)
    target = ours + EQUAL_ACCURACY_SLACK * (initial - ours)
    solvers = {
        "minimize": functools.partial(solve, problem.start),
        EQUAL_ACCURACY: functools.partial(lbfgsb, target, ftol=0, gtol=0),
        DEFAULTS: lbfgsb,
    }
    lbfgsb(initial)  # Compiles the gradient.
    losses = {}

    def record_loss(name):
        losses[name] = float(solvers[name]())

    calls = {name: functools.partial(record_loss, name) for name in solvers}
    times = time_interleaved(calls, rounds, warm_up=False)
    lowest = min(losses.values())
    return {k: (times[k], (losses[k] - lowest) / (initial - lowest)) for k in solvers}


def measure_problems(names: list[str], rounds: int):
    """Returns the speed-ups on each problem by comparison, and a table."""
    ratios, rows = {EQUAL_ACCURACY: [], DEFAULTS: []}, []
    for name in names:
        problem = BOUNDED_PROBLEMS[name]()
        results = measure_problem(problem, rounds)
        for peer, values in ratios.items():
            values.append(results[peer][0] / results["minimize"][0])
        for solver, (time, excess) in results.items():
            solved = "yes" if excess <= SOLVED_EXCESS else "no"
            rows.append([name, problem.start.size, solver, time, excess, solved])

    def format_solved(solver):
        return f"{sum(row[2] == solver and row[-1] == 'yes' for row in rows)} solved"

    speed_ups = {
        f"{len(names)} large bounded problems ({format_solved('minimize')}), against "
        f"{peer} ({format_solved(peer)})": values
        for peer, values in ratios.items()
    }
    header = ["Bounded problem", "Parameters", "Solver", "Seconds", "Excess", "Solved"]
    return speed_ups, format_table(header, rows)
