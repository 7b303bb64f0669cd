"""Converts states that earlier releases saved to today's format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._preconditioning import eigenbasis
from optax_adaptive._solvers.deterministic import TerminationState
from optax_adaptive._solvers.quasi_newton_state import QuasiNewtonState
from optax_adaptive._solvers.result import MinimizeState
from optax_adaptive._solvers.termination import StallState
from optax_adaptive._transforms.adaptive_soap.statistical import (
    StatisticalSoapState,
    build_layout,
)
from optax_adaptive._utils.broadcast import get_children, is_leaf
from optax_adaptive._utils.flatten import flatten
from optax_adaptive._utils.real_view import to_real
from optax_adaptive._utils.types import KeyPath, PyTree


def migrate_state(state_dict: Any, template: PyTree) -> PyTree:
    """Restores a state that this or any earlier release saved.

    Args:
        state_dict: The saved state as nested dictionaries, from
            `flax.serialization.msgpack_restore` or from Orbax without a target.
        template: A state of the same run from this release, such as
            `minimize(..., max_steps=0).state`, or any pytree that contains one.

    Returns:
        The saved state, with the structure of `template`.

    Raises:
        ValueError: If an entry of `template` is missing or has another shape.

    Examples:
        >>> import optax_adaptive as oa
        >>> saved = {"last_params": 3.0, "optimizer_state": {"0": {}, "1": {}},
        ...          "total_steps": 7, "average": None}
        >>> import optax
        >>> template = oa.minimize(abs, 9.0, optax.sgd(0.1), max_steps=0).state
        >>> print(oa.migrate_state(saved, template).total_steps)
        7
    """
    return _restore(state_dict, template, ())


def _restore(saved: Any, template: PyTree, path: KeyPath) -> PyTree:
    if not jax.tree.leaves(template):
        return template
    if is_leaf(template):
        return _restore_leaf(saved, template, path)
    entries = _get_entries(saved)
    if isinstance(template, MinimizeState) and "termination_state" not in entries:
        entries = _upgrade_minimize_state(entries, template)
    children = []
    for label, (key, child) in get_children(template).items():
        if label not in entries and jax.tree.leaves(child):
            raise ValueError(
                f"state_dict{jax.tree_util.keystr(path)} has no entry {label!r}, only "
                f"{list(entries)}. Build template with the options of the saved run."
            )
        children.append(_restore(entries.get(label), child, (*path, key)))
    treedef = jax.tree.structure(template, is_leaf=lambda node: node is not template)
    return treedef.unflatten(children)


def _restore_leaf(saved: Any, template: Any, path: KeyPath) -> Any:
    leaf = _stack_entries(saved, template)
    if np.shape(leaf) != np.shape(template):
        raise ValueError(
            f"state_dict{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but "
            f"template has {np.shape(template)}. Build template with the parameters "
            "and options of the saved run."
        )
    # Rprop's packed steps are integers that a cast to another width would corrupt.
    is_inexact = jnp.issubdtype(jnp.result_type(template), jnp.inexact)
    return jnp.asarray(leaf, jnp.result_type(template)) if is_inexact else leaf


def _stack_entries(saved: Any, template: Any) -> Any:
    """Format 1 stored a list of numbers in `params` as separate leaves."""
    if not isinstance(saved, Mapping | list | tuple):
        return saved if hasattr(saved, "dtype") else np.asarray(saved, template.dtype)
    entries = _get_entries(saved)
    labels = map(str, range(len(entries)))
    return np.stack([_stack_entries(entries[label], template) for label in labels])


def _get_entries(saved: Any) -> dict[str, Any]:
    if isinstance(saved, Mapping):
        return {str(key): entry for key, entry in saved.items()}
    if is_leaf(saved):
        return {}
    return {label: entry for label, (_, entry) in get_children(saved).items()}


def _upgrade_minimize_state(
    entries: dict[str, Any], template: MinimizeState
) -> dict[str, Any]:
    """Converts format 1, which had no `termination_state`, to format 2."""
    upgraded = entries | {"termination_state": _reset(template.termination_state)}
    if isinstance(template.optimizer_state, QuasiNewtonState):
        # Format 1 held units inferred from the start. Without a `base_loss`, the
        # solver measures them at the point from which it resumes.
        zeros = jax.tree.map(jnp.zeros_like, template.optimizer_state)
        upgraded["optimizer_state"] = zeros._replace(
            base_loss=zeros.base_loss + jnp.nan
        )
    if isinstance(template.optimizer_state, StatisticalSoapState):
        upgraded["optimizer_state"] = _upgrade_noisy_default(
            entries["optimizer_state"], template.optimizer_state, template.last_params
        )
    return upgraded


def _upgrade_noisy_default(
    saved: Any, template: StatisticalSoapState, params: PyTree
) -> StatisticalSoapState:
    """Format 1 stored flat, unrotated moments and a basis per leaf."""
    vector, soap_state = template.start_point, template.soap_state
    scalar, basis = soap_state.estimated_rate, soap_state.kronecker_factors
    layout = build_layout(params, is_rotated=bool(jax.tree.leaves(basis)))
    old_template = {
        "annealed_state": {
            **dict.fromkeys(("start", "units", "momentum", "variance", "pull"), vector),
            **dict.fromkeys(("grad_unit", "work", "rate"), scalar),
            "basis": eigenbasis.unstack_basis(basis, layout),
            "whitened_count": soap_state.soap_count,
        },
        "gain_state": template.annealing_state._replace(
            last_direction=jax.tree.map(to_real, params)
        ),
    }
    restored = _restore(
        saved, old_template, (jax.tree_util.DictKey("optimizer_state"),)
    )
    old, gain_state = restored["annealed_state"], restored["gain_state"]
    basis = eigenbasis.stack_basis(old["basis"], layout)
    with jax.default_matmul_precision("highest"):
        soap_state = soap_state._replace(
            rotated_momentum=eigenbasis.rotate(
                layout.stack_vector(old["momentum"]), basis
            ),
            rotated_variance=layout.stack_vector(old["variance"]),
            rotated_grad_sum=eigenbasis.rotate(layout.stack_vector(old["pull"]), basis),
            kronecker_factors=basis,
            estimate_numerator=old["work"],
            estimated_rate=old["rate"],
            grad_scale=old["grad_unit"],
            soap_count=old["whitened_count"],
        )
    last_direction = flatten(gain_state.last_direction, vector.dtype)
    return StatisticalSoapState(
        soap_state=soap_state,
        annealing_state=gain_state._replace(last_direction=last_direction),
        start_point=old["start"],
        parameter_units=old["units"],
        pending_step=jnp.zeros_like(vector),
    )


def _reset(state: Any) -> Any:
    """Returns the termination state of a run that has just begun."""
    if isinstance(state, StallState):
        return StallState.create(state.reference_loss.dtype)
    if isinstance(state, TerminationState):
        return TerminationState.create(state.refuted_loss.dtype)
    return None if state is None else state.create(state.grad_sum)
