"""Small fits: batches under `vmap`, first calls, and repeated calls on new data.

Each function returns the speed-ups on each fit by comparison, and a table.
"""

import functools
import statistics

import jax
import numpy as np

import optax_adaptive as oa
from benchmarks.harness import format_table, time_call, time_interleaved
from benchmarks.peers import small_fits as peers
from benchmarks.problems.fit_instances import STATISTICAL_TOLERANCE
from benchmarks.problems.small_fits import NOISE, SmallFit

REPEATED_CALL_COUNT = 20


def solve_minimize(fit: SmallFit, y):
    return oa.minimize(fit.compute_loss, fit.start, args=(y,)).params


JAX_SOLVERS = {
    "minimize": solve_minimize,
    "Optimistix BFGS": peers.solve_bfgs,
    "Optimistix Levenberg-Marquardt": peers.solve_levenberg_marquardt,
}


def time_solvers(fit: SmallFit, data, solvers, rounds):
    """Returns each solver's time on `data`, and its share of fits solved."""
    calls = {name: functools.partial(solve, data) for name, solve in solvers.items()}
    compute_losses = jax.jit(jax.vmap(fit.compute_loss))
    losses = {k: compute_losses(np.array(call()), data) for k, call in calls.items()}
    max_losses = np.nanmin([*losses.values()], 0) + STATISTICAL_TOLERANCE * NOISE**2
    solved = {name: f"{np.mean(x <= max_losses):.2%}" for name, x in losses.items()}
    return time_interleaved(calls, rounds, warm_up=False), solved


def compare_times(times: dict[str, float], prefix: str) -> float:
    """Returns the speed-up over the fastest solver whose name starts with `prefix`."""
    fastest = min(time for name, time in times.items() if name.startswith(prefix))
    return fastest / times["minimize"]


def measure_batches(fits: list[SmallFit], rounds: int):
    ratios, rows = [], []
    for fit in fits:
        solvers = {
            name: jax.jit(jax.vmap(functools.partial(solve, fit)))
            for name, solve in JAX_SOLVERS.items()
        }
        times, solved = time_solvers(
            fit, fit.draw_data(fit.batch_size), solvers, rounds
        )
        ratios.append(compare_times(times, "Optimistix"))
        labels = fit.name, len(fit.start), fit.batch_size
        rows += [[*labels, name, times[name], solved[name]] for name in solvers]
    header = ["Under `vmap`", "Parameters", "Fits", "Solver", "Seconds", "Solved"]
    work = "a batch under `vmap`, against the faster Optimistix solver"
    return {work: ratios}, format_table(header, rows)


def measure_first_calls(fits: list[SmallFit], rounds: int):
    names = "minimize", "Optimistix Levenberg-Marquardt"
    ratios, rows = [], []
    for fit in fits:
        times = {name: [] for name in names}
        for index in range(rounds):
            # A new shape also defeats caches that `clear_caches` does not reach.
            (y,) = fit.draw_data(1, extra_points=index + 1)
            for name in names:
                jax.clear_caches()
                call = functools.partial(JAX_SOLVERS[name], fit, y)
                times[name].append(time_call(call))
        ours, theirs = map(statistics.median, times.values())
        ratios.append(theirs / ours)
        rows.append([fit.name, ours, theirs])
    work = "the first call, against Optimistix Levenberg-Marquardt"
    return {work: ratios}, format_table(["First call, seconds", *names], rows)


def solve_each(solve, data):
    return [np.asarray(solve(y)) for y in data]


def measure_repeated_calls(fits: list[SmallFit], rounds: int):
    ratios, rows = {"curve_fit": [], "iminuit": []}, []
    for fit in fits:
        solvers = {"minimize": jax.jit(functools.partial(solve_minimize, fit))}
        solvers |= peers.build_host_solvers(fit)
        solvers = {k: functools.partial(solve_each, v) for k, v in solvers.items()}
        data = fit.draw_data(REPEATED_CALL_COUNT)
        times, solved = time_solvers(fit, data, solvers, rounds)
        for peer, values in ratios.items():
            values.append(compare_times(times, peer))
        rows += [[fit.name, k, 1e3 * times[k] / len(data), solved[k]] for k in solvers]
    speed_ups = {
        f"a repeated call under `jit`, against {k}": v for k, v in ratios.items()
    }
    header = ["Repeated call", "Solver", "Milliseconds", "Solved"]
    return speed_ups, format_table(header, rows)
