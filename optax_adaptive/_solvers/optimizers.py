"""Prepares an Optax optimizer for use by a solver."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.compile_cache import get_compiler
from optax_adaptive._solvers.objective import Objective
from optax_adaptive._solvers.problem import Iterate, Problem, TracedOptimizer
from optax_adaptive._solvers.tracing import TracedFunction
from optax_adaptive._transforms.rotated_rprop import RotatedRpropState
from optax_adaptive._transforms.rprop.state import RpropState
from optax_adaptive._utils.bounds import Bounds
from optax_adaptive._utils.real_view import from_real, to_real
from optax_adaptive._utils.tree_search import find_states
from optax_adaptive._utils.types import PyTree

_EXACT_GRADIENT_STATES = {
    RpropState: "Rprop",
    RotatedRpropState: "rotated_rprop",
    optax.ScaleByRpropState: "optax.rprop",
    optax.ScaleByLBFGSState: "L-BFGS",
}
# A projection from a distance is accurate to this many epsilons of that distance.
_PROJECTION_ULPS = 4


def attach_optimizer(
    problem: Problem,
    objective: Objective,
    create_optimizer: Callable[[PyTree], optax.GradientTransformationExtraArgs],
) -> Problem:
    """Traces the optimizer that `create_optimizer(step_sizes)` returns."""

    def init(params: PyTree, step_sizes: PyTree) -> optax.OptState:
        return create_optimizer(step_sizes).init(params)

    def update(iterate: Iterate, state: optax.OptState, *key: jax.Array) -> tuple:
        params, value, grad = iterate
        # Step sizes matter to `init` only.
        return create_optimizer(1.0).update(
            grad,
            state,
            params,
            value=value,
            grad=grad,
            value_fn=lambda params: objective.compute_loss(params, *key),
        )

    params, keys = problem.params, () if problem.key is None else (problem.key,)
    traced_init = TracedFunction.trace(init, params, params)
    iterate = Iterate(params, *problem.value_and_grad.output_types)
    traced_update = TracedFunction.trace(
        update, iterate, traced_init.output_types, *keys
    )
    optimizer = TracedOptimizer(traced_init, traced_update)
    return dataclasses.replace(problem, optimizer=optimizer)


def inspect_optimizer(problem: Problem) -> Problem:
    """Checks that the user's optimizer suits the loss, and adopts its bounds."""
    assert problem.optimizer is not None
    state = problem.optimizer.init.output_types
    for state_type, name in _EXACT_GRADIENT_STATES.items():
        if problem.key is not None and find_states(state, state_type):
            raise ValueError(
                f"optimizer contains {name}, which needs exact gradients, but key "
                "makes the loss noisy. Leave optimizer out, or use oa.adaptive_soap()."
            )
    if all(node.last_moves is None for node in find_states(state, RpropState)):
        return problem
    bounds = get_compiler(problem)(_find_bounds)(problem)
    return dataclasses.replace(problem, bounds=bounds)


def _find_bounds(problem: Problem) -> Bounds:
    """Finds a bounded Rprop's box, onto which it projects at a zero gradient."""
    assert problem.optimizer is not None
    params = jax.lax.stop_gradient(problem.params)
    state, zeros = problem.optimizer.init(params, params), optax.tree.zeros_like(params)
    largest = min(float(jnp.finfo(x.dtype).max) for x in jax.tree.leaves(params))
    distance, error = largest**0.75, _PROJECTION_ULPS * problem.eps
    # Each projection is followed by one from just outside its rounding error.
    count = math.ceil(2 * math.log(distance) / -math.log(error)) + 1

    def find_side(sign: int) -> PyTree:
        def project(_: int, pair: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            outside = jax.tree.map(from_real, pair[0], params)
            iterate = Iterate(outside, jnp.zeros((), problem.dtype), zeros)
            inside = jax.tree.map(to_real, problem.apply_optimizer(iterate, state)[0])
            return jax.tree.map(
                lambda x, y: x + sign * error * jnp.abs(y), inside, pair[0]
            ), inside

        start = jax.tree.map(
            lambda x: jnp.full_like(to_real(x), sign * distance), params
        )
        _, bound = jax.lax.fori_loop(0, count, project, (start, start))
        return jax.tree.map(
            lambda x, leaf: (
                from_real(
                    jnp.where(sign * x > distance / 2, sign * jnp.inf, x), leaf
                ).real
            ),
            bound,
            params,
        )

    return Bounds(find_side(-1), find_side(1))
