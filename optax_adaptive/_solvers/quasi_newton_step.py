"""One quasi-Newton step, and the stopping rules that follow it."""

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers import termination
from optax_adaptive._solvers.curvature.probe import (
    estimate_loss_noise,
    estimate_rounding_loss,
    evaluate_probe,
)
from optax_adaptive._solvers.hessian_models import (
    DenseModel,
    LimitedMemoryModel,
)
from optax_adaptive._solvers.problem import FlatProblem, Iterate, Problem
from optax_adaptive._solvers.quasi_newton_state import PARTIAL_STAGE, START_TEST, Carry
from optax_adaptive._solvers.result import RUNNING
from optax_adaptive._solvers.step_control import decide_step

# A partial stage ends when it predicts a decrease under this fraction of the loss.
_PARTIAL_STAGE_TOLERANCE = 0.1
# Stale scales are measured again once the loss has fallen to this fraction.
_MAX_RESCALED_LOSS_RATIO = 0.5
# At a kink, the model needs about one rejected step per parameter to find a way down.
_MAX_EXTRA_STALL_STEPS = 40
# Where rounding dominates the steps, this many without progress end them.
_ROUNDING_STALL_TIMEOUT = 4
# The default gradient rule: the predicted decrease, relative to the loss, is under a
# power of epsilon or under a floor. A dense model converges superlinearly, which makes
# its extra digits cheap.
_DENSE_DECREMENT_LIMITS, _LIMITED_MEMORY_DECREMENT_LIMITS = (1.25, 1e-15), (1.0, 1e-14)


def take_quasi_newton_step(problem: Problem, flat: FlatProblem, carry: Carry) -> Carry:
    point, state = carry.point, carry.state
    model, proposal = state.hessian_model.propose(
        flat, point, state.trust_region.radius
    )
    probe = evaluate_probe(flat, point, proposal.params)
    rounding_loss = estimate_rounding_loss(flat.eps, point.params, state.sensitivities)
    noise = estimate_loss_noise(flat.eps, point.value, rounding_loss)
    decision = decide_step(
        state.trust_region, point.value, proposal, probe, rounding_loss, noise
    )
    new_point = optax.tree.where(decision.is_accepted, probe.trial, point)

    is_full_step = (proposal.length < state.trust_region.radius) & (
        probe.trial.value < jnp.inf
    )
    # Parameters whose steps are below their rounding do not count.
    decrement = jnp.minimum(
        proposal.decrement, jnp.where(is_full_step, jnp.abs(probe.slope), jnp.inf)
    )
    timeout = termination.DEFAULT_STALL_TIMEOUT + min(flat.size, _MAX_EXTRA_STALL_STEPS)
    is_noise = ~decision.is_resolved
    stall = carry.stall.update(
        problem,
        jnp.where(is_noise, jnp.inf, new_point.value),
        decrement,
        jnp.where(is_noise, -(-timeout // _ROUNDING_STALL_TIMEOUT), 1),
    )
    status = termination.select_status(
        _has_small_gradient(problem, flat, new_point, decrement, model),
        is_full_step & _is_short_step(problem, flat, probe.step),
        stall.has_stalled(problem, default_timeout=timeout)
        | termination.is_test_due(problem, carry.total_steps + 1),
    )
    is_stage_done = (state.stage == PARTIAL_STAGE) & (
        proposal.decrement < _PARTIAL_STAGE_TOLERANCE * jnp.abs(point.value)
    )
    is_stage_done |= model.has_stale_scales & (
        jnp.abs(new_point.value) < _MAX_RESCALED_LOSS_RATIO * jnp.abs(state.scaled_loss)
    )
    margin = termination.get_material_decrease(problem, point.value, rounding_loss)
    rise = probe.trial.value - point.value
    jump = jnp.where(probe.slope + probe.curvature <= 0, rise, 0)
    state = state._replace(
        base_loss=new_point.value,
        hessian_model=model.update(proposal, probe, decision.weight, decision.growth),
        trust_region=decision.region,
        jump=jnp.where(rise > margin, jump, state.jump),
    )
    return carry._replace(
        phase=jnp.where((status != RUNNING) | is_stage_done, START_TEST, carry.phase),
        status=status,
        point=new_point,
        total_steps=carry.total_steps + 1,
        state=state,
        stall=stall,
    )


def _has_small_gradient(
    problem: Problem,
    flat: FlatProblem,
    point: Iterate,
    decrement: jax.Array,
    model: DenseModel | LimitedMemoryModel,
) -> jax.Array:
    tolerance = problem.tolerances.gradient
    if tolerance is not None:
        grad = jnp.where(flat.is_active(point.params, -point.grad), 0, point.grad)
        return termination.is_within(
            "gradient_tolerance", flat.unflatten(grad), tolerance
        )
    exponent, floor = (
        _DENSE_DECREMENT_LIMITS
        if isinstance(model, DenseModel)
        else _LIMITED_MEMORY_DECREMENT_LIMITS
    )
    limit = max(flat.eps**exponent, floor) * jnp.abs(point.value)
    # An overflowed model also needs the test, which replaces it.
    return ~(decrement > limit + termination.get_underflow_limit(problem))


def _is_short_step(problem: Problem, flat: FlatProblem, step: jax.Array) -> jax.Array:
    tolerance = problem.tolerances.step
    if tolerance is None:
        return jnp.all(step == 0)
    return termination.is_within("step_tolerance", flat.unflatten(step), tolerance)
