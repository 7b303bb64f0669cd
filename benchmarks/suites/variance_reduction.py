"""`adaptive_svrg`, with one setting for every problem, against tuned peers."""

import collections
import functools
import itertools
import math
import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np

import optax_adaptive as oa
from benchmarks.cache import hash_sources, load_or_compute
from benchmarks.harness import (
    RATIO_HEADER,
    format_report,
    format_table,
    summarize_ratios,
)
from benchmarks.peers import finite_sum
from benchmarks.peers.finite_sum import (
    MAX_PASSES,
    TARGET_EXCESS,
    find_first_pass,
    run_batches,
)
from benchmarks.problems import linear_models
from benchmarks.problems.linear_models import BATCH_SIZE, generate_problems

SEED_COUNT = 3
# An epoch of svrg covers the data twice, as Johnson and Zhang advise.
PASSES_PER_EPOCH = 2
GAIN_GRADIENT_COUNT = 64  # What `estimate_gain` takes by default.
SOURCE_HASH = hash_sources(finite_sum.__file__, linear_models.__file__)
PEER_COLUMNS = "best Optax", "SciPy L-BFGS", "scikit-learn SAGA"


def run_svrg(problem, key, shuffle):
    """Returns the loss after each epoch."""
    start, n = problem.init_weights(), len(problem.x)

    def sample_loss(weights, key):
        return problem.compute_loss(
            weights, jax.random.randint(key, (BATCH_SIZE,), 0, n)
        )

    keys = jax.random.split(
        key, (MAX_PASSES // (PASSES_PER_EPOCH + 1) + 1, PASSES_PER_EPOCH)
    )
    tx = oa.adaptive_svrg(
        **oa.estimate_gain(sample_loss, start, keys[0, 0], max_step=1.0)
    )

    def run_epoch(carry, keys):
        weights, state = carry
        state = oa.refresh_anchor(
            state, weights, jax.grad(problem.compute_loss)(weights)
        )
        rows = jax.vmap(problem.draw_batches, (0, None))(keys, shuffle)
        carry = run_batches(problem, tx, (weights, state), rows.reshape(-1, BATCH_SIZE))
        return carry, problem.compute_loss(carry[0])

    return jax.lax.scan(run_epoch, (start, tx.init(start)), keys[1:])[1]


def format_passes(passes):
    return round(passes) if passes < math.inf else f"over {MAX_PASSES}"


def measure_problem(problem, peer_names, axes):
    """Yields the sampling, our data and gradient passes, the peers', and the best."""
    label = f"{problem.name}, {problem.kind}, penalty {problem.penalty}"
    peers = load_or_compute(
        f"finite-sum-{label}-{len(peer_names)}-{SOURCE_HASH}",
        lambda: finite_sum.measure_peers(problem, peer_names),
    )
    run_seeds = jax.jit(jax.vmap(functools.partial(run_svrg, problem), (0, None)))
    keys = jax.random.split(jax.random.key(0), SEED_COUNT)
    estimation_passes = GAIN_GRADIENT_COUNT * BATCH_SIZE / len(problem.x)
    for shuffle, sampling in ((False, "independent"), (True, "reshuffled")):
        losses = np.median(run_seeds(keys, shuffle), axis=0)
        excess = (losses - peers.optimal_loss) / (
            peers.initial_loss - peers.optimal_loss
        )
        epochs = find_first_pass(excess <= TARGET_EXCESS)
        passes = estimation_passes + epochs * (1 + PASSES_PER_EPOCH)
        optax_passes, optax_name = peers.best_optax[shuffle]
        peer_passes = optax_passes, peers.lbfgs, peers.saga
        yield (
            sampling,
            passes,
            passes + epochs * PASSES_PER_EPOCH,
            peer_passes,
            optax_name,
        )
    spent = estimation_passes + (1 + PASSES_PER_EPOCH) * np.arange(1, len(losses) + 1)
    axes.semilogy(
        [0, *spent], [1, *np.maximum(excess, np.finfo(float).eps)], label=label
    )


def run(quick: bool, output_directory: pathlib.Path) -> str:
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    peer_names = ["SGD"] if quick else list(finite_sum.PEERS)
    rows, ratios = [], collections.defaultdict(list)
    with jax.enable_x64():
        for problem, tuned in itertools.islice(
            generate_problems(), 1 if quick else None
        ):
            label = f"{problem.name}, {problem.kind}" + " (held out)" * (not tuned)
            for result in measure_problem(problem, peer_names, axes):
                sampling, passes, gradient_passes, peer_passes, optax_name = result
                counts = map(format_passes, (passes, gradient_passes, *peer_passes))
                rows.append([label, problem.penalty, sampling, *counts, optax_name])
                for peer, theirs in zip(PEER_COLUMNS, peer_passes, strict=True):
                    ratio = min(theirs, MAX_PASSES) / gradient_passes
                    ratios[peer, sampling].append(ratio)
    axes.axhline(TARGET_EXCESS, color="k", linestyle=":")
    axes.set(xlabel="passes over the data", ylabel="relative excess loss")
    axes.set(xlim=(0, 100), ylim=(1e-13, 1), title="adaptive_svrg, reshuffled batches")
    axes.legend(fontsize="x-small")
    figure.savefig(output_directory / "variance_reduction.png", dpi=120)
    plt.close(figure)
    summary = [[*key, *summarize_ratios(values)] for key, values in ratios.items()]
    header = [
        *(
            "Problem",
            "Penalty",
            "Batches",
            "`adaptive_svrg`",
            "Counting both gradients",
        ),
        *(*PEER_COLUMNS, "Which Optax"),
    ]
    return format_report(
        [format_table(["`adaptive_svrg` against", "Batches", *RATIO_HEADER], summary)],
        [format_table(header, rows)],
    )
