"""Moves the parameters that lie on a plateau, while the others stay fixed.

A probe that expands outward steps over the narrow range in which a parameter matters,
such as the rate of a decay that has underflowed. That range is usually near the start
or toward the origin. So one short probe selects the parameters without a response, and
they return to their initial values. A second selects those that then shrink.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.curvature.equilibration import draw_signs
from optax_adaptive._solvers.curvature.probe import Probe, evaluate_probe
from optax_adaptive._solvers.problem import FlatProblem, Iterate

# The stages in order. Each one after these shrinks the parameters further.
_SELECT_TO_RETURN, _RETURN, _SELECT_TO_SHRINK = range(3)
# Shrinking spans 12 decades.
_SHRINK_FACTOR, _SHRINK_COUNT = 32.0, 8
_COMPLETE = _SELECT_TO_SHRINK + _SHRINK_COUNT + 1
# A selecting probe covers this power of epsilon of the distance.
_SELECTION_EXPONENT = 0.4
# A parameter is selected if the whole distance is predicted to change the loss by less
# than this fraction of its share.
_MAX_RELATIVE_RESPONSE = 1e-2
# Differs from the seeds of the other measurements.
_SEED = 2000


class PlateauSearch(NamedTuple):
    """The state of the search.

    Attributes:
        stage: The kind of the next probe.
        is_repeated: Whether that probe repeats the last, with fewer parameters.
        is_selected: Whether each parameter has shown no response.
    """

    stage: jax.Array
    is_repeated: jax.Array
    is_selected: jax.Array

    @classmethod
    def create(cls, problem: FlatProblem) -> "PlateauSearch":
        is_selected = jnp.zeros(problem.size, bool)
        return cls(jnp.int32(_SELECT_TO_RETURN), jnp.bool_(False), is_selected)

    @property
    def is_complete(self) -> jax.Array:
        return self.stage >= _COMPLETE

    def advance(
        self, problem: FlatProblem, point: Iterate, initial_params: jax.Array
    ) -> tuple["PlateauSearch", Probe]:
        x, is_returning = point.params, self.stage < _SELECT_TO_SHRINK
        is_selecting = (self.stage == _SELECT_TO_RETURN) | (
            self.stage == _SELECT_TO_SHRINK
        )
        offsets = x - jnp.where(is_returning, initial_params, 0)
        fraction = problem.eps**_SELECTION_EXPONENT
        nearby = x + fraction * draw_signs(problem, jnp.int32(_SEED)) * offsets
        # A parameter that started on a plateau may have drifted far along it.
        is_farther = (jnp.abs(x) > jnp.abs(initial_params)) & (initial_params != 0)
        factor = _SHRINK_FACTOR ** (_SELECT_TO_SHRINK - self.stage).astype(x.dtype)
        shrunk = factor * jnp.where(is_farther, initial_params, x)
        distant = jnp.where(is_returning, initial_params, shrunk)
        distant = jnp.where(self.is_selected, distant, x)
        probe = evaluate_probe(problem, point, jnp.where(is_selecting, nearby, distant))

        limit = get_flat_response(problem, point)
        slopes = jnp.abs(probe.grad_change) / fraction + jnp.abs(point.grad)
        is_flat = (jnp.abs(offsets) * slopes < limit) & (offsets != 0)
        is_flat &= probe.trial.value < jnp.inf
        # A parameter that has moved uphill would hide the descent of another.
        is_uphill = ~is_selecting & (probe.step * probe.trial.grad > limit)
        is_selected = jnp.where(is_selecting, is_flat, self.is_selected & ~is_uphill)
        is_repeated = is_uphill.any() & is_selected.any() & ~self.is_repeated
        stage = jnp.where(
            is_selected.any(),
            self.stage + ~is_repeated,
            jnp.where(is_returning, _SELECT_TO_SHRINK, _COMPLETE),
        )
        return PlateauSearch(stage, is_repeated, is_selected), probe


def get_flat_response(problem: FlatProblem, point: Iterate) -> jax.Array:
    """Returns the change in loss below which one parameter lies on a plateau."""
    return _MAX_RELATIVE_RESPONSE * jnp.abs(point.value) / problem.size
