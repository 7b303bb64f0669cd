"""Box constraints: lower and upper bounds on a tree of parameters."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_adaptive._utils.broadcast import (
    broadcast_to_leaves,
    cast_setting,
    resolve_setting,
)
from optax_adaptive._utils.real_view import from_real, to_real
from optax_adaptive._utils.types import Numeric, PyTree
from optax_adaptive._utils.validation import Constraint, check_tree


def check_bounds(lower: PyTree, upper: PyTree) -> None:
    check_tree("lower", lower, Constraint(lambda x: x < math.inf, "below infinity"))
    check_tree(
        "upper", upper, Constraint(lambda x: x > -math.inf, "above minus infinity")
    )


class Box(NamedTuple):
    """One leaf and its bounds, all in the real view (see `to_real`)."""

    x: jax.Array
    lower: jax.Array
    upper: jax.Array

    def project_gradient(self, grad: jax.Array) -> jax.Array:
        """Zeroes `grad` on the active set, where descent would leave the box."""
        is_active = ((self.x <= self.lower) & (grad > 0)) | (
            (self.x >= self.upper) & (grad < 0)
        )
        return jnp.where(is_active, 0, grad)


class Bounds(NamedTuple):
    """Bounds as the user gave them. If both are None, the methods are identities."""

    lower: PyTree
    upper: PyTree

    @property
    def is_bounded(self) -> bool:
        return self.lower is not None or self.upper is not None

    def resolve(self, params: PyTree) -> Self:
        """Converts lists and pandas data to arrays, which can be passed to `jit`."""
        return type(self)(
            resolve_setting("lower", self.lower, params, -math.inf),
            resolve_setting("upper", self.upper, params, math.inf),
        )

    def create_boxes(self, params: PyTree) -> list[Box]:
        """Returns one box per leaf, with bounds rounded to the dtype of that leaf."""

        def create_box(leaf: Numeric, *bounds: Numeric) -> Box:
            dtype = jnp.finfo(jnp.result_type(leaf)).dtype
            rounded = (to_real(cast_setting(bound, dtype)) for bound in bounds)
            return Box(to_real(leaf), *rounded)

        lowers = broadcast_to_leaves("lower", self.lower, params, -math.inf)
        uppers = broadcast_to_leaves("upper", self.upper, params, math.inf)
        return list(map(create_box, jax.tree.leaves(params), lowers, uppers))

    def clip(self, params: PyTree) -> PyTree:
        """Projects `params` onto the box."""
        if not self.is_bounded:
            return params
        leaves, treedef = jax.tree.flatten(params)
        return treedef.unflatten(
            from_real(jnp.clip(box.x, box.lower, box.upper), leaf)
            for leaf, box in zip(leaves, self.create_boxes(params), strict=True)
        )

    def project_gradient(self, grads: PyTree, params: PyTree) -> PyTree:
        """Applies `Box.project_gradient` to every leaf."""
        if not self.is_bounded:
            return grads
        leaves, treedef = jax.tree.flatten(grads)
        return treedef.unflatten(
            from_real(box.project_gradient(to_real(grad)), grad)
            for grad, box in zip(leaves, self.create_boxes(params), strict=True)
        )
