"""`minimize` on a noisy loss: fresh samples, an averaged point, an optional stop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.deterministic import create_step_record
from optax_adaptive._solvers.problem import Iterate, Problem
from optax_adaptive._solvers.protocol import (
    FINISHED,
    STEP,
    Solution,
    Solver,
    StepRecord,
)
from optax_adaptive._solvers.result import RUNNING, MinimizeState, StopReason
from optax_adaptive._utils.flatten import flatten, normalize
from optax_adaptive._utils.real_view import from_real, to_real
from optax_adaptive._utils.types import PyTree

# Point t enters the average with weight t to this power (Shamir and Zhang 2013).
_AVERAGING_EXPONENT = 5
# The reported value is the mean of this many samples.
_FINAL_SAMPLE_COUNT = 32
# Windows in a row without a new lowest mean, before the run may stop.
_STALL_WINDOW_COUNT = 3
# Steps fold their index into the key. A redraw adds a multiple of this large odd
# number, and the final samples use an index that no step reaches.
_REDRAW_STRIDE, _FINAL_KEY_INDEX = 2654435761, 2**31


class WindowState(NamedTuple):
    """Sums over the current window of `patience` steps, and the earlier windows.

    Attributes:
        window_step_count: Steps in this window.
        loss_sum: The sum of their losses.
        grad_sum: The sum of their gradients.
        grad_noise: The root of the sum of their squared gradient norms.
        lowest_loss_sum: The lowest `loss_sum` of a complete window.
        stall_window_count: Windows since that one.
    """

    window_step_count: jax.Array
    loss_sum: jax.Array
    grad_sum: jax.Array
    grad_noise: jax.Array
    lowest_loss_sum: jax.Array
    stall_window_count: jax.Array

    @classmethod
    def create(cls, like: jax.Array) -> "WindowState":
        zero, count = jnp.zeros((), like.dtype), jnp.int32(0)
        return cls(count, zero, jnp.zeros_like(like), zero, zero + jnp.inf, count)


class Carry(NamedTuple):
    """The state of the loop.

    Attributes:
        status: `RUNNING`, or why the run has stopped.
        state: The optimizer, its current point, the average and the window.
        value: The latest sample of the loss.
        finite_params: The last point that gave a finite sample.
    """

    status: jax.Array
    state: MinimizeState
    value: jax.Array
    finite_params: PyTree


class StochasticSolver(Solver[Carry]):
    """Runs `problem.optimizer` on a new sample at each step."""

    def __init__(self, problem: Problem):
        assert problem.optimizer is not None
        assert problem.key is not None
        self.problem, self.optimizer, self.key = problem, problem.optimizer, problem.key

    def get_phase(self, carry: Carry) -> jax.Array:
        return jnp.where(carry.status == RUNNING, jnp.int32(STEP), FINISHED)

    def init(self, state: MinimizeState | None) -> Carry:
        problem, zero = self.problem, jnp.zeros((), self.problem.dtype)
        if state is None:
            params = problem.project(problem.params)
            optimizer_state = self.optimizer.init(params, params)
            state = MinimizeState(params, optimizer_state, jnp.int32(0), None)
        if state.average is None:
            # In half precision, an average would soon stop changing.
            state = state._replace(average=jax.tree.map(to_real, state.last_params))
        window = state.termination_state
        if problem.tolerances.patience is None:
            window = None
        elif window is None:
            window = WindowState.create(flatten(state.average, problem.dtype))
        state = state._replace(termination_state=window)
        return Carry(jnp.int32(RUNNING), state, zero, state.last_params)

    def take_step(self, carry: Carry) -> Carry:
        state = carry.state
        key, sample = self._draw_sample(state)
        is_finite = jnp.isfinite(sample.value)
        params, optimizer_state = self.problem.apply_optimizer(
            sample, state.optimizer_state, key
        )
        total_steps = state.total_steps + 1
        weight = (1 + _AVERAGING_EXPONENT) / (total_steps + _AVERAGING_EXPONENT)
        average = jax.tree.map(
            lambda mean, x: mean + weight.astype(mean.dtype) * (to_real(x) - mean),
            state.average,
            params,
        )
        window, status = state.termination_state, carry.status
        if window is not None:
            window, has_settled = self._update_window(window, sample)
            status = jnp.where(has_settled, StopReason.NO_PROGRESS, status)
        return Carry(
            jnp.where(is_finite, status, StopReason.NON_FINITE),
            MinimizeState(params, optimizer_state, total_steps, average, window),
            sample.value,
            optax.tree.where(is_finite, sample.params, carry.finite_params),
        )

    def get_step_record(self, before: Carry, after: Carry) -> StepRecord:
        point = Iterate(before.state.last_params, after.value, None)
        return create_step_record(
            before.state.total_steps, point, after.state.optimizer_state
        )

    def build_result(self, carry: Carry) -> tuple[Solution, MinimizeState]:
        problem = self.problem
        average = jax.tree.map(from_real, carry.state.average, carry.finite_params)
        average = problem.project(average)
        is_usable = carry.status != StopReason.NON_FINITE
        is_usable &= jnp.isfinite(flatten(average, problem.dtype)).all()
        params = optax.tree.where(is_usable, average, carry.finite_params)
        final_key = jax.random.fold_in(self.key, _FINAL_KEY_INDEX)
        values = jax.lax.map(
            lambda key: problem.evaluate(params, key).value,
            jax.random.split(final_key, _FINAL_SAMPLE_COUNT),
        )
        value = jnp.mean(values, where=jnp.isfinite(values))
        return Solution(params, value, carry.status), carry.state

    def _update_window(
        self, window: WindowState, sample: Iterate
    ) -> tuple[WindowState, jax.Array]:
        """Also returns whether the loss is stationary and the gradients cancel."""
        grad = self.problem.bounds.project_gradient(sample.grad, sample.params)
        grad = flatten(grad, self.problem.dtype)
        window = window._replace(
            window_step_count=window.window_step_count + 1,
            loss_sum=window.loss_sum + sample.value,
            grad_sum=window.grad_sum + grad,
            grad_noise=jnp.hypot(window.grad_noise, normalize(grad)[1]),
        )
        is_complete = window.window_step_count >= self.problem.tolerances.patience
        is_lowest = window.loss_sum < window.lowest_loss_sum
        stall_count = jnp.where(is_lowest, 0, window.stall_window_count + 1)
        # Gradients with no common direction add up like the steps of a random walk.
        cancels = normalize(window.grad_sum)[1] <= window.grad_noise
        next_window = optax.tree.zeros_like(window)._replace(
            lowest_loss_sum=jnp.minimum(window.lowest_loss_sum, window.loss_sum),
            stall_window_count=stall_count,
        )
        has_settled = is_complete & cancels & (stall_count >= _STALL_WINDOW_COUNT)
        return optax.tree.where(is_complete, next_window, window), has_settled

    def _draw_sample(self, state: MinimizeState) -> tuple[jax.Array, Iterate]:
        """Draws until the loss and gradient are finite, or `max_redraws` is reached."""
        params, step_index = state.last_params, state.total_steps.astype(jnp.uint32)

        def draw(loop: tuple) -> tuple:
            draw_count, _, _ = loop
            index = step_index + draw_count * jnp.uint32(_REDRAW_STRIDE)
            key = jax.random.fold_in(self.key, index)
            _, value, grad = self.problem.evaluate(params, key)
            for leaf in jax.tree.leaves(grad):
                value = jnp.where(jnp.isinf(leaf).any(), jnp.nan, value)
            return draw_count + 1, key, (value, grad)

        def needs_draw(loop: tuple) -> jax.Array:
            draw_count, _, (value, _) = loop
            return ~jnp.isfinite(value) & (draw_count <= self.problem.max_redraws)

        missing = (
            jnp.full((), jnp.nan, self.problem.dtype),
            optax.tree.zeros_like(params),
        )
        _, key, (value, grad) = jax.lax.while_loop(
            needs_draw, draw, (jnp.uint32(0), self.key, missing)
        )
        return key, Iterate(params, value, grad)
