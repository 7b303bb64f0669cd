"""`adaptive_soap` against the recorded sweeps of tuned and untuned peers."""

import functools
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.harness import (
    compute_geometric_mean,
    format_report,
    format_table,
    time_interleaved,
)
from benchmarks.peers.minibatch import TUNED_PEERS, UNTUNED_PEERS, Method, Setting
from benchmarks.peers.sweeps import HORIZONS, SHORT_HORIZON, Trainer, read_record
from benchmarks.problems.networks import HELD_OUT_NETWORKS, NETWORKS

# A run that misses a target within `horizon / MIN_SPEEDUP` steps counts as MIN_SPEEDUP.
# The upper limit keeps a peer that overfits or diverges from dominating a mean.
MIN_SPEEDUP, MAX_SPEEDUP = 0.25, 10.0
# Six evaluations per doubling of the step count, and one at each horizon.
CHECKPOINTS = np.round(SHORT_HORIZON * 2 ** (np.arange(-21, 25) / 6)).astype(int)
# The mean increment of the adaptive time when the inner products are pure noise.
FIXED_TIME_INCREMENT = 0.1
TIMED_STEP_COUNT = 100
QUICK_NETWORK = "overfitting MLP, 400 digits"


class Variant(NamedTuple):
    """Replaces a `Setting`. It is traced, so both variants share one compilation."""

    has_fixed_clock: bool


def build_variant(variant):
    tx = oa.adaptive_soap()

    def update_fn(updates, state, params):
        fixed = oa.reset_time(state, FIXED_TIME_INCREMENT * state.soap_state.soap_count)
        scalars = (s.annealing_state.gain_scalars for s in (fixed, state))
        gain_state = state.annealing_state._replace(
            gain_scalars=jnp.where(variant.has_fixed_clock, *scalars)
        )
        return tx.update(updates, state._replace(annealing_state=gain_state), params)

    return optax.GradientTransformation(tx.init, update_fn)


ADAPTIVE_SOAP = Method(build_variant, oa.get_eval_params)


def get_targets(results):
    """The lowest final validation loss of each peer, by `(peer, horizon)`."""
    targets = {}
    for horizon in HORIZONS:
        losses = {name: runs[0][-1] for name, runs in results[str(horizon)].items()}
        targets |= {
            (name, horizon): losses[name] for name in TUNED_PEERS if name in losses
        }
        targets["best untuned", horizon] = min(losses[name] for name in UNTUNED_PEERS)
    return targets


def compute_speedup(losses, target, horizon):
    """`horizon` over the steps to `target`, interpolated between checkpoints."""
    losses = np.minimum.accumulate(losses)
    if losses[-1] > target:
        return MIN_SPEEDUP
    index = int(np.argmax(losses <= target))
    bracket = [index, max(index - 1, 0)]
    step_count = np.interp(target, losses[bracket], CHECKPOINTS[bracket])
    return float(np.clip(horizon / step_count, MIN_SPEEDUP, MAX_SPEEDUP))


def measure_curves(trainer, variant, targets):
    """Validation losses of the average and the iterate, until `targets` are decided."""
    losses = []
    points = trainer.train(ADAPTIVE_SOAP, variant, CHECKPOINTS.tolist())
    for step_count, pair in zip(CHECKPOINTS, points, strict=True):
        losses.append([trainer.compute_validation_loss(params) for params in pair])
        lowest_average, lowest_iterate = np.min(losses, axis=0)
        if step_count >= max(HORIZONS) and all(
            (lowest_iterate if peer == "best untuned" else lowest_average) <= target
            or step_count >= horizon / MIN_SPEEDUP
            for (peer, horizon), target in targets.items()
        ):
            break
    return np.transpose(losses)


def measure_step_cost(trainer):
    """The time of a training step with `adaptive_soap`, over that with AdamW."""

    def train(method, setting):
        return next(trainer.train(method, setting, [TIMED_STEP_COUNT]))

    adamw = TUNED_PEERS["AdamW"], Setting(TIMED_STEP_COUNT, 1e-3)
    methods = {
        "ours": functools.partial(train, ADAPTIVE_SOAP, Variant(False)),
        "AdamW": functools.partial(train, *adamw),
    }
    times = time_interleaved(methods, rounds=3)
    return times["ours"] / times["AdamW"]


def measure_network(trainer, targets):
    """Returns the speed-ups by `(variant, peer, horizon)`, and the averaged curve."""
    averaged, iterate = measure_curves(trainer, Variant(False), targets)
    adamw_targets = {key: loss for key, loss in targets.items() if key[0] == "AdamW"}
    fixed_clock, _ = measure_curves(trainer, Variant(True), adamw_targets)
    variants = {
        "adaptive_soap": (averaged, [*TUNED_PEERS, "best untuned"]),
        "without averaging": (iterate, ["best untuned"]),
        "fixed clock": (fixed_clock, ["AdamW"]),
    }
    speedups = {
        (variant, peer, horizon): compute_speedup(
            curve, targets[peer, horizon], horizon
        )
        for variant, (curve, peers) in variants.items()
        for peer in peers
        for horizon in HORIZONS
        if (peer, horizon) in targets
    }
    return speedups, averaged


def format_summary(results):
    groups = {
        "Tuned on": [r for name, r in results.items() if name not in HELD_OUT_NETWORKS],
        "Held out": [r for name, r in results.items() if name in HELD_OUT_NETWORKS],
        "All": list(results.values()),
    }
    groups = {
        f"{name} ({len(group)})": group for name, group in groups.items() if group
    }
    rows = [
        [
            *key,
            *(
                compute_geometric_mean(r[key] for r in group)
                for group in groups.values()
            ),
            min(r[key] for r in results.values()),
        ]
        for key in next(iter(results.values()))
    ]
    return format_table(["Method", "Against", "Horizon", *groups, "Lowest"], rows)


def run(quick: bool, output_directory: pathlib.Path) -> str:
    record, results, step_rows, loss_rows, time_rows = read_record(), {}, [], [], []
    for name in [QUICK_NETWORK] if quick else NETWORKS:
        trainer, targets = Trainer(NETWORKS[name]()), get_targets(record[name])
        results[name], curve = measure_network(trainer, targets)
        label = name + " (held out)" * (name in HELD_OUT_NETWORKS)
        size = optax.tree.size(trainer.network.params)
        step_rows.append(
            [label, size, *(results[name]["adaptive_soap", *key] for key in targets)]
        )
        final_losses = dict(zip(CHECKPOINTS, curve.tolist(), strict=False))
        for horizon in HORIZONS:
            best_run = record[name][str(horizon)]["AdamW"][0]
            losses = (
                final_losses[horizon],
                best_run[-1],
                targets["Muon", horizon],
                targets["best untuned", horizon],
            )
            loss_rows.append(
                [label, horizon, *(f"{x:.4g}" for x in losses), *best_run[:2]]
            )
        cost = measure_step_cost(trainer)
        time_rows.append(
            [
                label,
                cost,
                *(results[name]["adaptive_soap", "AdamW", h] / cost for h in HORIZONS),
            ]
        )
        jax.clear_caches()
    time_rows.append(
        [
            "Geometric mean",
            *map(compute_geometric_mean, [*zip(*time_rows, strict=True)][1:]),
        ]
    )
    step_header = [f"{peer}, {horizon:,}" for peer, horizon in targets]
    loss_header = [
        "adaptive_soap",
        "AdamW",
        "Muon",
        "best untuned",
        "AdamW's rate",
        "AdamW's decay",
    ]
    time_header = [f"Speed-up in time, {horizon:,}" for horizon in HORIZONS]
    sections = {
        "Speed-up in steps, by network": format_table(
            ["Network", "Parameters", *step_header], step_rows
        ),
        "Validation loss at the horizon": format_table(
            ["Network", "Horizon", *loss_header], loss_rows
        ),
        "Wall time against tuned AdamW": format_table(
            ["Network", "Step time over AdamW's", *time_header], time_rows
        ),
    }
    details = [f"## {title}\n\n{table}" for title, table in sections.items()]
    return format_report([format_summary(results)], details)
