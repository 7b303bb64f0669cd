"""The eigenbasis of a Kronecker-factored second moment, on stacks of blocks.

Each rotated axis of a block has one factor, as in Shampoo and SOAP.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_adaptive._preconditioning.blocks import BlockLayout
from optax_adaptive._utils.slicing import unstack_array

# The default limit on a rotated axis of a tensor layout; `eigh` is slow beyond it.
MAX_TENSOR_AXIS_SIZE = 1024
_FIRST_REFRESH_STEP, _MIN_REFRESH_INTERVAL = 5, 10
# Steps between refreshes per square root of the decompositions' work per parameter.
_REFRESH_COST_WEIGHT = 0.25
# eps to this power is a few times the rounding error of a moment, in any precision.
_TIE_BREAK_EXPONENT = 0.875
# Keeps the Cholesky factorizations positive definite in float32, relative to the trace.
_RELATIVE_SHIFT = 1e-5
# A power mean with this exponent is nearly geometric, so one huge value stays local.
_GEOMETRIC_MEAN_ORDER = 8


class KroneckerFactor(NamedTuple):
    """The second moment and rotation of one axis. Leading axes index blocks.

    Attributes:
        moments: Exponentially weighted sum of outer products along the axis.
        vectors: The eigenvectors of `moments` at the last refresh, as columns.
    """

    moments: jax.Array
    vectors: jax.Array


# For each stack, the factor of each block axis, or None where the axis is not rotated.
type Basis = Sequence[Sequence[KroneckerFactor | None]]
type Stacks = Sequence[jax.Array]


def init_basis(layout: BlockLayout, dtype: DTypeLike) -> Basis:
    def init_factor(block_count: int, size: int) -> KroneckerFactor:
        zeros = jnp.zeros((block_count, size, size), dtype)
        return KroneckerFactor(zeros, zeros + jnp.eye(size, dtype=dtype)[None])

    return [
        [
            init_factor(shape[0], size) if is_rotated else None
            for size, is_rotated in zip(shape[1:], partition.is_rotated, strict=True)
        ]
        for shape, partition in zip(
            layout.get_stack_shapes(), layout.partitions, strict=True
        )
    ]


def stack_basis(leaf_basis: Basis, layout: BlockLayout) -> Basis:
    """Stacks a basis that is stored per leaf, for a layout of one block per leaf."""
    return [
        jax.tree.map(
            lambda *parts: jnp.concatenate(parts).reshape(-1, *parts[0].shape),
            *(leaf_basis[i] for i in group),
        )
        for group in layout.groups
    ]


def unstack_basis(basis: Basis, layout: BlockLayout) -> Basis:
    """The inverse of `stack_basis`."""
    leaf_basis = {}
    for group, factors in zip(layout.groups, basis, strict=True):
        arrays, treedef = jax.tree.flatten(factors)
        parts = list(map(unstack_array, arrays))
        for position, index in enumerate(group):
            leaf_basis[index] = treedef.unflatten(part[position] for part in parts)
    return [leaf_basis[index] for index in range(len(layout.shapes))]


def compute_refresh_interval(basis: Basis, parameter_count: int) -> int:
    """Steps between `eigh` refreshes: more where they are expensive beside a step."""
    factors = [factor for factors in basis for factor in factors if factor]
    work = sum(factor.vectors.size * factor.vectors.shape[-1] for factor in factors)
    interval = round(_REFRESH_COST_WEIGHT * math.sqrt(work / parameter_count))
    return max(_MIN_REFRESH_INTERVAL, interval)


def is_refresh_step(count: jax.Array, interval: int | jax.Array) -> jax.Array:
    """True after 5, 10, 20, ... steps, until those are `interval` apart."""
    multiple, remainder = jnp.divmod(count, _FIRST_REFRESH_STEP)
    is_early = (
        (count < interval) & (remainder == 0) & (jnp.bitwise_count(multiple) == 1)
    )
    return is_early | ((count % interval == 0) & (count > 0))


def rotate(stacks: Stacks, basis: Basis, inverse: bool = False) -> list[jax.Array]:
    """Transforms each stack into the basis, or out of it if `inverse` is set."""
    rotated = []
    for stack, factors in zip(stacks, basis, strict=True):
        axes = list(range(stack.ndim))
        for axis, factor in enumerate(factors, 1):
            if factor is not None:
                output_axes = [stack.ndim if i == axis else i for i in axes]
                factor_axes = [stack.ndim, axis] if inverse else [axis, stack.ndim]
                stack = jnp.einsum(
                    stack, axes, factor.vectors, [0, *factor_axes], output_axes
                )
        rotated.append(stack)
    return rotated


def update_second_moments(
    basis: Basis, samples: Stacks, decay: float | jax.Array
) -> Basis:
    def add_sample(
        factor: KroneckerFactor, sample: jax.Array, axis: int
    ) -> KroneckerFactor:
        others = [i for i in range(1, sample.ndim) if i != axis]
        product = jax.lax.dot_general(sample, sample, ((others, others), ([0], [0])))
        return factor._replace(moments=decay * factor.moments + product)

    return [
        [
            factor and add_sample(factor, sample, i)
            for i, factor in enumerate(factors, 1)
        ]
        for sample, factors in zip(samples, basis, strict=True)
    ]


def compute_eigenvectors(factor: KroneckerFactor) -> jax.Array:
    """The exact eigenvectors, for second moments of any condition number."""
    size, dtype = factor.moments.shape[-1], factor.moments.dtype
    # Distinct diagonal entries keep the null space's basis on the coordinate axes.
    ramp_height = float(jnp.finfo(dtype).eps) ** _TIE_BREAK_EXPONENT / size
    ramp = jnp.diag(jnp.linspace(0, ramp_height, size, dtype=dtype))
    return jnp.linalg.eigh(factor.moments + ramp[None] * _compute_trace(factor))[1]


def refine_eigenvectors(factor: KroneckerFactor) -> jax.Array:
    """One step of orthogonal iteration, from products and Cholesky factorizations.

    Unlike `eigh` and `qr`, these run batched on an accelerator.
    """
    vectors, dtype = factor.vectors, factor.vectors.dtype
    identity = jnp.eye(vectors.shape[-1], dtype=dtype)[None]
    moments = factor.moments / (_compute_trace(factor) + jnp.finfo(dtype).tiny)
    # A matrix and its Cholesky factor share the Q of their QR decompositions, and
    # the factor's condition number is only the square root of the matrix's.
    root = jnp.linalg.cholesky(
        vectors.mT @ moments @ vectors + _RELATIVE_SHIFT * identity
    )
    refined = jax.lax.linalg.triangular_solve(
        jnp.linalg.cholesky(root.mT @ root),
        vectors @ root,
        lower=True,
        transpose_a=True,
    )
    # A Newton-Schulz step removes the loss of orthogonality, which would accumulate.
    refined = refined @ (3 * identity - refined.mT @ refined) / 2
    return jnp.where(jnp.isfinite(refined).all((1, 2), keepdims=True), refined, vectors)


def _compute_trace(factor: KroneckerFactor) -> jax.Array:
    return jnp.linalg.trace(factor.moments)[:, None, None]


def update_eigenvectors(
    basis: Basis, decompose: Callable[[KroneckerFactor], jax.Array]
) -> tuple[Basis, Basis]:
    """Returns the new basis, and the rotation from the old basis to the new one.

    `decompose` is called once per distinct factor size.
    """
    factors, treedef = jax.tree.flatten(
        basis, is_leaf=lambda node: isinstance(node, KroneckerFactor)
    )
    indices_by_size = defaultdict(list)
    for index, factor in enumerate(factors):
        indices_by_size[factor.vectors.shape[-1]].append(index)
    updated, transition = list(factors), list(factors)
    for indices in indices_by_size.values():
        members = [factors[index] for index in indices]
        old = jax.tree.map(lambda *parts: jnp.concatenate(parts), *members)
        vectors = decompose(old)
        ends = np.cumsum([len(member.vectors) for member in members])[:-1]
        for target, stack in (updated, vectors), (transition, old.vectors.mT @ vectors):
            for index, part in zip(indices, jnp.split(stack, ends), strict=True):
                target[index] = factors[index]._replace(vectors=part)
    return treedef.unflatten(updated), treedef.unflatten(transition)


def transfer_magnitudes(
    magnitudes: Stacks, transition: Basis, is_geometric: bool
) -> list[jax.Array]:
    """Gives each new direction a mean of the old `magnitudes`, by squared overlap."""
    order = _GEOMETRIC_MEAN_ORDER if is_geometric else 1
    weights = jax.tree.map(jnp.square, transition)
    means = rotate([stack ** (1 / order) for stack in magnitudes], weights)
    return [stack**order for stack in means]
