"""`minimize` and the Rprop variants against the strongest full-batch peers."""

import functools
import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.cache import load_or_compute
from benchmarks.counting import record_evaluations
from benchmarks.curves import (
    BUDGET,
    compute_running_minimum,
    find_common_loss,
    format_summary,
)
from benchmarks.harness import format_report, format_table, time_interleaved
from benchmarks.peers import full_batch
from benchmarks.peers.full_batch import PEERS, Curve, compile_run, count_evaluations
from benchmarks.problems.convergence import PROBLEMS, SOURCE_HASH, Problem

TRANSFORMS = {
    "rotated_rprop": lambda _: oa.rotated_rprop(),
    "irprop_plus": lambda _: oa.irprop_plus(),
}
TIMED_METHODS = ("minimize", "rotated_rprop")
TIMED_EVALUATIONS = 200  # The time per evaluation is measured on this many at most.
TIMING_ROUNDS = 3
PLOTTED_PROBLEMS = (
    "softmax, unscaled wine",
    "sine network, moon",
    "physics-informed network, Poisson equation",
)


def measure_minimize(loss, params):
    """Returns the curve of `minimize`, a shorter run to time, and that run's cost."""
    records = []
    recorded_loss = record_evaluations(loss, records)

    def record_run(max_steps):
        records.clear()
        oa.minimize(
            recorded_loss, params, max_steps=max_steps
        ).value.block_until_ready()
        jax.effects_barrier()
        return np.array(records)

    # A step costs at least one evaluation, so the first `BUDGET` are all that count.
    losses = record_run(BUDGET)[:BUDGET]
    curve = Curve(losses, np.arange(1, len(losses) + 1))
    # Under `jit`, as the peers are, so that no time goes into tracing.
    run = jax.jit(lambda x: oa.minimize(loss, x, max_steps=TIMED_EVALUATIONS).value)
    return curve, functools.partial(run, params), len(record_run(TIMED_EVALUATIONS))


def measure_optimizer(name, problem: Problem, loss, params):
    """Returns an optimizer's curve, a shorter run to time, and that run's cost."""
    run = compile_run(loss, (TRANSFORMS | PEERS)[name])
    if name in TRANSFORMS:
        setting, curve = None, jax.device_get(run(params, None, BUDGET))
    else:
        setting, curve = load_or_compute(
            f"curve-{problem.name}-{name}-{SOURCE_HASH}{full_batch.SOURCE_HASH}",
            lambda: full_batch.tune_peer(name, run, params),
        )
    # After convergence a line search fails at every step, which is not typical.
    needed = count_evaluations(curve, find_common_loss(curve.losses))
    limit = int(min(needed, TIMED_EVALUATIONS))
    spent = curve.evaluations[np.argmax(curve.evaluations > limit)]
    return curve, functools.partial(run, params, setting, limit), int(spent) - 1


def measure_problem(problem: Problem):
    """Returns the size, the curves, and speed-ups by method, peer and unit."""
    loss, params = problem.build()
    peers = full_batch.list_peers(params)
    runs = {"minimize": measure_minimize(loss, params)} | {
        name: measure_optimizer(name, problem, loss, params)
        for name in (*TRANSFORMS, *peers)
    }
    curves = {name: curve for name, (curve, _, _) in runs.items()}
    timed = {name: runs[name][1] for name in (*TIMED_METHODS, *peers)}
    times = time_interleaved(timed, TIMING_ROUNDS)
    unit_times = {name: times[name] / runs[name][2] for name in timed}
    ratios = {}
    for method in ("minimize", *TRANSFORMS):
        for peer in peers:
            pair = curves[method], curves[peer]
            target = find_common_loss(*(curve.losses for curve in pair))
            ours, theirs = (count_evaluations(curve, target) for curve in pair)
            ratios[method, peer, "evaluations"] = theirs / ours
            if method in TIMED_METHODS:
                time_ratio = unit_times[peer] / unit_times[method]
                ratios[method, peer, "time"] = theirs / ours * time_ratio
    return optax.tree.size(params), curves, ratios


def plot_curves(axes, title, curves):
    lowest = min(compute_running_minimum(c.losses)[-1] for c in curves.values())
    initial = curves["optax.lbfgs"].losses[0]
    for name in (*TIMED_METHODS, *PEERS):
        losses, evaluations = curves[name]
        excess = (compute_running_minimum(losses) - lowest) / (initial - lowest)
        axes.loglog(evaluations, excess, label=name)
    axes.set(xlabel="gradient evaluations", ylim=(1e-9, 2))
    axes.set_title(title, fontsize="medium")


def format_details(problems, sizes, results) -> list[str]:
    tables = []
    for method in ("minimize", *TRANSFORMS):
        units = ("evaluations", "time") if method in TIMED_METHODS else ("evaluations",)
        columns = [(peer, unit) for peer in PEERS for unit in units]
        rows = [
            [problem.label, size, *(ratios.get((method, *key), "") for key in columns)]
            for problem, size, ratios in zip(problems, sizes, results, strict=True)
        ]
        header = [f"`{method}` on", "Parameters", *map(", ".join, columns)]
        tables.append(format_table(header, rows))
    return tables


def run(quick: bool, output_directory: pathlib.Path) -> str:
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    problems = [p for p in PROBLEMS if not quick or p.name == PLOTTED_PROBLEMS[0]]
    sizes, results = [], []
    for problem in problems:
        with jax.enable_x64(problem.use_x64):
            size, curves, ratios = measure_problem(problem)
        sizes.append(size)
        results.append(ratios)
        if problem.name in PLOTTED_PROBLEMS:
            axes = panels[PLOTTED_PROBLEMS.index(problem.name)]
            plot_curves(axes, problem.name, curves)
        jax.clear_caches()
    panels[0].set_ylabel("relative excess loss")
    panels[0].legend(fontsize="small")
    figure.savefig(output_directory / "convergence.png", dpi=100)
    plt.close(figure)

    def summarize(is_selected):
        selected = [{k: v for k, v in r.items() if is_selected(*k)} for r in results]
        return format_summary(["Method", "Against", "In"], problems, selected)

    return format_report(
        [summarize(is_headline)],
        [
            summarize(lambda *key: not is_headline(*key)),
            *format_details(problems, sizes, results),
        ],
    )


def is_headline(method: str, peer: str, unit: str) -> bool:
    """Selects the summary's rows: each method against the peers of its own kind."""
    return (method == "irprop_plus") == (peer == "optax.rprop")
