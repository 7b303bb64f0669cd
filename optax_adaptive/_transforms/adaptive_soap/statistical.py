"""The update rule of `adaptive_soap`, configured for `minimize` on a noisy loss.

The parameters of a statistical model have their own units, are strongly correlated,
and may start far from the minimum. So each gets a unit, a small tree is rotated as one
vector, and the learning rate has no upper limit.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_adaptive._preconditioning import eigenbasis
from optax_adaptive._preconditioning.blocks import BlockLayout, build_tensor_layout
from optax_adaptive._preconditioning.parameter_scaling import (
    compute_magnitudes,
    resolve_units,
)
from optax_adaptive._transforms.adaptive_gain.schedule import (
    AdaptiveGainState,
    GainScalars,
    GainSchedule,
    apply_gain,
    init_gain,
)
from optax_adaptive._transforms.adaptive_soap.update_rule import (
    SoapConfig,
    SoapState,
    compute_direction,
    init_soap_state,
    update_basis,
)
from optax_adaptive._utils.bounds import Bounds
from optax_adaptive._utils.flatten import (
    broadcast_and_flatten,
    flatten,
    get_flat_shapes,
    unflatten,
)
from optax_adaptive._utils.real_view import to_real
from optax_adaptive._utils.rounding import round_to
from optax_adaptive._utils.types import PyTree

# Chosen on the tuning problems of the noisy benchmark.
_CONFIG = SoapConfig(
    momentum_decay=0.8,
    nesterov_weight=0.0,
    variance_decay=0.95,
    factor_decay=0.999,
    relative_epsilon=1e-6,
    estimate_decay=0.99,
    estimate_multiplier=1.5,
    max_rate_growth=math.inf,
    max_rate=math.inf,
)
_SCHEDULE = GainSchedule(gain=1.0, offset=15.0, power=1.0, is_relative=True)
_INITIAL_RATE = 1e-4
# A noisy basis changes slowly, so it is refreshed this many times less often.
_REFRESH_INTERVAL_FACTOR = 2
# How many steps an iterate may move past a bound. Noise then rarely brings it back
# unless the mean gradient does, and a real change of sign still releases it quickly.
_MAX_OVERSHOOT_STEPS = 30.0


class StatisticalSoapState(NamedTuple):
    """State of `statistical_soap`. Vectors span all parameters, flattened.

    Attributes:
        soap_state: State of the update rule, in `parameter_units`.
        annealing_state: State of the adaptive gain.
        start_point: The first parameters.
        parameter_units: The unit of each parameter.
        pending_step: The part of the steps that bounds and rounding have held back.
    """

    soap_state: SoapState
    annealing_state: AdaptiveGainState
    start_point: jax.Array
    parameter_units: jax.Array
    pending_step: jax.Array


def build_layout(params: PyTree, is_rotated: bool) -> BlockLayout:
    max_axis_size = eigenbasis.MAX_TENSOR_AXIS_SIZE if is_rotated else 1
    return build_tensor_layout(get_flat_shapes(params), max_axis_size)


def statistical_soap(bounds: Bounds) -> optax.GradientTransformationExtraArgs:
    """The default optimizer of `minimize(key=...)`, whose iterates respect `bounds`.

    The projection is lazy, as in dual averaging: steps accumulate beyond a bound, and
    the loss is evaluated at their projection. Projecting each step would let noise
    push the parameters off an active bound, which biases their average.
    """
    # The projection of a step taken in a rotated basis can be an ascent direction.
    is_rotated = not bounds.is_bounded

    def init_fn(params: PyTree) -> StatisticalSoapState:
        magnitudes, layout = (
            compute_magnitudes(params),
            build_layout(params, is_rotated),
        )
        dtype = magnitudes.dtype
        zeros = [jnp.zeros(shape, dtype) for shape in layout.get_stack_shapes()]
        basis = eigenbasis.init_basis(layout, dtype)
        return StatisticalSoapState(
            soap_state=init_soap_state(zeros, basis, _INITIAL_RATE, dtype),
            annealing_state=init_gain(_SCHEDULE, magnitudes),
            start_point=flatten(params, dtype),
            parameter_units=magnitudes,
            pending_step=jnp.zeros_like(magnitudes),
        )

    @jax.default_matmul_precision("highest")
    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, StatisticalSoapState]:
        dtype, layout = state.start_point.dtype, build_layout(params, is_rotated)
        x, grad = flatten(params, dtype), flatten(updates, dtype)
        is_first_step, shapes = (
            state.soap_state.soap_count == 0,
            get_flat_shapes(params),
        )
        units = resolve_units(is_first_step, state.parameter_units, grad, shapes)
        boxes = bounds.create_boxes(params)
        lower = broadcast_and_flatten([box.lower for box in boxes], params, dtype)
        upper = broadcast_and_flatten([box.upper for box in boxes], params, dtype)
        # The active set tells nothing about the distance to go, or about overshooting.
        is_free = ((lower < x) & (x < upper)).astype(dtype)

        direction, soap_state = compute_direction(
            state.soap_state,
            layout.stack_vector(grad * units),
            layout.stack_vector((state.start_point - x - state.pending_step) / units),
            _CONFIG,
            lambda soap_state: _refresh_basis(soap_state, x.size),
            None if is_rotated else layout.stack_vector(is_free),
        )
        step_sizes = soap_state.estimated_rate * units
        step, gain_state = apply_gain(
            _SCHEDULE,
            state.annealing_state,
            grad * is_free,
            step_sizes * layout.unstack_vector(direction),
        )
        step += state.pending_step
        updates = unflatten(step, updates)
        gain = GainScalars(*gain_state.gain_scalars).gain
        margin = _MAX_OVERSHOOT_STEPS * gain * step_sizes
        step = jnp.clip(step, lower - x - margin, upper - x + margin)
        end = jnp.clip(_add_rounded(params, updates, dtype), lower, upper)
        return updates, StatisticalSoapState(
            soap_state, gain_state, state.start_point, units, step - (end - x)
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _add_rounded(params: PyTree, updates: PyTree, dtype: DTypeLike) -> jax.Array:
    """The flat result of `optax.apply_updates`, with the rounding of each leaf."""

    def add_leaf(leaf: jax.Array, update: jax.Array) -> jax.Array:
        step = round_to(to_real(update), update.dtype)
        return round_to(to_real(leaf) + step, leaf.dtype)

    return flatten(jax.tree.map(add_leaf, params, updates), dtype)


def _refresh_basis(state: SoapState, parameter_count: int) -> SoapState:
    interval = eigenbasis.compute_refresh_interval(
        state.kronecker_factors, parameter_count
    )
    should_refresh = eigenbasis.is_refresh_step(
        state.soap_count, _REFRESH_INTERVAL_FACTOR * interval
    )
    return update_basis(
        state, should_refresh, eigenbasis.compute_eigenvectors, is_geometric=True
    )
