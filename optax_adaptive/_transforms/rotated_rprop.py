"""Rprop in a learned basis, for exact gradients and correlated parameters."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._preconditioning import eigenbasis, lbfgs, trust_region
from optax_adaptive._preconditioning.blocks import BlockLayout, build_tensor_layout
from optax_adaptive._preconditioning.parameter_scaling import (
    compute_magnitudes,
    resolve_units,
)
from optax_adaptive._transforms.rprop import packed_state, precision, update_rule
from optax_adaptive._transforms.rprop.rotated_step_sizes import (
    StepSizeState,
    apply_rotated_step_sizes,
)
from optax_adaptive._transforms.rprop.update_rule import (
    DECREASE_FACTOR,
    INCREASE_FACTOR,
)
from optax_adaptive._utils.broadcast import broadcast_to_leaves, cast_setting
from optax_adaptive._utils.flatten import (
    broadcast_and_flatten,
    flatten,
    get_flat_shapes,
    normalize,
    unflatten,
)
from optax_adaptive._utils.real_view import (
    create_real_zeros,
    get_compute_dtype,
    to_real,
)
from optax_adaptive._utils.types import PyTree, Scalar
from optax_adaptive._utils.validation import (
    POSITIVE,
    check_count,
    check_grads,
    check_params,
    check_scalar,
    check_tree,
)

# The default `memory_size`. Each secant pair costs two floats per parameter, so a
# large tree keeps fewer; a tiny one gains nothing beyond two pairs per parameter.
_MEMORY_SIZE, _LARGE_TREE_MEMORY_SIZE, _LARGE_TREE_SIZE = 12, 6, 10_000
# An infinite gradient becomes this power of the largest float, so sums are finite.
_MAX_GRADIENT_EXPONENT = 0.875


class RotatedRpropState(NamedTuple):
    """State of `rotated_rprop`. Vectors span all parameters, flattened.

    Attributes:
        last_update: The last update, shaped like the parameters.
        trial_offset: The parameters minus the last accepted point.
        step_units: The unit in which each parameter is measured.
        basis: For each leaf, the Kronecker factor of each rotated axis.
        basis_words: Rprop's packed step for each direction of the basis.
        secants: The L-BFGS memory.
        step_scale: The factor from Rprop's step sizes to an inverse curvature.
        trust: The last accepted point and the trust region around it.
        trial_loss: The last `value`, or the largest float if there is none.
        rotated_count: The number of updates.

    Examples:
        >>> import optax_adaptive as oa
        >>> print(oa.rotated_rprop(0.5).init(jnp.zeros(2)).step_units)
        [0.5 0.5]
    """

    last_update: PyTree
    trial_offset: jax.Array
    step_units: jax.Array
    basis: eigenbasis.Basis | jax.Array
    basis_words: jax.Array
    secants: lbfgs.LbfgsMemory
    step_scale: jax.Array
    trust: trust_region.TrustRegionState
    trial_loss: jax.Array
    rotated_count: jax.Array


def rotated_rprop(
    initial_step_size: PyTree = None,
    *,
    eta_minus: Scalar = 0.7,
    eta_plus: Scalar = 1.15,
    memory_size: int | None = None,
    max_axis_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop in a basis learned from gradient differences, with nothing to tune.

    Each step costs one gradient, with no line search:

    1. The change in gradient updates a basis in which parameters are uncorrelated.
    2. L-BFGS gives the step in the span of the last few secant pairs.
    3. On the rest of the gradient, iRprop- runs in that basis. Its step sizes
       multiply the gradient, not its sign, and the measured curvature scales them.
    4. A trust region limits the step. One that increased the loss is reverted within
       the next update.

    Gradients must be exact. Put this last in a chain, and add no learning rate.
    `update(..., value=loss)` is optional but helps: step 4 then compares losses, and
    reverts a step that made the loss non-finite. It takes no bounds, and shards only
    over automatic meshes. The state is `2 * memory_size + 5` floats per parameter,
    plus two square matrices per rotated axis.

    Args:
        initial_step_size: Typical size of the first step, which also sets the units
            of the parameters: a number, or per leaf, or per element. By default it
            is inferred from the starting point and the first gradient.
        eta_minus: Factor that decreases a step size, between 0 and 1.
        eta_plus: Factor that increases a step size, above 1.
        memory_size: Number of secant pairs. By default two per parameter, up to 12;
            or 6 for over 10,000 parameters.
        max_axis_size: Longer axes are left unrotated, as are vectors of over 256
            elements; 1,024 by default. A tree of up to 256 parameters is rotated whole.

    Returns:
        A transformation whose state is a `RotatedRpropState`.

    Raises:
        ValueError: If a setting is out of range or does not fit the parameters.

    Examples:
        >>> loss = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
        >>> tx, x = rotated_rprop(), jnp.array([-1.2, 1.0])
        >>> state = tx.init(x)
        >>> for _ in range(80):
        ...     value, grad = jax.value_and_grad(loss)(x)
        ...     update, state = tx.update(grad, state, value=value)
        ...     x = optax.apply_updates(x, update)
        >>> print(x.round(3))
        [1. 1.]
    """
    check_tree("initial_step_size", initial_step_size, POSITIVE)
    check_scalar("eta_minus", eta_minus, DECREASE_FACTOR)
    check_scalar("eta_plus", eta_plus, INCREASE_FACTOR)
    if memory_size is not None:
        check_count("memory_size", memory_size)
    if max_axis_size is None:
        max_axis_size = eigenbasis.MAX_TENSOR_AXIS_SIZE
    check_count("max_axis_size", max_axis_size)

    def init_fn(params: PyTree) -> PyTree:
        check_params(params)
        leaves = jax.tree.leaves(params)
        dtype = get_compute_dtype(*leaves)
        if initial_step_size is None:
            units = compute_magnitudes(params)
        else:
            sizes = broadcast_to_leaves("initial_step_size", initial_step_size, params)
            units = broadcast_and_flatten(sizes, params, dtype)
        layout = build_tensor_layout(get_flat_shapes(params), max_axis_size)
        basis = eigenbasis.unstack_basis(eigenbasis.init_basis(layout, dtype), layout)
        row_count = memory_size or (
            min(_MEMORY_SIZE, 2 * units.size)
            if units.size <= _LARGE_TREE_SIZE
            else _LARGE_TREE_MEMORY_SIZE
        )
        return RotatedRpropState(
            last_update=jax.tree.map(create_real_zeros, params),
            trial_offset=jnp.zeros_like(units),
            step_units=units,
            # optax.tree.map_params calls init on no leaves; an array matches any tree.
            basis=basis if leaves else jnp.zeros(()),
            basis_words=precision.embed_float32(
                packed_state.pack(jnp.ones_like(units), packed_state.IDLE)
            ),
            secants=lbfgs.init_memory(row_count, units.size, dtype),
            step_scale=jnp.zeros((), dtype),
            trust=trust_region.init_trust_region(units.size, dtype),
            trial_loss=update_rule.create_loss_sentinel(),
            rotated_count=jnp.zeros((), jnp.int32),
        )

    def update_fn(
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        value: Scalar | None = None,
        **_: Any,
    ) -> tuple[PyTree, RotatedRpropState]:
        infer_units = initial_step_size is None
        return _update(
            updates, state, value, eta_minus, eta_plus, infer_units, max_axis_size
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@functools.partial(jax.jit, static_argnames=("infer_units", "max_axis_size"))
@jax.default_matmul_precision("highest")
def _update(
    grads: PyTree,
    state: RotatedRpropState,
    value: jax.Array | None,
    eta_minus: Scalar,
    eta_plus: Scalar,
    infer_units: bool,
    max_axis_size: int,
) -> tuple[PyTree, RotatedRpropState]:
    check_grads(grads, state.last_update)
    if not jax.tree.leaves(grads):
        return grads, state
    state = state._replace(basis_words=precision.repair_packed_step(state.basis_words))
    units, dtype = state.step_units, state.step_units.dtype
    grad, shapes = flatten(grads, dtype), get_flat_shapes(grads)
    if infer_units:
        units = resolve_units(state.rotated_count == 0, units, grad, shapes)
    max_grad = jnp.finfo(dtype).max ** _MAX_GRADIENT_EXPONENT
    grad = jnp.clip(grad * units, -max_grad, max_grad)

    loss_status, trial_loss = update_rule.classify_loss(value, state.trial_loss)
    should_backtrack, failed = jnp.bool_(False), jnp.isnan(grad).any()
    if loss_status is not None:
        should_backtrack = loss_status.should_backtrack
        failed = (failed | loss_status.is_unrecoverable) & ~should_backtrack
    is_valid = ~(should_backtrack | failed)

    direction, length = normalize(state.trial_offset / units)
    trust, accepted, grad_change = trust_region.update_trust_region(
        state.trust, direction, length, grad, value, is_valid
    )
    state = state._replace(step_units=units, trust=trust, trial_loss=trial_loss)
    eps = cast_setting(jnp.finfo(dtype).eps, dtype)
    limits = update_rule.StepLimits(
        cast_setting(eta_minus, dtype), cast_setting(eta_plus, dtype), eps**2, eps**-2
    )
    layout = build_tensor_layout(shapes, max_axis_size)
    step, state = _propose_step(
        state, direction, length * is_valid, grad_change, limits, layout
    )

    offset = jnp.where(accepted, 0, state.trial_offset)
    reverted = -flatten(state.last_update, dtype)
    flat_update = jnp.where(should_backtrack, reverted, -step * units - offset)
    updates = unflatten(jnp.where(failed, jnp.nan, flat_update), grads)
    # Storing the update as rounded makes its reversal exact.
    last_update = jax.tree.map(
        lambda update, old: to_real(update, old.dtype), updates, state.last_update
    )
    return updates, state._replace(
        last_update=last_update,
        basis_words=precision.embed_float32(state.basis_words),
        trial_offset=offset + flatten(last_update, dtype),
        rotated_count=jnp.asarray(optax.safe_increment(state.rotated_count)),
    )


def _propose_step(
    state: RotatedRpropState,
    last_direction: jax.Array,
    last_length: jax.Array,
    grad_change: jax.Array,
    limits: update_rule.StepLimits,
    layout: BlockLayout,
) -> tuple[jax.Array, RotatedRpropState]:
    """Adds the last secant pair, and returns minus the next step from the base."""
    grad_change, change_norm = normalize(grad_change)
    weight = (last_direction @ grad_change) * last_length / change_norm
    has_curvature = (weight > 0) & (weight < jnp.inf)
    last_direction, grad_change, weight = (
        jnp.where(has_curvature, x, 0) for x in (last_direction, grad_change, weight)
    )
    memory = lbfgs.append_secant_pair(
        state.secants, state.rotated_count, last_direction, grad_change, weight
    )
    grad, grad_norm = normalize(state.trust.base_grad)
    alphas, residual = lbfgs.apply_first_loop(memory, grad)
    step_state = StepSizeState(cast(eigenbasis.Basis, state.basis), state.basis_words)
    direction, change_curvature, step_state = apply_rotated_step_sizes(
        step_state, state.rotated_count, residual, grad_change, limits, layout
    )
    scale = jnp.where(has_curvature, weight / change_curvature, state.step_scale)
    direction, norm = normalize(
        lbfgs.apply_second_loop(memory, alphas, direction, scale)
    )

    # Steepest descent applies before any secant pair, or if rounding has spoilt them.
    is_descent = direction @ grad > 0
    proposed_length = scale * grad_norm * jnp.where(is_descent, norm, 1)
    trust, length = trust_region.clip_step_length(state.trust, proposed_length)
    return length * jnp.where(is_descent, direction, grad), state._replace(
        basis=step_state.basis,
        basis_words=step_state.packed_step,
        secants=memory._replace(inverse=jnp.where(is_descent, memory.inverse, 0)),
        step_scale=scale,
        trust=trust,
    )
