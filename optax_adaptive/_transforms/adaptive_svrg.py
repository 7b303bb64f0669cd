"""SVRG combined with the adaptive gain."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._transforms.adaptive_gain.inner_product import ReduceFn
from optax_adaptive._transforms.adaptive_gain.schedule import reset_time
from optax_adaptive._transforms.adaptive_gain.transform import adaptive_sgd
from optax_adaptive._transforms.svrg import FullGradFn, SvrgState, svrg
from optax_adaptive._utils.types import PyTree, Scalar


def adaptive_svrg(
    gain: Scalar,
    full_grad_fn: FullGradFn | None = None,
    *,
    epoch_length: int | jax.Array | None = None,
    weight: Scalar = 1.0,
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
    """`svrg` followed by `adaptive_sgd`, with the time reset at each new anchor.

    This is elastix's variance-reduced optimizer. Call `update` as for `svrg`. The state
    does not depend on the gain, so each epoch may use a new result of `estimate_gain`.

    Args:
        gain: As in `adaptive_sgd`, as are `offset` and the arguments after it.
        full_grad_fn: As in `svrg`.
        epoch_length: As in `svrg`.
        weight: As in `svrg`.

    Returns:
        A transformation whose state is a pair: `SvrgState`, `AdaptiveGainState`.

    Raises:
        ValueError: In the same cases as `svrg` and `adaptive_sgd`.

    Examples:
        >>> loss = lambda x: (x - 2) ** 2 / 2
        >>> tx = adaptive_svrg(0.5, jax.grad(loss), epoch_length=10, offset=0.0)
        >>> print(tx.update(-2.0, tx.init(0.0), 0.0, value_fn=loss)[0])
        1.0
    """
    variance_reduction = svrg(full_grad_fn, epoch_length=epoch_length, weight=weight)
    descent = adaptive_sgd(
        gain,
        offset=offset,
        power=power,
        sigmoid_max=sigmoid_max,
        sigmoid_min=sigmoid_min,
        sigmoid_scale=sigmoid_scale,
        initial_time=initial_time,
        adaptive=adaptive,
        scales=scales,
        reduce_fn=reduce_fn,
    )

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        svrg_state, gain_state = state
        updates, svrg_state = variance_reduction.update(
            updates, svrg_state, params, **extra_args
        )
        assert isinstance(svrg_state, SvrgState)
        should_reset = (svrg_state.anchor_age == 1) & (svrg_state.anchor_count > 1)
        gain_state = jax.tree.map(
            lambda new, old: old if new is old else jnp.where(should_reset, new, old),
            reset_time(gain_state, initial_time),
            gain_state,
        )
        updates, gain_state = descent.update(updates, gain_state)
        return updates, (svrg_state, gain_state)

    init_fn = optax.chain(variance_reduction, descent).init
    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
