"""Self-scaled Broyden, from the formulas of Urban, Stefanou and Pons (2025)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

MAX_PARAMETER_COUNT = 3000  # The inverse Hessian is dense.
MAX_LINE_SEARCH_STEPS = 20  # As in `optax.lbfgs`.


class BroydenState(NamedTuple):
    inverse_hessian: jax.Array
    previous_point: jax.Array
    previous_gradient: jax.Array
    previous_direction: jax.Array


def update_inverse_hessian(state: BroydenState, point, gradient) -> jax.Array:
    """Applies one secant pair. The symbols are the paper's."""
    s, y = point - state.previous_point, gradient - state.previous_gradient
    direction = state.previous_direction
    alpha = s @ direction / (direction @ direction)
    hy = state.inverse_hessian @ y
    ys, yhy = y @ s, y @ hy
    b, h = -alpha * (s @ state.previous_gradient) / ys, yhy / ys
    # By the Cauchy-Schwarz inequality only rounding error makes this non-positive.
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps)
    rho = jnp.minimum(1, h * (1 - jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    q, k = jnp.abs(sigma) ** (1 / (1 - len(s))), jnp.minimum(1, 1 / b)
    tau = jnp.where(
        theta <= 0, jnp.minimum(k * q, sigma), k * jnp.minimum(q, 1 / theta)
    )
    phi, v = (1 - theta) / sigma, s / ys - hy / yhy
    correction = phi * yhy * jnp.outer(v, v) - jnp.outer(hy, hy) / yhy
    updated = (state.inverse_hessian + correction) / tau + jnp.outer(s, s) / ys
    # The first step has no secant pair, and a failed line search may give a bad one.
    is_valid = (ys > 0) & (yhy > 0) & (b > 0) & (tau > 0) & jnp.isfinite(phi / tau)
    return jnp.where(is_valid, updated, state.inverse_hessian)


def self_scaled_broyden(scale_initial_step: bool) -> optax.GradientTransformation:
    """Returns the method with the strong Wolfe line search of `optax.lbfgs`.

    Args:
        scale_initial_step: Whether the first inverse Hessian limits the step's length
            to 1, as in `optax.lbfgs`, or is the identity, as in the paper.
    """

    def init_fn(params):
        point = ravel_pytree(params)[0]
        zeros = jnp.zeros_like(point)
        return BroydenState(jnp.eye(len(point), dtype=point.dtype), point, zeros, zeros)

    def update_fn(grads, state, params):
        (gradient, unravel), point = ravel_pytree(grads), ravel_pytree(params)[0]
        inverse_hessian = update_inverse_hessian(state, point, gradient)
        is_scaled = scale_initial_step & ~state.previous_gradient.any()
        inverse_hessian /= jnp.where(is_scaled, jnp.linalg.norm(gradient).clip(1), 1)
        direction = -inverse_hessian @ gradient
        state = BroydenState(inverse_hessian, point, gradient, direction)
        return unravel(direction), state

    return optax.chain(
        optax.GradientTransformation(init_fn, update_fn),
        optax.scale_by_zoom_linesearch(
            MAX_LINE_SEARCH_STEPS, initial_guess_strategy="one"
        ),
    )
