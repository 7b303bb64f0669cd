"""Measures the scale of each parameter with its own probes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.curvature.probe import (
    MAX_FAR_NONLINEARITY,
    MIN_PROBE_ULPS,
    MIN_RESPONSE_RATIO,
    Bracket,
    classify_scaling_probe,
    estimate_sensitivities,
    evaluate_probe,
    is_exactly_quadratic,
    update_bracket,
)
from optax_adaptive._solvers.problem import FlatProblem, Iterate

# The first probe predicts a decrease of this fraction of the loss.
_FIRST_DECREASE = 0.03
# The relative error of the quadratic model that a step across the whole loss may have.
_MAX_NONLINEARITY = 1.0
# Beyond this multiple of a parameter, a probe may meet only rounding.
_FAR_RATIO = 10.0


class CoordinateScaling(NamedTuple):
    """The state of the measurement.

    Attributes:
        parameter_index: The parameter being probed.
        bracket: The search for its probe's length.
        scales: The inverse root of each secant curvature; infinite without response.
        sensitivities: Lower bounds on the inverse scales, from the cross terms.
        is_linear: Whether the gradient is linear in each parameter.
    """

    parameter_index: jax.Array
    bracket: Bracket
    scales: jax.Array
    sensitivities: jax.Array
    is_linear: jax.Array

    @classmethod
    def create(cls, problem: FlatProblem, point: Iterate) -> "CoordinateScaling":
        zeros = jnp.zeros_like(point.params)
        bracket = Bracket.create(jnp.ones_like(point.value))
        return cls(jnp.int32(0), bracket, zeros + jnp.inf, zeros, zeros > 0)

    @property
    def is_complete(self) -> jax.Array:
        return self.parameter_index >= len(self.scales)

    def advance(self, problem: FlatProblem, point: Iterate) -> "CoordinateScaling":
        x, is_selected = point.params, jnp.arange(problem.size) == self.parameter_index
        guess = _FIRST_DECREASE * jnp.abs(point.value / point.grad)
        guess = jnp.where((guess > 0) & (guess < jnp.inf), guess, _get_magnitudes(x))
        guess = jnp.maximum(guess, MIN_PROBE_ULPS * problem.eps * jnp.abs(x))
        lengths = guess * self.bracket.length
        # Probe downhill, unless the other side has more room for the probe.
        room_down = jnp.minimum(x - problem.lower, lengths)
        room_up = jnp.minimum(problem.upper - x, lengths)
        is_down = jnp.where(room_down == room_up, point.grad > 0, room_down > room_up)
        step = jnp.where(is_down, -room_down, room_up)
        probe = evaluate_probe(problem, point, jnp.where(is_selected, x + step, x))

        target, ratio, responds = classify_scaling_probe(problem, point, probe)
        bracket = update_bracket(self.bracket, ratio, responds, probe.is_quadratic)
        is_accurate = responds & probe.is_quadratic
        is_far = jnp.any(is_selected & (lengths > _FAR_RATIO * _get_magnitudes(x)))
        is_accurate &= ~is_far | (probe.nonlinearity < MAX_FAR_NONLINEARITY)
        fills_box = ~responds & jnp.any(is_selected & (jnp.abs(step) < lengths))
        is_done = is_accurate | bracket.is_exhausted | fills_box

        response = jnp.where(
            is_accurate, jnp.abs(probe.curvature), MIN_RESPONSE_RATIO * target
        )
        is_measured = (bracket.too_long < jnp.inf) | (fills_box & (step != 0))
        scales = jnp.where(is_measured, jnp.abs(step) / jnp.sqrt(response), jnp.inf)
        # Without a slope or a quadratic response, a probe may have met only rounding.
        guesses = guess_scales(point, x)
        is_flat = ~is_accurate & (jnp.abs(probe.slope) < MIN_RESPONSE_RATIO * target)
        scales = jnp.where(is_flat, jnp.minimum(scales, guesses), scales)
        # A small curvature says little if it changes over a shorter distance than the
        # steps that it would cause.
        probed_scales = jnp.abs(step) / jnp.sqrt(jnp.abs(point.value))
        nonlinearity = jnp.maximum(probe.nonlinearity - problem.eps**0.5, 0)
        limit = jnp.where(
            is_accurate,
            probed_scales * _MAX_NONLINEARITY / nonlinearity,
            jnp.maximum(probed_scales, guesses),
        )
        scales = jnp.where(is_measured, jnp.fmin(scales, limit), scales)
        # A long probe can be quadratic although its cross terms are far from linear.
        is_local = is_accurate & (probe.response <= jnp.abs(point.value))
        sensitivities = jnp.where(is_local, estimate_sensitivities(probe), 0)
        is_linear = is_accurate & is_exactly_quadratic(problem.eps, probe)
        return CoordinateScaling(
            self.parameter_index + is_done,
            optax.tree.where(is_done, Bracket.create(jnp.ones_like(ratio)), bracket),
            jnp.where(is_selected, scales, self.scales),
            jnp.maximum(self.sensitivities, sensitivities),
            jnp.where(is_selected, is_linear, self.is_linear),
        )

    def select_first_parameters(self, point: Iterate, scales: jax.Array) -> jax.Array:
        """Selects those in which the loss is quadratic, such as amplitudes."""
        return self.is_linear

    def get_scales(self, problem: FlatProblem, point: Iterate) -> jax.Array:
        """Cross terms limit the scale of a parameter without curvature of its own."""
        scales = jnp.minimum(self.scales, 1 / self.sensitivities)
        is_valid = (scales > 0) & (scales < jnp.inf)
        return jnp.where(is_valid, scales, guess_scales(point, point.params))


def guess_scales(point: Iterate, magnitudes: jax.Array) -> jax.Array:
    """Returns the scales at which moving by `magnitudes` would double the loss."""
    return _get_magnitudes(magnitudes) * jax.lax.rsqrt(_get_magnitudes(point.value))


def _get_magnitudes(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 1, jnp.abs(x))
