"""Benchmarks every optimizer on whatever device JAX finds, then runs the tests there.

Arguments that this command does not know go to pytest.
"""

import argparse
import functools
import math
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.harness import format_table, time_call, time_interleaved
from benchmarks.problems.small_fits import SMALL_FITS
from benchmarks.publishing import describe_platform
from benchmarks.suites import update

# The large tree far exceeds the device's caches, and its launches cost little.
LARGE_TREES = {"accelerator": [(8192, 8192)] * 2, "cpu": [(2048, 2048)] * 2}
# Optimizers that decompose matrices get sizes that are typical of a network.
MATRIX_TREES = {"accelerator": [(1024, 1024)] * 8, "cpu": [(128, 128)] * 8}
STEP_COUNT = 20  # Enough to include the refresh of an eigenbasis.
ROUNDS = 3
FLOAT32_BYTES = 4


def compute_quadratic_loss(params):
    return optax.tree.norm(params, squared=True) / 2


def make_svrg():
    tx = oa.adaptive_svrg(0.01, jax.grad(compute_quadratic_loss), epoch_length=1000)
    return tx._replace(
        update=functools.partial(tx.update, value_fn=compute_quadratic_loss)
    )


ELEMENTWISE_OPTIMIZERS = update.OPTIMIZERS | {
    "with_adaptive_gain(Adam)": (oa.with_adaptive_gain(optax.adam(1e-3)), {}),
    "Prodigy": (optax.contrib.prodigy(), {}),
    "adaptive_svrg": (make_svrg(), {}),
}
MATRIX_OPTIMIZERS = {
    "adaptive_soap": (oa.adaptive_soap(), {}),
    "rotated_rprop": (oa.rotated_rprop(), {"value": 1.0}),
    "Muon": (optax.contrib.muon(1e-3), {}),
    "Adam": (optax.adam(1e-3), {}),
}


def time_steps(run_steps) -> float:
    return time_interleaved({"": run_steps}, ROUNDS)[""] / STEP_COUNT


def measure_copy_bandwidth(shapes) -> float:
    """Returns the bytes per second that an in-place increment reads and writes."""
    arrays = [jnp.zeros(shape) for shape in shapes]
    increment = jax.jit(lambda leaves: [x + 1 for x in leaves], donate_argnums=0)

    def run_steps():
        for _ in range(STEP_COUNT):
            arrays[:] = increment(arrays)
        return arrays

    return 2 * sum(x.nbytes for x in arrays) / time_steps(run_steps)


def measure_updates(optimizers, shapes, bandwidth: float) -> str:
    size, grads, rows = sum(map(math.prod, shapes)), update.draw_gradients(shapes), []
    for name, (tx, extra_args) in optimizers.items():
        compiled = update.compile_update(tx, extra_args, grads, STEP_COUNT)
        step_time = time_steps(compiled.run_steps)
        # The gradient is read; the parameters and the state are read and written.
        traffic = 3 * FLOAT32_BYTES * size + 2 * compiled.state_bytes
        share = f"{traffic / step_time / bandwidth:.0%}"
        rows.append([name, 1e3 * step_time, share, compiled.compile_time])
    header = ["ms per update", "Share of copy bandwidth", "Seconds to compile"]
    return format_table([f"{size:,} parameters in {len(shapes)} leaves", *header], rows)


def measure_batched_fits() -> str:
    fit = next(fit for fit in SMALL_FITS if fit.name == "decay")
    solve = jax.vmap(lambda y: oa.minimize(fit.compute_loss, fit.start, args=(y,)))
    solve = functools.partial(
        jax.jit(solve), jnp.asarray(fit.draw_data(fit.batch_size))
    )
    first_time = time_call(solve)
    batch_time = time_interleaved({"": solve}, ROUNDS, warm_up=False)[""]
    row = [fit.batch_size, batch_time, first_time, f"{np.mean(solve().converged):.2%}"]
    header = ["Decays fitted by `minimize`", "Seconds", "First call", "Converged"]
    return format_table(header, [row])


def print_benchmark() -> None:
    kind = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    bandwidth = measure_copy_bandwidth(LARGE_TREES[kind])
    print(f"{describe_platform()}. Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s.\n")
    print(measure_updates(ELEMENTWISE_OPTIMIZERS, LARGE_TREES[kind], bandwidth))
    print(measure_updates(MATRIX_OPTIMIZERS, MATRIX_TREES[kind], bandwidth))
    print(measure_batched_fits(), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    parser.add_argument("--benchmark-only", action="store_true", help="skip the tests")
    options, pytest_arguments = parser.parse_known_args()
    # The tests' workers share the device with each other and with this process.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print_benchmark()
    if options.benchmark_only:
        return 0
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--tb=short"]
    root = pathlib.Path(__file__).parent.parent
    return subprocess.run([*command, *pytest_arguments], cwd=root).returncode


if __name__ == "__main__":
    sys.exit(main())
