"""BFGS in product form: a square `factor` with `factor @ factor.T` as inverse Hessian.

The columns of `factor` are conjugate directions of unit curvature. Unlike the inverse
Hessian itself, the product stays positive definite up to a condition number of
`eps**-2` (Brodlie, Gourlay and Greenstadt 1973).
"""

import jax
import jax.numpy as jnp

# Up to this size, multiplying and summing fuses with its neighbors and beats a call of
# a matrix product, above all under `vmap`.
_MAX_FUSED_SIZE = 32


def multiply(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    if len(vector) <= _MAX_FUSED_SIZE:
        return jnp.sum(matrix * vector[None], axis=1)
    return jnp.matmul(matrix, vector, precision="highest")


def multiply_transposed(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    if len(vector) <= _MAX_FUSED_SIZE:
        return jnp.sum(matrix * vector[:, None], axis=0)
    return jnp.matmul(vector, matrix, precision="highest")


def update_factor(
    factor: jax.Array,
    step: jax.Array,
    whitened_direction: jax.Array,
    whitened_change: jax.Array,
    curvature: jax.Array,
) -> jax.Array:
    """Applies the BFGS update for one secant pair.

    Args:
        factor: The current factor.
        step: The change in the parameters.
        whitened_direction: The unit vector along `inv(factor) @ step`.
        whitened_change: `factor.T @ gradient_change`.
        curvature: `step @ gradient_change`; positive.
    """
    root = jnp.sqrt(curvature)
    return factor + jnp.outer(step / root, whitened_direction - whitened_change / root)


def is_decoupled(factor: jax.Array) -> jax.Array:
    """Whether each parameter is moved by its own column only."""
    return jnp.all((factor == 0) | jnp.eye(len(factor), dtype=bool), axis=1)


def decouple_parameter(
    factor: jax.Array, decoupled: jax.Array, index: jax.Array
) -> jax.Array:
    """Makes column `index` the only one that moves that parameter.

    The other columns then span the face on which the parameter is fixed (Gill and
    Murray 1973). The model is unchanged, except that it drops the cross terms between
    this parameter and those that are already `decoupled`.
    """
    is_selected = jnp.arange(len(factor)) == index
    row = factor[index]
    # A Householder reflection of the coupled columns maps `row` to a unit vector.
    coupled_row = jnp.where(decoupled, 0, row)
    scale = jnp.max(jnp.abs(coupled_row)) + jnp.finfo(row.dtype).tiny
    coupled_row = coupled_row / scale
    pivot = -jnp.copysign(jnp.linalg.norm(coupled_row), coupled_row[index])
    normal = coupled_row - pivot * is_selected
    factor -= jnp.outer(multiply(factor, normal), 2 * normal / jnp.sum(normal**2))

    multiples = jnp.where(decoupled, row / (pivot * scale), 0)
    factor -= jnp.outer(factor[:, index], multiples)
    factor /= jnp.hypot(1, multiples)[None]
    return jnp.where(is_selected[:, None] & ~is_selected[None], 0, factor)
