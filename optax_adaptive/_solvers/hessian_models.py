"""Dense and limited-memory BFGS models, with an active set for bounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._preconditioning import bfgs, lbfgs
from optax_adaptive._solvers.curvature.conjugate_directions import ConjugateDirections
from optax_adaptive._solvers.curvature.conjugate_gradients import ConjugateGradients
from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.probe import Probe
from optax_adaptive._solvers.problem import FlatProblem, Iterate
from optax_adaptive._utils.flatten import normalize

# The number of secant pairs, which is halved where memory matters more than steps.
_MEMORY_SIZE, _MAX_FULL_MEMORY_SIZE = 8, 10**6
# A parameter is unused after this many steps with a gradient of 0. Between kinks, that
# also happens to a parameter in use, but not while the other gradients keep changing.
_MIN_UNUSED_STEPS = 8
# New scales give each row of the Hessian a norm of 1, so this curvature outdates them.
_MAX_SCALED_CURVATURE = 30.0


class Proposal(NamedTuple):
    """A trial step. Lengths are in the norm of the model's Hessian.

    Attributes:
        params: The trial point.
        length: The length of the step.
        decrement: The decrease that the model predicts without a trust region.
        expected_change: The change in gradient that the model predicts, in the
            model's own coordinates.
    """

    params: jax.Array
    length: jax.Array
    decrement: jax.Array
    expected_change: jax.Array


class DenseModel(NamedTuple):
    """Self-scaled BFGS in product form.

    Attributes:
        factor: A square root of the inverse Hessian.
        zero_gradient_counts: For each parameter, the steps since it had a gradient.
    """

    factor: jax.Array
    zero_gradient_counts: jax.Array

    @classmethod
    def create(cls, scales: jax.Array) -> "DenseModel":
        factor = jnp.where(jnp.eye(len(scales), dtype=bool), scales[None], 0)
        return cls(factor, jnp.zeros(len(scales), jnp.int32))

    @property
    def has_stale_scales(self) -> jax.Array:
        """Never, because the updates correct the scales."""
        return jnp.bool_(False)

    def propose(
        self, problem: FlatProblem, point: Iterate, radius: jax.Array
    ) -> tuple["DenseModel", Proposal]:
        """Decouples each parameter that would cross a bound, so it can stop there."""
        if not problem.is_bounded:
            return self, _propose_dense(problem, point, radius, self.factor)

        def get_overshoots(proposal: Proposal) -> jax.Array:
            excess = proposal.params - problem.clip(proposal.params)
            return jnp.where(excess == 0, 0, excess / (proposal.params - point.params))

        def decouple_next(loop: tuple[jax.Array, Proposal]) -> tuple:
            factor, proposal = loop
            index = jnp.argmax(get_overshoots(proposal))
            factor = bfgs.decouple_parameter(factor, bfgs.is_decoupled(factor), index)
            return factor, _propose_dense(problem, point, radius, factor)

        factor, proposal = jax.lax.while_loop(
            lambda loop: jnp.max(get_overshoots(loop[1])) > 0,
            decouple_next,
            (self.factor, _propose_dense(problem, point, radius, self.factor)),
        )
        return self._replace(factor=factor), proposal

    def update(
        self, proposal: Proposal, probe: Probe, weight: jax.Array, growth: jax.Array
    ) -> "DenseModel":
        """Learns `weight` of the measured change in gradient; 0 changes nothing.

        Args:
            proposal: The step.
            probe: Its outcome.
            weight: The rest is the expected change, as in Powell's damping.
            growth: Multiplies the model's steps in all other directions.
        """
        measured = bfgs.multiply_transposed(self.factor, probe.grad_change)
        change = weight * measured + (1 - weight) * proposal.expected_change
        curvature = weight * probe.curvature + (1 - weight) * proposal.length**2
        direction = proposal.expected_change / proposal.length
        factor = bfgs.update_factor(
            growth * self.factor, probe.step, direction, growth * change, curvature
        )
        factor = jnp.where(weight > 0, factor, self.factor)
        # Nothing else would stop the drift of a parameter that the loss no longer uses.
        counts = self.zero_gradient_counts + (weight == 1)
        counts *= (probe.trial.grad == 0) & (probe.grad_change == 0)
        is_drifting = (counts >= _MIN_UNUSED_STEPS) & (probe.step != 0)
        return DenseModel(jnp.where(is_drifting[:, None], factor / 2, factor), counts)

    def start_test(
        self, problem: FlatProblem, point: Iterate, evidence: Evidence
    ) -> ConjugateDirections:
        return ConjugateDirections.create(problem, point, evidence)

    def advance_test(
        self,
        problem: FlatProblem,
        point: Iterate,
        test: Any,
        *_: object,
    ) -> tuple["DenseModel", ConjugateDirections]:
        test, factor = test.advance(problem, point, self.factor)
        return self._replace(factor=factor), test

    def finish_test(self, test: Any) -> "DenseModel":
        return self


def _propose_dense(
    problem: FlatProblem, point: Iterate, radius: jax.Array, factor: jax.Array
) -> Proposal:
    x, newton = point.params, -bfgs.multiply_transposed(factor, point.grad)
    if not problem.is_bounded:
        norm = jnp.sqrt(jnp.sum(newton**2))
        whitened = newton * jnp.where(norm > radius, radius / norm, 1)
        params = x + bfgs.multiply(factor, whitened)
        return Proposal(params, jnp.minimum(norm, radius), norm**2 / 2, whitened)

    decoupled, diagonal = bfgs.is_decoupled(factor), jnp.diagonal(factor)
    bound = jnp.where((newton > 0) == (diagonal > 0), problem.upper, problem.lower)
    limit = jnp.where(decoupled, jnp.abs((bound - x) / diagonal), jnp.inf)
    full = jnp.clip(newton, -limit, limit)
    norm = jnp.sqrt(jnp.sum(full**2))
    whitened = newton * jnp.where(norm > radius, radius / norm, 1)
    reaches_bound = jnp.abs(whitened) >= limit
    whitened = jnp.clip(whitened, -limit, limit)
    params = x + bfgs.multiply(factor, whitened)
    params = jnp.where(decoupled, problem.clip(params), params)
    params = jnp.where(reaches_bound & decoupled & (whitened != 0), bound, params)
    decrement = jnp.sum(full * (newton - full / 2))
    return Proposal(params, jnp.sqrt(jnp.sum(whitened**2)), decrement, whitened)


class LimitedMemoryModel(NamedTuple):
    """L-BFGS in units of the measured scales, with two-metric projection.

    Attributes:
        scales: The unit of each parameter.
        memory: The latest secant pairs.
        pair_count: How many pairs have been stored.
        inverse_curvature: The inverse Hessian outside the span of the pairs.
    """

    scales: jax.Array
    memory: lbfgs.LbfgsMemory
    pair_count: jax.Array
    inverse_curvature: jax.Array

    @classmethod
    def create(cls, scales: jax.Array) -> "LimitedMemoryModel":
        row_count = _MEMORY_SIZE // (1 if scales.size <= _MAX_FULL_MEMORY_SIZE else 2)
        memory = lbfgs.init_memory(row_count, scales.size, scales.dtype)
        return cls(scales, memory, jnp.int32(0), jnp.ones((), scales.dtype))

    @property
    def has_stale_scales(self) -> jax.Array:
        return self.inverse_curvature < 1 / _MAX_SCALED_CURVATURE

    @jax.default_matmul_precision("highest")
    def propose(
        self, problem: FlatProblem, point: Iterate, radius: jax.Array
    ) -> tuple["LimitedMemoryModel", Proposal]:
        """Parameters that steepest descent takes to a bound skip the L-BFGS step."""
        x, grad = point.params, self.scales * point.grad
        descent = -self.inverse_curvature * self.scales * grad
        is_free = jnp.ones(problem.size, bool)
        if problem.is_bounded:
            is_free = ~problem.is_active(x + descent, -grad)
        free_grad = jnp.where(is_free, grad, 0)
        alphas, residual = lbfgs.apply_first_loop(self.memory, free_grad)
        scale = self.inverse_curvature
        direction = scale * lbfgs.apply_second_loop(
            self.memory, alphas, residual, scale
        )
        step = jnp.where(
            is_free, -self.scales * direction, problem.clip(x + descent) - x
        )
        squared_norm = -jnp.sum(step * point.grad)
        # Rounding can make the recursion indefinite.
        is_descent = squared_norm > 0
        norm = jnp.sqrt(
            jnp.where(is_descent, squared_norm, scale * jnp.sum(free_grad**2))
        )
        fraction = jnp.where(norm > radius, radius / norm, 1)
        params = x + fraction * jnp.where(is_free & is_descent, step, descent)
        expected_change = jnp.where(is_free, -fraction * grad, jnp.nan)
        memory = self.memory._replace(
            inverse=jnp.where(is_descent, self.memory.inverse, 0)
        )
        proposal = Proposal(params, fraction * norm, norm**2 / 2, expected_change)
        return self._replace(memory=memory), proposal

    def update(
        self, proposal: Proposal, probe: Probe, weight: jax.Array, growth: jax.Array
    ) -> "LimitedMemoryModel":
        """As `DenseModel.update`. NaN in the expected change marks the active set."""
        is_free, measured = ~jnp.isnan(proposal.expected_change), probe.grad_change
        change = (
            weight * measured * self.scales + (1 - weight) * proposal.expected_change
        )
        step = jnp.where(is_free & (weight > 0), probe.step / self.scales, 0)
        return self._append_pair(step, jnp.where(is_free, change, 0))

    def start_test(
        self, problem: FlatProblem, point: Iterate, evidence: Evidence
    ) -> ConjugateGradients:
        return ConjugateGradients.create(problem, point, evidence, self.scales)

    def advance_test(
        self,
        problem: FlatProblem,
        point: Iterate,
        test: Any,
        *limits: jax.Array,
    ) -> tuple["LimitedMemoryModel", ConjugateGradients]:
        return self, test.advance(problem, point, self.scales, *limits)

    def finish_test(self, test: Any) -> "LimitedMemoryModel":
        """Makes the next step the Newton step that `test` found."""
        return self._append_pair(test.newton_step, test.newton_change)

    @jax.default_matmul_precision("highest")
    def _append_pair(self, step: jax.Array, change: jax.Array) -> "LimitedMemoryModel":
        (step, step_norm), (change, change_norm) = normalize(step), normalize(change)
        weight = jnp.dot(step, change) * step_norm / change_norm
        is_valid = (weight > 0) & (weight < jnp.inf)
        pair = (jnp.where(is_valid, x, 0) for x in (step, change, weight))
        return LimitedMemoryModel(
            self.scales,
            lbfgs.append_secant_pair(self.memory, self.pair_count, *pair),
            self.pair_count + is_valid,
            jnp.where(is_valid, weight, self.inverse_curvature),
        )
