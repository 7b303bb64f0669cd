"""The state of the quasi-Newton solver."""

from typing import NamedTuple

import jax

from optax_adaptive._solvers.curvature.conjugate_directions import ConjugateDirections
from optax_adaptive._solvers.curvature.conjugate_gradients import ConjugateGradients
from optax_adaptive._solvers.curvature.coordinate_scales import CoordinateScaling
from optax_adaptive._solvers.curvature.equilibration import Equilibration
from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.linear_blocks import LinearBlocks
from optax_adaptive._solvers.curvature.plateau_search import PlateauSearch
from optax_adaptive._solvers.hessian_models import DenseModel, LimitedMemoryModel
from optax_adaptive._solvers.problem import Iterate
from optax_adaptive._solvers.protocol import Solution
from optax_adaptive._solvers.step_control import TrustRegion
from optax_adaptive._solvers.termination import StallState

# The phases beside `STEP`, in the order in which a compiled loop visits them.
EVALUATE, SCALE, START_STEPS, START_TEST, TEST, DECIDE, CONCLUDE = range(1, 8)
SEARCH_PLATEAU, FIND_LINEAR_BLOCKS = range(8, 10)
# The values of `QuasiNewtonState.stage`.
UNSTARTED, PARTIAL_STAGE, FULL_STAGE = range(3)


class QuasiNewtonState(NamedTuple):
    """The optimizer state of `minimize`'s default solver. Vectors are flat.

    Attributes:
        base_loss: The loss at the current point.
        hessian_model: The BFGS model.
        trust_region: The limits on the next step.
        sensitivities: The root of the Hessian's diagonal, when last measured.
        stage: Whether steps move all parameters, or only those that go first.
        scaled_loss: The loss at which the scales were last measured.
        tested_loss: The loss at the last test, if that found no lower one; or NaN.
        evidence: The findings of the last test.
        jump: The rise at the last rejected step, if its slope did not rise too; or 0.
        initial_params: The start of the run.
        initial_loss: The loss there.
        restart_count: Restarts from other points so far.
        earlier: The best solution before the last such restart.
    """

    base_loss: jax.Array
    hessian_model: DenseModel | LimitedMemoryModel
    trust_region: TrustRegion
    sensitivities: jax.Array
    stage: jax.Array
    scaled_loss: jax.Array
    tested_loss: jax.Array
    evidence: Evidence
    jump: jax.Array
    initial_params: jax.Array
    initial_loss: jax.Array
    restart_count: jax.Array
    earlier: Solution


class Carry(NamedTuple):
    """The state of the loop.

    Attributes:
        phase: The next phase.
        status: The stopping rule that was last met, or the final status.
        point: The current point.
        scaling: The measurement of the scales.
        linear_blocks: The search for parameters to fit first, if `scaling` has none.
        test: The test for descent.
        plateau_search: The probes that follow it.
    """

    phase: jax.Array
    status: jax.Array
    point: Iterate
    total_steps: jax.Array
    state: QuasiNewtonState
    stall: StallState
    scaling: CoordinateScaling | Equilibration
    linear_blocks: LinearBlocks | None
    test: ConjugateDirections | ConjugateGradients
    plateau_search: PlateauSearch
