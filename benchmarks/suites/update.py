"""One jitted, donated update with `apply_updates`, beside its peers."""

import math
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_adaptive as oa
from benchmarks.harness import format_report, format_table, time_interleaved

OPTIMIZERS = {
    "rprop_plus": (oa.rprop_plus(), {}),
    "rprop_plus, value": (oa.rprop_plus(), {"value": 1.0}),
    "rprop_plus, bounds": (oa.rprop_plus(lower=-1.0, upper=1.0), {}),
    "rprop_minus": (oa.rprop_minus(), {}),
    "irprop_plus": (oa.irprop_plus(), {"value": 1.0}),
    "irprop_minus": (oa.irprop_minus(), {}),
    "optax.rprop": (optax.rprop(0.01), {}),
    "momentum SGD": (optax.sgd(0.01, momentum=0.9), {}),
    "adaptive_sgd": (oa.adaptive_sgd(0.01), {}),
    "Adam": (optax.adam(1e-3), {}),
}
TREES = {
    "10": [(10,)],
    "100k": [(250, 400)],
    "200 small leaves": [
        (16 + i % 10, 32) if i % 2 else (16 + i % 7,) for i in range(200)
    ],
    "16M": [(4000, 4000)],
    "16M in 64 leaves": [(500, 500)] * 64,
    "100M": [(5000, 5000)] * 4,
}
COMPARISONS = [
    ("rprop_plus", "optax.rprop"),
    ("rprop_plus", "torch.optim.Rprop"),
    ("rprop_plus", "momentum SGD"),
    ("rprop_plus, bounds", "momentum SGD"),
    ("adaptive_sgd", "Adam"),
]
COMPILE_TREE, MEMORY_TREE = "200 small leaves", "16M"
# On a CPU, an update of more parameters than this takes long enough to time singly.
LARGE_SIZE = 10**6
# Steps per timed call are even, so that the two gradients alternate between calls too.
LARGE_STEP_COUNT, SMALL_STEP_COUNT = 2, 40
LARGE_ROUNDS, SMALL_ROUNDS = 5, 11


class CompiledUpdate(NamedTuple):
    run_steps: Callable[[], Any]
    compile_time: float
    state_bytes: int
    temporary_bytes: int


def draw_gradients(shapes):
    """Returns two random gradients. Alternating them flips half the signs each step."""
    rng = np.random.default_rng(0)
    return [
        [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        for _ in range(2)
    ]


def compile_update(tx, extra_args, grads, step_count) -> CompiledUpdate:
    def step(params, state, grad, extra_args):
        updates, state = tx.update(grad, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    # Not zeros, since some optimizers take their unit from the initial weights.
    params = jax.tree.map(lambda grad: 0.01 * grad, grads[1])
    carry = jax.tree.map(jnp.copy, [params, tx.init(params)])
    extra_args = jax.tree.map(jnp.float32, extra_args)
    start_time = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, grads[0], extra_args)
    compiled = lowered.compile()
    compile_time = time.perf_counter() - start_time

    def run_steps():
        for index in range(step_count):
            carry[:] = compiled(*carry, grads[index % 2], extra_args)
        return carry

    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(carry[1]))
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return CompiledUpdate(run_steps, compile_time, state_bytes, temporary_bytes)


def build_torch_update(grads, step_count):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    grads = jax.tree.map(lambda x: torch.tensor(np.asarray(x), device=device), grads)
    params = [torch.zeros_like(grad) for grad in grads[0]]
    optimizer = torch.optim.Rprop(params)

    def run_steps():
        for index in range(step_count):
            for param, grad in zip(params, grads[index % 2], strict=True):
                param.grad = grad
            optimizer.step()
        torch.get_device_module(device).synchronize()

    return run_steps


def measure_tree(shapes, include_torch: bool):
    """Returns each optimizer's milliseconds per update, and its other costs."""
    size = sum(map(math.prod, shapes))
    is_large = size > LARGE_SIZE and jax.default_backend() == "cpu"
    step_count = LARGE_STEP_COUNT if is_large else SMALL_STEP_COUNT
    grads, methods, costs = draw_gradients(shapes), {}, {}
    for name, (tx, extra_args) in OPTIMIZERS.items():
        jax.clear_caches()
        update = compile_update(tx, extra_args, grads, step_count)
        methods[name] = update.run_steps
        memory = update.state_bytes / size, update.temporary_bytes / size
        costs[name] = update.compile_time, *(round(x, 2) for x in memory)
    if include_torch:
        methods["torch.optim.Rprop"] = build_torch_update(grads, step_count)
    times = time_interleaved(methods, LARGE_ROUNDS if is_large else SMALL_ROUNDS)
    return {name: 1e3 * total / step_count for name, total in times.items()}, costs


def run(quick: bool, output_directory: pathlib.Path) -> str:
    labels = list(TREES)[: 1 if quick else None]
    times, costs = {}, {}
    for label in labels:
        times[label], costs[label] = measure_tree(TREES[label], not quick)
    names = list(times[labels[0]])
    ratios = [
        [f"`{ours}` against {peer}", *(t[peer] / t[ours] for t in times.values())]
        for ours, peer in COMPARISONS
        if peer in names
    ]
    time_rows = [[name, *(t[name] for t in times.values())] for name in names]
    compile_tree, memory_tree = labels * 2 if quick else (COMPILE_TREE, MEMORY_TREE)
    cost_rows = [
        [name, costs[compile_tree][name][0], *costs[memory_tree][name][1:]]
        for name in OPTIMIZERS
    ]
    cost_header = [
        "Optimizer",
        f"Seconds to compile once, {compile_tree}",
        "State, bytes per parameter",
        "Temporary, bytes per parameter",
    ]
    return format_report(
        [format_table(["Peer's time over ours", *labels], ratios)],
        [
            format_table(["Milliseconds per update", *labels], time_rows),
            format_table(cost_header, cost_rows),
        ],
    )
