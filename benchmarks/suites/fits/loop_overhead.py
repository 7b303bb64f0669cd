"""The cost of the loop of `minimize`, against a hand-written `scan`."""

import functools

import jax
import optax

import optax_adaptive as oa
from benchmarks.harness import format_table, time_interleaved
from benchmarks.problems.convergence import PROBLEMS

PROBLEM_NAMES = "Rosenbrock", "linear, diabetes", "softmax, digits", "inpainting, coins"
STEP_COUNT = 500
ROUNDS = 5
# The stopping rules are still tested, but never met.
ZERO_TOLERANCES = {f"{name}_tolerance": 0.0 for name in ("gradient", "step", "loss")}


def time_loops(loss, params, tx) -> tuple[float, float]:
    """Returns the seconds per step of `scan` and of `minimize`."""

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, value=value)
        return (optax.apply_updates(params, updates), state), None

    def run_scan(params):
        return jax.lax.scan(step, (params, tx.init(params)), length=STEP_COUNT)[0]

    def run_minimize(params):
        return oa.minimize(loss, params, tx, max_steps=STEP_COUNT, **ZERO_TOLERANCES)

    loops = {"scan": run_scan, "minimize": run_minimize}
    loops = {k: functools.partial(jax.jit(loop), params) for k, loop in loops.items()}
    times = time_interleaved(loops, ROUNDS)
    return times["scan"] / STEP_COUNT, times["minimize"] / int(
        loops["minimize"]().steps
    )


def measure_overhead(limit: int | None) -> str:
    optimizers = {"rprop_plus": oa.rprop_plus(), "rotated_rprop": oa.rotated_rprop()}
    rows = []
    for problem in [p for p in PROBLEMS if p.name in PROBLEM_NAMES[:limit]]:
        for name, tx in list(optimizers.items())[:limit]:
            scan_time, our_time = time_loops(*problem.build(), tx)
            rows.append([problem.name, name, 1e6 * scan_time, our_time / scan_time])
    header = [
        "Loop overhead",
        "Optimizer",
        "`scan`, µs per step",
        "`minimize` / `scan`",
    ]
    return format_table(header, rows)
