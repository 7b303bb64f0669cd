"""The default solver for exact losses: measure scales, step, and test for descent.

    EVALUATE -> SCALE -> START_STEPS -> STEP -> START_TEST -> TEST -> DECIDE

`FIND_LINEAR_BLOCKS` may follow the first `SCALE`, and `SEARCH_PLATEAU` a `TEST`.
A stopping rule only starts a test. If the test finds a lower loss, or predicts one, the
steps continue with the curvature that it measured. A result that is in any doubt goes
to `CONCLUDE`, which may measure the scales again or restart from another point.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optax_adaptive._solvers import conclusion, termination
from optax_adaptive._solvers.curvature.blocks import count_blocks, has_wide_matrix
from optax_adaptive._solvers.curvature.coordinate_scales import CoordinateScaling
from optax_adaptive._solvers.curvature.equilibration import Equilibration
from optax_adaptive._solvers.curvature.evidence import Evidence
from optax_adaptive._solvers.curvature.linear_blocks import LinearBlocks
from optax_adaptive._solvers.curvature.plateau_search import (
    PlateauSearch,
    get_flat_response,
)
from optax_adaptive._solvers.curvature.probe import estimate_rounding_loss
from optax_adaptive._solvers.hessian_models import DenseModel, LimitedMemoryModel
from optax_adaptive._solvers.partial_stage import plan_stage
from optax_adaptive._solvers.problem import FlatProblem, Iterate, Problem
from optax_adaptive._solvers.protocol import (
    FINISHED,
    STEP,
    Solution,
    Solver,
    StepRecord,
)
from optax_adaptive._solvers.quasi_newton_state import (
    CONCLUDE,
    DECIDE,
    EVALUATE,
    FIND_LINEAR_BLOCKS,
    FULL_STAGE,
    PARTIAL_STAGE,
    SCALE,
    SEARCH_PLATEAU,
    START_STEPS,
    START_TEST,
    TEST,
    UNSTARTED,
    Carry,
    QuasiNewtonState,
)
from optax_adaptive._solvers.quasi_newton_step import take_quasi_newton_step
from optax_adaptive._solvers.result import RUNNING, History, MinimizeState, StopReason
from optax_adaptive._solvers.step_control import TrustRegion
from optax_adaptive._solvers.termination import StallState
from optax_adaptive._utils.types import PyTree

# A dense model takes a few times `size` gradients to test, and `size**2` floats.
MAX_DENSE_SIZE = 512
# Above this size, random probes find the scales with fewer gradients.
_MAX_COORDINATE_SCALING_SIZE = 32
# A large problem with more blocks is not worth one gradient for each.
_MAX_BLOCK_COUNT = 8
# Conjugate gradients get one iteration per this many steps of the run, within limits.
_STEPS_PER_TEST_ITERATION = 4
_MIN_TEST_ITERATIONS, _MAX_TEST_ITERATIONS = 100, 1000
# Separate units obscure the Kronecker structure of a network's weights. So a leaf has
# one unit, within these limits on the spread and the deviation of logarithmic scales.
_MAX_SHARED_SPREAD, _MAX_SHARED_DEVIATION = 2.0, 4.0


class QuasiNewtonSolver(Solver[Carry]):
    """BFGS in measured units, with a trust region."""

    def __init__(self, problem: Problem):
        self.problem, self.flat = problem, FlatProblem(problem)
        self.is_dense = self.flat.size <= MAX_DENSE_SIZE
        self.model_type = DenseModel if self.is_dense else LimitedMemoryModel
        is_small = self.flat.size <= _MAX_COORDINATE_SCALING_SIZE
        self.scaling_type = CoordinateScaling if is_small else Equilibration
        # A network trains more slowly after its last layer has fitted random features.
        self.has_blocks = not (is_small or has_wide_matrix(self.flat)) and (
            self.is_dense or 1 < count_blocks(self.flat) <= _MAX_BLOCK_COUNT
        )

    @property
    def phases(self) -> Sequence[Callable[[Carry], Carry]]:
        return (
            self._evaluate,
            self._measure_scales,
            self._start_steps,
            self._start_test,
            self._test,
            self._decide,
            self._conclude,
            self._search_plateau,
            *([self._find_linear_blocks] if self.has_blocks else []),
        )

    @property
    def common_phases(self) -> Sequence[int]:
        phases = [EVALUATE, SCALE, START_STEPS, STEP, START_TEST, TEST, DECIDE]
        phases += [FIND_LINEAR_BLOCKS] if self.has_blocks else []
        return phases if self.is_dense else [*phases, SEARCH_PLATEAU]

    def get_phase(self, carry: Carry) -> jax.Array:
        return carry.phase

    def init(self, state: MinimizeState | None) -> Carry:
        flat, nan = self.flat, jnp.full((), jnp.nan, self.flat.dtype)
        zeros, zero = jnp.zeros_like(flat.start), jnp.int32(0)
        point, model = Iterate(flat.start, nan, zeros), self.model_type.create(zeros)
        if state is None:
            own = QuasiNewtonState(
                base_loss=nan,
                hessian_model=model,
                trust_region=TrustRegion.create(nan),
                sensitivities=zeros,
                stage=jnp.int32(UNSTARTED),
                scaled_loss=nan,
                tested_loss=nan,
                evidence=Evidence.create(point, nan),
                jump=jnp.zeros_like(nan),
                initial_params=zeros,
                initial_loss=nan,
                restart_count=zero,
                earlier=Solution(zeros, nan, zero),
            )
            state = MinimizeState(None, own, zero, None, StallState.create(flat.dtype))
        else:
            # After a restart, the best point may belong to an earlier attempt.
            is_earlier = jnp.all(flat.start == state.optimizer_state.earlier.params)
            x = jnp.where(is_earlier, flat.flatten(state.last_params), flat.start)
            point = point._replace(params=x)
        return Carry(
            jnp.int32(EVALUATE),
            jnp.int32(RUNNING),
            point,
            state.total_steps,
            state.optimizer_state,
            state.termination_state,
            self.scaling_type.create(flat, point),
            LinearBlocks.create(point, jnp.bool_(False)) if self.has_blocks else None,
            model.start_test(flat, point, Evidence.create(point, nan)),
            PlateauSearch.create(flat),
        )

    def take_step(self, carry: Carry) -> Carry:
        return take_quasi_newton_step(self.problem, self.flat, carry)

    def get_step_record(self, before: Carry, after: Carry) -> StepRecord:
        x, value, _ = before.point
        history = History(value, None, None, jnp.max(jnp.abs(after.point.params - x)))
        return StepRecord(before.total_steps, self.flat.unflatten(x), history)

    def build_result(self, carry: Carry) -> tuple[Solution, MinimizeState]:
        x, value, status = conclusion.select_solution(self.problem, carry)
        last_params = self.flat.unflatten(carry.point.params)
        return Solution(self.flat.unflatten(x), value, status), MinimizeState(
            last_params, carry.state, carry.total_steps, None, carry.stall
        )

    def get_step_sizes(self, state: MinimizeState) -> PyTree:
        """Returns a first step in the units that a run has measured."""
        own = state.optimizer_state
        length = _get_first_radius(own.base_loss) / self.flat.size**0.5
        logs = -jnp.log(own.sensitivities)
        deviations, variances = self.flat.center_per_leaf(logs, jnp.isfinite(logs))
        is_shared = (variances < _MAX_SHARED_SPREAD**2) & (
            jnp.abs(deviations) < _MAX_SHARED_DEVIATION
        )
        logs -= jnp.where(is_shared, deviations, 0)
        return self.flat.unflatten(length * jnp.exp(logs))

    def _evaluate(self, carry: Carry) -> Carry:
        """Evaluates a new point. An unexpected loss means new data, and a new run."""
        point, state = self.flat.evaluate(carry.point.params), carry.state
        margin = self._get_material_decrease(point, state.sensitivities)
        # Minus infinity marks a point that this solver has chosen.
        is_expected = (jnp.abs(point.value - state.base_loss) <= margin) | (
            state.base_loss == -jnp.inf
        )
        stage = jnp.where(is_expected, state.stage, UNSTARTED)
        state = state._replace(
            base_loss=point.value,
            stage=stage,
            initial_params=jnp.where(is_expected, state.initial_params, point.params),
            initial_loss=jnp.where(is_expected, state.initial_loss, point.value),
            restart_count=is_expected * state.restart_count,
        )
        if self.has_blocks:
            is_per_parameter = (state.restart_count > 0) & self.is_dense
            blocks = LinearBlocks.create(point, is_per_parameter)
            carry = carry._replace(linear_blocks=blocks)
        is_finite = point.value < jnp.inf
        phase = jnp.where(stage == UNSTARTED, SCALE, jnp.int32(STEP))
        return carry._replace(
            phase=jnp.where(is_finite, phase, FINISHED),
            status=jnp.where(is_finite, jnp.int32(RUNNING), StopReason.NON_FINITE),
            point=point,
            state=state,
            scaling=self.scaling_type.create(self.flat, point),
        )

    def _measure_scales(self, carry: Carry) -> Carry:
        scaling = carry.scaling.advance(self.flat, carry.point)
        next_phase = jnp.int32(START_STEPS)
        if self.has_blocks:
            is_first = carry.state.stage == UNSTARTED
            next_phase = jnp.where(is_first, FIND_LINEAR_BLOCKS, next_phase)
        phase = jnp.where(scaling.is_complete, next_phase, carry.phase)
        return carry._replace(phase=phase, scaling=scaling)

    def _find_linear_blocks(self, carry: Carry) -> Carry:
        assert carry.linear_blocks is not None
        scales = carry.scaling.get_scales(self.flat, carry.point)
        blocks = carry.linear_blocks.advance(self.flat, carry.point, scales)
        phase = jnp.where(blocks.is_complete(self.flat), START_STEPS, carry.phase)
        return carry._replace(phase=phase, linear_blocks=blocks)

    def _start_steps(self, carry: Carry) -> Carry:
        """Builds the model from the scales."""
        flat, point, state = self.flat, carry.point, carry.state
        scales, is_held = plan_stage(flat, carry)
        is_partial = is_held.any()
        radius = jnp.where(is_partial, jnp.inf, _get_first_radius(point.value))
        model_scales = jnp.where(is_held, flat.eps**2, 1) * scales
        state = state._replace(
            hessian_model=self.model_type.create(model_scales),
            trust_region=TrustRegion.create(radius),
            sensitivities=1 / scales,
            stage=jnp.where(is_partial, PARTIAL_STAGE, jnp.int32(FULL_STAGE)),
            scaled_loss=point.value,
            tested_loss=jnp.full_like(point.value, jnp.nan),
        )
        return carry._replace(
            phase=jnp.where(carry.status == RUNNING, jnp.int32(STEP), START_TEST),
            state=state,
            stall=StallState.create(flat.dtype),
        )

    def _start_test(self, carry: Carry) -> Carry:
        """Follows the steps: starts a test, unless something else must come first."""
        flat, point, state = self.flat, carry.point, carry.state
        tolerances = self.problem.tolerances
        margin = self._get_material_decrease(point, state.sensitivities)
        is_trusted = (carry.status == StopReason.GRADIENT_TOLERANCE) & (
            tolerances.gradient is not None
        )
        # After a test, steps that find nothing lower settle the question.
        is_exhausted = termination.has_diverged(point)
        is_exhausted |= point.value >= state.tested_loss - jnp.fmin(
            margin,
            termination.get_confirming_decrease(
                self.problem, point.value, state.evidence
            ),
        )
        if tolerances.step is not None:
            is_short = carry.status == StopReason.MIN_STEP_SIZE
            is_trusted |= is_short & ~jnp.isnan(state.tested_loss)
        is_partial = (state.stage == PARTIAL_STAGE) | (carry.status == RUNNING)
        # Conjugate gradients need the scales at this point.
        needs_scales = (point.value != state.scaled_loss) & (not self.is_dense)
        phase = jnp.where(needs_scales, SCALE, jnp.int32(TEST))
        phase = jnp.where(is_partial, SCALE, jnp.where(is_exhausted, CONCLUDE, phase))

        prior = estimate_rounding_loss(flat.eps, point.params, state.sensitivities)
        test = state.hessian_model.start_test(
            flat, point, Evidence.create(point, prior)
        )
        return carry._replace(
            phase=jnp.where(is_trusted, FINISHED, phase),
            status=jnp.where(is_partial & ~is_trusted, RUNNING, carry.status),
            scaling=self.scaling_type.create(flat, point),
            test=test,
            plateau_search=PlateauSearch.create(flat),
        )

    def _test(self, carry: Carry) -> Carry:
        point, state, evidence = carry.point, carry.state, carry.test.evidence
        model, test = state.hessian_model.advance_test(
            self.flat,
            point,
            carry.test,
            jnp.clip(
                carry.total_steps // _STEPS_PER_TEST_ITERATION,
                _MIN_TEST_ITERATIONS,
                _MAX_TEST_ITERATIONS,
            ),
            self._get_material_decrease(point, evidence.sensitivities),
        )
        # Only a dense test notices that one direction is flat.
        is_regular = ~test.evidence.is_irregular & self.is_dense
        next_phase = jnp.where(is_regular, jnp.int32(DECIDE), SEARCH_PLATEAU)
        return carry._replace(
            phase=jnp.where(test.is_complete, next_phase, carry.phase),
            state=state._replace(hessian_model=model),
            test=test,
        )

    def _search_plateau(self, carry: Carry) -> Carry:
        """Starts anew from a decrease that the test's decrement does not explain."""
        point, state, evidence = carry.point, carry.state, carry.test.evidence
        start = self.problem.initial_params
        start = state.initial_params if start is None else self.flat.flatten(start)
        search, probe = carry.plateau_search.advance(self.flat, point, start)
        margin = self._get_material_decrease(point, evidence.sensitivities)
        margin += jnp.fmax(get_flat_response(self.flat, point), evidence.decrement)
        is_lower = probe.trial.value < point.value - margin
        phase = jnp.where(search.is_complete, DECIDE, carry.phase)
        x = jnp.where(is_lower, probe.trial.params, point.params)
        return carry._replace(
            phase=jnp.where(is_lower, EVALUATE, phase),
            point=point._replace(params=x),
            state=state._replace(
                base_loss=jnp.where(is_lower, -jnp.inf, state.base_loss),
                stage=jnp.where(is_lower, UNSTARTED, state.stage),
            ),
            plateau_search=search,
        )

    def _decide(self, carry: Carry) -> Carry:
        """Follows a test: accepts the point, or continues from the lowest probe."""
        problem, point, evidence = self.problem, carry.point, carry.test.evidence
        # The prior, which set the probes' lengths, may come from far away.
        evidence = evidence._replace(
            rounding_loss=estimate_rounding_loss(
                self.flat.eps, point.params, evidence.sensitivities
            )
        )
        margin = self._get_material_decrease(point, evidence.sensitivities)
        is_refuted = evidence.lowest_value < point.value - margin
        is_confirmed = evidence.decrement <= termination.get_decrement_tolerance(
            problem, point.value, evidence.rounding_loss
        )
        is_clear = ~evidence.is_irregular & ~termination.is_precision_limited(
            problem, point, evidence, carry.state.initial_loss
        )
        is_clear &= evidence.min_curvature < jnp.inf
        phase = jnp.where(is_clear, jnp.int32(FINISHED), CONCLUDE)
        phase = jnp.where(is_refuted, EVALUATE, jnp.where(is_confirmed, phase, STEP))
        state = carry.state._replace(
            base_loss=jnp.where(is_refuted, -jnp.inf, point.value),
            hessian_model=carry.state.hessian_model.finish_test(carry.test),
            trust_region=TrustRegion.create(_get_first_radius(point.value)),
            sensitivities=evidence.sensitivities,
            tested_loss=jnp.where(is_refuted, jnp.nan, point.value),
            evidence=evidence,
            jump=jnp.zeros_like(point.value),
        )
        x = jnp.where(is_refuted, evidence.lowest_params, point.params)
        return carry._replace(
            phase=phase,
            point=point._replace(params=x),
            state=state,
            stall=StallState.create(self.flat.dtype),
        )

    def _conclude(self, carry: Carry) -> Carry:
        return conclusion.conclude_attempt(self.problem, self.flat, carry)

    def _get_material_decrease(
        self, point: Iterate, sensitivities: jax.Array
    ) -> jax.Array:
        rounding_loss = estimate_rounding_loss(
            self.flat.eps, point.params, sensitivities
        )
        return termination.get_material_decrease(
            self.problem, point.value, rounding_loss
        )


def _get_first_radius(value: jax.Array) -> jax.Array:
    """Returns a step that is predicted to remove much of a non-negative loss."""
    return jnp.sqrt(jnp.where(value == 0, 1, jnp.abs(value)))
