"""Optimizers for noisy gradients, whose gain decays when gradients oscillate."""

import functools
from typing import Any, NamedTuple

import jax
import optax

from optax_adaptive._transforms.adaptive_gain.inner_product import ReduceFn
from optax_adaptive._transforms.adaptive_gain.schedule import (
    AdaptiveGainState,
    GainSchedule,
    apply_gain,
    init_gain,
)
from optax_adaptive._utils.broadcast import (
    broadcast_to_leaves,
    cast_setting,
    resolve_setting,
)
from optax_adaptive._utils.real_view import to_real
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import POSITIVE, as_optimizer, check_tree


def adaptive_sgd(
    gain: Scalar,
    *,
    offset: Scalar = 20.0,
    power: Scalar = 0.602,
    sigmoid_max: Scalar = 1.0,
    sigmoid_min: Scalar = -0.8,
    sigmoid_scale: Scalar = 0.0,
    initial_time: Scalar = 0.0,
    adaptive: bool = True,
    scales: PyTree = None,
    reduce_fn: ReduceFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent with elastix's adaptive gain.

    With the direction `d = g / scales`, each step computes

        update = -gain / (offset + 1 + t)**power * d
        t = max(0, t + sigmoid(-<g, previous d>))

    The inner product spans the whole tree. Aligned gradients decrease the time `t` and
    lengthen the steps; opposed gradients shorten them. Put only clipping or `svrg`
    before this in a chain. After momentum the gain barely anneals, so use
    `with_adaptive_gain` there.

    Args:
        gain: elastix's `a`. `estimate_gain` computes it from a maximum step.
        offset: elastix's `A`. A larger offset delays the decay.
        power: elastix's `alpha`. 0 gives a constant learning rate.
        sigmoid_max: The largest time increment; positive.
        sigmoid_min: The smallest time increment; negative.
        sigmoid_scale: Width of the sigmoid, in units of the inner product. The
            default, 0, is a sign test, which is invariant to the units of the loss.
            1e-8 matches elastix exactly.
        initial_time: The time of the first step.
        adaptive: If False, the time increases by `(sigmoid_max + sigmoid_min) / 2` per
            step and no direction is stored.
        scales: Positive divisors of the gradient: one number, or per leaf, or per
            element. `estimate_scales` computes them.
        reduce_fn: Sums a tree that holds one partial sum per leaf. Needed only for
            parameters sharded by `pmap` or `shard_map(check_vma=False)`.

    Returns:
        A transformation whose state is an `AdaptiveGainState`.

    Raises:
        ValueError: If a setting is out of range or does not match the parameters.

    References:
        Klein, Pluim, Staring and Viergever, Adaptive stochastic gradient descent
        optimisation for image registration, IJCV 81(3), 2009.

    Examples:
        >>> tx = adaptive_sgd(1.0, offset=0.0, power=1.0)
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, -1.0, 1.0):
        ...     update, state = tx.update(grad, state)
        ...     print(update)
        -1.0
        1.0
        -0.5
    """
    schedule = GainSchedule(
        gain, offset, power, sigmoid_max, sigmoid_min, sigmoid_scale, initial_time
    )
    return _create_scaled_gradient(schedule, adaptive, scales, reduce_fn, sign=-1)


def scale_by_adaptive_gain(
    gain: Scalar,
    *,
    offset: Scalar = 20.0,
    power: Scalar = 0.602,
    sigmoid_max: Scalar = 1.0,
    sigmoid_min: Scalar = -0.8,
    sigmoid_scale: Scalar = 0.0,
    initial_time: Scalar = 0.0,
    adaptive: bool = True,
    scales: PyTree = None,
    reduce_fn: ReduceFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adaptive_sgd` with the sign of the gradient kept.

    Follow it with `optax.scale(-1)`. Arguments and state are those of `adaptive_sgd`.

    Examples:
        >>> tx = scale_by_adaptive_gain(2.0, offset=3.0, power=1.0)
        >>> print(tx.update(1.0, tx.init(0.0))[0])
        0.5
    """
    schedule = GainSchedule(
        gain, offset, power, sigmoid_max, sigmoid_min, sigmoid_scale, initial_time
    )
    return _create_scaled_gradient(schedule, adaptive, scales, reduce_fn, sign=1)


def _create_scaled_gradient(
    schedule: GainSchedule,
    adaptive: bool,
    scales: PyTree,
    reduce_fn: ReduceFn | None,
    sign: int,
) -> optax.GradientTransformationExtraArgs:
    schedule.check_values(adaptive)
    check_tree("scales", scales, POSITIVE)

    def init_fn(params: PyTree) -> AdaptiveGainState:
        broadcast_to_leaves("scales", scales, params, 1.0)
        return init_gain(schedule, params, adaptive)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, AdaptiveGainState]:
        resolved = resolve_setting("scales", scales, updates, 1.0)
        return _scale_gradient(schedule, state, updates, resolved, sign, reduce_fn)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@functools.partial(jax.jit, static_argnames=("sign", "reduce_fn"))
def _scale_gradient(
    schedule: GainSchedule,
    state: AdaptiveGainState,
    grads: PyTree,
    scales: PyTree,
    sign: int,
    reduce_fn: ReduceFn | None,
) -> tuple[PyTree, AdaptiveGainState]:
    direction = jax.tree.map(to_real, grads)
    if scales is not None:
        leaves, treedef = jax.tree.flatten(direction)
        divisors = broadcast_to_leaves("scales", scales, grads, 1.0)
        direction = treedef.unflatten(
            leaf / cast_setting(divisor, leaf.dtype)
            for leaf, divisor in zip(leaves, divisors, strict=True)
        )
    return apply_gain(schedule, state, grads, direction, sign=sign, reduce_fn=reduce_fn)


class WithAdaptiveGainState(NamedTuple):
    """State of `with_adaptive_gain`.

    Attributes:
        annealed_state: State of the wrapped optimizer.
        gain_state: State of the gain.

    Examples:
        >>> import optax_adaptive as oa
        >>> state = oa.with_adaptive_gain(optax.adam(0.1)).init(0.0)
        >>> print(state.annealed_state[0].count)
        0
    """

    annealed_state: optax.OptState
    gain_state: AdaptiveGainState


def with_adaptive_gain(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    offset: Scalar = 30.0,
    power: Scalar = 1.0,
    sigmoid_max: Scalar = 1.0,
    sigmoid_min: Scalar = -0.8,
    sigmoid_scale: Scalar = 0.0,
    initial_time: Scalar = 0.0,
    adaptive: bool = True,
    reduce_fn: ReduceFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Anneals any optimizer, with no schedule and no horizon.

    The update of `inner` is multiplied by `((offset + 1) / (offset + 1 + t))**power`,
    which starts at 1. The time changes as in `adaptive_sgd`, with the negated previous
    update of `inner` as the direction: it increases when the last step overshot.

    Args:
        inner: A complete optimizer, whose updates are descent directions. It receives
            `params` and all extra arguments.
        offset: With power 1, the updates are halved at time `offset + 1`.
        power: The exponent of the decay.
        sigmoid_max: As in `adaptive_sgd`.
        sigmoid_min: As in `adaptive_sgd`.
        sigmoid_scale: As in `adaptive_sgd`.
        initial_time: As in `adaptive_sgd`.
        adaptive: As in `adaptive_sgd`.
        reduce_fn: As in `adaptive_sgd`.

    Returns:
        A transformation whose state is a `WithAdaptiveGainState`.

    Raises:
        ValueError: If `inner` is not an optimizer, or a setting is out of range.

    Examples:
        >>> tx = with_adaptive_gain(optax.sgd(0.5), offset=0.0)
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, -1.0, 1.0):
        ...     update, state = tx.update(grad, state)
        ...     print(update)
        -0.5
        0.5
        -0.25
    """
    optimizer = as_optimizer("inner", inner)
    schedule = GainSchedule(
        1.0, offset, power, sigmoid_max, sigmoid_min, sigmoid_scale, initial_time
    )._replace(is_relative=True)
    schedule.check_values(adaptive)

    def init_fn(params: PyTree) -> WithAdaptiveGainState:
        gain_state = init_gain(schedule, params, adaptive)
        return WithAdaptiveGainState(optimizer.init(params), gain_state)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, WithAdaptiveGainState]:
        inner_updates, inner_state = optimizer.update(
            updates, state.annealed_state, params, **extra_args
        )
        updates, gain_state = _anneal_updates(
            schedule, state.gain_state, updates, inner_updates, reduce_fn
        )
        return updates, WithAdaptiveGainState(inner_state, gain_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@functools.partial(jax.jit, static_argnames="reduce_fn")
def _anneal_updates(
    schedule: GainSchedule,
    state: AdaptiveGainState,
    grads: PyTree,
    updates: PyTree,
    reduce_fn: ReduceFn | None,
) -> tuple[PyTree, AdaptiveGainState]:
    direction = jax.tree.map(lambda update: -to_real(update), updates)
    return apply_gain(schedule, state, grads, direction, reduce_fn=reduce_fn)
