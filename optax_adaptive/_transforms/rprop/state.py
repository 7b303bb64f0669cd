"""The state of the Rprop family."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_adaptive._transforms.rprop import packed_state, precision, update_rule
from optax_adaptive._utils.broadcast import (
    broadcast_to_leaves,
    cast_setting,
)
from optax_adaptive._utils.types import Numeric, PyTree, Scalar

_ETA_MINUS = 1  # The index of eta_minus in rprop_scalars.
# The rprop_scalars that `update` returned, by id. Checking them again would block every
# call outside jit until the previous one has finished.
_checked_scalars = weakref.WeakValueDictionary[int, jax.Array]()


class _RpropFields(NamedTuple):
    step_words: PyTree
    last_moves: PyTree
    rprop_scalars: jax.Array
    min_step_sizes: PyTree


class RpropState(_RpropFields):
    """State of the Rprop family, a named tuple. `diagnostics` decodes the step sizes.

    Attributes:
        step_words: One integer per parameter: its signed step size and a tag.
        last_moves: With bounds, the bits of each clipped move; otherwise None.
        rprop_scalars: The last `value` (the largest float if there is none), then
            `eta_minus` and `min_step_size`, which complete a pending decrease.
            `eta_minus` is negated if `step_words` has 64-bit leaves. They share one
            array because each array adds dispatch overhead.
        min_step_sizes: `min_step_size` if it is not one number; otherwise None.

    Examples:
        >>> import optax_adaptive as oa
        >>> print(oa.rprop_plus().init(jnp.zeros(3)).step_words.nbytes)
        12
    """

    __slots__ = ()

    def __new__(
        cls,
        step_words: PyTree,
        last_moves: PyTree,
        rprop_scalars: PyTree,
        min_step_sizes: PyTree,
    ) -> Self:
        # Flax and pickle restore NumPy arrays with the saved dtype. This is the last
        # point at which 64-bit ones can be converted, before jit truncates them.
        if (
            isinstance(rprop_scalars, np.ndarray)
            and rprop_scalars.dtype == np.float64
            and jnp.result_type(float) == np.float32
        ):
            step_words = jax.tree.map(precision.narrow_packed_step, step_words)
            last_moves = jax.tree.map(precision.narrow_bits, last_moves)
            scalars = precision.narrow_bits(rprop_scalars.view(np.int64))
            rprop_scalars = scalars.view(np.float32)
            rprop_scalars[..., _ETA_MINUS] = abs(rprop_scalars[..., _ETA_MINUS])
        fields = step_words, last_moves, rprop_scalars, min_step_sizes
        return tuple.__new__(cls, fields)


def stack_scalars(
    loss: jax.Array, eta_minus: Scalar, min_step_size: PyTree, packed_steps: PyTree
) -> jax.Array:
    """Builds `RpropState.rprop_scalars`."""
    min_size = min_step_size if jnp.isscalar(min_step_size) else 0.0
    eta_minus = -eta_minus if _has_64_bit_leaves(packed_steps) else eta_minus
    return jnp.stack([cast_setting(x, loss.dtype) for x in (loss, eta_minus, min_size)])


def _has_64_bit_leaves(packed_steps: PyTree) -> bool:
    return any(jnp.result_type(x) == np.int64 for x in jax.tree.leaves(packed_steps))


def mark_as_checked(state: RpropState) -> None:
    _checked_scalars[id(state.rprop_scalars)] = state.rprop_scalars


def check_not_truncated(state: RpropState) -> None:
    """Raises if 64-bit packed steps were cast to 32 bits, unless `state` is traced."""
    for scalars in jax.tree.leaves(state.rprop_scalars):
        if (
            id(scalars) not in _checked_scalars
            and not isinstance(scalars, jax.core.Tracer)
            and np.asarray(scalars)[_ETA_MINUS] < 0
            and not _has_64_bit_leaves(state.step_words)
        ):
            raise ValueError(
                "This Rprop state was saved with float64 parameters, and a cast to "
                "int32 has destroyed its step sizes. Restore it with jax_enable_x64 "
                "and float64 parameters, or with flax.serialization, which converts it."
            )


def repair_state(state: RpropState) -> RpropState:
    """Inverts a cast from 32 to 64 bits. After the opposite cast, steps become NaN."""
    steps, moves = state.step_words, state.last_moves
    if not _has_64_bit_leaves(steps):
        [scalars] = jax.tree.leaves(state.rprop_scalars)
        nan = packed_state.pack(jnp.float32(jnp.nan), packed_state.MOVED)
        is_truncated = scalars[_ETA_MINUS] < 0
        steps = jax.tree.map(lambda step: jnp.where(is_truncated, nan, step), steps)
        return state._replace(step_words=steps)
    if moves is not None:
        moves = jax.tree.map(precision.repair_move_bits, moves, steps)
    steps = jax.tree.map(precision.repair_packed_step, steps)
    return state._replace(step_words=steps, last_moves=moves)


def create_packed_steps(zeros: PyTree, sizes: Sequence[Numeric]) -> PyTree:
    """Packs one step size per leaf, with the shapes, dtypes and sharding of `zeros`."""
    leaves, treedef = jax.tree.flatten(zeros)
    return treedef.unflatten(
        packed_state.pack(
            leaf + packed_state.clip_step_size(cast_setting(size, leaf.dtype)),
            packed_state.IDLE,
        )
        for leaf, size in zip(leaves, sizes, strict=True)
    )


def get_step_sizes(state: RpropState) -> PyTree:
    """Returns the step size of every parameter, as Shark would report it."""
    check_not_truncated(state)
    leaves, treedef = jax.tree.flatten(repair_state(state).step_words)
    [(_, eta_minus, min_size)] = jax.tree.leaves(state.rprop_scalars)
    min_size = min_size if state.min_step_sizes is None else state.min_step_sizes
    min_sizes = broadcast_to_leaves("min_step_size", min_size, state.step_words, 0.0)

    def decode_leaf(packed_step: jax.Array, min_size: Numeric) -> jax.Array:
        dtype = packed_state.get_float_dtype(packed_step)
        return update_rule.decode_step_size(
            packed_step,
            cast_setting(abs(eta_minus), dtype),
            packed_state.clip_step_size(cast_setting(min_size, dtype)),
        )

    return treedef.unflatten(map(decode_leaf, leaves, min_sizes))


def replace_step_sizes(state: RpropState, sizes: PyTree) -> RpropState:
    """Sets the step sizes, which are matched by key, and clears the stored signs."""
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x, packed_state.get_float_dtype(x)), state.step_words
    )
    sizes = broadcast_to_leaves("sizes", sizes, zeros)
    return state._replace(step_words=create_packed_steps(zeros, sizes))
