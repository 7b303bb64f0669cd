"""`minimize(key=...)` and `with_adaptive_gain` against untuned and tuned peers."""

import functools
import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.cache import load_or_compute
from benchmarks.curves import find_common_loss, find_first_index, format_summary
from benchmarks.harness import format_report, format_table
from benchmarks.peers import noisy
from benchmarks.peers.noisy import CHECKPOINTS, UNTUNED_PEERS
from benchmarks.problems.convergence import PROBLEMS, SOURCE_HASH, Problem

COMPARISONS = [
    ("minimize", "best untuned"),
    ("minimize", "swept cosine Adam"),
    ("annealed Prodigy", "Prodigy"),
    ("annealed swept Adam", "swept Adam"),
    ("annealed swept Adam", "swept cosine Adam"),
]
PLOTTED_PROBLEMS = (
    "softmax, unscaled wine",
    "sine network, moon",
    "Gaussian mixture, wine",
)


def run_minimize(loss, params, key) -> jax.Array:
    """Returns the exact loss at `CHECKPOINTS`.

    `max_steps` is static, so resuming for one step at a time compiles only once.
    """

    def take_step(_, carry):
        params, state = carry
        result = oa.minimize(loss, params, key=key, state=state, max_steps=1)
        return result.params, result.state

    def resume(carry, step_count):
        params, state = jax.lax.fori_loop(0, step_count, take_step, carry)
        return (params, state), loss(params)

    state = oa.minimize(loss, params, key=key, max_steps=0).state
    return jax.lax.scan(resume, (params, state), np.diff(CHECKPOINTS, prepend=0))[1]


def load_peer_curves(problem: Problem) -> dict[str, np.ndarray]:
    return load_or_compute(
        f"noisy-{problem.name}-{SOURCE_HASH}{noisy.SOURCE_HASH}",
        lambda: noisy.measure_peers(*problem.build()),
    )


def measure_problem(problem: Problem) -> dict[str, np.ndarray]:
    loss, params = problem.build()
    return load_peer_curves(problem) | {
        "minimize": noisy.compute_median_curve(
            jax.jit(functools.partial(run_minimize, loss, params))
        ),
        "annealed Prodigy": noisy.measure_untuned(
            loss, params, lambda: oa.with_adaptive_gain(optax.contrib.prodigy())
        ),
        "annealed swept Adam": noisy.measure_swept(
            loss, params, lambda rate: oa.with_adaptive_gain(optax.adam(rate))
        ),
    }


def compute_speed_up(ours: np.ndarray, theirs: np.ndarray) -> float:
    target = find_common_loss(ours, theirs)
    our_index, their_index = (find_first_index(c, target) for c in (ours, theirs))
    return float(CHECKPOINTS[their_index] / CHECKPOINTS[our_index])


def run(quick: bool, output_directory: pathlib.Path) -> str:
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    problems = [p for p in PROBLEMS if p.noisy]
    problems = [p for p in problems if not quick or p.name == PLOTTED_PROBLEMS[0]]
    results, rows = [], []
    for problem in problems:
        curves = measure_problem(problem)
        speed_ups = {
            name: compute_speed_up(curves["minimize"], curves[name])
            for name in UNTUNED_PEERS
        }
        best = min(speed_ups, key=speed_ups.get)
        curves["best untuned"] = curves[best]
        ratios = {
            (a, b): compute_speed_up(curves[a], curves[b]) for a, b in COMPARISONS
        }
        results.append(ratios)
        rows.append([problem.label, best, *ratios.values()])
        if problem.name in PLOTTED_PROBLEMS:
            axes = panels[PLOTTED_PROBLEMS.index(problem.name)]
            for name in ("minimize", "best untuned", "swept cosine Adam", "Adam"):
                axes.loglog(CHECKPOINTS, curves[name], label=name)
            axes.set(title=problem.name, xlabel="steps")
        jax.clear_caches()
    panels[0].set_ylabel("loss")
    panels[0].legend(fontsize="small")
    figure.savefig(output_directory / "noisy.png", dpi=100)
    plt.close(figure)
    header = ["Problem", "Best untuned", *(f"{a} against {b}" for a, b in COMPARISONS)]
    return format_report(
        [format_summary(["Method", "Against"], problems, results)],
        [format_table(header, rows)],
    )
