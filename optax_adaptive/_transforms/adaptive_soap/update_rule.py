"""Adam in a Kronecker-factored eigenbasis, with Prodigy's learning rate estimate.

It works on stacks of blocks. `network` configures it for `adaptive_soap`, and
`statistical` for `minimize`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_adaptive._preconditioning import eigenbasis
from optax_adaptive._preconditioning.eigenbasis import Basis, KroneckerFactor, Stacks
from optax_adaptive._utils.batching import apply_if
from optax_adaptive._utils.types import PyTree, Scalar

# Gradients are divided by a running maximum, so that their squares stay in range.
# It decays more slowly than any moment, and still forgets an outlier eventually.
_GRAD_SCALE_DECAY = 0.999


class SoapConfig(NamedTuple):
    """The constants of the update rule.

    Attributes:
        momentum_decay: Adam's first decay rate.
        nesterov_weight: The weight of the current gradient beside the momentum.
        variance_decay: Adam's second decay rate.
        factor_decay: The decay rate of the Kronecker factors.
        relative_epsilon: Adam's epsilon, relative to the RMS gradient of the tree.
        estimate_decay: The decay rate of Prodigy's two sums.
        estimate_multiplier: The learning rate over Prodigy's estimate.
        max_rate_growth: The largest factor by which the rate grows in one step.
        max_rate: The upper bound on the rate.
    """

    momentum_decay: Scalar
    nesterov_weight: Scalar
    variance_decay: Scalar
    factor_decay: Scalar
    relative_epsilon: Scalar
    estimate_decay: Scalar
    estimate_multiplier: Scalar
    max_rate_growth: Scalar
    max_rate: Scalar


class SoapState(NamedTuple):
    """State of the update rule. The three trees are in the eigenbasis.

    Attributes:
        rotated_momentum: Exponential moving average of the gradients.
        rotated_variance: Exponential moving average of their squares.
        rotated_grad_sum: Prodigy's weighted sum of the gradients.
        kronecker_factors: The eigenbasis, stacked by leaf shape.
        estimate_numerator: Prodigy's weighted sum of `<gradient, start - params>`. Over
            the 1-norm of `rotated_grad_sum`, it bounds the distance to the minimum.
        estimated_rate: The learning rate before warm-up and annealing.
        grad_scale: The unit in which the gradients above are stored.
        soap_count: The number of updates.
    """

    rotated_momentum: PyTree
    rotated_variance: PyTree
    rotated_grad_sum: PyTree
    kronecker_factors: Basis
    estimate_numerator: jax.Array
    estimated_rate: jax.Array
    grad_scale: jax.Array
    soap_count: jax.Array

    def map_moments(self, function: Callable[[PyTree], PyTree]) -> "SoapState":
        return self._replace(
            rotated_momentum=function(self.rotated_momentum),
            rotated_variance=function(self.rotated_variance),
            rotated_grad_sum=function(self.rotated_grad_sum),
        )


def init_soap_state(
    zeros: PyTree, basis: Basis, initial_rate: float, dtype: DTypeLike
) -> SoapState:
    return SoapState(
        rotated_momentum=zeros,
        rotated_variance=optax.tree.zeros_like(zeros),
        rotated_grad_sum=optax.tree.zeros_like(zeros),
        kronecker_factors=basis,
        estimate_numerator=jnp.zeros((), dtype),
        estimated_rate=jnp.full((), initial_rate, dtype),
        grad_scale=jnp.zeros((), dtype),
        soap_count=jnp.zeros((), jnp.int32),
    )


def sum_stacks(function: Callable[..., jax.Array], *stacks: Stacks) -> Any:
    return sum(jnp.sum(function(*parts)) for parts in zip(*stacks, strict=True))


def update_basis(
    state: SoapState,
    should_refresh: jax.Array,
    decompose: Callable[[KroneckerFactor], jax.Array],
    is_geometric: bool,
) -> SoapState:
    """If `should_refresh`, updates the eigenvectors and moves the moments to them."""

    def refresh(old: tuple[Any, ...]) -> tuple[Any, ...]:
        momentum, variance, grad_sum, basis = old
        basis, transition = eigenbasis.update_eigenvectors(basis, decompose)
        return (
            eigenbasis.rotate(momentum, transition),
            eigenbasis.transfer_magnitudes(variance, transition, is_geometric),
            eigenbasis.rotate(grad_sum, transition),
            basis,
        )

    momentum, variance, grad_sum, basis, *scalars = state
    arrays = apply_if(should_refresh, refresh, (momentum, variance, grad_sum, basis))
    return SoapState(*arrays, *scalars)


def compute_direction(
    state: SoapState,
    grads: Stacks,
    displacement: Stacks,
    config: SoapConfig,
    refresh_fn: Callable[[SoapState], SoapState],
    estimate_mask: Stacks | None = None,
) -> tuple[list[jax.Array], SoapState]:
    """Returns the preconditioned gradient, with entries of order 1, and the new state.

    `displacement` is the start minus the parameters, in the unit of the learning rate.
    With an unrotated basis, `estimate_mask` selects the entries that estimate it.
    """
    dtype = state.estimated_rate.dtype
    tiny, count = jnp.finfo(dtype).tiny, optax.safe_increment(state.soap_count)
    max_grad = jnp.stack([jnp.abs(g).max(initial=tiny) for g in grads]).max()
    # The result does not depend on this scale, so neither do its derivatives.
    grad_scale = jax.lax.stop_gradient(
        jnp.maximum(_GRAD_SCALE_DECAY * state.grad_scale, max_grad)
    )
    rescale = state.grad_scale / grad_scale
    # Normalized samples keep one large gradient from dominating the factors.
    samples = optax.tree.scale(1 / max_grad, grads)
    basis = eigenbasis.update_second_moments(
        state.kronecker_factors, samples, config.factor_decay
    )
    state = refresh_fn(state._replace(kronecker_factors=basis, soap_count=count))
    sample_scale = max_grad / grad_scale
    rotated = optax.tree.scale(
        sample_scale, eigenbasis.rotate(samples, state.kronecker_factors)
    )

    selected = rotated
    if estimate_mask is not None:
        selected = optax.tree.mul(rotated, estimate_mask)
        displacement = optax.tree.mul(displacement, estimate_mask)
    grad_sum = optax.tree.add_scale(
        selected, config.estimate_decay * rescale, state.rotated_grad_sum
    )
    numerator = config.estimate_decay * rescale * state.estimate_numerator
    numerator += sample_scale * sum_stacks(jnp.multiply, samples, displacement)
    estimate = numerator / jnp.maximum(sum_stacks(jnp.abs, grad_sum), tiny)
    rate = jnp.clip(
        config.estimate_multiplier * estimate,
        state.estimated_rate,
        jnp.minimum(config.max_rate_growth * state.estimated_rate, config.max_rate),
    )
    # Prodigy weights each gradient by the square of the rate at its step.
    reweighting = (state.estimated_rate / rate) ** 2

    momentum = optax.tree.update_moment(
        rotated,
        optax.tree.scale(rescale, state.rotated_momentum),
        config.momentum_decay,
        1,
    )
    variance = optax.tree.update_moment(
        rotated,
        optax.tree.scale(rescale**2, state.rotated_variance),
        config.variance_decay,
        2,
    )
    corrected_momentum = optax.incremental_update(
        rotated,
        optax.tree.bias_correction(momentum, config.momentum_decay, count),
        config.nesterov_weight,
    )
    corrected_variance = optax.tree.bias_correction(
        variance, config.variance_decay, count
    )
    mean_variance = sum_stacks(jnp.asarray, corrected_variance) / float(
        max(optax.tree.size(variance), 1)
    )
    floor = config.relative_epsilon**2 * mean_variance + tiny
    direction = jax.tree.map(
        lambda m, v: m * jax.lax.rsqrt(v + floor),
        corrected_momentum,
        corrected_variance,
    )
    direction = eigenbasis.rotate(direction, state.kronecker_factors, inverse=True)
    return direction, state._replace(
        rotated_momentum=momentum,
        rotated_variance=variance,
        rotated_grad_sum=optax.tree.scale(reweighting, grad_sum),
        estimate_numerator=reweighting * numerator,
        estimated_rate=rate,
        grad_scale=grad_scale,
    )
