"""Decides whether a solver solved a fit, and whether its claim of success is true.

The returned point is scored by its loss in float64. A difference in loss is material if
it exceeds the fit's tolerance: the rise at 0.1 standard errors from the optimum, plus
twice what rounding the parameters and the loss to the run's precision does there.

- Improvable: SciPy's L-BFGS-B in float64, started next to the point in coordinates
  whitened at the reference optimum, lowers the loss materially. On a convex family that
  is any point materially above the reference.
- Solved: not improvable, and not materially above the reference. The reference of a
  family with several local minima is the one around the true parameters, so any higher
  one is a failure. For networks, any local minimum within 1.5 times its loss counts.
- Falsely converged: reported as converged, and improvable.
"""

from typing import NamedTuple

import jax
import numpy as np

from benchmarks.peers.fitting import Solution
from benchmarks.problems import fit_reference
from benchmarks.problems.fit_instances import Fit


class Outcome(NamedTuple):
    solved: bool
    falsely_converged: bool
    solved_but_unconverged: bool
    loss: float


def is_improvable(fit: Fit, point: np.ndarray, loss: float, tolerance: float) -> bool:
    excess = loss - fit.reference_loss
    if not np.isfinite(loss):
        return True
    if fit.family.convex:
        return excess > tolerance
    if abs(excess) <= tolerance and not fit.family.loss_slack:
        return False
    curvature = fit.objective.compute_curvature(fit.optimum, fit.arguments)
    lowest, _ = fit_reference.descend(
        fit.objective, fit.arguments, point, fit.bounds, curvature, fit.sigma_loss
    )
    return loss - lowest > tolerance


@jax.enable_x64()
def score_solution(fit: Fit, solution: Solution, bits: int) -> Outcome:
    point, tolerance = solution.point, fit.tolerances[bits]
    loss = fit.objective.evaluate(point, fit.arguments)[0]
    if not np.array_equal(point, np.clip(point, *fit.bounds)):
        loss = np.inf
    max_loss = fit.reference_loss * (1 + fit.family.loss_slack) + tolerance
    is_low, converged = loss <= max_loss, bool(solution.converged)
    if not (is_low or converged):
        return Outcome(False, False, False, loss)
    improvable = bool(is_improvable(fit, point, loss, tolerance))
    solved = bool(is_low) and not improvable
    return Outcome(solved, converged and improvable, solved and not converged, loss)
