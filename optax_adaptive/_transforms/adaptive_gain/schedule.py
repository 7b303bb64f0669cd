"""elastix's adaptive gain: the update of the time, and the gain that it determines."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._transforms.adaptive_gain.inner_product import (
    LARGE_LEAF_SIZE,
    ReduceFn,
    compute_scaled_product,
)
from optax_adaptive._utils.broadcast import cast_setting
from optax_adaptive._utils.collectives import sum_over_devices
from optax_adaptive._utils.real_view import (
    create_real_zeros,
    from_real,
    get_compute_dtype,
)
from optax_adaptive._utils.tree_search import find_states, map_states
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    check_grads,
    check_params,
    check_scalar,
)

_NEGATIVE = Constraint(lambda x: POSITIVE.predicate(-x), "negative and finite")
# tanh(x / 2) rounds to 1 in float64 beyond this.
_SIGMOID_SATURATION = 40


class AdaptiveGainState(NamedTuple):
    """State of the adaptive gain. `diagnostics` extracts the gain and the time.

    Attributes:
        last_direction: The negated last update, before multiplication by the gain.
            None if `adaptive=False`.
        gain_scalars: The time, its rounding error, the last gain and the scale of
            `last_direction`. They share one array because each array adds dispatch
            overhead.

    Examples:
        >>> import optax_adaptive as oa
        >>> print(oa.adaptive_sgd(1.0).init(jnp.ones(2)).last_direction)
        [0. 0.]
    """

    last_direction: PyTree
    gain_scalars: jax.Array


class GainScalars(NamedTuple):
    """The entries of `AdaptiveGainState.gain_scalars`.

    Attributes:
        time: The time that the next step will use.
        residual: The compensation term of the Kahan sum of the time.
        gain: The gain of the last step; initially, that of the first.
        scale: A power of two that rescales the last direction so that its inner
            products neither overflow nor underflow; 0 if there was no last step.
    """

    time: jax.Array
    residual: jax.Array
    gain: jax.Array
    scale: jax.Array


class GainSchedule(NamedTuple):
    """Maps inner products to time increments, and the time to a gain.

    The gain is `gain / (offset + 1 + time)**power`. If `is_relative`, it is rescaled to
    equal `gain` at time 0. `adaptive_sgd` documents the other fields.
    """

    gain: Scalar
    offset: Scalar
    power: Scalar
    sigmoid_max: Scalar = 1.0
    sigmoid_min: Scalar = -0.8
    sigmoid_scale: Scalar = 0.0
    initial_time: Scalar = 0.0
    is_relative: bool = False

    def check_values(self, adaptive: bool) -> None:
        constraints = {
            "gain": POSITIVE,
            "sigmoid_max": POSITIVE,
            "sigmoid_min": _NEGATIVE,
        }
        for name, value in self._asdict().items():
            check_scalar(name, value, constraints.get(name, NON_NEGATIVE))
        if not adaptive:
            name = "With adaptive=False, sigmoid_max + sigmoid_min"
            check_scalar(name, self.sigmoid_max + self.sigmoid_min, NON_NEGATIVE)

    def compute_gain(self, time: jax.Array) -> jax.Array:
        gain, offset, power = (
            cast_setting(x, time.dtype) for x in (self.gain, self.offset, self.power)
        )
        time_unit = jnp.where(self.is_relative, offset + 1, 1)
        return gain / ((offset + 1 + time) / time_unit) ** power

    def compute_time_increment(self, product: jax.Array, scale: jax.Array) -> jax.Array:
        """Evaluates elastix's shifted sigmoid at `product / scale`."""
        high = cast_setting(self.sigmoid_max, product.dtype)
        low = cast_setting(self.sigmoid_min, product.dtype)
        width = cast_setting(self.sigmoid_scale, product.dtype) * scale
        # Dividing only where tanh is unsaturated keeps the derivatives finite, and
        # makes a width of 0 a sign test.
        is_smooth = jnp.abs(product) < _SIGMOID_SATURATION * width
        ratio = jnp.where(is_smooth, product, 0) / jnp.where(is_smooth, width, 1)
        tanh = jnp.where(is_smooth, jnp.tanh(ratio / 2), jnp.sign(product))
        increment = 2 * tanh * high * low / (low * (1 + tanh) - high * (1 - tanh))
        return jnp.where(jnp.isnan(product), 0, increment)


def init_gain(
    schedule: GainSchedule, params: PyTree, adaptive: bool = True
) -> AdaptiveGainState:
    check_params(params)
    dtype = get_compute_dtype(*jax.tree.leaves(params))
    time, zero = cast_setting(schedule.initial_time, dtype), jnp.zeros((), dtype)
    return AdaptiveGainState(
        jax.tree.map(create_real_zeros, params) if adaptive else None,
        jnp.stack(GainScalars(time, zero, schedule.compute_gain(time), zero)),
    )


def apply_gain(
    schedule: GainSchedule,
    state: AdaptiveGainState,
    grads: PyTree,
    direction: PyTree,
    *,
    sign: int = -1,
    reduce_fn: ReduceFn | None = None,
) -> tuple[PyTree, AdaptiveGainState]:
    """Returns `sign * gain * direction`, typed like `grads`, and updates the time.

    `direction` points uphill, like `grads`, and is in the real view (see `to_real`).
    """
    old = GainScalars(*state.gain_scalars)
    gain = schedule.compute_gain(old.time)
    if state.last_direction is None:
        increment = cast_setting(
            schedule.sigmoid_max + schedule.sigmoid_min, gain.dtype
        )
        new = GainScalars(*_advance_time(old, increment / 2), gain, old.scale)
        stored = None
    else:
        check_grads(grads, state.last_direction)
        product, scale, next_scale = compute_scaled_product(
            grads,
            state.last_direction,
            direction,
            old.scale,
            reduce_fn or sum_over_devices,
        )
        increment = schedule.compute_time_increment(product, scale)
        new = GainScalars(*_advance_time(old, increment), gain, next_scale)
        direction = jax.tree.map(lambda leaf: _order_after(leaf, new.time), direction)
        stored = optax.tree.cast_like(direction, state.last_direction)
    factor = sign * gain
    updates = jax.tree.map(
        lambda d, g: from_real(factor.astype(d.dtype) * d, g), direction, grads
    )
    return updates, AdaptiveGainState(stored, jnp.stack(new))


def _order_after(leaf: jax.Array, time: jax.Array) -> jax.Array:
    """An identity that makes XLA write the direction straight into the state.

    The dependency on `time` orders the write after the last read of the old direction,
    which then needs no copy. XLA does not duplicate a division, so the update reads the
    new state instead of a temporary.
    """
    if leaf.size < LARGE_LEAF_SIZE:
        return leaf
    return leaf / (1 + 0 * time).astype(leaf.dtype)


def _advance_time(
    old: GainScalars, increment: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Kahan summation: a plain float32 sum stalls after a few million steps."""
    increment = increment + old.residual
    time = old.time + increment
    return jnp.maximum(time, 0), jnp.where(time > 0, increment - (time - old.time), 0)


def reset_time(state: optax.OptState, time: Scalar = 0.0) -> optax.OptState:
    """Restarts every adaptive gain in `state`, as elastix does at each resolution.

    The last direction is discarded too, so no inner product spans the reset.

    Args:
        state: An optimizer state that holds an adaptive gain, inside any wrappers.
        time: The time to restart from.

    Returns:
        The state, with the same structure.

    Examples:
        >>> import optax_adaptive as oa
        >>> state = oa.adaptive_sgd(1.0, initial_time=50.0).init(jnp.zeros(3))
        >>> print(oa.diagnostics(oa.reset_time(state)).time)
        0.0
    """
    check_scalar("time", time, NON_NEGATIVE)
    if not find_states(state, AdaptiveGainState):
        raise ValueError("state holds no adaptive gain, so it has no time to reset.")

    def reset_scalars(scalars: jax.Array) -> jax.Array:
        gain = GainScalars(*scalars).gain
        zero = jnp.zeros_like(gain)
        return jnp.stack(GainScalars(cast_setting(time, gain.dtype), zero, gain, zero))

    def reset_node(node: AdaptiveGainState) -> AdaptiveGainState:
        # Mapping keeps the wrapper that nnx.Optimizer puts around each array.
        scalars = jax.tree.map(reset_scalars, node.gain_scalars)
        return node._replace(gain_scalars=scalars)

    return map_states(reset_node, state, AdaptiveGainState)
