"""Reports a run to the user's callback and to a progress bar."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax

from optax_adaptive._solvers.protocol import StepRecord
from optax_adaptive._utils.batching import reduce_batch_max

# The bar is outside the compiled code, so showing it again does not compile again.
# Runs that overlap share it.
_bars: list[Any] = []
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Observer:
    """The `callback` and `progress` of `minimize`; `sign` undoes `maximize`."""

    callback: Callable[..., None] | None = dataclasses.field(default=None, hash=False)
    shows_progress: bool = False
    sign: int = 1

    def report_step(self, record: StepRecord, is_running: Any = True) -> None:
        if is_running and self.callback is not None:
            value = self.sign * record.history.loss
            self.callback(int(record.step_index), record.params, value)

    def report(self, steps: Any, total: Any, value: Any, is_last: Any = False) -> None:
        with _lock:
            if not _bars:
                # This import warns in a notebook without widgets, so it is deferred.
                from tqdm.auto import tqdm

                _bars.append(tqdm(total=int(total), desc="minimize", unit="step"))
            [bar] = _bars
            bar.set_postfix_str(f"value={self.sign * float(value):.6g}", refresh=False)
            bar.update(int(steps) - bar.n)
        if is_last:
            self.close()

    def report_traced(
        self, steps: Any, total: Any, value: jax.Array, is_last: bool = False
    ) -> None:
        """Shows one bar for all the runs under `vmap`, with their worst value."""
        maxima = map(reduce_batch_max, (steps, total, value))
        jax.debug.callback(self.report, *maxima, is_last)

    def close(self) -> None:
        with _lock:
            if self.shows_progress and _bars:
                # A run that stops early is complete, and its bar should show that.
                bar = _bars.pop()
                bar.total = bar.n
                bar.close()
