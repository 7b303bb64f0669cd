"""Drives a solver: from Python outside `jit`, and as one compiled loop inside it.

From Python, each phase is compiled when a run first needs it and runs in short calls,
between which the interpreter handles Ctrl-C, the callback and the progress bar.
"""

import time
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.compile_cache import get_compiler
from optax_adaptive._solvers.problem import Problem
from optax_adaptive._solvers.progress import Observer
from optax_adaptive._solvers.protocol import (
    FINISHED,
    STEP,
    VERIFY,
    Solution,
    Solver,
    StepRecord,
    VerifiedSolver,
)
from optax_adaptive._solvers.result import History, MinimizeState
from optax_adaptive._utils.batching import apply_if

# The intended duration of one call from Python, in seconds.
_CALL_DURATION = 0.2
# The first call of a phase runs few iterations, and later ones are sized by its time.
_FIRST_ITERATION_LIMIT, _MAX_ITERATION_GROWTH, _MAX_ITERATION_LIMIT = 2, 64, 2**20
# Inside `jit`, the progress bar is updated after this many steps.
_PROGRESS_INTERVAL = 10


class LoopState(NamedTuple):
    """A solver's state, and the steps of this run."""

    carry: Any
    steps: jax.Array
    history: History | None


class RunOutput(NamedTuple):
    solution: Solution
    state: MinimizeState
    steps: jax.Array
    history: History | None


class InterruptedRun(KeyboardInterrupt):
    """Carries the output so far out of `run_from_python`."""

    def __init__(self, output: RunOutput):
        self.output = output


def run_compiled(
    observer: Observer, problem: Problem, state: MinimizeState | None
) -> RunOutput:
    """Runs to the end in one loop, which can be traced."""
    solver = problem.create_solver()
    limit = _PROGRESS_INTERVAL if observer.shows_progress else None

    def verify(carry: Any) -> Any:
        output = run_compiled(Observer(), solver.start_verification(carry), None)
        return solver.finish_verification(carry, output.solution, output.state)

    def run_phases(loop: LoopState) -> LoopState:
        for phase in range(1, len(solver.phases) + 1):
            loop, _ = _run_phase(problem, solver, loop, phase, None, observer)
        loop, _ = _run_phase(problem, solver, loop, STEP, limit, observer)
        if isinstance(solver, VerifiedSolver):
            is_due = solver.get_phase(loop.carry) == VERIFY
            loop = loop._replace(carry=apply_if(is_due, verify, loop.carry))
        if observer.shows_progress:
            value = solver.build_result(loop.carry)[0].value
            observer.report_traced(loop.steps, problem.max_steps, value)
        return loop

    loop = jax.lax.while_loop(
        lambda loop: _get_phase(problem, solver, loop) != FINISHED,
        run_phases,
        _init_loop(problem, solver, state),
    )
    output = _finish(problem, loop)
    if observer.shows_progress:
        observer.report_traced(
            loop.steps, problem.max_steps, output.solution.value, True
        )
    return output


def run_from_python(
    problem: Problem, state: MinimizeState | None, observer: Observer
) -> RunOutput:
    """Runs to the end in short compiled calls. Raises `InterruptedRun` on Ctrl-C."""
    call = get_compiler(problem)
    problem = jax.device_put(problem)
    loop, phase = call(_start)(problem, state)
    if not call.is_warm:
        phases = call(_get_common_phases).eval_shape(problem)
        call.compile_concurrently([(_advance, p) for p in phases], problem, loop, 1)
    limits = defaultdict(lambda: _FIRST_ITERATION_LIMIT)
    try:
        while (phase := int(phase)) != FINISHED:
            if phase == VERIFY:
                subproblem = call(_start_verification)(problem, loop)
                output = run_from_python(subproblem, None, Observer())
                loop, phase = call(_finish_verification)(problem, loop, output)
                continue
            is_observed = phase == STEP and observer.callback is not None
            start_time, before, limit = time.perf_counter(), loop, limits[phase]
            loop, summary = call(_advance, phase)(
                problem, loop, 1 if is_observed else limit
            )
            next_phase, count, steps = np.asarray(summary)
            rate = count * _CALL_DURATION / (time.perf_counter() - start_time)
            limit = min(rate, _MAX_ITERATION_GROWTH * limit, _MAX_ITERATION_LIMIT)
            limits[phase] = max(int(limit), 1)
            if is_observed:
                observer.report_step(call(_get_step_record)(problem, before, loop))
            if observer.shows_progress and phase == STEP:
                value = call(_finish)(problem, loop).solution.value
                observer.report(steps, problem.max_steps, value)
            phase = next_phase
    except KeyboardInterrupt:
        raise InterruptedRun(call(_finish)(problem, loop)) from None
    finally:
        observer.close()
    return call(_finish)(problem, loop)


def _start(
    problem: Problem, state: MinimizeState | None
) -> tuple[LoopState, jax.Array]:
    solver = problem.create_solver()
    loop = _init_loop(problem, solver, state)
    return loop, _get_phase(problem, solver, loop)


def _advance(
    phase: int, problem: Problem, loop: LoopState, limit: jax.Array
) -> tuple[LoopState, jax.Array]:
    solver = problem.create_solver()
    loop, count = _run_phase(problem, solver, loop, phase, limit, Observer())
    return loop, jnp.stack([_get_phase(problem, solver, loop), count, loop.steps])


def _get_common_phases(problem: Problem) -> dict[int, None]:
    """Returns them as keys, which are static."""
    return dict.fromkeys(problem.create_solver().common_phases)


def _start_verification(problem: Problem, loop: LoopState) -> Problem:
    return problem.create_solver().start_verification(loop.carry)


def _finish_verification(
    problem: Problem, loop: LoopState, output: RunOutput
) -> tuple[LoopState, jax.Array]:
    solver = problem.create_solver()
    carry = solver.finish_verification(loop.carry, output.solution, output.state)
    loop = loop._replace(carry=carry)
    return loop, _get_phase(problem, solver, loop)


def _get_step_record(
    problem: Problem, before: LoopState, after: LoopState
) -> StepRecord:
    solver = problem.create_solver()
    return solver.get_step_record(before.carry, after.carry)


def _finish(problem: Problem, loop: LoopState) -> RunOutput:
    solution, state = problem.create_solver().build_result(loop.carry)
    return RunOutput(solution, state, loop.steps, loop.history)


def _init_loop(
    problem: Problem, solver: Solver, state: MinimizeState | None
) -> LoopState:
    carry, history = solver.init(state), None
    if (length := problem.config.history_length) is not None:
        history = jax.tree.map(
            lambda x: jnp.full((max(length, 1), *x.shape), jnp.nan, x.dtype),
            solver.get_step_record(carry, carry).history,
        )
    return LoopState(carry, jnp.int32(0), history)


def _get_phase(problem: Problem, solver: Solver, loop: LoopState) -> jax.Array:
    phase = solver.get_phase(loop.carry)
    is_at_limit = (phase == STEP) & (loop.steps >= problem.max_steps)
    return jnp.where(is_at_limit, FINISHED, phase)


def _run_phase(
    problem: Problem,
    solver: Solver,
    loop: LoopState,
    phase: int,
    limit: jax.Array | int | None,
    observer: Observer,
) -> tuple[LoopState, jax.Array]:
    """Repeats `phase` until it ends or `limit` times; also returns the count."""

    def is_running(counted: tuple[LoopState, jax.Array]) -> jax.Array:
        loop, count = counted
        is_in_phase = _get_phase(problem, solver, loop) == phase
        return is_in_phase if limit is None else is_in_phase & (count < limit)

    def iterate(counted: tuple[LoopState, jax.Array]) -> tuple[LoopState, jax.Array]:
        loop, count = counted
        if phase != STEP:
            return loop._replace(carry=solver.phases[phase - 1](loop.carry)), count + 1
        carry, history = solver.take_step(loop.carry), loop.history
        record = solver.get_step_record(loop.carry, carry)
        if history is not None:
            history = jax.tree.map(
                lambda rows, row: rows.at[loop.steps].set(row), history, record.history
            )
        if observer.callback is not None:
            # Under vmap, this also runs for the runs that have stopped.
            jax.debug.callback(observer.report_step, record, is_running(counted))
        return LoopState(carry, loop.steps + 1, history), count + 1

    return jax.lax.while_loop(is_running, iterate, (loop, jnp.int32(0)))
