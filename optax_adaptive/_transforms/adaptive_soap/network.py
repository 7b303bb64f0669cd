"""The update of `adaptive_soap`: the update rule configured for neural networks.

The state is stored per leaf, so that it is sharded like the parameters, and stacked
within each update.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._preconditioning import eigenbasis
from optax_adaptive._preconditioning.blocks import BlockLayout, build_matrix_layout
from optax_adaptive._preconditioning.eigenbasis import Stacks
from optax_adaptive._transforms.adaptive_gain.schedule import (
    GainScalars,
    GainSchedule,
    apply_gain,
    init_gain,
)
from optax_adaptive._transforms.adaptive_soap.state import (
    AdaptiveSoapState,
    update_average,
)
from optax_adaptive._transforms.adaptive_soap.update_rule import (
    SoapConfig,
    SoapState,
    compute_direction,
    init_soap_state,
    update_basis,
)
from optax_adaptive._utils.broadcast import cast_setting
from optax_adaptive._utils.real_view import (
    create_real_zeros,
    from_real,
    get_compute_dtype,
    to_real,
)
from optax_adaptive._utils.rounding import round_to
from optax_adaptive._utils.types import PyTree, Scalar

# Chosen on the tuning networks of the benchmark. Rates are relative to the initial RMS
# of the weights.
_CONFIG = SoapConfig(
    momentum_decay=0.9,
    nesterov_weight=0.1,
    variance_decay=0.95,
    factor_decay=0.98,
    relative_epsilon=1e-4,
    estimate_decay=0.975,
    estimate_multiplier=4.0,
    max_rate_growth=1.5,
    max_rate=0.12,
)
_SCHEDULE = GainSchedule(gain=1.0, offset=100.0, power=0.5, is_relative=True)
# Below any rate that fine-tuning needs; the estimate only grows.
_INITIAL_RATE = 1.5e-4
# Adam's second moment needs about this many samples.
_WARMUP_STEP_COUNT = 20
# The basis is also refreshed at the second step, so as not to start as plain Adam.
_REFRESH_INTERVAL, _EARLY_REFRESH_STEP = 10, 2
# The default decay per step, over the squared relative rate. Gradient noise inflates
# the weights by that square too, so their norm stays in balance as the rate anneals.
_DEFAULT_DECAY = 0.1
# Weights that outgrow their initial RMS by this factor were initialized at the wrong
# scale, as in a regression on raw targets. The limit on the rate then grows with them.
_MAX_WEIGHT_GROWTH = 10.0


class Settings(NamedTuple):
    """The user's numeric settings; `decay_mask` has one entry per leaf."""

    weight_decay: Scalar | None
    decay_mask: Sequence[Scalar]
    learning_rate_scale: Scalar


def init_state(params: PyTree, max_axis_size: int) -> AdaptiveSoapState:
    gain_state, leaves = init_gain(_SCHEDULE, params), jax.tree.leaves(params)
    dtype, zeros = get_compute_dtype(*leaves), jax.tree.map(create_real_zeros, params)
    basis = eigenbasis.init_basis(_build_layout(zeros, max_axis_size), dtype)
    residuals = [jnp.zeros_like(leaf) for leaf in leaves if _is_half_precision(leaf)]
    state = AdaptiveSoapState(
        soap_state=init_soap_state(zeros, basis, _INITIAL_RATE, dtype),
        annealing_state=gain_state,
        start_params=jax.tree.map(
            lambda x: jnp.zeros_like(x, jnp.result_type(x)), params
        ),
        average_params=optax.tree.zeros_like(zeros),
        rounding_residuals=residuals,
        rate_unit=jnp.zeros((), dtype),
        applied_rate=jnp.zeros((), dtype),
    )
    if leaves:
        return state
    # optax.tree.map_params calls init on no leaves, and an array matches any subtree.
    placeholder = cast(PyTree, jnp.zeros(()))
    soap_state = state.soap_state._replace(kronecker_factors=placeholder)
    return state._replace(soap_state=soap_state, rounding_residuals=jnp.zeros(()))


@functools.partial(jax.jit, static_argnames="max_axis_size")
def update_state(
    grads: PyTree,
    state: AdaptiveSoapState,
    params: PyTree,
    settings: Settings,
    max_axis_size: int,
) -> tuple[PyTree, AdaptiveSoapState]:
    layout = _build_layout(state.average_params, max_axis_size)
    compute_update = functools.partial(_compute_update, layout)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((grads, state)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return compute_update(grads, state, params, settings)
    # A stack mixes differently sharded leaves, so the compiler must partition it.
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (grads, state))
    with jax.sharding.use_abstract_mesh(mesh):
        partitioned = jax.sharding.auto_axes(
            compute_update, axes=mesh.explicit_axes, out_sharding=specs
        )
        return cast(Callable, partitioned)(grads, state, params, settings)


@jax.default_matmul_precision("highest")
def _compute_update(
    layout: BlockLayout,
    grads: PyTree,
    state: AdaptiveSoapState,
    params: PyTree,
    settings: Settings,
) -> tuple[PyTree, AdaptiveSoapState]:
    dtype, is_first_step = state.rate_unit.dtype, state.soap_state.soap_count == 0

    def stack(tree: PyTree) -> list[jax.Array]:
        return layout.stack([to_real(leaf, dtype) for leaf in jax.tree.leaves(tree)])

    def convert_like(leaf: jax.Array, reference: jax.Array) -> jax.Array:
        if jax.typeof(reference).sharding.mesh.auto_axes:
            # A select that is never taken propagates the sharding of `reference`.
            # Without it, all leaves of one stack get the same sharding.
            leaf = jnp.where(state.soap_state.soap_count < 0, reference, leaf)
        return leaf.astype(reference.dtype)

    def unstack(stacks: Stacks) -> PyTree:
        tree = jax.tree.structure(grads).unflatten(layout.unstack(stacks))
        return jax.tree.map(convert_like, tree, state.average_params)

    # Reading the start here, not in init, allows loading weights between the two.
    start = jax.tree.map(
        lambda new, old: jnp.where(is_first_step, new, old).astype(old.dtype),
        params,
        state.start_params,
    )
    grad_stacks, param_stacks = stack(grads), stack(params)
    weight_scale = _measure_weight_scale(param_stacks, layout)
    unit = jnp.where(is_first_step, weight_scale, state.rate_unit)
    growth = jnp.maximum(weight_scale / (_MAX_WEIGHT_GROWTH * unit), 1)
    direction, soap_state = compute_direction(
        state.soap_state.map_moments(stack),
        grad_stacks,
        optax.tree.scale(1 / unit, optax.tree.sub(stack(start), param_stacks)),
        _CONFIG._replace(max_rate=_CONFIG.max_rate * growth),
        _refresh_basis,
    )
    gain_state = state.annealing_state
    gain_state = gain_state._replace(last_direction=stack(gain_state.last_direction))
    _, gain_state = apply_gain(_SCHEDULE, gain_state, grad_stacks, direction)
    direction = unstack(gain_state.last_direction)

    count = soap_state.soap_count
    relative_rate = (
        GainScalars(*gain_state.gain_scalars).gain
        * jnp.minimum(count.astype(dtype) / _WARMUP_STEP_COUNT, 1)
        * soap_state.estimated_rate
    )
    scale = cast_setting(settings.learning_rate_scale, dtype)
    rate = scale * relative_rate * unit
    if settings.weight_decay is None:
        # A scale above 1 must not make the decay unstable.
        decay = _DEFAULT_DECAY * (jnp.minimum(scale, 1) * relative_rate / growth) ** 2
    else:
        decay = rate * cast_setting(settings.weight_decay, dtype)

    old_residuals = iter(state.rounding_residuals)
    results = [
        _update_leaf(*leaves, next(old_residuals) if is_half else None, rate, decay)
        for *leaves, is_half in zip(
            *map(jax.tree.leaves, (direction, grads, params)),
            settings.decay_mask,
            map(_is_half_precision, jax.tree.leaves(start)),
            strict=True,
        )
    ]
    updates = jax.tree.structure(grads).unflatten(update for update, _ in results)
    return updates, AdaptiveSoapState(
        soap_state=soap_state.map_moments(unstack),
        annealing_state=gain_state._replace(last_direction=direction),
        start_params=start,
        average_params=update_average(state.average_params, params, count),
        rounding_residuals=[
            residual for _, residual in results if residual is not None
        ],
        rate_unit=unit,
        applied_rate=rate,
    )


@jax.jit
def _update_leaf(
    direction: jax.Array,
    grad: jax.Array,
    param: jax.Array,
    is_decayed: jax.Array,
    residual: jax.Array | None,
    rate: jax.Array,
    decay: jax.Array,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the update of one leaf, and the part of it that rounding will drop."""
    dtype = direction.dtype
    x, decay = to_real(param, dtype), jnp.where(is_decayed, decay, 0)
    step = -rate.astype(dtype) * direction - decay.astype(dtype) * x
    if residual is None:
        return from_real(step, grad), None
    step += residual
    applied = round_to(x + round_to(step, grad.dtype), param.dtype) - x
    return from_real(step, grad), (step - applied).astype(residual.dtype)


def _refresh_basis(state: SoapState) -> SoapState:
    should_refresh = eigenbasis.is_refresh_step(state.soap_count, _REFRESH_INTERVAL)
    should_refresh |= state.soap_count == _EARLY_REFRESH_STEP
    return update_basis(
        state, should_refresh, eigenbasis.refine_eigenvectors, is_geometric=False
    )


def _measure_weight_scale(stacks: Stacks, layout: BlockLayout) -> jax.Array:
    """The geometric mean of the RMS of the nonzero matrices, else vectors, else 1."""
    mean_squares, is_matrix = [], []
    for stack, group in zip(stacks, layout.groups, strict=True):
        squares = jnp.square(stack).reshape(len(group), -1)
        mean_squares.append(squares.sum(1) / max(squares.shape[1], 1))
        is_matrix += [stack.ndim > 2] * len(group)
    values, is_matrix = jnp.concatenate(mean_squares), jnp.array(is_matrix)
    is_used = (values > 0) & (is_matrix | ~(is_matrix & (values > 0)).any())
    used_count = jnp.maximum(is_used.sum(), 1).astype(values.dtype)
    return jnp.exp(jnp.log(jnp.where(is_used, values, 1)).sum() / (2 * used_count))


def _is_half_precision(leaf: jax.Array) -> bool:
    return jnp.finfo(jnp.result_type(leaf)).bits < jnp.finfo(jnp.float32).bits


def _build_layout(real_tree: PyTree, max_axis_size: int) -> BlockLayout:
    shapes = [leaf.shape for leaf in jax.tree.leaves(real_tree)]
    return build_matrix_layout(shapes, max_axis_size)
