"""`adaptive_soap`, the optimizer for training networks on mini-batches."""

from typing import Any

import jax
import optax

from optax_adaptive._transforms.adaptive_soap.network import (
    Settings,
    init_state,
    update_state,
)
from optax_adaptive._transforms.adaptive_soap.state import AdaptiveSoapState
from optax_adaptive._utils.broadcast import broadcast_to_leaves
from optax_adaptive._utils.tree_search import select_trainable
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    check_count,
    check_grads,
    check_scalar,
)

# The work per parameter grows with the block size. At this size it equals that of the
# gradient of about 500 tokens.
_MAX_AXIS_SIZE = 256


def adaptive_soap(
    *,
    weight_decay: Scalar | None = None,
    weight_decay_mask: PyTree = None,
    learning_rate_scale: Scalar = 1.0,
    max_axis_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains a network on mini-batches, with no learning rate and no schedule.

    It replaces `optax.adamw(schedule)`. Put it last in a chain, pass `params` to
    `update`, and evaluate the model at `get_eval_params(state, params)`.

    1. Each leaf is viewed as its most nearly square matrix `G`. Adam runs in the
       eigenbasis of `G G'` and `G' G`, as in SOAP. Vectors and scalars get plain Adam.
    2. The learning rate follows Prodigy's estimate, up to a limit that is relative to
       the initial size of the weights.
    3. The adaptive gain anneals it, and a polynomial average of the iterates takes
       the place of a final decay.

    The state is 24 bytes per parameter in single or half precision, plus two square
    matrices per rotated axis of a block.

    Args:
        weight_decay: Decoupled weight decay. As in `optax.adamw`, it is multiplied by
            the learning rate; 0 turns it off. By default the coefficient is chosen in
            proportion to the learning rate, so it fades as that anneals.
        weight_decay_mask: A tree of booleans or a prefix of one, True where a leaf
            decays, or a function from the parameters to such a tree. By default every
            leaf decays.
        learning_rate_scale: Multiplies the estimated learning rate.
        max_axis_size: Longer axes are split into equal blocks, or left unrotated if
            they index a vocabulary or have no suitable divisor; 256 by default.

    Returns:
        A transformation whose state is an `AdaptiveSoapState`.

    Raises:
        ValueError: If a setting is out of range or does not fit the parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_adaptive as oa
        >>> loss = lambda w: jnp.sum((w - 2) ** 2)
        >>> tx, w = adaptive_soap(), jnp.eye(2)
        >>> state = tx.init(w)
        >>> for _ in range(300):
        ...     updates, state = tx.update(jax.grad(loss)(w), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(oa.get_eval_params(state, w).round(1))
        [[2. 2.]
         [2. 2.]]

    References:
        Vyas et al., SOAP: improving and stabilizing Shampoo using Adam, 2024.

        Mishchenko and Defazio, Prodigy: an expeditiously adaptive parameter-free
        learner, 2023.
    """
    if weight_decay is not None:
        check_scalar("weight_decay", weight_decay, NON_NEGATIVE)
    check_scalar("learning_rate_scale", learning_rate_scale, NON_NEGATIVE)
    max_axis_size = _MAX_AXIS_SIZE if max_axis_size is None else max_axis_size
    check_count("max_axis_size", max_axis_size)

    def resolve_settings(params: PyTree) -> Settings:
        mask = weight_decay_mask
        # An Equinox module of booleans is callable too.
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(params)
        flags = broadcast_to_leaves("weight_decay_mask", mask, params, True)
        return Settings(weight_decay, flags, learning_rate_scale)

    def init_fn(params: PyTree) -> AdaptiveSoapState:
        if jax.tree.leaves(params):
            resolve_settings(params)
        return init_state(params, max_axis_size)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, AdaptiveSoapState]:
        if not jax.tree.leaves(updates):
            return updates, state
        if params is None:
            raise ValueError(
                "params must not be None. Call update(grads, state, params)."
            )
        check_grads(updates, state.average_params)
        params = select_trainable(params, updates)
        return update_state(
            updates, state, params, resolve_settings(params), max_axis_size
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
