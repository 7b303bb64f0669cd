"""The state of `adaptive_soap`, and the averaged weights that it holds."""

from typing import NamedTuple

import jax
import optax

from optax_adaptive._transforms.adaptive_gain.schedule import AdaptiveGainState
from optax_adaptive._transforms.adaptive_soap.update_rule import SoapState
from optax_adaptive._utils.broadcast import format_leaf_path
from optax_adaptive._utils.flatten import get_flat_shapes
from optax_adaptive._utils.real_view import from_real, to_real
from optax_adaptive._utils.tree_search import find_states
from optax_adaptive._utils.types import PyTree

# Iterate t enters the average with weight t to this power (Shamir and Zhang 2013),
# so that the average spans about the last tenth of the run.
_AVERAGING_EXPONENT = 10.0


class AdaptiveSoapState(NamedTuple):
    """State of `adaptive_soap`. Read it with `get_eval_params` and `diagnostics`.

    Attributes:
        soap_state: The eigenbasis, Adam's moments and the learning rate estimate.
        annealing_state: State of the adaptive gain.
        start_params: The parameters at the first update.
        average_params: The polynomial average of the parameters passed to `update`.
        rounding_residuals: For each half-precision leaf, the part of its updates that
            rounding has not yet applied.
        rate_unit: The initial size of the weights, which is the learning rate's unit.
        applied_rate: The learning rate of the last update.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_adaptive as oa
        >>> print(oa.adaptive_soap().init(jnp.ones(2)).soap_state.soap_count)
        0
    """

    soap_state: SoapState
    annealing_state: AdaptiveGainState
    start_params: PyTree
    average_params: PyTree
    rounding_residuals: PyTree
    rate_unit: jax.Array
    applied_rate: jax.Array


def update_average(average: PyTree, params: PyTree, count: jax.Array) -> PyTree:
    """Adds iterate number `count`, from 1, to a polynomial average in the real view."""
    weight = (1 + _AVERAGING_EXPONENT) / (count + _AVERAGING_EXPONENT)
    return jax.tree.map(lambda *pair: _interpolate(*pair, weight), average, params)


@jax.jit
def _interpolate(mean: jax.Array, leaf: jax.Array, weight: jax.Array) -> jax.Array:
    return mean + weight.astype(mean.dtype) * (to_real(leaf, mean.dtype) - mean)


def get_eval_params(state: optax.OptState, params: PyTree) -> PyTree:
    """Returns the averaged weights, at which to evaluate or export the model.

    Keep training from `params`. Works under `jit`.

    Args:
        state: An optimizer state inside any Optax wrappers, or an `nnx.Optimizer`.
        params: The current parameters.

    Returns:
        A tree with the structure and dtypes of `params`. A leaf that no `adaptive_soap`
        in `state` trains is returned as it is.

    Raises:
        ValueError: If `params` lacks a leaf that `state` averages.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_adaptive as oa
        >>> params = jnp.ones(2)
        >>> print(get_eval_params(oa.adaptive_soap().init(params), params))
        [1. 1.]
    """
    if isinstance(params, optax.LookaheadParams):
        return params._replace(fast=get_eval_params(state, params.fast))
    leaves_with_path, treedef = jax.tree.flatten_with_path(params)
    leaves = {_get_label(path): leaf for path, leaf in leaves_with_path}
    for node in find_states(state, AdaptiveSoapState):
        # Taking the leaf drops the wrapper that nnx.Optimizer puts around each array.
        count = jax.tree.leaves(node.soap_state.soap_count)[0] + 1
        for path, average in jax.tree.leaves_with_path(node.average_params):
            label = _get_label(path)
            if (
                label not in leaves
                or get_flat_shapes(leaves[label])[0] != average.shape
            ):
                raise ValueError(
                    f"params lacks {format_leaf_path(path)} of shape {average.shape}, "
                    "which state averages. Pass the tree that the optimizer updates."
                )
            average = update_average(average, leaves[label], count)
            leaves[label] = from_real(average, leaves[label])
    return treedef.unflatten(leaves.values())


def _get_label(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The keys of `path`, without the `.value` that only some NNX trees end in."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
