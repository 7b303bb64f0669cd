"""Applies the Rprop update to a tree, with its settings and constraints."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._transforms.rprop import packed_state, update_rule
from optax_adaptive._transforms.rprop.state import (
    RpropState,
    check_not_truncated,
    create_packed_steps,
    mark_as_checked,
    repair_state,
    stack_scalars,
)
from optax_adaptive._transforms.rprop.update_rule import (
    DECREASE_FACTOR,
    INCREASE_FACTOR,
    LossStatus,
    SignChangeAction,
    StepLimits,
)
from optax_adaptive._utils.bounds import Bounds, Box, check_bounds
from optax_adaptive._utils.broadcast import (
    NUMERIC_TYPES,
    broadcast_to_leaves,
    cast_setting,
    resolve_setting,
)
from optax_adaptive._utils.real_view import create_real_zeros, from_real, to_real
from optax_adaptive._utils.rounding import round_to
from optax_adaptive._utils.tree_search import select_trainable
from optax_adaptive._utils.types import Numeric, PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    check_grads,
    check_order,
    check_params,
    check_scalar,
    check_tree,
)

type FeasibleFn = Callable[[PyTree], PyTree]

_POSITIVE_OR_INFINITE = Constraint(lambda x: x > 0, "positive")


class RpropSettings(NamedTuple):
    """The numeric settings that an Rprop update depends on."""

    eta_minus: Scalar
    eta_plus: Scalar
    min_step_size: PyTree
    max_step_size: PyTree
    bounds: Bounds = Bounds(None, None)

    def check_values(self) -> None:
        check_scalar("eta_minus", self.eta_minus, DECREASE_FACTOR)
        check_scalar("eta_plus", self.eta_plus, INCREASE_FACTOR)
        check_tree("min_step_size", self.min_step_size, NON_NEGATIVE)
        check_tree("max_step_size", self.max_step_size, _POSITIVE_OR_INFINITE)
        check_bounds(self.bounds.lower, self.bounds.upper)

    def check_intervals(self, params: PyTree = None) -> None:
        """Checks the order of the limits; without `params`, of scalar ones only."""
        for lower_name, lower, upper_name, upper in (
            ("min_step_size", self.min_step_size, "max_step_size", self.max_step_size),
            ("lower", self.bounds.lower, "upper", self.bounds.upper),
        ):
            if params is not None:
                check_order(params, lower_name, lower, upper_name, upper)
            elif jnp.isscalar(lower) and jnp.isscalar(upper):
                check_order(0.0, lower_name, lower, upper_name, upper)

    def resolve(self, params: PyTree) -> "RpropSettings":
        """Applies `resolve_setting` to the settings that may be given per element."""
        limits = self.min_step_size, self.max_step_size, *self.bounds
        if all(x is None or isinstance(x, NUMERIC_TYPES) for x in limits):
            return self
        return RpropSettings(
            self.eta_minus,
            self.eta_plus,
            resolve_setting("min_step_size", self.min_step_size, params, 0.0),
            resolve_setting("max_step_size", self.max_step_size, params, math.inf),
            self.bounds.resolve(params),
        )


def create_rprop(
    action: SignChangeAction,
    initial_step_size: PyTree,
    settings: RpropSettings,
    is_feasible: FeasibleFn | None = None,
    keep_sign: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Validates the settings and builds the variant that `action` selects."""
    check_tree("initial_step_size", initial_step_size, POSITIVE)
    settings.check_values()
    settings.check_intervals()
    if not (is_feasible is None or callable(is_feasible)):
        raise ValueError(f"is_feasible must be a function, got {is_feasible!r}.")
    max_float = float(jnp.finfo(jnp.result_type(float)).max)
    if isinstance(settings.max_step_size, float) and settings.max_step_size > max_float:
        # Shark's default, 1e100, would overflow in the cast to float32.
        settings = settings._replace(max_step_size=math.inf)
    is_bounded = settings.bounds.is_bounded

    def init_fn(params: PyTree) -> RpropState:
        check_params(params)
        settings.check_intervals(params)
        sizes = broadcast_to_leaves("initial_step_size", initial_step_size, params)
        steps = create_packed_steps(jax.tree.map(create_real_zeros, params), sizes)
        min_size = settings.min_step_size
        if any(not isinstance(x, NUMERIC_TYPES) for x in jax.tree.leaves(min_size)):
            # Only pandas data is converted here, since lists are the stored format.
            min_size = settings.resolve(params).min_step_size
        return RpropState(
            step_words=steps,
            last_moves=jax.tree.map(jnp.zeros_like, steps) if is_bounded else None,
            rprop_scalars=stack_scalars(
                update_rule.create_loss_sentinel(), settings.eta_minus, min_size, steps
            ),
            min_step_sizes=(
                None if jnp.isscalar(min_size) else jax.tree.map(jnp.array, min_size)
            ),
        )

    def update_fn(
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        value: Scalar | None = None,
        **_: Any,
    ) -> tuple[PyTree, RpropState]:
        if action is SignChangeAction.UNDO_IF_LOSS_INCREASED and value is None:
            raise ValueError(
                "irprop_plus needs the loss: call tx.update(grads, state, params, "
                "value=loss). If value cannot be passed, use rprop_plus."
            )
        if not is_bounded and is_feasible is None:
            params = None
        elif params is None:
            raise ValueError(
                "lower, upper and is_feasible need the parameters: call "
                "tx.update(grads, state, params)."
            )
        else:
            params = select_trainable(params, updates)
        check_not_truncated(state)
        resolved = settings.resolve(updates)
        updates, new_state = _update_tree(
            resolved, updates, state, params, value, action, is_feasible, keep_sign
        )
        mark_as_checked(new_state)
        return updates, new_state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


class _LeafResult(NamedTuple):
    update: jax.Array
    packed_step: jax.Array
    move_bits: jax.Array | None


@functools.partial(jax.jit, static_argnames=("action", "is_feasible", "keep_sign"))
def _update_tree(
    settings: RpropSettings,
    grads: PyTree,
    state: RpropState,
    params: PyTree,
    value: jax.Array | None,
    action: SignChangeAction,
    is_feasible: FeasibleFn | None,
    keep_sign: bool,
) -> tuple[PyTree, RpropState]:
    check_grads(grads, state.step_words)
    state = repair_state(state)
    last_loss, _, _ = state.rprop_scalars
    loss_status, last_loss = update_rule.classify_loss(value, last_loss)
    leaves, treedef = jax.tree.flatten(grads)
    packed_steps = jax.tree.leaves(state.step_words)
    limits = _create_limits(settings, grads, packed_steps)
    boxes = last_moves = [None] * len(leaves)
    if state.last_moves is not None:
        boxes = settings.bounds.create_boxes(params)
        last_moves = jax.tree.leaves(state.last_moves)
    results = [
        _update_leaf(*args, loss_status, action)
        for args in zip(leaves, packed_steps, limits, boxes, last_moves, strict=True)
    ]

    if is_feasible is not None:
        moves = treedef.unflatten(result.update for result in results)
        flags = is_feasible(optax.apply_updates(params, moves))
        flags = broadcast_to_leaves("The result of is_feasible", flags, grads)
        results = list(map(_reject_infeasible_leaf, results, flags, limits))

    updates = treedef.unflatten(-r.update if keep_sign else r.update for r in results)
    steps = treedef.unflatten(result.packed_step for result in results)
    move_bits = treedef.unflatten(result.move_bits for result in results)
    return updates, state._replace(
        step_words=steps,
        last_moves=None if state.last_moves is None else move_bits,
        rprop_scalars=stack_scalars(
            last_loss, settings.eta_minus, settings.min_step_size, steps
        ),
    )


def _create_limits(
    settings: RpropSettings, grads: PyTree, packed_steps: list[jax.Array]
) -> list[StepLimits]:
    """Returns the limits of each leaf, shared where equal to reduce compile time."""
    lows = broadcast_to_leaves("min_step_size", settings.min_step_size, grads, 0.0)
    highs = broadcast_to_leaves(
        "max_step_size", settings.max_step_size, grads, math.inf
    )
    cache: dict[object, StepLimits] = {}
    limits = []
    for packed_step, low, high in zip(packed_steps, lows, highs, strict=True):
        dtype = packed_state.get_float_dtype(packed_step)
        key = dtype, id(low), id(high)
        if key not in cache:
            cache[key] = StepLimits(
                cast_setting(settings.eta_minus, dtype),
                cast_setting(settings.eta_plus, dtype),
                packed_state.clip_step_size(cast_setting(low, dtype)),
                packed_state.clip_step_size(cast_setting(high, dtype)),
            )
        limits.append(cache[key])
    return limits


@functools.partial(jax.jit, static_argnames="action")
def _update_leaf(
    grad: jax.Array,
    packed_step: jax.Array,
    limits: StepLimits,
    box: Box | None,
    last_move_bits: jax.Array | None,
    loss_status: LossStatus | None,
    action: SignChangeAction,
) -> _LeafResult:
    """Jitted so that leaves of equal shape are traced once."""
    real_grad = to_real(grad) if box is None else box.project_gradient(to_real(grad))
    packed_step = update_rule.update_packed_step(
        packed_step, real_grad, limits, loss_status, action
    )
    move = packed_state.decode_move(packed_step)
    if box is None or last_move_bits is None:
        return _LeafResult(from_real(move, grad), packed_step, None)

    _, tag = packed_state.unpack(packed_step)
    last_move = packed_state.from_bits(last_move_bits)
    move = jnp.where(tag == packed_state.UNDONE, -last_move, move)
    bits = _clip_move(move, box, grad)
    return _LeafResult(from_real(packed_state.from_bits(bits), grad), packed_step, bits)


def _clip_move(move: jax.Array, box: Box, like: jax.Array) -> jax.Array:
    """Returns the bits of `move`, clipped to end in `box` when typed like `like`."""
    x, lower, upper = box
    dtype = min(like.dtype, x.dtype, key=lambda dtype: jnp.finfo(dtype).nmant)
    move = round_to(jnp.clip(move.astype(x.dtype), lower - x, upper - x), dtype)
    # x + (bound - x) can round to a point just beyond the bound.
    end, ulp = x + move, jnp.abs(move) * float(jnp.finfo(dtype).eps)
    corrected = round_to(jnp.where(end > upper, move - ulp, move + ulp), dtype)
    # Selecting between integers last stops XLA from recomputing from the old state.
    return jnp.where(
        (end > upper) | (end < lower),
        packed_state.to_bits(corrected),
        packed_state.to_bits(move),
    )


def _reject_infeasible_leaf(
    result: _LeafResult, is_feasible: Numeric, limits: StepLimits
) -> _LeafResult:
    if not jnp.issubdtype(jnp.result_type(is_feasible), jnp.bool_):
        raise ValueError(
            f"is_feasible must return booleans, got {jnp.result_type(is_feasible)}. "
            "Return a comparison, such as `params > 0`."
        )
    packed_step = update_rule.reject_infeasible_step(
        result.packed_step, jnp.asarray(is_feasible), limits
    )
    accepted = packed_step == result.packed_step
    update = from_real(jnp.where(accepted, to_real(result.update), 0), result.update)
    move_bits = None if result.move_bits is None else result.move_bits * accepted
    return _LeafResult(update, packed_step, move_bits)
