"""Tests a point for descent in memory linear in the number of parameters.

Conjugate gradients run twice on Hessian-vector products from probes. On the gradient,
they give the Newton decrement and step. On a random vector, they reach any negative
curvature, even at a zero gradient (Royer, O'Neill and Wright 2020).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.curvature.equilibration import draw_signs
from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.probe import (
    MAX_RESPONSE_RATIO,
    MIN_RESPONSE_RATIO,
    Bracket,
    Probe,
    compute_target_response,
    create_bracket,
    estimate_rounding_loss,
    evaluate_probe,
    is_descent_hidden,
    update_bracket,
)
from optax_adaptive._solvers.curvature.rounding_limit import RoundingLimit
from optax_adaptive._solvers.problem import FlatProblem, Iterate
from optax_adaptive._utils.flatten import normalize

_GRADIENT_STAGE, _RANDOM_STAGE, _COMPLETE = range(3)
# A stage ends when its residual has fallen by this factor over the root of the size,
# which is well below the share of any one eigenvector in a random vector.
_RESIDUAL_REDUCTION = 0.03
# The step of gradient descent on a direction's curvature, in units of the scales.
_ROTATION_RATE = 0.25
# Differs from the seeds of the equilibration.
_SEED = 1000


class ConjugateGradients(NamedTuple):
    """The state of the test. Vectors are in units of the scales.

    Attributes:
        evidence: The findings so far.
        stage: Which right-hand side is being solved.
        iteration_count: Iterations in this stage.
        is_second_side: Whether `direction` is being probed uphill.
        bracket: The search for the probe's length.
        residual: The residual, relative to the right-hand side.
        direction: The unit vector being probed.
        newton_step: The solution for the unit vector along the gradient.
        newton_change: The Hessian times `newton_step`.
        rounding_limit: The check on the rounding loss in `evidence`.
    """

    evidence: Evidence
    stage: jax.Array
    iteration_count: jax.Array
    is_second_side: jax.Array
    bracket: Bracket
    residual: jax.Array
    direction: jax.Array
    newton_step: jax.Array
    newton_change: jax.Array
    rounding_limit: RoundingLimit

    @classmethod
    def create(
        cls, problem: FlatProblem, point: Iterate, evidence: Evidence, scales: jax.Array
    ) -> "ConjugateGradients":
        evidence = evidence._replace(
            sensitivities=1 / scales,
            signal=jnp.sum((point.params / scales) ** 2),
            rounding_loss=estimate_rounding_loss(problem.eps, point.params, 1 / scales),
        )
        residual, _ = normalize(_restrict(problem, point, scales * point.grad))
        bracket = create_bracket(problem.eps, point.value, evidence.rounding_loss)
        zeros, zero, false = jnp.zeros_like(scales), jnp.int32(0), jnp.bool_(False)
        stage = jnp.int32(_GRADIENT_STAGE)
        return cls(
            evidence,
            stage,
            zero,
            false,
            bracket,
            residual,
            -residual,
            zeros,
            zeros,
            RoundingLimit.create(point).schedule(point, evidence),
        )

    @property
    def is_complete(self) -> jax.Array:
        return self.stage == _COMPLETE

    def advance(
        self,
        problem: FlatProblem,
        point: Iterate,
        scales: jax.Array,
        max_iteration_count: jax.Array,
        material_decrement: jax.Array,
    ) -> "ConjugateGradients":
        """Evaluates one probe. A `material_decrement` makes the random stage moot."""
        move = self.bracket.length * scales * self.direction
        is_reversed = (jnp.sum(move * point.grad) > 0) ^ self.is_second_side
        x = point.params + self.rounding_limit.select_step(
            problem, point, jnp.where(is_reversed, -move, move)
        )
        probe = evaluate_probe(problem, point, x, self.evidence.rounding_loss)
        evidence = self.evidence.record_probe(problem.eps, point, probe)
        target = compute_target_response(
            problem.eps, point.value, evidence.rounding_loss
        )
        is_hidden = self.is_second_side & is_descent_hidden(point, probe)
        ratio = jnp.where(is_hidden, 0, probe.response / target)
        is_too_long = ratio > MAX_RESPONSE_RATIO
        bracket = update_bracket(self.bracket, ratio, is_too_long, probe.is_quadratic)
        is_accepted = (ratio >= MIN_RESPONSE_RATIO) & ~is_too_long
        is_side_done = is_accepted | bracket.is_exhausted
        is_convex = probe.curvature > MIN_RESPONSE_RATIO * probe.response
        is_iteration = is_accepted & is_convex & ~self.is_second_side

        # The recurrence uses the step as clipped and rounded, with unit curvature.
        inverse_root = jnp.where(is_iteration, jax.lax.rsqrt(probe.curvature), 0)
        step = probe.step / scales * inverse_root
        change = _restrict(problem, point, probe.grad_change * scales * inverse_root)
        coefficient = -jnp.sum(self.residual * step)
        residual = self.residual + coefficient * change
        direction, _ = normalize(jnp.sum(residual * change) * step - residual)

        # A flat direction that changes the gradient is near one of negative curvature.
        product = _restrict(problem, point, probe.grad_change * scales)
        product /= jnp.where(is_reversed, -self.bracket.length, self.bracket.length)
        rotated, _ = normalize(self.direction - _ROTATION_RATE * product)
        is_rotated = is_side_done & ~is_too_long & (self.stage == _RANDOM_STAGE)
        direction = jnp.where(
            is_iteration, direction, jnp.where(is_rotated, rotated, self.direction)
        )

        is_gradient_stage = self.stage == _GRADIENT_STAGE
        _, gradient_norm = normalize(_restrict(problem, point, scales * point.grad))
        coefficient = jnp.where(is_gradient_stage, coefficient, 0)
        slope = jnp.where(
            is_gradient_stage, coefficient * gradient_norm, probe.slope * inverse_root
        )
        curvature = jnp.where(is_accepted, 1 / (jnp.sum(step**2) + 1), jnp.inf)
        evidence = evidence._replace(
            decrement=evidence.decrement + slope**2 / 2,
            min_curvature=jnp.minimum(evidence.min_curvature, curvature),
        )

        iteration_count = self.iteration_count + is_iteration
        is_solved = jnp.sum(residual**2) * problem.size < _RESIDUAL_REDUCTION**2
        is_stage_done = (is_side_done & self.is_second_side) | (
            is_iteration & (is_solved | (iteration_count >= max_iteration_count))
        )
        is_measured = is_accepted & ~self.is_second_side & ~probe.is_barrier
        evidence = evidence.record_obstruction(
            problem.eps, point, probe, self.is_second_side, is_measured | is_stage_done
        )
        # An ill-conditioned system that is still unsolved may hide a larger decrement.
        is_unsolved = is_gradient_stage & (iteration_count >= max_iteration_count)
        is_irregular = is_unsolved & evidence.is_ill_conditioned(problem.eps)
        evidence = evidence._replace(is_irregular=evidence.is_irregular | is_irregular)
        stage = jnp.where(
            is_stage_done & (evidence.decrement > material_decrement),
            _COMPLETE,
            self.stage + is_stage_done,
        )
        random = _restrict(problem, point, draw_signs(problem, jnp.int32(_SEED)))
        random = jnp.where(problem.is_active(x, -random), -random, random)
        random /= problem.size**0.5
        length = jnp.where(
            is_iteration, self.bracket.length * jax.lax.rsqrt(ratio), jnp.sqrt(target)
        )
        advanced = ConjugateGradients(
            evidence,
            stage,
            jnp.where(is_stage_done, 0, iteration_count),
            (self.is_second_side | (is_side_done & ~is_iteration)) & ~is_stage_done,
            optax.tree.where(is_side_done, Bracket.create(length), bracket),
            jnp.where(is_stage_done, random, residual),
            jnp.where(is_stage_done, -random, direction),
            self.newton_step + coefficient * step,
            self.newton_change + coefficient * change,
            self.rounding_limit,
        )
        checked = self._check_scales(point, probe)
        return optax.tree.where(self.rounding_limit.is_due, checked, advanced)

    def _check_scales(self, point: Iterate, probe: Probe) -> "ConjugateGradients":
        """Scales that overstate the rounding loss leave the decrement undefined."""
        evidence, limit = self.evidence, self.rounding_limit.record_probe(point, probe)
        is_inflated = (evidence.rounding_loss > limit.value) & (point.value != 0)
        decrement = jnp.where(is_inflated, jnp.nan, evidence.decrement)
        return self._replace(
            evidence=evidence._replace(decrement=decrement), rounding_limit=limit
        )


def _restrict(problem: FlatProblem, point: Iterate, vector: jax.Array) -> jax.Array:
    return jnp.where(problem.is_active(point.params, -point.grad), 0, vector)
