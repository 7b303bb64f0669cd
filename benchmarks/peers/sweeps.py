"""Trains a network, and records the peers' sweeps in `sweeps.json`.

`python -m benchmarks.peers.sweeps` runs whatever the file lacks. Delete a network's
entry after changing the network, or a peer's entries after changing the peer.
"""

import functools
import json
import pathlib
import sys

import jax
import numpy as np
import optax

from benchmarks.peers.minibatch import TUNED_PEERS, UNTUNED_PEERS, Setting
from benchmarks.problems.networks import NETWORKS

RECORD_PATH = pathlib.Path(__file__).with_name("sweeps.json")
SHORT_HORIZON, LONG_HORIZON = HORIZONS = 500, 2000
# The sweep of these peers is the slowest, and no target refers to them.
SHORT_HORIZON_PEERS = "SOAP", "averaged AdamW"
LEARNING_RATES = [0.01 * 2.0**i for i in range(-10, 8)]
WEIGHT_DECAYS = [0.0, 0.03, 0.1, 0.3, 1.0, 3.0]
# ScheduleFree+ multiplies its decay by the squared rate, and gets the best of these.
UNTUNED_WEIGHT_DECAYS = {"ScheduleFree+": [0.0, 2.0, 20.0]}


class Trainer:
    """Runs methods on one network. All of them see the same batches."""

    def __init__(self, network):
        self.network = network
        self.compute_value_and_grad = jax.jit(jax.value_and_grad(network.compute_loss))
        self.compute_loss = jax.jit(network.compute_loss)
        self.compile_method = functools.cache(self.compile_method)
        self.get_batch = functools.cache(self.get_batch)

    def get_batch(self, step):
        data = self.network.training_data
        rng = np.random.default_rng(step)
        rows = rng.integers(len(data[0]), size=self.network.batch_size)
        return jax.device_put([column[rows] for column in data])

    def compile_method(self, method):
        def apply_update(setting, params, state, value, grads):
            tx = optax.with_extra_args_support(method.build(setting))
            updates, state = tx.update(grads, state, params, value=value)
            return optax.apply_updates(params, updates), state

        def init_state(setting, params):
            return params, method.build(setting).init(params)

        return (
            jax.jit(init_state),
            jax.jit(apply_update, donate_argnums=(1, 2)),
            jax.jit(method.get_eval_params),
        )

    def train(self, method, setting, checkpoints):
        """Yields the evaluation weights and the iterate at each of `checkpoints`."""
        init_state, apply_update, get_eval_params = self.compile_method(method)
        setting = jax.device_put(jax.tree.map(np.float32, setting))
        params, state = init_state(setting, self.network.params)
        for start, stop in zip([0, *checkpoints], checkpoints, strict=False):
            for step in range(start, stop):
                result = self.compute_value_and_grad(params, *self.get_batch(step))
                params, state = apply_update(setting, params, state, *result)
            yield get_eval_params(state, params), params

    def compute_validation_loss(self, params):
        loss = float(self.compute_loss(params, *self.network.validation_data))
        return loss if np.isfinite(loss) else np.inf

    def compute_final_loss(self, method, setting):
        eval_params, _ = next(self.train(method, setting, [setting.horizon]))
        return self.compute_validation_loss(eval_params)


def sweep_grid(compute_loss, start):
    """Searches rate and weight decay in turn, until no neighbour on the grid is lower.

    Returns one `[learning_rate, weight_decay, loss]` per run, with the lowest first.
    """
    grids, losses = (LEARNING_RATES, WEIGHT_DECAYS), {}
    best, previous = tuple(map(list.index, grids, start)), None

    def evaluate(point):
        if not all(0 <= i < len(grid) for i, grid in zip(point, grids, strict=True)):
            return np.inf
        if point not in losses:
            losses[point] = compute_loss(*map(list.__getitem__, grids, point))
        return losses[point]

    while best != previous:
        previous = best
        for move in (-1, 0), (1, 0), (0, -1), (0, 1):
            while evaluate(point := tuple(np.add(best, move))) < evaluate(best):
                best = point
    return [
        [*map(list.__getitem__, grids, point), float(f"{losses[point]:.6g}")]
        for point in sorted(losses, key=losses.__getitem__)
    ]


def sweep_peers(trainer, results):
    """Adds the missing entries to `results[horizon][peer]`."""
    for name, method in (TUNED_PEERS | UNTUNED_PEERS).items():
        start = 0.01, 0.1
        for horizon in HORIZONS[: 1 if name in SHORT_HORIZON_PEERS else None]:
            runs = results.setdefault(str(horizon), {})

            def compute_loss(*values, method=method, horizon=horizon):
                return trainer.compute_final_loss(method, Setting(horizon, *values))

            if name not in runs and name in TUNED_PEERS:
                runs[name] = sweep_grid(compute_loss, start)
            elif name not in runs:
                decays = UNTUNED_WEIGHT_DECAYS.get(name, [None])
                losses = [float(f"{compute_loss(1.0, x or 0.0):.6g}") for x in decays]
                runs[name] = [[None, decays[i], losses[i]] for i in np.argsort(losses)]
            start = runs[name][0][:2]


def read_record():
    return json.loads(RECORD_PATH.read_text())


def write_record(record):
    lines = [f"{json.dumps(name)}: {json.dumps(runs)}" for name, runs in record.items()]
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for network_name, build_network in NETWORKS.items():
        record = read_record()
        sweep_peers(Trainer(build_network()), record.setdefault(network_name, {}))
        write_record(record)
        print(f"Recorded {network_name}", file=sys.stderr)
        jax.clear_caches()
