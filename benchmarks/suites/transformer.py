"""The cost of each optimizer: a transformer's training step, and compile time."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import optax

import optax_adaptive as oa
from benchmarks.harness import format_table, time_call, time_interleaved
from benchmarks.peers.minibatch import Setting, build_muon
from benchmarks.problems.network_models import Transformer

VOCABULARY_SIZE = 256
# Two periods of the basis refresh, so that every round includes its cost.
TIMED_STEP_COUNT = 20
OPTIMIZERS = {
    "Adam": optax.adam(1e-3),
    "adaptive_soap": oa.adaptive_soap(),
    "rotated_rprop": oa.rotated_rprop(),
    "Muon": build_muon(Setting(1000, 1e-3)),
    "rprop_plus": oa.rprop_plus(),
    "optax.rprop": optax.rprop(0.01),
    "adaptive_sgd": oa.adaptive_sgd(0.1),
    "with_adaptive_gain(Adam)": oa.with_adaptive_gain(optax.adam(1e-3)),
}
# Each case is a width, a depth, a batch size and a sequence length.
CPU_CASES = [(128, 5, 32, 64)]
ACCELERATOR_CASES = [(384, 6, 64, 256), (768, 12, 32, 512)]
QUICK_CASES = [(8, 1, 1, 4)]
# A block has 16 leaves, so these give 166 and 502.
COMPILED_DEPTHS = 10, 31


def apply_update(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def build_training_loop(tx, params, compute_grads, step_count):
    """Returns a function that trains for `step_count` more steps on each call."""
    carry = jax.jit(lambda params: [params, tx.init(params)])(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def take_step(params, state):
        return apply_update(tx, params, state, compute_grads(params))

    def train():
        for _ in range(step_count):
            carry[:] = take_step(*carry)
        return carry

    return train


def measure_step_times(names, case, step_count):
    """Returns one row per optimizer."""
    width, depth, batch_size, length = case
    model = Transformer(VOCABULARY_SIZE, width, depth, head_count=4)
    shape = batch_size, length + 1
    tokens = jax.random.randint(jax.random.key(1), shape, 0, VOCABULARY_SIZE)
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, 1:])

    @jax.grad
    def compute_grads(params):
        logits = model.apply(params, tokens[:, :-1])
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return errors.mean()

    loops = {
        name: build_training_loop(OPTIMIZERS[name], params, compute_grads, step_count)
        for name in names
    }
    times = time_interleaved(loops, rounds=3)
    sizes = optax.tree.size(params), batch_size * length
    return [
        [*sizes, name, 1e3 * seconds / step_count, seconds / times["Adam"]]
        for name, seconds in times.items()
    ]


def measure_compile_times(names, depth):
    """Times tracing, lowering and compiling the update alone; one row per optimizer."""
    model, tokens = Transformer(VOCABULARY_SIZE, 64, depth), jnp.zeros((1, 8), int)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)

    def compile_update(tx):
        update = jax.jit(functools.partial(apply_update, tx), donate_argnums=(0, 1))
        update.lower(params, jax.eval_shape(tx.init, params), params).compile()

    times = {
        name: time_call(functools.partial(compile_update, OPTIMIZERS[name]))
        for name in names
    }
    leaf_count = len(jax.tree.leaves(params))
    return [
        [leaf_count, name, seconds, seconds / times["Adam"]]
        for name, seconds in times.items()
    ]


def run(quick: bool, output_directory: pathlib.Path) -> str:
    cases = CPU_CASES if jax.default_backend() == "cpu" else ACCELERATOR_CASES
    names, depths, step_count = list(OPTIMIZERS), COMPILED_DEPTHS, TIMED_STEP_COUNT
    if quick:
        names, cases, depths, step_count = ["Adam", "rprop_plus"], QUICK_CASES, [0], 1
    step_rows = [row for c in cases for row in measure_step_times(names, c, step_count)]
    compile_rows = [row for d in depths for row in measure_compile_times(names[:3], d)]
    step_header = "Parameters", "Tokens", "Optimizer", "Step, ms", "Over Adam's"
    compile_header = "Leaves", "Optimizer", "Compile time, s", "Over Adam's"
    return "\n".join(
        [
            format_table(step_header, step_rows),
            format_table(compile_header, compile_rows),
        ]
    )
