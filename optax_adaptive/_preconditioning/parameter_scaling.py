"""Chooses a unit for each parameter from the starting point and its gradient."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._preconditioning.blocks import MAX_FULL_MATRIX_SIZE
from optax_adaptive._utils.batching import apply_if
from optax_adaptive._utils.flatten import flatten, normalize
from optax_adaptive._utils.real_view import create_real_zeros, get_compute_dtype
from optax_adaptive._utils.types import PyTree, Shape

# A unit is this fraction of its parameter's scale.
_UNIT_FRACTION = 0.1
# A value below eps to this power, relative to the largest, may be rounding error.
_ROUNDING_EXPONENT = 0.75
# A small gradient raises the scale of a zero parameter to at most this multiple of the
# largest magnitude. Step sizes recover from a small scale, but a large one saturates.
_MAX_EXTRAPOLATION = 100.0
# In a large tree, scales within this ratio of their group's are not told apart. The
# layers of a network then share a unit, which keeps their curvature Kronecker-factored.
_MIN_SIGNIFICANT_RATIO = 30.0


def compute_magnitudes(params: PyTree) -> jax.Array:
    """The flat absolute values that `resolve_units` turns into units."""
    leaves = [
        create_real_zeros(x) if isinstance(x, jax.ShapeDtypeStruct) else x
        for x in jax.tree.leaves(params)
    ]
    return jnp.abs(flatten(leaves, get_compute_dtype(*leaves)))


def resolve_units(
    is_first_step: jax.Array, units: jax.Array, grad: jax.Array, shapes: Sequence[Shape]
) -> jax.Array:
    """On the first step, turns the magnitudes in `units` into units."""

    def choose_units(magnitudes: jax.Array) -> jax.Array:
        slopes = jnp.abs(jnp.nan_to_num(grad))
        if grad.size <= MAX_FULL_MATRIX_SIZE:
            return _UNIT_FRACTION * _infer_scales(magnitudes, slopes)
        return _UNIT_FRACTION * _infer_scales_by_leaf(magnitudes, slopes, shapes)

    return apply_if(is_first_step, choose_units, units)


def _infer_scales(magnitudes: jax.Array, slopes: jax.Array) -> jax.Array:
    """Interpolates between one common scale and the `magnitudes` themselves.

    In a physical model each parameter has its own scale, and its gradient is large
    where it is small. The magnitudes of a random start carry no such information. The
    regression of log gradient on log magnitude distinguishes the two.
    """
    x, g = jnp.log(magnitudes), jnp.log(slopes)
    has_magnitude, has_slope = _exclude_rounding_errors(x, g)
    is_paired = has_magnitude & has_slope
    center = _compute_mean(x, jnp.where(is_paired.any(), is_paired, has_magnitude))
    x = jnp.where(has_magnitude, x - center, 0)
    g = jnp.where(has_slope, g - _compute_mean(g, is_paired), 0)
    paired_x = jnp.where(is_paired, x, 0)
    weight = _compute_magnitude_weight(paired_x @ g, paired_x @ x) * is_paired.any()
    # The scale of a parameter that starts at zero follows from its gradient alone.
    extrapolated = jnp.minimum(-g, x.max() + math.log(_MAX_EXTRAPOLATION))
    return jnp.exp(center + weight * jnp.where(has_magnitude, x, extrapolated))


def _compute_magnitude_weight(covariance: jax.Array, variance: jax.Array) -> jax.Array:
    """Minus the regression slope, with one pseudo-observation in favour of 1."""
    return jnp.clip((1 - covariance) / (1 + variance), 0, 1)


def _compute_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1).astype(
        values.dtype
    )


def _exclude_rounding_errors(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which log magnitudes `x` and which log gradients `g` carry information.

    A small value alone may reflect the parameter's units. It is rounding error only if
    the product of magnitude and gradient, which has no such units, is negligible too.
    """
    threshold = _ROUNDING_EXPONENT * math.log(jnp.finfo(x.dtype).eps)

    def is_negligible(values: jax.Array) -> jax.Array:
        return values <= values.max() + threshold

    is_nonzero = x > -jnp.inf
    sensitivity = g + jnp.where(is_nonzero, x, _compute_mean(x, is_nonzero))
    is_insensitive = is_negligible(sensitivity)
    has_slope = (g > -jnp.inf) & ~(is_insensitive & is_negligible(g))
    return is_nonzero & ~(is_insensitive & has_slope & is_negligible(x)), has_slope


def _infer_scales_by_leaf(
    magnitudes: jax.Array, slopes: jax.Array, shapes: Sequence[Shape]
) -> jax.Array:
    """Applies the regression of `_infer_scales` between leaves, then within each."""
    dtype, leaf_count = magnitudes.dtype, len(shapes)
    starts = np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int)
    # A cumulative sum would take quadratic time on a sharded tree.
    leaf_indices = jnp.searchsorted(starts, jnp.arange(magnitudes.size), side="right")

    def sum_by_leaf(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values.astype(dtype), leaf_indices, leaf_count)

    def center_by_leaf(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The geometric mean of each leaf's nonzero values, and the log deviations."""
        logs, counts = (
            jnp.log(jnp.where(values > 0, values, 1)),
            sum_by_leaf(values > 0),
        )
        means = sum_by_leaf(logs) / jnp.maximum(counts, 1)
        deviations = jnp.where(values > 0, logs - means[leaf_indices], 0)
        return jnp.where(counts > 0, jnp.exp(means), 0), deviations

    def keep_significant(scales: jax.Array, default: jax.Array) -> jax.Array:
        is_significant = abs(jnp.log(scales / default)) > math.log(
            _MIN_SIGNIFICANT_RATIO
        )
        return jnp.where(is_significant, scales, default)

    (leaf_magnitudes, x), (leaf_slopes, g) = map(center_by_leaf, (magnitudes, slopes))
    nonzero_count = jnp.count_nonzero(magnitudes).astype(dtype)
    rms = jnp.where(nonzero_count > 0, normalize(magnitudes)[1] / nonzero_count**0.5, 1)
    leaf_scales = jnp.where(
        nonzero_count > 0, _infer_scales(leaf_magnitudes, leaf_slopes), 1
    )
    weights = _compute_magnitude_weight(sum_by_leaf(x * g), sum_by_leaf(x * x))
    scales = leaf_scales[leaf_indices] * jnp.exp(weights[leaf_indices] * x)
    return keep_significant(scales, keep_significant(leaf_scales, rms)[leaf_indices])
