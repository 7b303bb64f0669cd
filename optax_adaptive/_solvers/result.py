"""What `minimize` returns."""

from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from optax_adaptive._utils.types import PyTree

# The status of a run that has not stopped. No result holds it.
RUNNING = -1

_MESSAGES = (
    "Step limit reached. Increase max_steps, or resume with state=result.state.",
    "Converged: the steps fell below the minimum step size.",
    "Converged: the gradient is within the gradient tolerance.",
    "Converged: no more progress, as the loss has stopped falling.",
    "Non-finite loss or gradient. Check the start, add bounds, or take smaller steps.",
    "Stalled: no more progress, but the point is not a minimum. Check that the loss "
    "is bounded below, the constraints and the step size, or try another start or "
    "float64.",
    "Precision limit: rounding error hides whether the point is a minimum. Use "
    "float64, or center and rescale the data.",
    "Interrupted. Resume with state=result.state.",
)


class StopReason(NamedTuple):
    """Why `minimize` stopped: an array of codes that prints as a message.

    Attributes:
        code: One of the constants of this class; under `vmap`, one per run.

    Examples:
        >>> reasons = StopReason(np.array([2, 0]))
        >>> print(reasons == StopReason.STEP_LIMIT)
        [False  True]
        >>> print(reasons[0])
        Converged: the gradient is within the gradient tolerance.
    """

    code: Any

    STEP_LIMIT = 0
    MIN_STEP_SIZE = 1
    GRADIENT_TOLERANCE = 2
    NO_PROGRESS = 3
    NON_FINITE = 4
    STALLED = 5
    PRECISION_LIMIT = 6
    INTERRUPTED = 7

    def __eq__(self, other: Any) -> Any:
        return self.code == getattr(other, "code", other)

    def __ne__(self, other: Any) -> Any:
        return self.code != getattr(other, "code", other)

    def __getitem__(self, index: Any) -> "StopReason":  # pyright: ignore[reportIncompatibleMethodOverride]
        return StopReason(self.code[index])

    def __int__(self) -> int:
        return int(self.code)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __repr__(self) -> str:
        code = self.code
        if isinstance(code, jax.core.Tracer) or not isinstance(
            code, jax.typing.ArrayLike
        ):
            return f"StopReason({code!r})"
        if np.ndim(code) == 0:
            return _MESSAGES[int(self)]
        counts = np.bincount(np.ravel(code))
        return "\n".join(f"{n} x {_MESSAGES[i]}" for i, n in enumerate(counts) if n)


def is_converged(status: jax.Array) -> jax.Array:
    return (
        (status == StopReason.MIN_STEP_SIZE)
        | (status == StopReason.GRADIENT_TOLERANCE)
        | (status == StopReason.NO_PROGRESS)
    )


class History(NamedTuple):
    """One entry for each of `max_steps` steps, NaN after the run has stopped.

    A field is None if the optimizer has no such quantity; see `diagnostics`.

    Attributes:
        loss: The loss at the point from which the step was taken.
        gain: The gain of the step.
        time: The time after the step.
        step_size: The largest step size after the step.

    Examples:
        >>> import optax_adaptive as oa
        >>> result = oa.minimize(abs, 9.0, oa.rprop_plus(1.0), history=True)
        >>> print(result.history.loss[:2])
        [9. 8.]
    """

    loss: jax.Array
    gain: jax.Array | None
    time: jax.Array | None
    step_size: jax.Array | None


class MinimizeState(NamedTuple):
    """The state from which `minimize` resumes a run.

    Attributes:
        last_params: The point after the last step, which need not be the best.
        optimizer_state: The optimizer's state at that point.
        total_steps: Steps taken, earlier runs included.
        average: With `key`, the average of the points so far; otherwise None.
        termination_state: What the stopping rules remember of earlier steps.

    Examples:
        >>> import optax_adaptive as oa
        >>> tx = oa.rprop_plus()
        >>> first = oa.minimize(abs, 9.0, tx, max_steps=3)
        >>> then = oa.minimize(abs, first.params, tx, max_steps=2, state=first.state)
        >>> print(then.state.total_steps)
        5
    """

    last_params: PyTree
    optimizer_state: PyTree
    total_steps: jax.Array
    average: PyTree
    termination_state: PyTree = None


class MinimizeResult(NamedTuple):
    """Result of `minimize`; a pytree.

    Attributes:
        params: The best point seen. With `key`, the average of the later points.
        value: The value of `fun` there. With `key`, a mean over fresh samples.
        steps: Steps taken in this run.
        converged: Whether the run stopped at a point where it measured no descent.
        stop_reason: Why it stopped.
        state: Pass this to `minimize` as `state` to resume.
        history: A `History` if one was requested; otherwise None.
        aux: With `has_aux`, the second output of `fun` at `params`; otherwise None.

    Examples:
        >>> import optax_adaptive as oa
        >>> result = oa.minimize(abs, 2.0, oa.rprop_plus(2.0))
        >>> print(result.params, result.converged)
        0.0 True
    """

    params: PyTree
    value: jax.Array
    steps: jax.Array
    converged: jax.Array
    stop_reason: StopReason
    state: MinimizeState
    history: History | None
    aux: PyTree = None
