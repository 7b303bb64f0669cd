"""`minimize` with an Optax optimizer on an exact loss.

An optimizer that stops moving may be stuck. So when a stopping rule is met, the
quasi-Newton solver runs from the best point, and the run has converged only if that
solver converges without a material change.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_adaptive._diagnostics import extract_diagnostics
from optax_adaptive._solvers import termination
from optax_adaptive._solvers.problem import Iterate, Problem, Tolerances
from optax_adaptive._solvers.protocol import (
    FINISHED,
    STEP,
    VERIFY,
    Solution,
    StepRecord,
    VerifiedSolver,
)
from optax_adaptive._solvers.quasi_newton import QuasiNewtonSolver
from optax_adaptive._solvers.result import (
    RUNNING,
    History,
    MinimizeState,
    StopReason,
    is_converged,
)
from optax_adaptive._solvers.termination import CHECK_INTERVAL, StallState
from optax_adaptive._utils.batching import apply_if
from optax_adaptive._utils.types import PyTree

# An optimizer that is not at a minimum gets this many times `patience` to move again.
_MAX_TIMEOUT_COUNT = 15
# An optimizer may backtrack from one non-finite loss, but not from two in a row.
_MAX_FAILURE_COUNT = 2
# A relative change of fewer epsilons is rounding error.
_ROUNDING_ULPS = 4
_MAX_VERIFICATION_STEPS = 1000
# After a refuted stop, the next is tested once the run is this much longer.
_VERIFICATION_BACKOFF = 4


class TerminationState(NamedTuple):
    """What the stopping rules remember.

    Attributes:
        stall: The steps without progress.
        refuted_loss: The best loss when a stop was last refuted.
        next_verification_step: No stop is tested before this step.
    """

    stall: StallState
    refuted_loss: jax.Array
    next_verification_step: jax.Array

    @classmethod
    def create(cls, dtype: DTypeLike) -> "TerminationState":
        stall = StallState.create(dtype)
        return cls(stall, stall.reference_loss, jnp.int32(0))


class Carry(NamedTuple):
    """The state of the loop.

    Attributes:
        phase: The next phase.
        status: The stopping rule that was last met, or the final status.
        current: The optimizer's point.
        best: The point with the lowest loss.
        checked_params: The optimizer's point at the last test of the stopping rules.
        failure_count: Non-finite losses in a row.
    """

    phase: jax.Array
    status: jax.Array
    current: Iterate
    best: Iterate
    checked_params: PyTree
    failure_count: jax.Array
    optimizer_state: optax.OptState
    total_steps: jax.Array
    termination: TerminationState


class DeterministicSolver(VerifiedSolver[Carry]):
    """Runs `problem.optimizer`, and keeps the best point."""

    def __init__(self, problem: Problem):
        assert problem.optimizer is not None
        self.problem, self.optimizer = problem, problem.optimizer

    def get_phase(self, carry: Carry) -> jax.Array:
        return carry.phase

    def init(self, state: MinimizeState | None) -> Carry:
        problem = self.problem
        best = current = problem.evaluate(problem.project(problem.params))
        rules, phase = TerminationState.create(problem.dtype), STEP
        if state is None:
            step_sizes = optax.tree.ones_like(best.params)
            optimizer_state = self.optimizer.init(best.params, step_sizes)
            state = MinimizeState(best.params, optimizer_state, jnp.int32(0), None)
            # The default optimizer gets its step sizes from a verification.
            phase = VERIFY if problem.config.allows_restarts else STEP
        else:
            current = problem.evaluate(state.last_params)
        if state.termination_state is not None:
            # What was learned on other data, or at another point, is stale.
            reference_loss = state.termination_state.stall.reference_loss
            margin = problem.eps**0.5 * jnp.abs(best.value)
            is_same_loss = best.value <= reference_loss + margin
            rules = optax.tree.where(is_same_loss, state.termination_state, rules)
        is_finite = jnp.isfinite(best.value)
        return Carry(
            jnp.where(is_finite, jnp.int32(phase), FINISHED),
            jnp.where(is_finite, jnp.int32(RUNNING), StopReason.NON_FINITE),
            current,
            optax.tree.where(current.value <= best.value, current, best),
            best.params,
            jnp.int32(0),
            state.optimizer_state,
            state.total_steps,
            rules,
        )

    def take_step(self, carry: Carry) -> Carry:
        params, optimizer_state = self.problem.apply_optimizer(
            carry.current, carry.optimizer_state
        )
        current = self.problem.evaluate(params)
        is_finite = jnp.isfinite(current.value)
        is_best = is_finite & (current.value <= carry.best.value)
        carry = carry._replace(
            current=current,
            best=optax.tree.where(is_best, current, carry.best),
            failure_count=jnp.where(is_finite, 0, carry.failure_count + 1),
            optimizer_state=optimizer_state,
            total_steps=carry.total_steps + 1,
        )
        phase, status, checked_params, rules = apply_if(
            carry.total_steps % CHECK_INTERVAL == 0,
            lambda _: self._check_termination(carry),
            (carry.phase, carry.status, carry.checked_params, carry.termination),
        )
        has_failed = carry.failure_count >= _MAX_FAILURE_COUNT
        return carry._replace(
            phase=jnp.where(has_failed, FINISHED, phase),
            status=jnp.where(has_failed, StopReason.NON_FINITE, status),
            checked_params=checked_params,
            termination=rules,
        )

    def get_step_record(self, before: Carry, after: Carry) -> StepRecord:
        return create_step_record(
            before.total_steps, before.current, after.optimizer_state
        )

    def build_result(self, carry: Carry) -> tuple[Solution, MinimizeState]:
        status = jnp.where(carry.phase == FINISHED, carry.status, RUNNING)
        return Solution(carry.best.params, carry.best.value, status), MinimizeState(
            carry.current.params,
            carry.optimizer_state,
            carry.total_steps,
            None,
            carry.termination,
        )

    def start_verification(self, carry: Carry) -> Problem:
        problem, loss_tolerance = self.problem, self.problem.tolerances.loss
        if loss_tolerance is not None:
            loss_tolerance = jnp.maximum(loss_tolerance, problem.eps)
        config = problem.config._replace(
            solver_type=QuasiNewtonSolver, allows_restarts=False, history_length=None
        )
        return dataclasses.replace(
            problem,
            optimizer=None,
            params=carry.best.params,
            initial_params=problem.params,
            tolerances=Tolerances(loss=loss_tolerance),
            max_steps=jnp.where(carry.status == RUNNING, 0, _MAX_VERIFICATION_STEPS),
            config=config,
        )

    def finish_verification(
        self, carry: Carry, solution: Solution, state: MinimizeState
    ) -> Carry:
        if self.problem.config.allows_restarts:
            return self._restart(carry, solution, state)
        problem, best = self.problem, carry.best
        # An optimizer that may still improve is held to a tighter tolerance.
        is_last = carry.termination.stall.has_stalled(problem, _MAX_TIMEOUT_COUNT)
        margin = jnp.where(
            is_last, problem.eps**0.5, _ROUNDING_ULPS * problem.eps
        ) * jnp.abs(best.value)
        if problem.tolerances.loss is not None:
            margin = jnp.maximum(margin, problem.tolerances.loss * jnp.abs(best.value))
        is_lower = solution.value < best.value - margin
        move = optax.tree.sub(solution.params, best.params)
        magnitudes = self._get_magnitudes(best.params)
        limits = optax.tree.scale(problem.eps**0.5, magnitudes)
        is_near = termination.is_within("step_tolerance", move, limits)
        if problem.tolerances.step is not None:
            is_near |= termination.is_within(
                "step_tolerance", move, problem.tolerances.step
            )
        is_confirmed = is_converged(solution.status) & (is_near | ~is_lower)
        is_limited = (solution.status == StopReason.PRECISION_LIMIT) & ~is_lower
        failure = jnp.where(is_limited, solution.status, StopReason.STALLED)
        # The point that is called converged must be the one that passed the test.
        verified = Iterate(solution.params, solution.value, best.grad)
        delay = carry.total_steps // _VERIFICATION_BACKOFF
        return carry._replace(
            phase=jnp.where(
                is_confirmed | is_limited | is_last, FINISHED, jnp.int32(STEP)
            ),
            status=jnp.where(is_confirmed, carry.status, failure),
            best=optax.tree.where(is_confirmed & is_lower, verified, best),
            termination=carry.termination._replace(
                refuted_loss=jnp.where(
                    is_confirmed, carry.termination.refuted_loss, best.value
                ),
                next_verification_step=carry.total_steps + delay * ~is_confirmed,
            ),
        )

    def _restart(self, carry: Carry, solution: Solution, state: MinimizeState) -> Carry:
        """Adopts the verification's result, or restarts there with its scales."""
        problem = self.problem
        point = problem.evaluate(solution.params)
        step_sizes = QuasiNewtonSolver(problem).get_step_sizes(state)
        is_finished = solution.status != RUNNING
        return carry._replace(
            phase=jnp.where(is_finished, FINISHED, jnp.int32(STEP)),
            status=solution.status,
            current=point,
            best=point,
            checked_params=point.params,
            optimizer_state=self.optimizer.init(point.params, step_sizes),
            termination=TerminationState.create(problem.dtype),
        )

    def _check_termination(
        self, carry: Carry
    ) -> tuple[jax.Array, jax.Array, PyTree, TerminationState]:
        problem, best, rules = self.problem, carry.best, carry.termination
        tolerances, magnitudes = problem.tolerances, self._get_magnitudes(best.params)
        grad = problem.bounds.project_gradient(best.grad, best.params)
        slopes = jax.tree.map(lambda g, m: jnp.sum(jnp.abs(g) * m), grad, magnitudes)
        slope = jnp.asarray(optax.tree.sum(slopes), problem.dtype)
        stall = rules.stall.update(problem, best.value, slope, CHECK_INTERVAL)

        if tolerances.gradient is None:
            gradient_converged = slope <= problem.eps**0.75 * jnp.abs(best.value)
        else:
            gradient_converged = termination.is_within(
                "gradient_tolerance", grad, tolerances.gradient
            )
        step_converged = termination.is_within(
            "step_tolerance",
            optax.tree.sub(carry.current.params, carry.checked_params),
            optax.tree.scale(_ROUNDING_ULPS * problem.eps, magnitudes)
            if tolerances.step is None
            else tolerances.step,
        )
        status = termination.select_status(
            gradient_converged, step_converged, stall.has_stalled(problem)
        )

        needs_test = (status != RUNNING) & (best.value < rules.refuted_loss)
        needs_test &= carry.total_steps >= rules.next_verification_step
        needs_test |= stall.has_stalled(problem, _MAX_TIMEOUT_COUNT)
        is_trusted = gradient_converged & (tolerances.gradient is not None)
        phase = jnp.where(needs_test, VERIFY, jnp.int32(STEP))
        phase = jnp.where(is_trusted, FINISHED, phase)
        return phase, status, carry.current.params, rules._replace(stall=stall)

    def _get_magnitudes(self, params: PyTree) -> PyTree:
        """Returns the sizes relative to which the stopping rules measure moves."""

        def get_magnitude(current: jax.Array, start: jax.Array) -> jax.Array:
            size = jnp.maximum(jnp.abs(current), jnp.abs(start))
            return jnp.where(size > 0, size, 1)

        return jax.tree.map(get_magnitude, params, self.problem.params)


def create_step_record(
    index: jax.Array, point: Iterate, optimizer_state: optax.OptState
) -> StepRecord:
    found = extract_diagnostics(optimizer_state)
    history = History(point.value, found.gain, found.time, found.max_step_size)
    return StepRecord(index, point.params, history)
