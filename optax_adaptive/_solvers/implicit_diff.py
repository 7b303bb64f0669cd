"""Derivatives of a solution, by the implicit function theorem.

At a minimum the gradient of the free parameters is zero, and the others are on their
bounds. Differentiating those conditions gives the derivative of the solution without
differentiating the run that found it.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.compile_cache import get_compiler
from optax_adaptive._solvers.curvature.hessian import (
    invert_hessian,
    solve_matrix_free,
    trace_hessian_product,
)
from optax_adaptive._solvers.problem import FlatProblem, Problem, StaticConfig
from optax_adaptive._solvers.quasi_newton import MAX_DENSE_SIZE
from optax_adaptive._solvers.tracing import TracedFunction
from optax_adaptive._utils.types import PyTree


def attach_derivatives(
    problem: Problem, params: PyTree, value: jax.Array, converged: jax.Array
) -> tuple[PyTree, jax.Array]:
    """Returns the solution and its loss, as functions of the data in `problem`."""
    # The optimizer and the tolerances do not affect the minimum.
    data = Problem(
        problem.value_and_grad,
        problem.params,
        problem.bounds,
        problem.fixed,
        StaticConfig(),
        key=problem.key,
    )
    return _get_solution(data, params, value, converged)


@jax.custom_jvp
def _get_solution(
    problem: Problem, params: PyTree, value: jax.Array, converged: jax.Array
) -> tuple[PyTree, jax.Array]:
    return params, value


@functools.partial(_get_solution.defjvp, symbolic_zeros=True)
def _differentiate_solution(primals: tuple, tangents: tuple) -> tuple:
    (problem, _, _, converged), (problem_tangent, *_) = primals, tangents
    params, value = _get_solution(*primals)
    flat = FlatProblem(problem)
    x, keys = flat.flatten(params), () if problem.key is None else (problem.key,)
    is_free = (x > flat.lower) & (x < flat.upper)
    # Zero tangents of the other data could meet infinite partial derivatives.
    leaves, treedef = jax.tree.flatten(problem)
    leaf_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(problem_tangent))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def evaluate(perturbed: dict[int, jax.Array]) -> tuple[jax.Array, ...]:
        """Moves the parameters that are not free along with their bounds."""
        data = treedef.unflatten(perturbed.get(i, x) for i, x in enumerate(leaves))
        flat = FlatProblem(data)
        bound = jnp.where(x <= flat.lower, flat.lower, flat.upper)
        moved = jnp.where(is_free, x, bound)
        loss, grad = data.value_and_grad(flat.unflatten(moved), *keys)
        return moved, loss.astype(value.dtype), flat.flatten(optax.tree.conj(grad))

    _, (x_tangent, value_tangent, grad_tangent) = jax.jvp(
        evaluate, ({index: leaves[index] for index in leaf_tangents},), (leaf_tangents,)
    )
    if problem.key is None:
        x_tangent -= _solve(problem, x, is_free, jnp.where(is_free, grad_tangent, 0))
        factor = jnp.where(converged, 1, jnp.nan)
    else:
        x_tangent, factor = x_tangent + grad_tangent, jnp.nan
    return (params, value), (flat.unflatten(factor * x_tangent), factor * value_tangent)


def _solve(
    problem: Problem, x: jax.Array, is_free: jax.Array, vector: jax.Array
) -> jax.Array:
    multiply = trace_hessian_product(problem)
    constants = jax.lax.stop_gradient((problem, multiply, x, is_free))
    solve = get_compiler(constants)(_apply_inverse_hessian)
    return jax.lax.custom_linear_solve(
        functools.partial(_multiply_free, multiply, x, is_free),
        vector,
        lambda _, vector: solve(*constants, vector),
        symmetric=True,
    )


def _multiply_free(
    multiply: TracedFunction, x: jax.Array, is_free: jax.Array, vector: jax.Array
) -> jax.Array:
    return jnp.where(is_free, multiply(x, jnp.where(is_free, vector, 0)), 0)


def _apply_inverse_hessian(
    problem: Problem,
    multiply: TracedFunction,
    x: jax.Array,
    is_free: jax.Array,
    vector: jax.Array,
) -> jax.Array:
    flat, vector = FlatProblem(problem), jnp.where(is_free, vector, 0)
    if flat.size > MAX_DENSE_SIZE:
        multiply_free = functools.partial(_multiply_free, multiply, x, is_free)
        return solve_matrix_free(flat, multiply_free, x, vector)
    factor, _, is_valid = invert_hessian(flat, multiply, x, is_free)
    with jax.default_matmul_precision("highest"):
        return jnp.where(is_valid, factor @ (vector @ factor), jnp.nan)
