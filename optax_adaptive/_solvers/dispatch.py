"""Chooses how to run a solver, from the JAX transformations around the call."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import numpy as np

from optax_adaptive._solvers.compile_cache import Compiler, get_compiler
from optax_adaptive._solvers.loop import RunOutput, run_compiled, run_from_python
from optax_adaptive._solvers.problem import Problem
from optax_adaptive._solvers.progress import Observer
from optax_adaptive._solvers.result import MinimizeState
from optax_adaptive._solvers.tracing import has_tracers
from optax_adaptive._utils.types import PyTree


def run_solver(
    problem: Problem, state: MinimizeState | None, observer: Observer
) -> RunOutput:
    if state is not None:
        _check_state(problem, state)
    if has_tracers((problem, state)):
        # Derivatives come from the implicit function theorem, not from the loop.
        problem, state = jax.lax.stop_gradient((problem, state))
    if not has_tracers((problem, state, jax.device_put(0))):
        return run_from_python(problem, state, observer)
    compiler = get_compiler(problem)
    if jax.default_backend() == "cpu" and not observer.shows_progress:
        return _map_sequentially(compiler, run_compiled, observer)(problem, state)
    return compiler(run_compiled, observer)(problem, state)


def _map_sequentially(
    compiler: Compiler, fn: Callable[..., PyTree], *static_args: Hashable
) -> Callable[..., PyTree]:
    """Returns `fn` compiled, such that `vmap` runs it in a loop over the batch.

    On a CPU that is faster than lockstep, in which every fit pays for every phase of
    the slowest. Unlike `sequential_vmap`, it compiles once outside `jit` too.
    """

    @jax.custom_batching.custom_vmap
    def call(*args: PyTree) -> PyTree:
        return compiler(fn, *static_args)(*args)

    @call.def_vmap
    def call_batch(_size: int, is_batched: list[PyTree], *args: PyTree) -> tuple:
        flags = tuple(jax.tree.leaves(is_batched))
        output = _map_sequentially(compiler, _map_batch, fn, static_args, flags)(*args)
        return output, jax.tree.map(lambda _: True, output)

    return call


def _map_batch(
    fn: Callable[..., PyTree],
    static_args: tuple,
    is_batched: tuple[bool, ...],
    *args: PyTree,
) -> PyTree:
    leaves, treedef = jax.tree.flatten(args)
    pairs = list(zip(leaves, is_batched, strict=True))

    def call_one(rows: list[Any]) -> PyTree:
        merged = (
            x if row is None else row for x, row in zip(leaves, rows, strict=True)
        )
        return fn(*static_args, *treedef.unflatten(merged))

    return jax.lax.map(call_one, [x if flag else None for x, flag in pairs])


def _check_state(problem: Problem, state: MinimizeState) -> None:
    expected = get_compiler(problem)(_create_state).eval_shape(problem)
    for field in ("last_params", "optimizer_state"):
        actual_shapes, expected_shapes = (
            [np.shape(leaf) for leaf in jax.tree.leaves(getattr(x, field))]
            for x in (state, expected)
        )
        if actual_shapes != expected_shapes:
            raise ValueError(
                f"state does not match this run: its {field} has shapes "
                f"{actual_shapes}, but {expected_shapes} are expected. Pass the "
                "params, optimizer, key and fixed of the run that produced it. Convert "
                "the state of an earlier release with oa.migrate_state."
            )


def _create_state(problem: Problem) -> MinimizeState:
    solver = problem.create_solver()
    return solver.build_result(solver.init(None))[1]
