"""Inverts the Hessian at a solution, for standard errors and derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.curvature.equilibration import Equilibration, draw_signs
from optax_adaptive._solvers.curvature.probe import (
    MAX_RESPONSE_RATIO,
    Bracket,
    classify_scaling_probe,
    evaluate_probe,
    update_bracket,
)
from optax_adaptive._solvers.problem import FlatProblem, Problem
from optax_adaptive._solvers.tracing import TracedFunction

# Each round resolves curvature that is smaller by about the square root of epsilon.
_MAX_WHITENING_ROUNDS = 6
# The basis is refined until every eigenvalue in it is at least this large.
_MIN_WHITENED_EIGENVALUE = 0.05
# A singular Hessian has an eigenvalue that consists of the residual gradient and of
# rounding error. A Newton step and a few ulps change it by more than this fraction.
_MAX_EIGENVALUE_CHANGE, _PERTURBATION_ULPS = 0.3, 4
# The largest relative error that rounding may cause in a product with a basis vector.
_MAX_PRODUCT_ERROR = 0.03
# A parameter is involved in a singular direction if it has this share of its length.
_MIN_INVOLVED_SHARE = 0.03
# Products are evaluated in batches of this size, which bounds their memory.
_PRODUCT_BATCH_SIZE = 8
# Conjugate gradients aim for the root of epsilon, and may miss it by this factor.
_RESIDUAL_SLACK = 30.0


class InverseHessian(NamedTuple):
    """The inverse Hessian of the free parameters, as `factor @ factor.T`.

    Attributes:
        factor: Zero in the rows of the other parameters.
        is_singular: The parameters in a direction without positive curvature.
        is_valid: Whether the Hessian is finite and positive definite.
    """

    factor: jax.Array
    is_singular: jax.Array
    is_valid: jax.Array


def trace_hessian_product(problem: Problem) -> TracedFunction:
    """Returns `(x, vector) -> Hessian(x) @ vector` on flat vectors."""

    def multiply_exactly(x: jax.Array, vector: jax.Array) -> jax.Array:
        # Unlike forward mode, reverse mode can differentiate a `custom_vjp`.
        return jax.vjp(FlatProblem(problem).compute_gradient, x)[1](vector)[0]

    def multiply_by_differences(x: jax.Array, vector: jax.Array) -> jax.Array:
        return _multiply_by_differences(FlatProblem(problem), x, vector)

    x = jax.eval_shape(lambda: FlatProblem(problem).start)
    try:
        return TracedFunction.trace(multiply_exactly, x, x)
    except (NotImplementedError, TypeError, ValueError):
        # The gradient contains a callback or a `while_loop`.
        return TracedFunction.trace(multiply_by_differences, x, x)


@jax.default_matmul_precision("highest")
def invert_hessian(
    problem: FlatProblem, multiply: TracedFunction, x: jax.Array, is_free: jax.Array
) -> InverseHessian:
    """Whitens the Hessian, and measures it again in that basis until it is accurate."""
    identity = jnp.eye(problem.size, dtype=problem.dtype)

    def measure(x: jax.Array, basis: jax.Array) -> jax.Array:
        """Returns the Hessian in `basis`, which is the identity where not free."""
        free_basis = jnp.where(is_free[:, None], basis, 0)
        fixed_basis = basis - free_basis
        products = jax.lax.map(
            lambda vector: jnp.where(is_free, multiply(x, vector), 0),
            free_basis.T,
            batch_size=_PRODUCT_BATCH_SIZE,
        )
        return products @ free_basis + fixed_basis.T @ fixed_basis

    def refine(loop: tuple) -> tuple:
        count, basis, _, _ = loop
        hessian = measure(x, basis)
        diagonal = jnp.abs(jnp.diagonal(hessian))
        scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        values, vectors = jnp.linalg.eigh(scales[:, None] * hessian * scales[None])
        floored = jnp.maximum(jnp.abs(values), problem.eps**0.5)
        whitening = scales[:, None] * vectors * jax.lax.rsqrt(floored)[None]
        return (
            count + 1,
            basis @ whitening,
            jnp.where(count == 0, scales, loop[2]),
            values,
        )

    def needs_refinement(loop: tuple) -> jax.Array:
        count, _, _, values = loop
        is_inaccurate = jnp.min(jnp.abs(values)) < _MIN_WHITENED_EIGENVALUE
        return is_inaccurate & (count < _MAX_WHITENING_ROUNDS)

    zeros = jnp.zeros_like(x)
    _, basis, scales, values = jax.lax.while_loop(
        needs_refinement, refine, (0, identity, zeros, zeros)
    )
    factor = jnp.where(is_free[:, None], basis, 0)

    grad = jnp.where(is_free, problem.compute_gradient(x), 0)
    perturbation = (
        _PERTURBATION_ULPS * problem.eps * x * draw_signs(problem, jnp.int32(0))
    )
    moved = problem.clip(x + is_free * perturbation - factor @ (grad @ factor))
    changed_values, vectors = jnp.linalg.eigh(measure(moved, basis))
    is_unstable = ~(jnp.abs(changed_values - 1) < _MAX_EIGENVALUE_CHANGE)
    scaled = basis / scales[:, None]
    is_unresolved = (values < _MIN_WHITENED_EIGENVALUE) | (
        problem.eps * jnp.linalg.norm(scaled, axis=0) > _MAX_PRODUCT_ERROR
    )
    is_bad = jnp.concatenate([is_unresolved, is_unstable & ~is_unresolved.any()])
    lengths = jnp.abs(jnp.concatenate([scaled, scaled @ vectors], axis=1))
    is_minor = lengths < _MIN_INVOLVED_SHARE * lengths.max(axis=0, keepdims=True)
    is_singular = is_free & jnp.any(is_bad[None] & ~is_minor, axis=1)
    return InverseHessian(factor, is_singular, ~is_bad.any())


@jax.default_matmul_precision("highest")
def solve_matrix_free(
    problem: FlatProblem,
    multiply: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    vector: jax.Array,
) -> jax.Array:
    """Solves `multiply(solution) = vector` by conjugate gradients, or gives NaN."""
    point = problem.evaluate(x)
    scales = jax.lax.while_loop(
        lambda scaling: ~scaling.is_complete,
        lambda scaling: scaling.advance(problem, point),
        Equilibration.create(problem, point),
    ).get_scales(problem, point)

    def multiply_scaled(vector: jax.Array) -> jax.Array:
        return scales * multiply(scales * vector)

    target, tolerance = scales * vector, problem.eps**0.5 / _RESIDUAL_SLACK
    solution, _ = jax.scipy.sparse.linalg.cg(multiply_scaled, target, tol=tolerance)
    error = jnp.linalg.norm(multiply_scaled(solution) - target)
    is_solved = error <= _RESIDUAL_SLACK**2 * tolerance * jnp.linalg.norm(target)
    return jnp.where(is_solved, scales * solution, jnp.nan)


def _multiply_by_differences(
    problem: FlatProblem, x: jax.Array, vector: jax.Array
) -> jax.Array:
    """Takes a central difference, over a length at which it is accurate."""
    point = problem.evaluate(x)

    def search(loop: tuple[Bracket, jax.Array]) -> tuple[Bracket, jax.Array]:
        bracket, _ = loop
        probe = evaluate_probe(problem, point, x + bracket.length * vector)
        _, ratio, responds = classify_scaling_probe(problem, point, probe)
        is_too_long = ratio > MAX_RESPONSE_RATIO
        updated = update_bracket(bracket, ratio, is_too_long, probe.is_quadratic)
        is_done = (responds & ~is_too_long) | updated.is_exhausted
        return updated._replace(
            length=jnp.where(is_done, bracket.length, updated.length)
        ), is_done

    start = Bracket.create(jnp.ones_like(point.value)), jnp.bool_(False)
    length = jax.lax.while_loop(lambda loop: ~loop[1], search, start)[0].length
    above, below = (problem.evaluate(x + sign * length * vector) for sign in (1, -1))
    # Rounding and bounds shorten the steps.
    unit = vector / jnp.fmax(jnp.max(jnp.abs(vector)), jnp.finfo(x.dtype).tiny)
    distance = jnp.dot(above.params - below.params, unit) / jnp.dot(vector, unit)
    return jnp.where(distance > 0, (above.grad - below.grad) / distance, 0)
