"""Estimates per-parameter scales from the Jacobian of the points."""

import jax
import jax.numpy as jnp

from optax_adaptive._estimation.jacobian import (
    PositionsFn,
    flatten_params,
    linearize_positions,
    sum_over_probes,
)
from optax_adaptive._utils.broadcast import cast_setting, get_concrete_value
from optax_adaptive._utils.flatten import get_flat_shapes, split_flat
from optax_adaptive._utils.real_view import get_compute_dtype, is_complex
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import NON_NEGATIVE, check_count, check_scalar


def estimate_scales(
    positions_fn: PositionsFn,
    params: PyTree,
    key: jax.Array | None = None,
    *,
    damping: Scalar = 0.0,
    num_probes: int = 64,
) -> PyTree:
    """Estimates `scales` that equalize the effect of the parameters on the points.

    The scale of parameter `j` is the mean over points of `|d position / d x_j|**2`,
    as in elastix's automatic scales. A parameter that affects no point gets the
    largest scale, and so the shortest steps. The cost is at most `num_probes` Jacobian
    products, one at a time, and the loss is never evaluated.

    Args:
        positions_fn: Maps parameters to an array of points with coordinates on the
            last axis, or to a vector of numbers. Model predictions are suitable.
        params: The parameters at which to measure.
        key: Seeds the random probes. The default is a fixed key.
        damping: Adds this fraction of each leaf's mean scale to all of its scales. Use
            it when some parameters barely affect the points but do affect the loss,
            such as the weights of rare features under a penalty.
        num_probes: The result is exact for up to this many parameters or
            coordinates. Beyond that its relative error is about `sqrt(2/num_probes)`.

    Returns:
        Positive real arrays shaped like `params`, for the `scales` argument of
        `estimate_gain` or `adaptive_sgd`. When traced, a failure gives NaN.

    Raises:
        ValueError: If no parameter affects any point, or a derivative is not finite.

    Examples:
        >>> lever_arms = jnp.array([-30.0, 30.0])
        >>> def compute_heights(params):
        ...     return params["shift"] + lever_arms * jnp.sin(params["angle"])
        >>> scales = estimate_scales(compute_heights, {"angle": 0.0, "shift": 0.0})
        >>> print(scales["angle"], scales["shift"])
        900.0 1.0
    """
    check_scalar("damping", damping, NON_NEGATIVE)
    check_count("num_probes", num_probes)
    key = jax.random.key(0) if key is None else key
    flat_params = flatten_params(params)
    points, jvp = linearize_positions(positions_fn, params)
    if flat_params.size <= num_probes:
        total = sum_over_probes(
            lambda z: z * jnp.sum(jvp(z) ** 2), flat_params, key, num_probes
        )
    else:
        # Probing the output space gives sums of squares, which cannot be negative.
        vjp = jax.linear_transpose(jvp, flat_params)
        total = sum_over_probes(lambda w: vjp(w)[0] ** 2, points, key, num_probes)

    max_scale = total.max()
    is_valid = jnp.isfinite(total).all() & (max_scale > 0)
    if get_concrete_value(is_valid) == 0:
        raise ValueError(
            "The derivatives of positions_fn are all zero or not all finite at params. "
            "Check that it depends smoothly on params, or use other initial values."
        )

    def finalize_leaf(scale: jax.Array, leaf: jax.Array) -> jax.Array:
        scale = scale.mean(axis=-1) if is_complex(leaf) else scale
        scale += cast_setting(damping, scale.dtype) * scale.sum() / max(scale.size, 1)
        scale = jnp.where(scale > 0, scale, max_scale) / len(points)
        return jnp.where(is_valid, scale, jnp.nan).astype(get_compute_dtype(leaf))

    leaves, treedef = jax.tree.flatten(params)
    return treedef.unflatten(
        map(finalize_leaf, split_flat(total, get_flat_shapes(params)), leaves)
    )
