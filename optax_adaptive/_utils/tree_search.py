"""Finds and replaces nodes in pytrees."""

from collections.abc import Callable
from typing import Any

import jax

from optax_adaptive._utils.types import PyTree


def select_trainable(params: PyTree, grads: PyTree) -> PyTree:
    """Replaces leaves without a gradient, such as activation functions, by None."""
    return jax.tree.map(
        lambda grad, param: None if grad is None else param,
        grads,
        params,
        is_leaf=lambda grad: grad is None,
    )


def find_states[State](state: PyTree, state_type: type[State]) -> list[State]:
    """Returns every node of type `state_type`, at any nesting depth."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def map_states[State](
    fn: Callable[[State], Any], state: PyTree, state_type: type[State]
) -> PyTree:
    """Replaces every node of type `state_type` by `fn` of it."""
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, state_type) else node,
        state,
        is_leaf=lambda node: isinstance(node, state_type),
    )
