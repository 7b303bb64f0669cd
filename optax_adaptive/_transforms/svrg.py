"""Stochastic variance-reduced gradients (SVRG)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._utils.broadcast import cast_setting, get_concrete_value
from optax_adaptive._utils.collectives import sum_over_devices
from optax_adaptive._utils.real_view import create_real_zeros, from_real, to_real
from optax_adaptive._utils.tree_search import find_states, map_states, select_trainable
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    check_grads,
    check_params,
    check_scalar,
)

type FullGradFn = Callable[[PyTree], PyTree]

_POSITIVE_INTEGER = Constraint(
    lambda x: POSITIVE.predicate(x) and x % 1 == 0, "a positive integer"
)
# Relative difference between `grads` and the gradient of `value_fn` above which `grads`
# counts as altered. It is an order of magnitude above bfloat16 rounding.
_ALTERATION_TOLERANCE = 0.05


class SvrgState(NamedTuple):
    """State of `svrg`.

    Attributes:
        anchor_params: The parameters at the start of this epoch.
        anchor_grad: The full gradient at the anchor, in at least float32. A complex
            leaf has a last axis for its real and imaginary parts.
        anchor_age: Steps taken since the anchor was set.
        anchor_count: The number of consecutive valid anchors. It is 0 before the first,
            and while the correction is disabled because `grads` was altered.

    Examples:
        >>> import optax_adaptive as oa
        >>> print(oa.svrg().init(0.0).anchor_count)
        0
    """

    anchor_params: PyTree
    anchor_grad: PyTree
    anchor_age: jax.Array
    anchor_count: jax.Array


def svrg(
    full_grad_fn: FullGradFn | None = None,
    *,
    epoch_length: int | jax.Array | None = None,
    weight: Scalar = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic variance-reduced gradients: noise vanishes as the run converges.

    The first step of each epoch makes the current parameters the anchor. Each step
    then replaces the gradient `g` by

        full_grad_fn(anchor) + weight * (g - grad(value_fn)(anchor))

    Call `update(grads, state, params, value_fn=batch_loss)`, where `batch_loss(params)`
    is the loss that gave `grads`: the same batch and the same random key. The sign is
    kept.

    Put this first in a chain. The correction is invalid if `grads` was altered earlier,
    for example by clipping or by an enclosing `optax.MultiSteps`. That is checked at
    each anchor, and `grads` then passes through unchanged until the next anchor.

    Args:
        full_grad_fn: Maps parameters to the gradient over all the data, conjugated
            like `grads` if complex. Omit it and `epoch_length` to set anchors with
            `refresh_anchor`; gradients pass through unchanged until the first one.
        epoch_length: Steps per anchor. One pass over the data is a good choice.
        weight: Weight of the correction. 1 is unbiased; elastix uses 0.8.

    Returns:
        A transformation whose state is an `SvrgState`.

    Raises:
        ValueError: If a setting is out of range, or `update` lacks `params` or
            `value_fn`.

    References:
        Johnson and Zhang, Accelerating stochastic gradient descent using predictive
        variance reduction, NeurIPS 2013.

    Examples:
        >>> data = jnp.array([0.0, 4.0])
        >>> def loss(x, batch=data):
        ...     return jnp.mean((x - batch) ** 2) / 2
        >>> tx = optax.chain(svrg(jax.grad(loss), epoch_length=2), optax.sgd(0.5))
        >>> x, state = 0.0, tx.init(0.0)
        >>> for batch in data:
        ...     batch_loss = lambda x: loss(x, batch)
        ...     grad = jax.grad(batch_loss)(x)
        ...     update, state = tx.update(grad, state, x, value_fn=batch_loss)
        ...     print(x := x + update)
        1.0
        1.5
    """
    if (full_grad_fn is None) != (epoch_length is None):
        raise ValueError(
            "Pass both full_grad_fn and epoch_length, or pass neither and call "
            f"refresh_anchor. Got {full_grad_fn=} and {epoch_length=}."
        )
    if full_grad_fn is not None:
        if not callable(full_grad_fn):
            raise ValueError(
                "full_grad_fn must be a function such as jax.grad(full_loss), got "
                f"{full_grad_fn!r}. Under optax.inject_hyperparams, list it in "
                "static_args."
            )
        check_scalar("epoch_length", epoch_length, _POSITIVE_INTEGER)
    check_scalar("weight", weight, NON_NEGATIVE)

    def init_fn(params: PyTree) -> SvrgState:
        check_params(params)
        return SvrgState(
            anchor_params=jax.tree.map(
                lambda p: jnp.zeros_like(p, jnp.result_type(p)), params
            ),
            anchor_grad=jax.tree.map(create_real_zeros, params),
            anchor_age=jnp.zeros((), jnp.int32),
            anchor_count=jnp.zeros((), jnp.int32),
        )

    def update_fn(
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        value_fn: Callable[[PyTree], jax.Array] | None = None,
        **_: Any,
    ) -> tuple[PyTree, SvrgState]:
        if params is None or value_fn is None:
            raise ValueError(
                "svrg needs the parameters and this batch's loss: call "
                "update(grads, state, params, value_fn=lambda p: loss(p, batch))."
            )
        check_grads(updates, state.anchor_grad)
        if full_grad_fn is not None and epoch_length is not None:
            state = _refresh_at_epoch_start(state, params, full_grad_fn, epoch_length)

        def compute_batch_loss(anchor: PyTree) -> jax.Array:
            # Leaves without a gradient, such as activations, come from `params`.
            merged = jax.tree.map(
                lambda a, p: p if a is None else a,
                anchor,
                params,
                is_leaf=lambda a: a is None,
            )
            return value_fn(merged)

        anchor_batch_grads = jax.grad(compute_batch_loss)(state.anchor_params)
        params = select_trainable(params, updates)
        return _correct_gradients(updates, anchor_batch_grads, params, state, weight)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@jax.jit
def _correct_gradients(
    grads: PyTree,
    anchor_batch_grads: PyTree,
    params: PyTree,
    state: SvrgState,
    weight: Scalar,
) -> tuple[PyTree, SvrgState]:
    def cast_leaf(grad: jax.Array, full_grad: jax.Array) -> jax.Array:
        return to_real(grad, full_grad.dtype)

    current = jax.tree.map(cast_leaf, grads, state.anchor_grad)
    # Optax's convention is the conjugate of what jax.grad returns.
    anchored = optax.tree.conj(anchor_batch_grads)
    anchored = jax.tree.map(cast_leaf, anchored, state.anchor_grad)
    is_altered = jax.lax.cond(
        state.anchor_age == 0,
        lambda: _detect_alteration(current, anchored, params, state.anchor_params),
        lambda: False,
    )
    count = jnp.where(is_altered, 0, state.anchor_count)

    def correct_leaf(grad: jax.Array, *real_grads: jax.Array) -> jax.Array:
        current, anchored, full = real_grads
        corrected = full + cast_setting(weight, full.dtype) * (current - anchored)
        return from_real(jnp.where(count > 0, corrected, current), grad)

    age = jnp.asarray(optax.safe_increment(state.anchor_age))
    return (
        jax.tree.map(correct_leaf, grads, current, anchored, state.anchor_grad),
        state._replace(anchor_age=age, anchor_count=count),
    )


def _detect_alteration(
    grads: PyTree, anchor_batch_grads: PyTree, params: PyTree, anchor_params: PyTree
) -> jax.Array:
    """Whether `params` is the anchor, yet `grads` is not the gradient of `value_fn`.

    Only the component along that gradient counts: a term such as weight decay leaves
    the correction valid. Weighting by signs avoids squares, which could overflow.
    """

    def sum_leaf(grad: jax.Array, expected: jax.Array, *points: jax.Array) -> jax.Array:
        error = jnp.sum((grad - expected) * jnp.sign(expected))
        distance = jnp.sum(jnp.abs(jnp.subtract(*map(to_real, points))))
        return jnp.stack([error, jnp.sum(jnp.abs(expected)), distance])

    trees = grads, anchor_batch_grads, params, anchor_params
    sums = list(map(sum_leaf, *map(jax.tree.leaves, trees)))
    error, norm, distance = sum_over_devices([jnp.zeros(3, jnp.float32), sums])
    return (distance == 0) & (jnp.abs(error) > _ALTERATION_TOLERANCE * norm)


def _refresh_at_epoch_start(
    state: SvrgState, params: PyTree, full_grad_fn: FullGradFn, epoch_length: Scalar
) -> SvrgState:
    def refresh_state() -> PyTree:
        return refresh_anchor(state, params, full_grad_fn(params))

    is_first_step = (state.anchor_count == 0) & (state.anchor_age == 0)
    is_epoch_start = is_first_step | (state.anchor_age >= epoch_length)
    if get_concrete_value(is_epoch_start) is None:
        return jax.lax.cond(is_epoch_start, refresh_state, lambda: state)
    # Outside jit, a cond would compile the full gradient again at every step.
    return refresh_state() if is_epoch_start else state


def refresh_anchor(
    state: optax.OptState, params: PyTree, full_grad: PyTree
) -> optax.OptState:
    """Starts a new `svrg` epoch at `params`, with a gradient that you computed.

    Use it when the data comes from an iterator, and under `vmap`, where the automatic
    refresh computes the full gradient at every step.

    Args:
        state: The state of `svrg` or `adaptive_svrg`, inside any wrappers.
        params: The current parameters.
        full_grad: The gradient at `params`, averaged over all the data.

    Returns:
        The state, with the same structure.

    Raises:
        ValueError: If `state` holds no `svrg`, or `full_grad` does not match it.

    Examples:
        >>> state = refresh_anchor(svrg().init(0.0), params=1.0, full_grad=-2.0)
        >>> print(state.anchor_params, state.anchor_grad)
        1.0 -2.0
    """
    if not find_states(state, SvrgState):
        raise ValueError("state holds no svrg, so it has no anchor to refresh.")

    def refresh_node(node: SvrgState) -> SvrgState:
        grad = _restructure("full_grad", full_grad, node.anchor_params)
        anchor = _restructure(
            "params", select_trainable(params, full_grad), node.anchor_params
        )
        new = SvrgState(
            anchor_params=anchor,
            anchor_grad=jax.tree.map(to_real, grad),
            anchor_age=jax.tree.map(jnp.zeros_like, node.anchor_age),
            anchor_count=jax.tree.map(optax.safe_increment, node.anchor_count),
        )
        # Copies, so that the parameters and the state can both be donated.
        return jax.tree.map(lambda x, old: jnp.array(x, old.dtype), new, node)

    return map_states(refresh_node, state, SvrgState)


def _restructure(name: str, tree: PyTree, like: PyTree) -> PyTree:
    """Puts `tree`'s leaves in the structure of `like`, which NNX may have wrapped."""
    leaves = jax.tree.leaves(tree)
    shapes = [jnp.shape(leaf) for leaf in leaves]
    expected = [jnp.shape(leaf) for leaf in jax.tree.leaves(like)]
    if shapes != expected:
        raise ValueError(
            f"{name} has leaves of shapes {shapes}, but the parameters given to init "
            f"had {expected}. Pass svrg the whole tree, outside any masking."
        )
    return jax.tree.structure(like).unflatten(leaves)
