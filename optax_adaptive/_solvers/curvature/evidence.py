"""What a test for descent around a point has found so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.curvature.probe import (
    Probe,
    estimate_loss_noise,
    estimate_rounding_loss,
)
from optax_adaptive._solvers.problem import Iterate

# A direction that is flat to rounding error is truly flat only if the others are well
# conditioned: their scaled curvature is at least this many epsilons.
_RANK_GAP_ULPS = 1000.0
# A rise of this many epsilons of the loss confirms a slope.
_MIN_RISE_ULPS = 16.0


class Evidence(NamedTuple):
    """The summary of all probes around a point.

    Attributes:
        decrement: The Newton decrement: the decrease that the probes predict.
        lowest_params: The probed point with the lowest loss.
        lowest_value: Its loss, plus the rounding error that its distance can cause.
        sensitivities: Estimate of the root of the Hessian's diagonal.
        rounding_loss: The change in loss from rounding the parameters.
        signal: The point's squared norm under the Hessian. For a linear model, that is
            the sum of the squared predictions.
        min_curvature: The least curvature, with the diagonal scaled to 1; infinite if
            no direction responded.
        is_irregular: Whether some direction was not quadratic and convex.
        is_obstructed: Whether the first side of the direction being probed met a
            barrier or a non-finite loss, and gave no measurement short of it.
    """

    decrement: jax.Array
    lowest_params: jax.Array
    lowest_value: jax.Array
    sensitivities: jax.Array
    rounding_loss: jax.Array
    signal: jax.Array
    min_curvature: jax.Array
    is_irregular: jax.Array
    is_obstructed: jax.Array

    @classmethod
    def create(cls, point: Iterate, rounding_loss: jax.Array) -> "Evidence":
        zero, zeros = jnp.zeros_like(point.value), jnp.zeros_like(point.params)
        x, value, false = point.params, point.value, jnp.bool_(False)
        return cls(
            zero, x, value, zeros, rounding_loss, zero, zero + jnp.inf, false, false
        )

    def is_ill_conditioned(self, eps: float) -> jax.Array:
        return self.min_curvature < _RANK_GAP_ULPS * eps

    def record_probe(self, eps: float, base: Iterate, probe: Probe) -> "Evidence":
        rounding_loss = estimate_rounding_loss(eps, probe.step, self.sensitivities)
        value = probe.trial.value + estimate_loss_noise(eps, base.value, rounding_loss)
        is_lower = value < self.lowest_value
        return self._replace(
            lowest_params=jnp.where(is_lower, probe.trial.params, self.lowest_params),
            lowest_value=jnp.where(is_lower, value, self.lowest_value),
        )

    def record_obstruction(
        self,
        eps: float,
        base: Iterate,
        probe: Probe,
        is_second_side: jax.Array,
        is_direction_done: jax.Array,
    ) -> "Evidence":
        """Sets the decrement to NaN if a slope leads into a barrier or overflow."""
        rise = probe.trial.value - base.value
        resolution = _MIN_RISE_ULPS * eps * jnp.abs(base.value) + self.rounding_loss
        has_slope = (rise > resolution) & (rise < 2 * probe.slope)
        is_undefined = has_slope & is_second_side & self.is_obstructed
        is_blocked = ~is_second_side & (probe.is_barrier | ~(rise < jnp.inf))
        return self._replace(
            decrement=jnp.where(is_undefined, jnp.nan, self.decrement),
            is_obstructed=(self.is_obstructed | is_blocked) & ~is_direction_done,
        )
