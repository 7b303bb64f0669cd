"""A direct measurement that limits the estimate of the rounding loss.

Sensitivities come from cross terms, which are unbounded where the loss is not convex.
An inflated rounding loss lengthens the probes, which inflates it further, until any
point passes for an exact fit. So a material estimate is checked once, by moving every
parameter a few ulps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.probe import Probe
from optax_adaptive._solvers.problem import FlatProblem, Iterate

# A rounding loss under this fraction of the loss affects no decision.
_MIN_MATERIAL_FRACTION = 1e-6
# The response to this many ulps exceeds the rounding loss by a margin of over 100.
_DISPLACEMENT_ULPS = 8.0
# Multiples of this angle have no pattern that could follow a valley.
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)
# They repeat after this many parameters, which keeps the compiled constant small.
_PATTERN_SIZE = 512


class RoundingLimit(NamedTuple):
    """An upper bound on the rounding loss.

    Attributes:
        value: The bound; NaN until it is measured.
        is_due: Whether the next probe measures it.
    """

    value: jax.Array
    is_due: jax.Array

    @classmethod
    def create(cls, point: Iterate) -> "RoundingLimit":
        return cls(jnp.full_like(point.value, jnp.nan), jnp.bool_(False))

    def schedule(self, point: Iterate, evidence: Evidence) -> "RoundingLimit":
        is_material = evidence.rounding_loss > _get_floor(point)
        return self._replace(is_due=jnp.isnan(self.value) & is_material)

    def select_step(
        self, problem: FlatProblem, point: Iterate, step: jax.Array
    ) -> jax.Array:
        """Replaces `step` if the measurement is due."""
        pattern = np.cos(_GOLDEN_ANGLE * np.arange(min(problem.size, _PATTERN_SIZE)))
        ulps = _DISPLACEMENT_ULPS * (np.sign(pattern) + pattern)
        relative = jnp.asarray(problem.eps * ulps, problem.dtype)
        relative = jnp.resize(relative, (problem.size,))
        return jnp.where(self.is_due, relative * point.params, step)

    def record_probe(self, point: Iterate, probe: Probe) -> "RoundingLimit":
        slopes = jnp.abs(probe.grad_change) + jnp.abs(point.grad)
        value = jnp.sum(jnp.abs(probe.step) * slopes) + _get_floor(point)
        value = jnp.where(probe.trial.value < jnp.inf, value, jnp.inf)
        return RoundingLimit(value, jnp.bool_(False))

    def clip_sensitivities(
        self, eps: float, point: Iterate, sensitivities: jax.Array
    ) -> jax.Array:
        """Limits the response to an epsilon of each parameter to the bound."""
        limits = jnp.sqrt(self.value) / (eps * jnp.abs(point.params))
        return jnp.fmin(sensitivities, limits)


def _get_floor(point: Iterate) -> jax.Array:
    return _MIN_MATERIAL_FRACTION * jnp.abs(point.value)
