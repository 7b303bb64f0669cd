"""Tests a point for descent along a full set of conjugate directions.

Each column of the BFGS factor is probed in turn, and the later columns are made
conjugate to it. That is a Cholesky factorization of the Hessian in which each pivot is
measured after its elimination, so it resolves curvature that rounding would remove
from the Hessian's entries. A direction that is not quadratic and convex is probed on
both sides, at geometrically growing distances.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._preconditioning import bfgs
from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.probe import (
    MAX_FAR_NONLINEARITY,
    MAX_RESPONSE_RATIO,
    MIN_RESPONSE_RATIO,
    Bracket,
    Probe,
    compute_target_response,
    create_bracket,
    estimate_decrement,
    estimate_loss_noise,
    estimate_rounding_loss,
    estimate_sensitivities,
    evaluate_probe,
    is_descent_hidden,
    is_near_rounding,
    update_bracket,
)
from optax_adaptive._solvers.curvature.rounding_limit import RoundingLimit
from optax_adaptive._solvers.problem import FlatProblem, Iterate

# A probe is repeated if earlier columns explain more than this share of its response.
_MAX_EXPLAINED_SHARE = 0.3
# On a loss that is not quadratic, such repetitions need not converge.
_MAX_CORRECTION_TRIALS = 7
# A direction is flat to rounding error once that is this fraction of the target.
_MAX_STEP_ROUNDING = 0.01
# A scaled singular value of fewer epsilons belongs to a null direction.
_NULL_ULPS = 30
# A quadratic probe beyond this multiple of the target has inflated cross terms.
_MAX_LOCAL_RATIO = 1e4
# A column grows by more than this factor only if its probe is quadratic or sloped.
_MAX_IRREGULAR_GROWTH = 100.0
# A column whose scaled squared length exceeds this follows a valley.
_MIN_VALLEY_LENGTH = 100.0
# A probe of a higher polynomial degree is repeated, at this fraction of the target.
_MAX_ACCURATE_DEGREE, _REFINED_RESPONSE_RATIO = 2.2, 0.3
# After removing the explained part, the rest of a response is known to this fraction.
_RESPONSE_RESOLUTION = 1e-3


class _Outcome(NamedTuple):
    """The interpretation of one probe.

    Attributes:
        sensitivities: As in `Evidence`, with this probe included.
        rounding_loss: Likewise.
        target: The response that this probe should have had.
        response: The one that it had, counting a first-order rise.
        later_terms: Its cross terms with the later columns.
        correction: The combination of other columns to subtract from its step.
        bracket: The search for its length, advanced.
        is_coupled: Whether earlier columns explain much of the response.
        is_repeated: Whether the corrected direction is probed next.
        is_accepted: Whether the probe measured the direction.
        is_unresolvable: Whether the direction is flat to rounding error.
        is_at_bound: Whether a bound shortened the probe.
        is_side_done: Whether this side of the direction needs no more probes.
    """

    sensitivities: jax.Array
    rounding_loss: jax.Array
    target: jax.Array
    response: jax.Array
    later_terms: jax.Array
    correction: jax.Array
    bracket: Bracket
    is_coupled: jax.Array
    is_repeated: jax.Array
    is_accepted: jax.Array
    is_unresolvable: jax.Array
    is_at_bound: jax.Array
    is_side_done: jax.Array


class ConjugateDirections(NamedTuple):
    """The state of the test.

    Attributes:
        evidence: The findings so far.
        column_index: The rank of the column being probed.
        is_second_side: Whether it is being probed uphill.
        bracket: The search for the probe's length.
        is_pivot: Whether each column has been measured and eliminated.
        rounding_limit: The check on the rounding loss in `evidence`.
    """

    evidence: Evidence
    column_index: jax.Array
    is_second_side: jax.Array
    bracket: Bracket
    is_pivot: jax.Array
    rounding_limit: RoundingLimit

    @classmethod
    def create(
        cls, problem: FlatProblem, point: Iterate, evidence: Evidence
    ) -> "ConjugateDirections":
        bracket = create_bracket(problem.eps, point.value, evidence.rounding_loss)
        is_pivot = jnp.zeros(problem.size, bool)
        limit = RoundingLimit.create(point).schedule(point, evidence)
        return cls(evidence, jnp.int32(0), jnp.bool_(False), bracket, is_pivot, limit)

    @property
    def is_complete(self) -> jax.Array:
        return (self.column_index >= len(self.is_pivot)) & ~self.rounding_limit.is_due

    def advance(
        self, problem: FlatProblem, point: Iterate, factor: jax.Array
    ) -> tuple["ConjugateDirections", jax.Array]:
        """Evaluates one probe; also returns the improved `factor`."""
        ranks = _rank_columns(problem, point)
        is_selected, is_later = ranks == self.column_index, ranks > self.column_index
        column = jnp.sum(jnp.where(is_selected[None], factor, 0), axis=1)
        direction, length, is_on_bound = self._get_step(
            problem, point, column, factor, is_selected
        )
        step = self.rounding_limit.select_step(problem, point, length * direction)
        probe = evaluate_probe(
            problem, point, point.params + step, self.evidence.rounding_loss
        )
        outcome = self._classify_probe(problem, point, probe, factor, length, is_later)

        # Only the first side changes the factor; the second looks for a lower loss.
        is_last_trial = outcome.is_side_done & ~self.is_second_side
        is_measured = is_last_trial & outcome.is_accepted
        is_convex = is_measured & (
            probe.curvature > MIN_RESPONSE_RATIO * outcome.response
        )
        size = jnp.maximum(outcome.response, jnp.abs(probe.slope))
        is_rescaled = is_last_trial & ~outcome.is_unresolvable & (size < jnp.inf)
        is_rescaled &= size >= MIN_RESPONSE_RATIO * outcome.target
        root = jnp.sqrt(jnp.where(is_convex, probe.curvature, size))
        scaled_column = step / root * self.evidence.sensitivities
        is_spurious = is_last_trial & _is_spurious_response(
            probe, length / root, scaled_column, outcome.target
        )
        is_pivot = is_convex & ~is_on_bound & ~is_spurious
        corrected = step - bfgs.multiply(factor, outcome.correction)
        column = jnp.where(outcome.is_repeated, corrected / length, column)
        column = jnp.where(is_rescaled, corrected / root, column)
        multiples = jnp.where(is_pivot, outcome.later_terms / root, 0)
        updated_factor = jnp.where(
            is_selected[None] & ~is_spurious,
            column[:, None],
            factor - jnp.outer(column, multiples),
        )

        slope = jnp.sum(column * point.grad)
        is_bound_active = is_on_bound & (slope >= 0)
        is_regular = is_convex & probe.is_quadratic & ~outcome.is_coupled & ~is_spurious
        is_regular |= is_bound_active & (is_measured | outcome.is_at_bound)
        curvature = 1 / jnp.maximum(jnp.sum((column * outcome.sensitivities) ** 2), 1)
        is_resolved = is_measured & (curvature > (_NULL_ULPS * problem.eps) ** 2)
        # Rounding inside `fun` can make a loss a staircase, which is not a plateau.
        is_significant = outcome.response >= MIN_RESPONSE_RATIO * outcome.target
        has_response = is_significant & (outcome.response < jnp.inf)
        has_response |= is_bound_active & (probe.slope > 0)
        curvature = jnp.where(
            is_resolved, curvature, jnp.where(has_response, 1, jnp.inf)
        )
        signal = (jnp.sum(point.params * probe.grad_change) / root) ** 2
        # Where the loss jumps or meets a barrier, only the gradients give a decrement.
        is_blocked = is_last_trial & (outcome.bracket.too_long < jnp.inf)
        decrement = jnp.where(is_blocked, estimate_decrement(probe), 0)
        decrement = jnp.where(is_convex, slope**2 / 2, decrement)
        evidence = self.evidence.record_probe(problem.eps, point, probe)
        evidence = evidence._replace(
            decrement=evidence.decrement + jnp.where(is_bound_active, 0, decrement),
            sensitivities=jnp.where(
                is_convex, outcome.sensitivities, evidence.sensitivities
            ),
            rounding_loss=jnp.where(
                is_convex, outcome.rounding_loss, evidence.rounding_loss
            ),
            signal=evidence.signal + jnp.where(is_pivot, signal, 0),
            min_curvature=jnp.minimum(evidence.min_curvature, curvature),
            is_irregular=evidence.is_irregular | (is_last_trial & ~is_regular),
        )

        decrease = point.value - evidence.lowest_value
        has_descent = decrease > MIN_RESPONSE_RATIO * outcome.target
        is_column_done = outcome.is_side_done & (
            self.is_second_side | is_on_bound | is_regular | has_descent
        )
        evidence = evidence.record_obstruction(
            problem.eps,
            point,
            probe,
            self.is_second_side,
            (is_measured & ~probe.is_barrier) | is_column_done,
        )
        next_bracket = create_bracket(problem.eps, point.value, evidence.rounding_loss)
        advanced = ConjugateDirections(
            evidence,
            self.column_index + is_column_done,
            (self.is_second_side | outcome.is_side_done) & ~is_column_done,
            optax.tree.where(outcome.is_side_done, next_bracket, outcome.bracket),
            self.is_pivot | (is_pivot & is_selected),
            self.rounding_limit.schedule(point, evidence),
        )
        return optax.tree.where(
            self.rounding_limit.is_due,
            (self._limit_rounding(problem, point, probe), factor),
            (advanced, updated_factor),
        )

    def _limit_rounding(
        self, problem: FlatProblem, point: Iterate, probe: Probe
    ) -> "ConjugateDirections":
        eps, limit = problem.eps, self.rounding_limit.record_probe(point, probe)
        evidence = self.evidence._replace(
            sensitivities=limit.clip_sensitivities(
                eps, point, self.evidence.sensitivities
            ),
            rounding_loss=jnp.minimum(self.evidence.rounding_loss, limit.value),
        )
        is_reduced = evidence.rounding_loss < self.evidence.rounding_loss
        bracket = create_bracket(eps, point.value, evidence.rounding_loss)
        bracket = optax.tree.where(is_reduced, bracket, self.bracket)
        return self._replace(evidence=evidence, bracket=bracket, rounding_limit=limit)

    def _classify_probe(
        self,
        problem: FlatProblem,
        point: Iterate,
        probe: Probe,
        factor: jax.Array,
        length: jax.Array,
        is_later: jax.Array,
    ) -> _Outcome:
        eps, evidence = problem.eps, self.evidence
        # The probe may reveal more rounding error, which raises the target.
        target = compute_target_response(eps, point.value, evidence.rounding_loss)
        is_local = probe.response < MAX_RESPONSE_RATIO * target
        is_local |= probe.is_quadratic & (probe.response < _MAX_LOCAL_RATIO * target)
        is_local |= is_near_rounding(eps, point, probe)
        sensitivities = jnp.where(is_local, estimate_sensitivities(probe), 0)
        sensitivities = self.rounding_limit.clip_sensitivities(
            eps, point, sensitivities
        )
        sensitivities = jnp.maximum(evidence.sensitivities, sensitivities)
        rounding_loss = estimate_rounding_loss(eps, point.params, sensitivities)
        rounding_loss = jnp.maximum(evidence.rounding_loss, rounding_loss)
        step_rounding = estimate_rounding_loss(eps, probe.step, evidence.sensitivities)
        target = compute_target_response(eps, point.value, rounding_loss, step_rounding)
        noise = estimate_loss_noise(eps, point.value, rounding_loss)
        response = jnp.maximum(probe.response, probe.change - noise)
        is_hidden = self.is_second_side & is_descent_hidden(point, probe)
        response = jnp.where(is_hidden, 0, response)
        is_too_long = ~(response <= MAX_RESPONSE_RATIO * target)
        responds = response >= MIN_RESPONSE_RATIO * target

        cross_terms = bfgs.multiply_transposed(factor, probe.grad_change)
        earlier = jnp.where(self.is_pivot, cross_terms, 0)
        later = jnp.where(is_later, cross_terms, 0)
        explained, cross_ratio = jnp.sum(earlier**2), jnp.sum(later**2) / target
        is_coupled = explained > _MAX_EXPLAINED_SHARE * response
        # A zero pivot with a cross term has negative curvature in their plane.
        is_indefinite = ~responds & (cross_ratio > MIN_RESPONSE_RATIO**2)
        is_corrected = (
            (is_coupled | is_indefinite) & ~self.is_second_side & ~is_too_long
        )
        is_corrected &= self.bracket.trial_count < _MAX_CORRECTION_TRIALS
        # Where the pivots overstate their share, removing all of it would diverge.
        correction = earlier * jnp.where(explained > response, response / explained, 1)
        correction += jnp.where(is_indefinite, later * jax.lax.rsqrt(cross_ratio), 0)

        remainder = jnp.abs(probe.curvature - explained)
        remainder = jnp.maximum(remainder, _RESPONSE_RESOLUTION * response)
        remainder = jnp.where(is_indefinite, target, remainder)
        ratio = jnp.where(is_corrected, remainder, response) / target
        bracket = self.bracket._replace(length=length)
        bracket = update_bracket(bracket, ratio, is_too_long, probe.is_quadratic)
        is_unresolvable = ~is_too_long & (step_rounding > _MAX_STEP_ROUNDING * target)
        is_accepted = responds & ~is_too_long & ~is_corrected & ~is_unresolvable
        # Higher-order terms overstate the curvature, and hide a curved valley's slope.
        is_refined = is_accepted & ~self.is_second_side & (response > target)
        is_refined &= probe.curvature > _MAX_ACCURATE_DEGREE * (
            probe.trial.value - point.value - probe.slope
        )
        is_refined &= self.bracket.trial_count < _MAX_CORRECTION_TRIALS
        shorter = length * jnp.cbrt(_REFINED_RESPONSE_RATIO / ratio)
        bracket = optax.tree.where(
            is_refined,
            self.bracket._replace(length=shorter, trial_count=bracket.trial_count),
            bracket,
        )
        is_accepted &= ~is_refined
        is_at_bound = (length < self.bracket.length) & ~is_too_long
        is_side_done = is_accepted | is_unresolvable
        is_side_done |= (
            (bracket.is_exhausted | is_at_bound) & ~is_corrected & ~is_refined
        )
        return _Outcome(
            sensitivities=sensitivities,
            rounding_loss=rounding_loss,
            target=target,
            response=response,
            later_terms=later,
            correction=jnp.where(is_corrected | ~is_coupled, correction, 0),
            bracket=bracket._replace(too_short=~is_corrected * bracket.too_short),
            is_coupled=is_coupled,
            is_repeated=is_corrected & ~is_side_done,
            is_accepted=is_accepted,
            is_unresolvable=is_unresolvable,
            is_at_bound=is_at_bound,
            is_side_done=is_side_done,
        )

    def _get_step(
        self,
        problem: FlatProblem,
        point: Iterate,
        column: jax.Array,
        factor: jax.Array,
        is_selected: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a feasible direction and length, and whether they leave a bound."""
        x, length = point.params, self.bracket.length
        downhill = jnp.where(jnp.sum(column * point.grad) > 0, -column, column)
        if not problem.is_bounded:
            direction = jnp.where(self.is_second_side, -downhill, downhill)
            return direction, length, jnp.bool_(False)

        def limit_step(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
            direction = jnp.where(problem.is_active(x, direction), 0, direction)
            room = jnp.where(direction > 0, problem.upper - x, problem.lower - x)
            limits = jnp.where(direction == 0, jnp.inf, room / direction)
            return direction, jnp.minimum(length, jnp.min(limits))

        is_on_bound = (x <= problem.lower) | (x >= problem.upper)
        is_on_bound = jnp.any(is_selected & is_on_bound & bfgs.is_decoupled(factor))
        (down, down_length), (up, up_length) = map(limit_step, (downhill, -downhill))
        is_uphill = jnp.where(
            is_on_bound,
            jnp.any(is_selected & problem.is_active(x, downhill)),
            (up_length > down_length) ^ self.is_second_side,
        )
        is_fixed = jnp.any(is_selected & (problem.lower == problem.upper))
        length = jnp.where(is_fixed, 0, jnp.where(is_uphill, up_length, down_length))
        return jnp.where(is_uphill, up, down), length, is_on_bound


def _is_spurious_response(
    probe: Probe, growth: jax.Array, scaled_column: jax.Array, target: jax.Array
) -> jax.Array:
    """Whether only rounding responded, far along a direction that the loss ignores.

    Steps of that length would cost the parameters their precision. A valley's direction
    is long too, but moves parameters that the loss uses.
    """
    return (
        (growth > _MAX_IRREGULAR_GROWTH)
        & ~(probe.nonlinearity < MAX_FAR_NONLINEARITY)
        & (jnp.abs(probe.slope) < MIN_RESPONSE_RATIO * target)
        & (jnp.sum(scaled_column**2) < _MIN_VALLEY_LENGTH)
    )


def _rank_columns(problem: FlatProblem, point: Iterate) -> jax.Array:
    """Puts the columns that leave a bound last, so they are conjugate to the rest."""
    if not problem.is_bounded:
        return jnp.arange(problem.size)
    is_free = (point.params > problem.lower) & (point.params < problem.upper)
    bound_ranks = jnp.sum(is_free) + jnp.cumsum(~is_free)
    return jnp.where(is_free, jnp.cumsum(is_free), bound_ranks) - 1
