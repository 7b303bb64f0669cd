"""Decides on a quasi-Newton result that its test has left in doubt."""

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers import termination
from optax_adaptive._solvers.curvature.probe import get_max_jump
from optax_adaptive._solvers.problem import FlatProblem, Problem
from optax_adaptive._solvers.protocol import FINISHED, Solution
from optax_adaptive._solvers.quasi_newton_state import (
    EVALUATE,
    START_TEST,
    UNSTARTED,
    Carry,
)
from optax_adaptive._solvers.result import RUNNING, StopReason, is_converged

# Restarts are for runs that are cheap to repeat.
MAX_RESTART_COUNT, _MAX_RESTART_STEP = 2, 1500
# A parameter is undetermined if its return to the start is predicted to change the
# loss by less than this fraction.
_UNDETERMINED_CHANGE = 1e-2
# Where rounding makes the loss jump, it hides a decrease of a few jumps.
_MAX_HIDDEN_JUMPS = 3.0


def conclude_attempt(problem: Problem, flat: FlatProblem, carry: Carry) -> Carry:
    """Measures the scales again, restarts from another point, or finishes."""
    point, state, evidence = carry.point, carry.state, carry.state.evidence
    margin = termination.get_material_decrease(
        problem, point.value, evidence.rounding_loss
    )
    # The model may be at fault, so only a new one is believed.
    is_stale = point.value < state.scaled_loss - margin
    is_stale &= evidence.is_irregular | ~(evidence.decrement <= margin)
    is_stale &= ~termination.has_diverged(point)
    status = _classify_result(problem, flat, carry, margin)
    finished = carry._replace(phase=jnp.int32(FINISHED), status=status)

    # A degenerate result often means that a term has vanished, or that two have merged.
    should_restart = (
        (
            (evidence.is_irregular & (evidence.decrement <= margin))
            | ~is_converged(status)
        )
        & ~termination.is_exact_fit(problem, point, evidence, state.initial_loss)
        & (state.restart_count < MAX_RESTART_COUNT)
        & (carry.total_steps < _MAX_RESTART_STEP)
        & ~is_stale
        & problem.config.allows_restarts
    )
    # The first restart resets undetermined parameters and takes the others halfway, so
    # that merged terms separate in their original order. The second resets all.
    offsets = point.params - state.initial_params
    changes = (offsets * evidence.sensitivities) ** 2
    is_kept = (changes > _UNDETERMINED_CHANGE * jnp.abs(point.value)) & (
        state.restart_count == 0
    )
    start = state.initial_params + jnp.where(is_kept, offsets / 2, 0)
    restarted = state._replace(
        base_loss=jnp.full_like(point.value, -jnp.inf),
        stage=jnp.int32(UNSTARTED),
        restart_count=state.restart_count + 1,
        earlier=select_solution(problem, finished),
    )
    phase = jnp.where(should_restart, EVALUATE, finished.phase)
    return carry._replace(
        phase=jnp.where(is_stale, START_TEST, phase),
        status=jnp.where(is_stale, RUNNING, status),
        point=point._replace(params=jnp.where(should_restart, start, point.params)),
        state=optax.tree.where(should_restart, restarted, state),
    )


def select_solution(problem: Problem, carry: Carry) -> Solution:
    """Returns the better of this attempt and the earlier ones."""
    is_finished, earlier = carry.phase == FINISHED, carry.state.earlier
    status = jnp.where(is_finished, carry.status, RUNNING)
    value = carry.point.value
    # Between equal losses, convergence decides.
    margin = problem.eps**0.5 * jnp.abs(earlier.value)
    margin *= is_converged(earlier.status).astype(value.dtype) - is_converged(status)
    is_earlier = (carry.state.restart_count > 0) & ~(value < earlier.value - margin)
    return optax.tree.where(
        is_earlier, earlier, Solution(carry.point.params, value, status)
    )


def _classify_result(
    problem: Problem, flat: FlatProblem, carry: Carry, margin: jax.Array
) -> jax.Array:
    point, evidence = carry.point, carry.state.evidence
    # A flat loss is a plateau, unless nothing is left of it.
    is_plateau = (evidence.min_curvature == jnp.inf) & (point.value != 0)
    is_plateau &= jnp.any(jnp.asarray(flat.lower) < flat.upper)
    # At a kink the slope changes sign. At a discontinuity, or with a wrong gradient,
    # the loss rises although the slope does not.
    jump = carry.state.jump
    # Near an exact fit, a jump can be as large as the remaining loss.
    negligible_loss = flat.eps * jnp.abs(carry.state.initial_loss)
    max_jump = jnp.maximum(get_max_jump(flat.eps, point.value), negligible_loss)
    rounding_decrease = jnp.minimum(_MAX_HIDDEN_JUMPS * jump, max_jump)
    is_blocked = (jump > 0) & (
        evidence.decrement > jnp.maximum(margin, rounding_decrease)
    )
    is_blocked &= ~termination.is_exact_fit(
        problem, point, evidence, carry.state.initial_loss
    )
    is_limited = termination.is_precision_limited(
        problem, point, evidence, carry.state.initial_loss
    )
    status = jnp.where(is_limited, StopReason.PRECISION_LIMIT, carry.status)
    is_stalled = is_plateau | is_blocked | jnp.isnan(evidence.decrement)
    is_stalled |= termination.has_diverged(point)
    return jnp.where(is_stalled, StopReason.STALLED, status)
