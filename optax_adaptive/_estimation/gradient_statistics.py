"""Samples the gradients of a noisy loss around the initial point, for `estimate_gain`.

All vectors are flat and in elastix's scaled coordinates, whose origin is the initial
point. `jvp` maps such a vector to the displacement of each point, one per row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._estimation.jacobian import LinearMap, sum_over_probes
from optax_adaptive._utils.flatten import compute_max_abs, normalize

# The number of points whose covariance is measured again after a noisy ranking.
_CANDIDATE_COUNT = 4
# The fraction of max_step over which curvature is measured. Longer steps underestimate
# it on a saturating loss, and shorter ones overestimate it at a kink.
_CURVATURE_STEP_FRACTION = 0.1
# At a saddle point, curvatures of both signs cancel in <v, Hv>, which would decrease
# the gain without bound.
_MIN_COSINE = 0.1
# Two standard deviations of a Gaussian quadratic form are 2 * sqrt(2) * |B|.
_TWO_SIGMA_FACTOR = math.sqrt(8)
# For rule="95percentile", elastix averages three order statistics around this quantile.
_QUANTILE, _ORDER_STATISTIC_COUNT = 0.95, 3


class GradientStatistics(NamedTuple):
    """Sample statistics. Squared norms are in units of `max_abs**2`, to stay in range.

    Attributes:
        displacement: The displacement that one noisy gradient at the origin causes.
        max_abs: The largest gradient entry at the perturbed points.
        signal: The mean squared norm of the exact gradient at those points.
        noise: The mean squared norm of the error of a noisy gradient at those points.
        curvature: The change in gradient per unit step along the dominant eigenvector.
    """

    displacement: jax.Array
    max_abs: jax.Array
    signal: jax.Array
    noise: jax.Array
    curvature: jax.Array


def sample_gradient_statistics(
    grad_fn: Callable[[jax.Array, jax.Array], jax.Array],
    exact_grad_fn: Callable[[jax.Array], jax.Array] | None,
    jvp: LinearMap,
    origin: jax.Array,
    keys: jax.Array,
    max_step: jax.Array,
    rule: str,
) -> GradientStatistics:
    """Evaluates four gradients per key, and runs a power iteration across keys."""

    def scale_to_max_step(direction: jax.Array) -> jax.Array:
        direction = direction / compute_max_abs(direction)
        return direction * (
            max_step / _summarize_displacements(jvp(direction), "2sigma")
        )

    def take_sample(
        dominant_eigenvector: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, tuple[GradientStatistics, jax.Array]]:
        perturbation_key, batch_key, other_batch_key = jax.random.split(key, 3)
        perturbation = scale_to_max_step(
            jax.random.normal(perturbation_key, origin.shape, origin.dtype)
        )
        # The power iteration starts, or restarts, from a random direction.
        is_valid = jnp.isfinite(dominant_eigenvector).all()
        probe = jnp.where(is_valid, dominant_eigenvector, perturbation)
        probe = probe * _CURVATURE_STEP_FRACTION

        # All noisy gradients share one loop, so that the loss is compiled once.
        sample_points, batch_keys = [origin, probe, perturbation], [batch_key] * 3
        if exact_grad_fn is None:
            sample_points.append(perturbation)
            batch_keys.append(other_batch_key)
        origin_grad, probe_grad, noisy_grad, *other_grads = jax.lax.map(
            lambda args: grad_fn(*args),
            (jnp.stack(sample_points), jnp.stack(batch_keys)),
        )

        [reference] = (
            other_grads if exact_grad_fn is None else [exact_grad_fn(perturbation)]
        )
        max_abs = jnp.maximum(compute_max_abs(noisy_grad), compute_max_abs(reference))
        noisy_grad, reference = noisy_grad / max_abs, reference / max_abs
        noise = jnp.sum((noisy_grad - reference) ** 2)
        if exact_grad_fn is None:
            signal, noise = jnp.sum(noisy_grad * reference), noise / 2
        else:
            signal = jnp.sum(reference**2)

        probe_direction, probe_norm = normalize(probe)
        change_direction, change_norm = normalize(probe_grad - origin_grad)
        cosine = jnp.abs(jnp.sum(probe_direction * change_direction))
        grad_unit = compute_max_abs(origin_grad)
        displacement = _summarize_displacements(jvp(origin_grad / grad_unit), rule)
        sample = GradientStatistics(
            grad_unit * displacement, max_abs, signal, noise, change_norm / probe_norm
        )
        # The shifted iteration averages over batches, and converges to the largest
        # positive eigenvalue rather than to a negative one.
        dominant_eigenvector = scale_to_max_step(probe_direction + change_direction)
        return dominant_eigenvector, (sample, jnp.maximum(cosine, _MIN_COSINE))

    _, (samples, cosines) = jax.lax.scan(take_sample, origin + jnp.nan, keys)
    # E|Hv|^2 / E<v, Hv> is the curvature that limits descent on random batches. The
    # first half of the samples is the burn-in of the power iteration for v.
    after_burn_in = slice(len(keys) // 2, None)
    curvatures, norm = normalize(samples.curvature[after_burn_in])
    curvature = norm / jnp.sum(curvatures * cosines[after_burn_in])
    weights = (samples.max_abs / samples.max_abs.max()) ** 2
    return GradientStatistics(
        displacement=samples.displacement.mean(),
        max_abs=samples.max_abs.max(),
        signal=jnp.mean(weights * samples.signal),
        noise=jnp.mean(weights * samples.noise),
        curvature=jnp.where(norm == 0, 0, curvature),
    )


def estimate_covariance_ratios(
    jvp: LinearMap, origin: jax.Array, key: jax.Array, num_probes: int
) -> tuple[jax.Array, jax.Array]:
    """Returns Klein's `sqrt(m_C / tr C)` and `|C| / tr C`, from products with J alone.

    C is the mean of `J_i^T J_i` over points, and `m_C` is the maximum of
    `tr B + sqrt(8) |B|` for `B = J_i C J_i^T`. Norms are Frobenius norms.
    """
    unit_key, ranking_key, point_key = jax.random.split(key, 3)
    # The result involves eighth powers of J, so normalize J first.
    displacements = jvp(jax.random.normal(unit_key, origin.shape, origin.dtype))
    unit, point_count = compute_max_abs(displacements), len(displacements)
    vjp = jax.linear_transpose(jvp, origin)

    def apply_jacobian(tangent: jax.Array) -> jax.Array:
        return jvp(tangent) / unit

    def apply_transpose(cotangent: jax.Array) -> jax.Array:
        return vjp(cotangent)[0] / unit

    def compute_moments(probe: jax.Array) -> tuple[jax.Array, ...]:
        tangents = apply_jacobian(probe)
        product = apply_transpose(tangents) / point_count
        point_traces = jnp.sum(tangents * apply_jacobian(product), axis=1)
        return jnp.sum(probe * product), jnp.sum(product**2), point_traces

    def compute_point_bound(index: jax.Array) -> jax.Array:
        def compute_point_moments(probe: jax.Array) -> tuple[jax.Array, ...]:
            step = apply_transpose(jnp.zeros_like(displacements).at[index].set(probe))
            product = apply_jacobian(apply_transpose(apply_jacobian(step)))
            product = product[index] / point_count
            return jnp.sum(probe * product), jnp.sum(product**2)

        trace, squared_norm = sum_over_probes(
            compute_point_moments, displacements[0], point_key, num_probes
        )
        return trace + _TWO_SIGMA_FACTOR * jnp.sqrt(squared_norm)

    trace, squared_norm, point_traces = sum_over_probes(
        compute_moments, origin, ranking_key, num_probes
    )
    # The maximum of many noisy estimates is biased upward, so measure the top again.
    _, candidates = jax.lax.top_k(point_traces, min(_CANDIDATE_COUNT, point_count))
    max_bound = jax.lax.map(compute_point_bound, candidates).max()
    return unit * jnp.sqrt(max_bound / trace), jnp.sqrt(squared_norm) / trace


def _summarize_displacements(displacements: jax.Array, rule: str) -> jax.Array:
    """Returns a distance that bounds about 95% of the displacements."""
    lengths = jnp.linalg.norm(displacements, axis=1)
    if rule == "2sigma":
        return lengths.mean() + 2 * lengths.std()
    count = min(lengths.size, lengths.size - int(_QUANTILE * lengths.size) + 1)
    largest, _ = jax.lax.top_k(lengths, count)
    return largest[-_ORDER_STATISTIC_COUNT:].mean()
