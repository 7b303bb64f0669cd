"""iRprop-'s step sizes in an eigenbasis: the preconditioner of `rotated_rprop`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._preconditioning import eigenbasis
from optax_adaptive._preconditioning.blocks import BlockLayout
from optax_adaptive._transforms.rprop import packed_state, update_rule
from optax_adaptive._utils.batching import apply_if

# The second moments span about this many refresh intervals.
_MOMENT_WINDOW = 2


class StepSizeState(NamedTuple):
    """The basis of each leaf, and the flat packed step of each of its directions."""

    basis: eigenbasis.Basis
    packed_step: jax.Array


def apply_rotated_step_sizes(
    state: StepSizeState,
    count: jax.Array,
    residual: jax.Array,
    grad_change: jax.Array,
    limits: update_rule.StepLimits,
    layout: BlockLayout,
) -> tuple[jax.Array, jax.Array, StepSizeState]:
    """Updates the basis, and the step sizes in it, which define a preconditioner `H`.

    Returns `H @ residual`, `grad_change @ H @ grad_change` and the new state.
    """
    basis = eigenbasis.stack_basis(state.basis, layout)
    interval = eigenbasis.compute_refresh_interval(basis, grad_change.size)
    residuals, changes, old_steps = map(
        layout.stack_vector, (residual, grad_change, state.packed_step)
    )
    basis = eigenbasis.update_second_moments(
        basis, changes, 1 - 1 / (_MOMENT_WINDOW * interval)
    )
    basis, packed_steps = apply_if(
        eigenbasis.is_refresh_step(count, interval),
        lambda old: _refresh_basis(*old, limits),
        (basis, old_steps),
    )
    directions, new_steps, curvature = [], [], jnp.zeros((), residual.dtype)
    for old_step, packed_step, rotated_residual, rotated_change in zip(
        old_steps,
        packed_steps,
        eigenbasis.rotate(residuals, basis),
        eigenbasis.rotate(changes, basis),
        strict=True,
    ):
        packed_step = update_rule.update_packed_step(
            packed_step,
            rotated_residual,
            limits,
            None,
            update_rule.SignChangeAction.PAUSE,
        )
        sizes = update_rule.decode_step_size(
            packed_step, limits.eta_minus, limits.min_size
        )
        directions.append(sizes * rotated_residual)
        new_steps.append(jnp.where(jnp.isnan(sizes), old_step, packed_step))
        curvature += jnp.sum(sizes * rotated_change**2)
    direction = layout.unstack_vector(
        eigenbasis.rotate(directions, basis, inverse=True)
    )
    return (
        direction,
        curvature,
        StepSizeState(
            basis=eigenbasis.unstack_basis(basis, layout),
            packed_step=layout.unstack_vector(new_steps),
        ),
    )


def _refresh_basis(
    basis: eigenbasis.Basis,
    packed_steps: list[jax.Array],
    limits: update_rule.StepLimits,
) -> tuple[eigenbasis.Basis, list[jax.Array]]:
    """Updates the eigenvectors, and transfers the step sizes to them."""
    basis, transition = eigenbasis.update_eigenvectors(
        basis, eigenbasis.compute_eigenvectors
    )
    sizes = [
        update_rule.decode_step_size(step, limits.eta_minus, limits.min_size)
        for step in packed_steps
    ]
    sizes = eigenbasis.transfer_magnitudes(sizes, transition, is_geometric=True)
    # Only their ratios matter, so keep the step sizes around 1.
    log_sum = sum(jnp.log(stack).sum() for stack in sizes)
    scale, eps = (
        jnp.exp(-log_sum / float(optax.tree.size(sizes))),
        jnp.finfo(sizes[0].dtype).eps,
    )
    return basis, [
        packed_state.pack(jnp.clip(scale * stack, eps, 1 / eps), packed_state.IDLE)
        for stack in sizes
    ]
