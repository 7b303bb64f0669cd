"""The interface between `minimize`'s loop and a solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax

from optax_adaptive._solvers.problem import Problem
from optax_adaptive._solvers.result import History, MinimizeState
from optax_adaptive._utils.types import PyTree

# A solver's own phases are numbered from 1, in the order of `Solver.phases`.
FINISHED, VERIFY, STEP = -2, -1, 0


class StepRecord(NamedTuple):
    """One step, as `history` and `callback` report it.

    Attributes:
        step_index: The number of earlier steps.
        params: The point from which the step was taken.
        history: The entry for `History`, whose loss is not yet negated by `maximize`.
    """

    step_index: jax.Array
    params: PyTree
    history: History


class Solution(NamedTuple):
    """The best point of a run; `status` is a `StopReason` code or `RUNNING`."""

    params: PyTree
    value: jax.Array
    status: jax.Array


class Solver[Carry](Protocol):
    """A state machine that is built from a `Problem` while tracing.

    Each call of `take_step` or of a phase evaluates the loss about once, so the loop
    can be interrupted between any two. Only `take_step` counts toward `max_steps`.
    """

    @property
    def phases(self) -> Sequence[Callable[[Carry], Carry]]:
        return ()

    @property
    def common_phases(self) -> Sequence[int]:
        """The phases that nearly every run needs, which are compiled in advance."""
        return (STEP,)

    def init(self, state: MinimizeState | None) -> Carry: ...

    def get_phase(self, carry: Carry) -> jax.Array: ...

    def take_step(self, carry: Carry) -> Carry: ...

    def get_step_record(self, before: Carry, after: Carry) -> StepRecord: ...

    def build_result(self, carry: Carry) -> tuple[Solution, MinimizeState]: ...


@runtime_checkable
class VerifiedSolver[Carry](Solver[Carry], Protocol):
    """A solver whose `VERIFY` phase is a whole run of another solver."""

    def start_verification(self, carry: Carry) -> Problem: ...

    def finish_verification(
        self, carry: Carry, solution: Solution, state: MinimizeState
    ) -> Carry: ...
