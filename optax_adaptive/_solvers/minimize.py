"""`minimize`: checks its arguments, selects a solver, and runs it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_adaptive._solvers import optimizers
from optax_adaptive._solvers.compile_cache import get_compiler
from optax_adaptive._solvers.deterministic import DeterministicSolver
from optax_adaptive._solvers.dispatch import run_solver
from optax_adaptive._solvers.implicit_diff import attach_derivatives
from optax_adaptive._solvers.loop import InterruptedRun, RunOutput
from optax_adaptive._solvers.objective import Constraints, Objective
from optax_adaptive._solvers.parameters import exclude_fixed_leaves, partition_params
from optax_adaptive._solvers.problem import Problem, StaticConfig, Tolerances
from optax_adaptive._solvers.progress import Observer
from optax_adaptive._solvers.protocol import Solution
from optax_adaptive._solvers.quasi_newton import MAX_DENSE_SIZE, QuasiNewtonSolver
from optax_adaptive._solvers.result import (
    RUNNING,
    MinimizeResult,
    MinimizeState,
    StopReason,
    is_converged,
)
from optax_adaptive._solvers.stochastic import StochasticSolver
from optax_adaptive._solvers.termination import CHECK_INTERVAL
from optax_adaptive._solvers.tracing import has_tracers
from optax_adaptive._transforms.adaptive_soap.statistical import statistical_soap
from optax_adaptive._transforms.rotated_rprop import rotated_rprop
from optax_adaptive._utils.broadcast import resolve_setting
from optax_adaptive._utils.real_view import is_complex
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    NON_NEGATIVE,
    as_optimizer,
    check_count,
    check_scalar,
    check_tree,
)

# Step counts are int32.
_MAX_STEP_COUNT = 2**31 - 1


def minimize(
    fun: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    key: jax.Array | None = None,
    max_steps: int = 5000,
    args: tuple[Any, ...] = (),
    lower: PyTree = None,
    upper: PyTree = None,
    fixed: PyTree = None,
    has_aux: bool = False,
    maximize: bool = False,
    state: MinimizeState | None = None,
    gradient_tolerance: PyTree = None,
    step_tolerance: PyTree = None,
    loss_tolerance: Scalar | None = None,
    patience: int | None = None,
    max_redraws: int = 8,
    history: bool = False,
    callback: Callable[[Any, PyTree, Any], None] | None = None,
    progress: bool = False,
) -> MinimizeResult:
    """Finds a local minimum of `fun`. Works under `jit`, `vmap` and `grad`.

    With an exact loss, a run has converged only if probes around the result measured
    no descent; see the manual for the rules. The result does not depend on the units
    or origins of the parameters.

    `fun` is traced at every call, so changed data is always seen, and it is compiled
    again only if its operations or shapes have changed. Outside `jit`, Ctrl-C raises a
    `KeyboardInterrupt` whose `result` attribute holds the best point so far.

    Args:
        fun: The scalar loss, `fun(params, *args)`, or `fun(params, key, *args)`.
        params: The starting point: any pytree of numbers, or an Equinox or NNX model.
            `fun` receives a list of numbers as one array.
        optimizer: Anything with Optax's `init` and `update`; it is passed `value`,
            `grad` and `value_fn`. The default is a quasi-Newton method. With `key`, it
            is `adaptive_soap`, configured for statistical models.
        key: Makes the loss noisy: each step gets a new key, and the result is an
            average of the later points.
        max_steps: The most steps to take, at one gradient each. Probes do not count.
        args: Further arguments of `fun`. Arrays, floats, lists of floats and pandas
            data are traced; other leaves, such as integers and strings, are constants.
        lower: Lower bounds: a number, or per leaf, or per element, for all or some
            keys. `fun` is never called outside them. For the default optimizers only;
            give bounds to an Rprop optimizer directly.
        upper: Upper bounds.
        fixed: True where a parameter keeps its starting value; given like `lower`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        maximize: Seek the largest value instead.
        state: `result.state` of a run to resume, with `result.params` as `params`.
        gradient_tolerance: Stop, without a test, when every element of the gradient is
            below this; a number, or per leaf, or per element. A tolerance of 0 turns
            its rule off.
        step_tolerance: Stop when the steps of every parameter fall below this.
        loss_tolerance: Stop when the loss falls by less than this fraction of itself
            within `patience` steps.
        patience: 20 by default. With `key` there is no stopping rule unless this is
            given: then the run stops once the mean loss over windows of this many
            steps has stopped falling and the mean gradient is within its noise.
        max_redraws: With `key`, how often one step may redraw a non-finite sample.
        history: Record the loss, gain, time and step size of every step.
        callback: Called on the host as `callback(step, params, value)` for each step,
            with the point from which it was taken.
        progress: Show a progress bar.

    Returns:
        A `MinimizeResult`. A run that fails returns a point whose loss was finite, if
        it saw one. The derivatives of `params`, `value` and `aux` follow the implicit
        function theorem, and are NaN for a noisy loss or an unconverged run.

    Raises:
        ValueError: If `fun` is not a real scalar, or an argument is out of range.

    Examples:
        >>> t = jnp.linspace(0, 2e4, 20)
        >>> def loss(p, y):
        ...     return jnp.sum((p["height"] * jnp.exp(-p["rate"] * t) - y) ** 2)
        >>> y = 500 * jnp.exp(-3e-4 * t)
        >>> result = minimize(loss, {"height": 100.0, "rate": 1e-3}, args=(y,))
        >>> print(result.converged, *(f"{x:.3g}" for x in result.params.values()))
        True 500 0.0003
    """
    check_count("max_steps", max_steps, 0)
    check_count("max_redraws", max_redraws, 0)
    if not isinstance(state, MinimizeState | None):
        raise ValueError(
            f"state must be a MinimizeState or None, got {type(state).__name__}."
        )
    partition = partition_params(params)
    constraints = Constraints.resolve(partition.trainable, lower, upper, fixed)
    if fixed is not None:
        partition = exclude_fixed_leaves(partition, constraints.fixed)
        constraints = constraints.select(partition.trainable)
    tolerances = Tolerances(
        gradient_tolerance, step_tolerance, loss_tolerance, patience
    )
    sign, keys = -1 if maximize else 1, () if key is None else (key,)
    objective = Objective(fun, partition, args, has_aux, sign)
    problem = Problem(
        objective.trace_value_and_grad(*keys),
        partition.trainable,
        *constraints,
        config=StaticConfig(history_length=max_steps if history else None),
        tolerances=_resolve_tolerances(
            tolerances, partition.trainable, key is not None
        ),
        key=key,
        max_steps=np.int32(min(max_steps, _MAX_STEP_COUNT)),
        max_redraws=np.uint32(max_redraws),
    )
    problem = _select_solver(problem, objective, optimizer)

    def report_step(index: int, params: PyTree, value: Any) -> None:
        assert callback is not None
        callback(index, partition.combine(params, True), value)

    def build_result(output: RunOutput, running_status: int) -> MinimizeResult:
        if has_tracers(problem):
            params, value, status = output.solution
            params, value = attach_derivatives(
                problem, params, value, is_converged(status)
            )
            output = output._replace(solution=Solution(params, value, status))
        result = get_compiler(problem)(_summarize, sign, running_status)(output)
        params = result.params
        aux = None
        if has_aux:
            aux = objective.compute_loss_and_aux(params, *keys)[1]
        return result._replace(params=partition.combine(params, True), aux=aux)

    observer = Observer(None if callback is None else report_step, progress, sign)
    try:
        return build_result(run_solver(problem, state, observer), StopReason.STEP_LIMIT)
    except InterruptedRun as interruption:
        error = KeyboardInterrupt()
        error.result = build_result(interruption.output, StopReason.INTERRUPTED)  # pyright: ignore[reportAttributeAccessIssue]
        error.add_note(
            "The best point so far is in this exception's `result` attribute: "
            "sys.last_exc.result in an interactive interpreter."
        )
        raise error from None


def _select_solver(problem: Problem, objective: Objective, optimizer: Any) -> Problem:
    """Sets the solver, and the optimizer that it runs."""
    is_noisy, is_default = problem.key is not None, optimizer is None
    solver_type = StochasticSolver if is_noisy else DeterministicSolver
    if not is_default:
        if problem.bounds.is_bounded:
            raise ValueError(
                "lower and upper cannot be imposed on a given optimizer. Leave it "
                "out, or give it the bounds: oa.irprop_plus(lower=..., upper=...)."
            )
        optimizer = as_optimizer("optimizer", optimizer)
        problem = optimizers.attach_optimizer(problem, objective, lambda _: optimizer)
        problem = optimizers.inspect_optimizer(problem)
    elif is_noisy:
        default = statistical_soap(problem.bounds)
        problem = optimizers.attach_optimizer(problem, objective, lambda _: default)
    elif _suits_kronecker_basis(problem):
        problem = optimizers.attach_optimizer(problem, objective, rotated_rprop)
    else:
        solver_type = QuasiNewtonSolver
    config = problem.config._replace(
        solver_type=solver_type, allows_restarts=is_default
    )
    return dataclasses.replace(problem, config=config)


def _suits_kronecker_basis(problem: Problem) -> bool:
    """Whether the parameters are unconstrained, too many for BFGS, and in matrices."""
    leaves = jax.tree.leaves(problem.params)
    return (
        not problem.bounds.is_bounded
        and problem.fixed is None
        and sum(x.size * (1 + is_complex(x)) for x in leaves) > MAX_DENSE_SIZE
        and any(x.ndim > 1 for x in leaves)
    )


def _resolve_tolerances(
    tolerances: Tolerances, params: PyTree, is_noisy: bool
) -> Tolerances:
    named = {
        "gradient_tolerance": tolerances.gradient,
        "step_tolerance": tolerances.step,
        "loss_tolerance": tolerances.loss,
    }
    for name, value in named.items():
        check_tree(name, value, NON_NEGATIVE)
        if is_noisy and value is not None:
            raise ValueError(
                f"{name} must be None when key is set, got {value!r}. Pass patience "
                "for a stopping rule that tolerates noise."
            )
    if tolerances.loss is not None:
        check_scalar("loss_tolerance", tolerances.loss, NON_NEGATIVE)
    if tolerances.patience is not None:
        check_count("patience", tolerances.patience, CHECK_INTERVAL)
    return tolerances._replace(
        gradient=resolve_setting(
            "gradient_tolerance", tolerances.gradient, params, np.inf
        ),
        step=resolve_setting("step_tolerance", tolerances.step, params, np.inf),
    )


def _summarize(sign: int, running_status: int, output: RunOutput) -> MinimizeResult:
    (params, value, status), history = output.solution, output.history
    status = jnp.where(status == RUNNING, running_status, status)
    if history is not None:
        history = history._replace(loss=sign * history.loss)
    return MinimizeResult(
        params,
        sign * value,
        output.steps,
        is_converged(status),
        StopReason(status),
        output.state,
        history,
    )
