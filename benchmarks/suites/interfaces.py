"""Every transformation through every way of calling it, beside its nearest peer.

A step is the gradient of a cheap loss, the update and `apply_updates`.
"""

import functools
import itertools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_adaptive as oa
from benchmarks.harness import (
    compute_geometric_mean,
    format_report,
    format_table,
    time_call,
    time_interleaved,
)

LOOP_STEPS = 10  # Steps in one call of `scan` or `minimize`.
WIDTHS = {"1k": 16, "1M": 500, "10M": 1580}
ROUNDS = {"1k": 15, "1M": 5, "10M": 3}
EPOCH_LENGTH = 100
LAYER_COUNT = 4
COLUMNS = [("1k", "float32"), ("1M", "float32"), ("10M", "float32")]
# Measured through `jit` alone, since the dtype does not interact with the interface.
HALF_PRECISION_COLUMN = "1M", "bfloat16"


def compute_loss(params):
    """Dense layers on eight samples: about the cheapest gradient that a model has."""
    leaves = [x.astype("f4") for x in jax.tree.leaves(params)]
    width = leaves[0].shape[1]
    x = np.random.default_rng(1).standard_normal((width, 8), np.float32) / width**0.5
    layers = zip(leaves[::2], leaves[1::2], strict=True)
    outputs = [w @ x + b[:, None] for w, b in layers]
    return sum(jnp.mean(jnp.square(y * y - 0.3) + 0.1 * y) for y in outputs)


def make_plain_svrg(epoch_length):
    """Returns what a user would write without this package."""

    def init(params):
        return jnp.int32(0), *(optax.tree.zeros_like(params) for _ in range(2))

    def update(grads, state, params, *, value_fn, **_):
        anchor, full_grad = jax.lax.cond(
            state[0] % epoch_length == 0, refresh_anchor, keep_anchor, params, state[1:]
        )
        noise = optax.tree.sub(jax.grad(value_fn)(anchor), full_grad)
        return optax.tree.sub(grads, noise), (state[0] + 1, anchor, full_grad)

    def refresh_anchor(params, old):
        return params, jax.grad(compute_loss)(params)

    def keep_anchor(params, old):
        return old

    return optax.GradientTransformationExtraArgs(init, update)


PAIRS = {
    "rprop_plus against optax.rprop": (oa.rprop_plus(), optax.rprop(0.01)),
    "adaptive_sgd against Adam": (oa.adaptive_sgd(0.1), optax.adam(1e-3)),
    "with_adaptive_gain(Adam) against Prodigy": (
        oa.with_adaptive_gain(optax.adam(1e-3)),
        optax.contrib.prodigy(),
    ),
    "adaptive_svrg against plain SVRG with Adam": (
        oa.adaptive_svrg(0.1, jax.grad(compute_loss), epoch_length=EPOCH_LENGTH),
        optax.chain(make_plain_svrg(EPOCH_LENGTH), optax.adam(1e-3)),
    ),
    "rotated_rprop against L-BFGS, no line search": (
        oa.rotated_rprop(),
        optax.lbfgs(1e-3, linesearch=None),
    ),
}


def apply_step(tx, params, state, grad_fn=jax.grad(compute_loss)):  # noqa: B008
    updates, state = tx.update(grad_fn(params), state, params, value_fn=compute_loss)
    return optax.apply_updates(params, updates), state


# Each interface returns a function and its arguments, which its result replaces.
def prepare_eager(tx, params):
    step = functools.partial(apply_step, tx, grad_fn=jax.jit(jax.grad(compute_loss)))
    return step, [params, tx.init(params)]


def prepare_jit(tx, params):
    step = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    return step, [params, tx.init(params)]


def prepare_scan(tx, params):
    def run_steps(*carry):
        return jax.lax.scan(
            lambda c, _: (apply_step(tx, *c), None), carry, length=LOOP_STEPS
        )[0]

    return jax.jit(run_steps, donate_argnums=(0, 1)), [params, tx.init(params)]


def prepare_vmap(tx, params):
    params = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), params)
    step = jax.jit(jax.vmap(functools.partial(apply_step, tx)), donate_argnums=(0, 1))
    return step, [params, jax.vmap(tx.init)(params)]


def prepare_sharded(tx, params):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    return prepare_jit(tx, jax.device_put(params, NamedSharding(mesh, P("x"))))


def prepare_nnx_optimizer(tx, params):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        grads = nnx.grad(lambda model: compute_loss(nnx.state(model)))(model)
        optimizer.update(model, grads, value_fn=compute_loss)
        return model, optimizer

    model = nnx.List(map(nnx.Param, params))
    return step, [model, nnx.Optimizer(model, tx, wrt=nnx.Param)]


def prepare_train_state(tx, params):
    # TrainState passes no extra arguments on, so they are bound here.
    tx = tx._replace(update=functools.partial(tx.update, value_fn=compute_loss))

    def step(state):
        return [state.apply_gradients(grads=jax.grad(compute_loss)(state.params))]

    state = TrainState.create(apply_fn=None, params={"leaves": params}, tx=tx)
    return jax.jit(step, donate_argnums=0), [state.replace(step=jnp.int32(0))]


def prepare_minimize(tx, params):
    step = jax.jit(
        lambda p: [oa.minimize(compute_loss, p, tx, max_steps=LOOP_STEPS).params]
    )
    return step, [params]


INTERFACES = {
    "eager": prepare_eager,
    "jit": prepare_jit,
    "scan": prepare_scan,
    "vmap": prepare_vmap,
    "sharded": prepare_sharded,
    "nnx.Optimizer": prepare_nnx_optimizer,
    "TrainState": prepare_train_state,
    "minimize": prepare_minimize,
}


class Method(NamedTuple):
    run_steps: Callable[[], object]
    first_call_time: float
    compute_peak_bytes: Callable[[], int]


@functools.cache
def draw_params(width):
    rng, shapes = np.random.default_rng(0), [(width, width), (width,)] * LAYER_COUNT
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def build_method(interface, tx, size, dtype) -> Method:
    params = [jnp.array(leaf, dtype) for leaf in draw_params(WIDTHS[size])]
    function, carry = INTERFACES[interface](optax.with_extra_args_support(tx), params)
    carry = jax.tree.map(jnp.copy, carry)  # Prodigy's state shares buffers.
    # Ten steps include periodic work. More can deadlock XLA's CPU devices if sharded.
    is_one_call = size == "10M" or interface in ("eager", "scan", "minimize")

    def run_steps(call_count=1 if is_one_call else LOOP_STEPS):
        for _ in range(call_count):
            carry[:] = function(*carry)
        return jax.tree.leaves(carry)

    def compute_peak_bytes():
        memory = function.lower(*carry).compile().memory_analysis()
        inputs_and_outputs = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return (
            inputs_and_outputs + memory.temp_size_in_bytes - memory.alias_size_in_bytes
        )

    return Method(run_steps, time_call(lambda: run_steps(1)), compute_peak_bytes)


def measure_ratios(pair, interface, columns) -> dict[str, float]:
    """Returns the peer's cost over ours, by column."""
    ratios = {}
    for size, dtype in columns:
        ours, peer = (build_method(interface, tx, size, dtype) for tx in pair)
        methods = {"ours": ours.run_steps, "peer": peer.run_steps}
        times = time_interleaved(methods, ROUNDS[size], warm_up=size != "10M")
        ratios[f"{size} {dtype}"] = times["peer"] / times["ours"]
        if (size, dtype) == ("1M", "float32"):
            ratios["First call"] = peer.first_call_time / ours.first_call_time
            if interface != "eager":
                ratios["Memory"] = peer.compute_peak_bytes() / ours.compute_peak_bytes()
        jax.clear_caches()
    return ratios


def format_range(ratios: list[float]) -> str:
    if len(ratios) < 2:
        return "".join(f"{ratio:.2f}" for ratio in ratios)
    return (
        f"{compute_geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def run(quick: bool, output_directory: pathlib.Path) -> str:
    cases = itertools.product(PAIRS, INTERFACES)
    if quick:
        cases = zip(itertools.cycle(PAIRS), INTERFACES)
    results = {}
    for name, interface in cases:
        columns = COLUMNS + [HALF_PRECISION_COLUMN] * (interface == "jit")
        columns = columns[:1] if quick else columns
        results[name, interface] = measure_ratios(PAIRS[name], interface, columns)
    labels = [*map(" ".join, [*COLUMNS, HALF_PRECISION_COLUMN]), "First call", "Memory"]
    summary = []
    for name in PAIRS:
        compiled = [v for k, v in results.items() if k[0] == name and k[1] != "eager"]
        ranges = [format_range([r[k] for r in compiled if k in r]) for k in labels]
        summary.append([name, *ranges])
    rows = [[*key, *(r.get(k, "") for k in labels)] for key, r in results.items()]
    title = "Peer's cost over ours"
    return format_report(
        [format_table([title, *labels], summary)],
        [format_table([title, "Through", *labels], rows)],
    )
