"""Estimates the settings of the adaptive gain from a maximum step length."""

from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict

import jax
import jax.numpy as jnp

from optax_adaptive._estimation.gradient_statistics import (
    GradientStatistics,
    estimate_covariance_ratios,
    sample_gradient_statistics,
)
from optax_adaptive._estimation.jacobian import (
    PositionsFn,
    flatten_params,
    linearize_positions,
)
from optax_adaptive._utils.broadcast import (
    broadcast_to_leaves,
    cast_setting,
    get_concrete_value,
)
from optax_adaptive._utils.flatten import broadcast_and_flatten, unflatten
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    POSITIVE,
    check_count,
    check_scalar,
    check_tree,
)

_RULES = {"displacement": ("2sigma", "95percentile"), "covariance": ("2sigma",)}
# elastix interpolates sigmoid_min between these values, by the signal fraction.
_SIGMOID_MIN_PURE_NOISE, _SIGMOID_MIN_NO_NOISE = -0.99, -0.01
# elastix's SigmoidScaleFactor: the sigmoid's width over the inner product's noise.
_SIGMOID_WIDTH_FACTOR = 0.1


class GainSettings(TypedDict):
    """Keyword arguments for `adaptive_sgd` or `adaptive_svrg`."""

    gain: jax.Array
    offset: Scalar
    power: float
    scales: PyTree
    sigmoid_max: NotRequired[float]
    sigmoid_min: NotRequired[jax.Array]
    sigmoid_scale: NotRequired[jax.Array]


def estimate_gain(
    loss_fn: Callable[[PyTree, jax.Array], jax.Array],
    params: PyTree,
    key: jax.Array,
    *,
    max_step: Scalar,
    positions_fn: PositionsFn | None = None,
    scales: PyTree = None,
    exact_loss_fn: Callable[[PyTree], jax.Array] | None = None,
    method: Literal["displacement", "covariance"] = "displacement",
    rule: Literal["2sigma", "95percentile"] = "2sigma",
    noise_compensation: bool = True,
    estimate_sigmoid: bool = True,
    curvature_limit: Scalar | None = 2.0,
    offset: Scalar = 20.0,
    num_samples: int = 16,
    num_probes: int = 64,
) -> GainSettings:
    """Estimates the arguments of `adaptive_sgd` from a maximum step length.

    The gain is the largest at which a first step moves about 95% of the parameters,
    or of the points, by less than `max_step`. It is lower if the gradient is mostly
    noise, or if such a step would be unstable. Multiplying the loss by a constant
    leaves the resulting iterates unchanged.

    The cost is `4 * num_samples` gradients, one at a time, and memory linear in the
    number of parameters and points. It works under `jit` and `vmap`.

    Args:
        loss_fn: `loss_fn(params, key)`, a scalar whose randomness comes from `key`.
        params: The initial parameters.
        key: A random key.
        max_step: The maximum displacement, in the units of the parameters or points.
            The loss must be defined this far from `params`.
        positions_fn: Maps parameters to an array of points with coordinates on the
            last axis, or to a vector of numbers. Steps are then measured on these.
        scales: As in `adaptive_sgd`; see `estimate_scales`. Returned in the result.
        exact_loss_fn: `exact_loss_fn(params)`, the loss without noise. It replaces a
            quarter of the gradients and measures the noise more precisely.
        method: `"displacement"` measures the displacements that sampled gradients cause
            (Qiao). `"covariance"` bounds the largest displacement under a model of the
            gradient (Klein), and also works at a stationary point.
        rule: How the displacement method summarizes the displacements: their mean plus
            two standard deviations, or their 95th percentile.
        noise_compensation: Whether to multiply the gain by the signal fraction: the
            fraction of the squared gradient norm that is not noise.
        estimate_sigmoid: Whether to fit the sigmoid to the noise as well.
        curvature_limit: Upper limit on the first gain times the largest curvature.
            Gradient descent diverges above 2. None is elastix's behaviour.
        offset: As in `adaptive_sgd`. Returned in the result.
        num_samples: The number of samples of the loss; at least 2.
        num_probes: Jacobian probes for the covariance method, which is exact for up
            to this many parameters.

    Returns:
        A dict of keyword arguments for `adaptive_sgd` or `adaptive_svrg`. When traced,
        a failure gives a NaN gain, and so NaN updates.

    Raises:
        ValueError: If a setting is out of range, or the gradients are zero or not
            finite.

    References:
        Klein, Pluim, Staring and Viergever, Adaptive stochastic gradient descent
        optimisation for image registration, IJCV 81(3), 2009.

        Qiao, van Lew, Lelieveldt and Staring, Fast automatic step size estimation for
        gradient descent optimization of image registration, IEEE TMI 35(2), 2016.

    Examples:
        >>> import optax_adaptive as oa
        >>> def loss(x, key):
        ...     return 1e6 * (x - 5.0) ** 2
        >>> settings = estimate_gain(loss, 0.0, jax.random.key(0), max_step=0.25)
        >>> tx = oa.adaptive_sgd(**settings)
        >>> update, _ = tx.update(jax.grad(loss)(0.0, None), tx.init(0.0))
        >>> print(f"{update:.3f}")
        0.250
    """
    if rule not in _RULES.get(method, ()):
        raise ValueError(
            f"method={method!r} with rule={rule!r} is unknown. The rules of each "
            f"method are {_RULES}."
        )
    check_scalar("max_step", max_step, POSITIVE)
    # Klein's gain is proportional to the offset, where Qiao's has offset + 1.
    check_scalar("offset", offset, POSITIVE if method == "covariance" else NON_NEGATIVE)
    if curvature_limit is not None:
        check_scalar("curvature_limit", curvature_limit, POSITIVE)
    check_tree("scales", scales, POSITIVE)
    check_count("num_samples", num_samples, 2)
    check_count("num_probes", num_probes)

    flat_params = flatten_params(params)
    dtype, origin = flat_params.dtype, jnp.zeros_like(flat_params)
    step_length, time_offset = (
        cast_setting(max_step, dtype),
        cast_setting(offset, dtype),
    )
    units = 1.0
    if scales is not None:
        divisors = broadcast_to_leaves("scales", scales, params, 1.0)
        units = jax.lax.rsqrt(broadcast_and_flatten(divisors, params, dtype))
    positions_jvp = None
    if positions_fn is not None:
        _, positions_jvp = linearize_positions(positions_fn, params)

    def jvp(tangent: jax.Array) -> jax.Array:
        step = units * tangent
        return step[:, None] if positions_jvp is None else positions_jvp(step)

    def create_grad_fn(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return jax.grad(
            lambda point, *key: fn(unflatten(flat_params + units * point, params), *key)
        )

    keys = jax.random.split(key, num_samples + 1)
    probe_key, sample_keys = keys[0], keys[1:]
    exact_grad_fn = None if exact_loss_fn is None else create_grad_fn(exact_loss_fn)
    statistics = sample_gradient_statistics(
        create_grad_fn(loss_fn),
        exact_grad_fn,
        jvp,
        origin,
        sample_keys,
        step_length,
        rule,
    )

    squared_norm = statistics.signal + statistics.noise
    signal_fraction = statistics.signal / squared_norm
    if exact_loss_fn is None:
        # The samples cannot distinguish a smaller fraction from 0, which gives no gain.
        signal_fraction = jnp.maximum(signal_fraction, 1 / (2 * num_samples))
    compensation = signal_fraction if noise_compensation else 1.0

    if method == "displacement":
        gain = compensation * step_length * (time_offset + 1) / statistics.displacement
        # elastix uses a sign test here. Only rounding error falls within this width.
        width = jnp.finfo(dtype).eps ** 2 * squared_norm
    else:
        max_displacement, concentration = estimate_covariance_ratios(
            jvp, origin, probe_key, num_probes
        )
        gain = jnp.sqrt(compensation / squared_norm) * step_length * time_offset
        gain = gain / (statistics.max_abs * max_displacement)
        width = _SIGMOID_WIDTH_FACTOR * concentration * statistics.noise
    is_valid = _check_gain(gain, statistics)
    if curvature_limit is not None:
        limit = cast_setting(curvature_limit, dtype)
        gain = jnp.minimum(gain, limit * (time_offset + 1) / statistics.curvature)

    gain = jnp.where(is_valid, gain, jnp.nan)
    settings = GainSettings(gain=gain, offset=offset, power=1.0, scales=scales)
    if estimate_sigmoid:
        width = width * statistics.max_abs * statistics.max_abs
        slope = _SIGMOID_MIN_NO_NOISE - _SIGMOID_MIN_PURE_NOISE
        settings["sigmoid_max"] = 1.0
        settings["sigmoid_min"] = _SIGMOID_MIN_PURE_NOISE + slope * signal_fraction
        # A width that overflows falls back to the sign test.
        settings["sigmoid_scale"] = jnp.where(jnp.isfinite(width), width, 0)
    return settings


def _check_gain(gain: jax.Array, statistics: GradientStatistics) -> jax.Array:
    """Returns whether `gain` is valid. Raises if it is invalid and not traced."""
    is_finite = jnp.isfinite(jnp.array(statistics)).all()
    is_valid = is_finite & jnp.isfinite(gain) & (gain > 0)
    if get_concrete_value(is_valid) != 0:
        return is_valid
    if statistics.displacement == 0 or is_finite:
        raise ValueError(
            "The gradients of loss_fn are zero at params, or displace too few points "
            "to measure. Use other initial values, or check that loss_fn and "
            "positions_fn depend on params. For sparse gradients, use rule='2sigma'."
        )
    raise ValueError(
        "The gradients of loss_fn are not finite at params or within max_step of it. "
        "Check the loss, the data and positions_fn, or decrease max_step."
    )
