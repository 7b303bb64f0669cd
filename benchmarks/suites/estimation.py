"""Time and memory of the estimators, beside one gradient of the same loss."""

import functools
import pathlib

import jax
import jax.numpy as jnp

import optax_adaptive as oa
from benchmarks.harness import format_report, format_table, time_interleaved

SIZES, QUICK_SIZES = (10**4, 2 * 10**5), (10**4,)
ROUNDS = 3
FLOAT32_BYTES = 4


def compute_positions(x):
    """Returns 2-D points that each depend on a few parameters, as in a spline."""
    return (x + jnp.roll(x, 2)).reshape(-1, 2)


def compute_loss(x, key):
    points = compute_positions(x)
    return jnp.sum(jnp.cos(points - 1 - jax.random.normal(key, points.shape)))


estimate_gain = functools.partial(oa.estimate_gain, compute_loss, max_step=0.1)
CALLS = {
    "one gradient": jax.grad(compute_loss),
    "estimate_gain": estimate_gain,
    "estimate_gain, on points": functools.partial(
        estimate_gain, positions_fn=compute_positions
    ),
    "estimate_gain, 95th percentile": functools.partial(
        estimate_gain, rule="95percentile"
    ),
    "estimate_gain, covariance, on points": functools.partial(
        estimate_gain, method="covariance", positions_fn=compute_positions
    ),
    "estimate_scales": functools.partial(oa.estimate_scales, compute_positions),
}


def run(quick: bool, output_directory: pathlib.Path) -> str:
    rows = []
    for size in QUICK_SIZES if quick else SIZES:
        arguments = jnp.zeros(size), jax.random.key(0)
        programs = {
            name: jax.jit(call).lower(*arguments).compile()
            for name, call in CALLS.items()
        }
        times = time_interleaved(
            {name: functools.partial(p, *arguments) for name, p in programs.items()},
            ROUNDS,
        )
        for name, program in programs.items():
            scratch = program.memory_analysis().temp_size_in_bytes / (
                FLOAT32_BYTES * size
            )
            gradients = times[name] / times["one gradient"]
            rows.append([size, name, times[name], gradients, scratch])
    header = ["Parameters", "Call", "Seconds", "In gradients", "Scratch, in copies"]
    largest = rows[-len(CALLS) :]
    return format_report([format_table(header, largest)], [format_table(header, rows)])
