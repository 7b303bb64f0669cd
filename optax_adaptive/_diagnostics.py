"""Extracts the gain, time and step sizes from any optimizer state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._transforms.adaptive_gain.schedule import (
    AdaptiveGainState,
    GainScalars,
)
from optax_adaptive._transforms.adaptive_soap.state import AdaptiveSoapState
from optax_adaptive._transforms.rotated_rprop import RotatedRpropState
from optax_adaptive._transforms.rprop.state import RpropState, get_step_sizes
from optax_adaptive._utils.tree_search import find_states
from optax_adaptive._utils.types import PyTree


class Diagnostics(NamedTuple):
    """The result of `diagnostics`. A field is None if no state provides it.

    Where `optax.partition` holds several groups, `gain` and `time` have one entry per
    group, and `step_sizes` is a list with one tree per group.

    Attributes:
        gain: The gain last applied.
        time: The time that the next step will use.
        step_sizes: Rprop's step sizes, shaped like the parameters. A complex leaf has
            a last axis for its real and imaginary parts. For `rotated_rprop`, whose
            step sizes are in another basis, these are the magnitudes of the last
            update.
        max_step_size: The largest step size.
        learning_rate: The learning rate of `adaptive_soap`'s last update, with warm-up
            and annealing, on the scale of Adam's.

    Examples:
        >>> import optax_adaptive as oa
        >>> result = oa.diagnostics(oa.adaptive_sgd(2.0, offset=0.0).init(0.0))
        >>> print(result.gain, result.time, result.step_sizes)
        2.0 0.0 None
    """

    gain: jax.Array | None
    time: jax.Array | None
    step_sizes: PyTree
    max_step_size: jax.Array | None
    learning_rate: jax.Array | None = None


def diagnostics(state: optax.OptState) -> Diagnostics:
    """Returns the gain, time and step sizes held in `state`. Works under `jit`.

    Args:
        state: An optimizer state inside any Optax wrappers, or an `nnx.Optimizer`.

    Returns:
        A `Diagnostics`.

    Raises:
        ValueError: If the state holds no method of this package.

    Examples:
        >>> import optax_adaptive as oa
        >>> tx = optax.chain(optax.clip(1.0), oa.rprop_plus(0.5))
        >>> print(oa.diagnostics(tx.init(jnp.zeros(2))).step_sizes)
        [0.5 0.5]
    """
    result = extract_diagnostics(state)
    if result.gain is None and result.max_step_size is None:
        raise ValueError(
            "state holds no Rprop or adaptive gain. Pass the state that init or update "
            "returned; restore a checkpoint into such a state first."
        )
    return result


def extract_diagnostics(state: optax.OptState) -> Diagnostics:
    """Like `diagnostics`, but returns all None for a state of another optimizer."""
    # Taking the leaves drops the wrapper that nnx.Optimizer puts around each array.
    nodes = [node.gain_scalars for node in find_states(state, AdaptiveGainState)]
    gains = [GainScalars(*scalars) for scalars in jax.tree.leaves(nodes)]
    sizes = [get_step_sizes(node) for node in find_states(state, RpropState)]
    for node in find_states(state, RotatedRpropState):
        sizes.append(jax.tree.map(jnp.abs, node.last_update))
    maxima = [jnp.max(leaf, initial=0) for leaf in jax.tree.leaves(sizes)]
    rates = [node.applied_rate for node in find_states(state, AdaptiveSoapState)]
    return Diagnostics(
        gain=_stack_groups([scalars.gain for scalars in gains]),
        time=_stack_groups([scalars.time for scalars in gains]),
        step_sizes=sizes[0] if len(sizes) == 1 else sizes or None,
        max_step_size=jnp.max(jnp.array(maxima), initial=0) if sizes else None,
        learning_rate=_stack_groups(jax.tree.leaves(rates)),
    )


def _stack_groups(values: list[jax.Array]) -> jax.Array | None:
    if not values:
        return None
    return jnp.asarray(values[0]) if len(values) == 1 else jnp.stack(values)
