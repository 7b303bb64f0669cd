"""Measures the scales of many parameters at once, from random probes.

Dividing each scale by the root of its row norm in the scaled Hessian converges to the
scales at which all rows have norm 1, whatever the units (Bradley and Murray 2011). The
number of probes does not depend on the number of parameters.

Where cross terms dominate, as between a small amplitude and its rate, many scales have
that property, and some leave the quadratic region. If it fails to converge, the
measurement starts over with probes that move one group of blocks at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.curvature.blocks import count_blocks, get_block_indices
from optax_adaptive._solvers.curvature.coordinate_scales import guess_scales
from optax_adaptive._solvers.curvature.probe import (
    MAX_RESPONSE_RATIO,
    evaluate_probe,
)
from optax_adaptive._solvers.problem import FlatProblem, Iterate

_PROBES_PER_ROUND, _MAX_EVALUATION_COUNT = 3, 60
# The measurement ends after a round that changed the logarithm of no displacement by
# more than the first number, and their root mean square by less than the second.
_CONVERGED_MAX_CHANGE, _CONVERGED_RMS_CHANGE = 3.0, 0.7
# A parameter's gradient may be unchanged only because its displacement is too short.
_MAX_GROWTH = 100.0
# Rounds after which a parameter without response counts as unused.
_MAX_SILENT_ROUNDS = 4
# A probe changes the loss by this fraction, as a step would, so that it sees a
# parameter whose curvature is small only nearby.
_RELATIVE_RESPONSE = 0.03
# The first displacement is at most this fraction of the parameter's magnitude.
_FIRST_DISPLACEMENT = 1e-2
# Displacements are at least this many epsilons of the parameter.
_MIN_DISPLACEMENT_ULPS = 8
# After a probe that is too long, all displacements shrink by this factor.
_SHRINK_FACTOR = 30.0
# The standard deviation of a logarithmic scale that is estimated from one round.
_SAMPLING_ERROR = 0.3
_MAX_SHRINKAGE = 3 * _SAMPLING_ERROR
# Below this fraction of the mean, a scaled gradient is taken for zero.
_NEGLIGIBLE_SLOPE = 1e-6
# A parameter counts as zero if it accounts for less than this fraction of the loss.
_MIN_RELATIVE_EFFECT = 1e-28
# With blocks probed apart, a smaller one has little of the loss to remove.
_MINOR_SLOPE = 0.2
# Multipliers of the `lowbias32` integer hash (Chris Wellons).
_HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B


class Equilibration(NamedTuple):
    """The state of the measurement.

    Attributes:
        probe_count: Accepted probes so far.
        evaluation_count: All probes so far.
        displacements: How far each probe of this round moves each parameter.
        squared_rows: Sum over this round of the squared products of displacement and
            gradient change, relative to their target.
        scales: The estimate of the last round; infinite without any response.
        is_complete: Whether the measurement has ended.
        is_grouped: Whether each probe of a round moves its own group of blocks.
    """

    probe_count: jax.Array
    evaluation_count: jax.Array
    displacements: jax.Array
    squared_rows: jax.Array
    scales: jax.Array
    is_complete: jax.Array
    is_grouped: jax.Array

    @classmethod
    def create(cls, problem: FlatProblem, point: Iterate) -> "Equilibration":
        magnitudes = _get_magnitudes(problem, point)
        target = _compute_target(problem, point)
        # The second limit is the displacement whose first-order effect is large.
        displacements = jnp.minimum(
            _FIRST_DISPLACEMENT * magnitudes,
            jnp.sqrt(target) * jnp.sqrt(target / problem.eps) / jnp.abs(point.grad),
        )
        zeros, count = jnp.zeros_like(magnitudes), jnp.int32(0)
        false = jnp.bool_(False)
        return cls(count, count, displacements, zeros, zeros + jnp.inf, false, false)

    def select_first_parameters(self, point: Iterate, scales: jax.Array) -> jax.Array:
        """Leaves out those without a gradient, such as the rate of a zero amplitude."""
        slopes = jnp.abs(scales * point.grad)
        fraction = jnp.where(self.is_grouped, _MINOR_SLOPE, _NEGLIGIBLE_SLOPE)
        return slopes > fraction * jnp.mean(slopes)

    def advance(self, problem: FlatProblem, point: Iterate) -> "Equilibration":
        x, target = point.params, _compute_target(problem, point)
        floor = _MIN_DISPLACEMENT_ULPS * problem.eps * jnp.abs(x)
        room = jnp.maximum(problem.upper - x, x - problem.lower)
        displacements = jnp.minimum(jnp.maximum(self.displacements, floor), room)
        signs = draw_signs(problem, self.evaluation_count)
        fits = (
            jnp.where(signs > 0, problem.upper - x, x - problem.lower) >= displacements
        )
        signs = jnp.where(fits, signs, -signs)
        is_moved = ~self.is_grouped | (
            (get_block_indices(problem) - self.probe_count) % _PROBES_PER_ROUND == 0
        )
        step = jnp.where(is_moved, displacements * signs, 0)
        probe = evaluate_probe(problem, point, x + step)
        rows = jnp.abs(step * probe.grad_change) / target
        rows *= jnp.where(self.is_grouped, _PROBES_PER_ROUND**0.5, 1)
        # A square that underflowed would make a tiny parameter look unused.
        finfo = jnp.finfo(x.dtype)
        least = ((step != 0) & (probe.grad_change != 0)) * finfo.tiny**0.5
        rows = jnp.clip(
            rows, least * _PROBES_PER_ROUND, finfo.max**0.5 / _PROBES_PER_ROUND
        )
        # Such a probe has met a barrier that the gradient at its end does not show.
        visible = jnp.maximum(jnp.sum(rows), problem.size) * target
        is_too_long = ~(probe.response <= MAX_RESPONSE_RATIO * visible)

        probe_count = jnp.where(
            is_too_long,
            self.probe_count - self.probe_count % _PROBES_PER_ROUND,
            self.probe_count + 1,
        )
        ends_round = ~is_too_long & (probe_count % _PROBES_PER_ROUND == 0)
        squared_rows = self.squared_rows + rows**2
        changes = (squared_rows / _PROBES_PER_ROUND) ** -0.25
        scales = jnp.where(
            squared_rows > 0, displacements * changes / jnp.sqrt(target), self.scales
        )
        # Growth without a response is the likely cause of a probe that is too long.
        evaluation_count = self.evaluation_count + 1
        may_grow = evaluation_count <= _MAX_SILENT_ROUNDS * _PROBES_PER_ROUND
        # A parameter with a gradient is in use, however far below its scale it is.
        slopes = jnp.abs(displacements * point.grad)
        may_grow |= self.is_grouped & (slopes > 0) & (slopes < target)
        changes = jnp.where(squared_rows > 0, changes, jnp.where(may_grow, jnp.inf, 1))
        updated = displacements * jnp.minimum(changes, _MAX_GROWTH)
        # The rate of a zero amplitude responds only through that amplitude, whose row
        # a long displacement would distort. `get_scales` has the same limit.
        limits = guess_scales(point, x) * jnp.sqrt(target)
        is_limited = (point.grad == 0) & (x != 0) & jnp.any(point.grad != 0)
        updated = jnp.where(is_limited, jnp.minimum(updated, limits), updated)
        log_changes = jnp.abs(jnp.log(jnp.clip(updated, floor, room) / displacements))
        log_changes = jnp.where(room > 0, log_changes, 0)
        has_converged = (jnp.max(log_changes) < _CONVERGED_MAX_CHANGE) & (
            jnp.mean(log_changes**2) < _CONVERGED_RMS_CHANGE**2
        )
        displacements = jnp.where(ends_round, updated, displacements)
        is_converged = ends_round & has_converged
        is_exhausted = evaluation_count >= _MAX_EVALUATION_COUNT
        advanced = Equilibration(
            probe_count,
            evaluation_count,
            jnp.where(
                is_too_long & is_moved, displacements / _SHRINK_FACTOR, displacements
            ),
            jnp.where(ends_round | is_too_long, 0, squared_rows),
            jnp.where(ends_round, scales, self.scales),
            is_converged | is_exhausted,
            self.is_grouped,
        )
        if count_blocks(problem) == 1:
            return advanced
        grouped = self.create(problem, point)._replace(is_grouped=jnp.bool_(True))
        has_failed = is_exhausted & ~is_converged & ~self.is_grouped
        return optax.tree.where(has_failed, grouped, advanced)

    def get_scales(self, problem: FlatProblem, point: Iterate) -> jax.Array:
        """Shrinks each leaf's scales toward their mean, by their sampling error."""
        is_valid = (self.scales > 0) & (self.scales < jnp.inf)
        logs = jnp.log(jnp.where(is_valid, self.scales, 1))
        deviations, variances = problem.center_per_leaf(logs, is_valid)
        shrinkage = deviations * jnp.minimum(_SAMPLING_ERROR**2 / variances, 1)
        logs -= jnp.clip(shrinkage, -_MAX_SHRINKAGE, _MAX_SHRINKAGE)
        guesses = guess_scales(point, _get_magnitudes(problem, point))
        scales = jnp.where(is_valid, jnp.exp(logs), guesses)
        # Without a gradient, a scale rests on cross terms, which may be near zero too.
        typical = jnp.exp(problem.average_per_leaf(logs, is_valid & (point.grad != 0)))
        limits = jnp.where(point.params == 0, jnp.fmax(guesses, typical), guesses)
        return jnp.where(point.grad == 0, jnp.minimum(scales, limits), scales)


def draw_signs(problem: FlatProblem, seed: jax.Array) -> jax.Array:
    """Returns pseudorandom signs. A hash compiles much faster than `jax.random`."""
    bits = jnp.arange(problem.size, dtype=jnp.uint32)
    bits += (seed.astype(jnp.uint32) + 1) * jnp.uint32(_HASH_MULTIPLIERS[1])
    for multiplier in _HASH_MULTIPLIERS:
        bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31 == 1, -1, 1).astype(problem.dtype)


def _get_magnitudes(problem: FlatProblem, point: Iterate) -> jax.Array:
    """Replaces zeros by the geometric mean of their leaf, or by 1."""
    # Growth would take too many rounds to reach the scale of a decayed parameter.
    x = point.params
    effects = jnp.abs(x * point.grad)
    is_decayed = (effects < _MIN_RELATIVE_EFFECT * jnp.abs(point.value)) & (
        point.grad != 0
    )
    x = jnp.where(is_decayed, 0, x)
    logs = jnp.log(jnp.abs(jnp.where(x == 0, 1, x)))
    means = jnp.nan_to_num(problem.average_per_leaf(logs, x != 0))
    return jnp.where(x == 0, jnp.exp(means), jnp.abs(x))


def _compute_target(problem: FlatProblem, point: Iterate) -> jax.Array:
    """Returns one parameter's share of a probe's response."""
    value = jnp.where(point.value == 0, 1, jnp.abs(point.value))
    return _RELATIVE_RESPONSE * value / problem.size
