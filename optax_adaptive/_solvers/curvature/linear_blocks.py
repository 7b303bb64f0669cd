"""Finds the blocks of parameters in which the loss is quadratic, such as amplitudes.

Each block gets one long probe along its scaled gradient. A flat vector shows no blocks,
so a restart can probe each parameter instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_adaptive._solvers.curvature.blocks import count_blocks, get_block_indices
from optax_adaptive._solvers.curvature.probe import evaluate_probe, is_exactly_quadratic
from optax_adaptive._solvers.problem import FlatProblem, Iterate


class LinearBlocks(NamedTuple):
    """The state of the search.

    Attributes:
        block_index: The next block.
        is_per_parameter: Whether each parameter is its own block.
        scales: In a linear block, those that give its gradient unit curvature; or 0.
    """

    block_index: jax.Array
    is_per_parameter: jax.Array
    scales: jax.Array

    @classmethod
    def create(cls, point: Iterate, is_per_parameter: jax.Array) -> "LinearBlocks":
        return cls(jnp.int32(0), is_per_parameter, jnp.zeros_like(point.params))

    def is_complete(self, problem: FlatProblem) -> jax.Array:
        count = jnp.where(self.is_per_parameter, problem.size, count_blocks(problem))
        return self.block_index >= count

    def advance(
        self, problem: FlatProblem, point: Iterate, scales: jax.Array
    ) -> "LinearBlocks":
        indices = jnp.where(
            self.is_per_parameter, jnp.arange(problem.size), get_block_indices(problem)
        )
        is_selected = indices == self.block_index
        is_free = is_selected & ~problem.is_active(point.params, -point.grad)
        slopes = jnp.where(is_free, scales * point.grad, 0)
        # To first order, this step removes the whole loss.
        multiple = jnp.abs(point.value) / jnp.sum(slopes**2)
        step = jnp.where(is_free, -multiple * slopes * scales, 0)
        probe = evaluate_probe(problem, point, point.params + step)
        correction = jnp.sqrt(jnp.sum((probe.step / scales) ** 2) / probe.curvature)
        is_linear = is_selected & is_exactly_quadratic(problem.eps, probe)
        return self._replace(
            block_index=self.block_index + 1,
            scales=jnp.where(is_linear, correction * scales, self.scales),
        )
