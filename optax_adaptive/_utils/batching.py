"""Conditionals that skip the unused branch under `vmap` too."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_adaptive._utils.types import PyTree


def reduce_any(flags: PyTree) -> jax.Array:
    """Returns whether any element of any leaf is true."""
    return jnp.array([jnp.any(leaf) for leaf in jax.tree.leaves(flags)]).any()


@jax.custom_batching.custom_vmap
def reduce_batch_max(value: jax.Array) -> jax.Array:
    """Returns `value`, or under `vmap` its maximum (logical or) over the batch.

    `lax.cond` evaluates both branches if its predicate is batched. This one is not.
    """
    return value


@reduce_batch_max.def_vmap
def _reduce_batch_axis(
    _axis_size: int, _is_batched: list[bool], value: jax.Array
) -> tuple[jax.Array, bool]:
    return reduce_batch_max(jnp.nanmax(value)), False


def apply_if[State](
    predicate: jax.Array, fn: Callable[[State], State], operand: State
) -> State:
    """Returns `fn(operand)` if `predicate` is true, and `operand` otherwise.

    Under `vmap`, `fn` runs only if `predicate` is true for some batch element.
    """
    select = functools.partial(jnp.where, predicate)
    return jax.lax.cond(
        reduce_batch_max(predicate),
        lambda old: jax.tree.map(select, fn(old), old),
        lambda old: old,
        operand,
    )
