"""The peers of `adaptive_soap`. Each is built from a `Setting`, which may be traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

WARMUP_FRACTION = 0.05
# The exponent of `adaptive_soap`'s average, for the peer that gets the same one.
AVERAGING_EXPONENT = 10


class Setting(NamedTuple):
    horizon: Any
    learning_rate: Any = 1.0
    weight_decay: Any = 0.0


class Method(NamedTuple):
    build: Callable[[Setting], optax.GradientTransformation]
    get_eval_params: Callable[[Any, Any], Any] = lambda state, params: params


def build_schedule(setting, has_decay=True, warmup_fraction=WARMUP_FRACTION):
    """Linear warm-up, then cosine decay to 0 at `setting.horizon`."""

    def compute_rate(count):
        warmup_count = warmup_fraction * setting.horizon
        progress = jnp.maximum(count - warmup_count, 0) / (
            setting.horizon - warmup_count
        )
        decay = (1 + jnp.cos(jnp.pi * progress)) / 2 if has_decay else 1
        return setting.learning_rate * jnp.minimum((count + 1) / warmup_count, decay)

    return compute_rate


def select_matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def build_adamw(setting, has_decay=True):
    return optax.adamw(
        build_schedule(setting, has_decay),
        b2=0.99,
        weight_decay=setting.weight_decay,
        mask=select_matrices,
    )


def build_averaged_adamw(setting):
    """AdamW at a constant rate. The second part of the state is the average."""

    def update_average(updates, state, params):
        count, average = state
        weight = (1 + AVERAGING_EXPONENT) / (count + 1 + AVERAGING_EXPONENT)
        params = optax.apply_updates(params, updates)
        return updates, (count + 1, optax.incremental_update(params, average, weight))

    averaging = optax.GradientTransformation(
        lambda params: (jnp.int32(0), params), update_average
    )
    return optax.chain(build_adamw(setting, has_decay=False), averaging)


def get_matrix_axes(path, leaf):
    """The input and output axes of a kernel, or None for any other leaf."""
    name = jax.tree_util.keystr(path)
    if "kernel" not in name:
        return None
    axes = tuple(range("scanned" in name, leaf.ndim))
    output_count = 2 if any(part in name for part in ("query", "key", "value")) else 1
    return contrib.MuonDimensionNumbers(axes[:-output_count], axes[-output_count:])


def build_muon(setting):
    return contrib.muon(
        build_schedule(setting),
        weight_decay=setting.weight_decay,
        adam_b2=0.99,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(
            get_matrix_axes, params
        ),
    )


def scale_by_soap(decay=0.95, refresh_interval=10, max_axis_size=512):
    """SOAP (Vyas et al. 2024) on every leaf of two or more axes; Adam on the rest."""

    def view_as_matrix(path, leaf):
        axes = get_matrix_axes(path, leaf)
        column_axes = axes.output_axis if axes else range(leaf.ndim)[-1:]
        return leaf.reshape(-1, np.prod([leaf.shape[i] for i in column_axes]))

    def init_leaf(path, leaf):
        zeros = jnp.zeros_like(view_as_matrix(path, leaf))
        factors = {
            axis: (jnp.zeros((size, size)), jnp.eye(size))
            for axis, size in enumerate(zeros.shape)
            if len(zeros) > 1 and size <= max_axis_size
        }
        return zeros, zeros, factors

    def rotate(matrix, factors, is_inverse=False):
        for axis, (_, basis) in factors.items():
            basis = basis.T if is_inverse else basis
            matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix

    def refresh_basis(variance, factors, is_first):
        refreshed = {}
        for axis, (gram, basis) in factors.items():
            if is_first:
                basis = jnp.linalg.eigh(gram)[1][:, ::-1]
            else:
                product = gram @ basis
                order = jnp.argsort(-jnp.sum(basis * product, 0))
                variance = jnp.take(variance, order, axis)
                basis = jnp.linalg.qr(product[:, order])[0]
            refreshed[axis] = gram, basis
        return variance, refreshed

    def update_leaf(path, leaf, leaf_state, count):
        grad, (momentum, variance, factors) = view_as_matrix(path, leaf), leaf_state
        factors = {
            axis: (decay * gram + (grad.T @ grad if axis else grad @ grad.T), basis)
            for axis, (gram, basis) in factors.items()
        }
        branches = (
            lambda *operands: operands,
            lambda *operands: refresh_basis(*operands, is_first=False),
            lambda *operands: refresh_basis(*operands, is_first=True),
        )
        branch_index = jnp.where(count == 1, 2, count % refresh_interval == 0)
        variance, factors = jax.lax.switch(branch_index, branches, variance, factors)
        momentum = decay * momentum + (1 - decay) * grad
        variance = decay * variance + (1 - decay) * rotate(grad, factors) ** 2
        step = rotate(momentum, factors) / (jnp.sqrt(variance) + 1e-8)
        step = rotate(step, factors, is_inverse=True) / jnp.sqrt(1 - decay**count)
        # The first gradient only initializes the basis.
        return (count > 1) * step.reshape(leaf.shape), (momentum, variance, factors)

    def init_fn(params):
        leaves = jax.tree.leaves_with_path(params)
        return jnp.int32(0), [init_leaf(*pair) for pair in leaves]

    def update_fn(updates, state, params=None):
        count, (leaves, treedef) = state[0] + 1, jax.tree.flatten_with_path(updates)
        results = [
            update_leaf(*pair, leaf_state, count)
            for pair, leaf_state in zip(leaves, state[1], strict=True)
        ]
        steps, leaf_states = zip(*results, strict=True)
        return treedef.unflatten(steps), (count, list(leaf_states))

    return optax.GradientTransformation(init_fn, update_fn)


def build_soap(setting):
    return optax.chain(
        scale_by_soap(),
        optax.add_decayed_weights(setting.weight_decay, select_matrices),
        optax.scale_by_learning_rate(build_schedule(setting)),
    )


def build_schedule_free_adamw(setting):
    """With the settings of its entry in AlgoPerf's self-tuning track."""
    schedule = build_schedule(setting._replace(learning_rate=0.0025), False, 0.02)
    inner = optax.chain(
        optax.scale_by_rms(0.99552, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(0.0812),
        optax.scale_by_learning_rate(schedule),
    )
    return contrib.schedule_free(inner, schedule, b1=0.9)


class ScheduleFreePlusState(NamedTuple):
    adam_state: Any
    iterate: Any
    average: Any
    max_rate: jax.Array
    weight_sum: jax.Array


def build_schedule_free_plus(setting, beta=0.9):
    """ScheduleFree+ (arXiv 2605.19095): Polyak's step size, for a loss minimal at 0."""
    adam, warmup = optax.scale_by_adam(0.9, 0.95), build_schedule(setting, False)

    def init_fn(params):
        zero = jnp.zeros((), jnp.float32)
        return ScheduleFreePlusState(adam.init(params), params, params, zero, zero)

    def update_fn(updates, state, params, *, value):
        gap = optax.tree.vdot(updates, optax.tree.sub(state.iterate, state.average))
        norm = np.sqrt(np.pi / 2) * optax.tree.norm(updates, ord=1)
        rate = (
            warmup(state.adam_state.count) * jnp.maximum(value + beta * gap, 0) / norm
        )
        direction, adam_state = adam.update(updates, state.adam_state)
        direction = optax.tree.add_scale(direction, rate * setting.weight_decay, params)
        iterate = optax.tree.add_scale(state.iterate, -rate, direction)
        max_rate = jnp.maximum(state.max_rate, rate)
        weight_sum = state.weight_sum + max_rate**2
        average = optax.incremental_update(
            iterate, state.average, max_rate**2 / weight_sum
        )
        target = optax.incremental_update(average, iterate, beta)
        return optax.tree.sub(target, params), ScheduleFreePlusState(
            adam_state, iterate, average, max_rate, weight_sum
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


TUNED_PEERS = {
    "AdamW": Method(build_adamw),
    "Muon": Method(build_muon),
    "SOAP": Method(build_soap),
    "averaged AdamW": Method(build_averaged_adamw, lambda state, _: state[1][1]),
}
UNTUNED_PEERS = {
    "Schedule-Free AdamW": Method(
        build_schedule_free_adamw, contrib.schedule_free_eval_params
    ),
    "ScheduleFree+": Method(build_schedule_free_plus, lambda state, _: state.average),
    "schedule-free Prodigy": Method(
        lambda _: contrib.schedule_free(contrib.prodigy(betas=(0, 0.999)), 1.0),
        contrib.schedule_free_eval_params,
    ),
    "cosine Prodigy": Method(lambda setting: contrib.prodigy(build_schedule(setting))),
}
