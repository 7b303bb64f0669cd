"""The inputs of a run as a pytree, and their view as a function of one vector."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_adaptive._solvers.tracing import TracedFunction
from optax_adaptive._utils.bounds import Bounds
from optax_adaptive._utils.flatten import (
    flatten,
    get_flat_shapes,
    split_flat,
    unflatten,
)
from optax_adaptive._utils.real_view import (
    create_real_zeros,
    from_real,
    get_compute_dtype,
)
from optax_adaptive._utils.types import PyTree


class Tolerances(NamedTuple):
    """The stopping rules of `minimize`; None selects a default."""

    gradient: PyTree = None
    step: PyTree = None
    loss: Any = None
    patience: Any = None


class Iterate(NamedTuple):
    """A point with its loss and gradient; pytrees or vectors."""

    params: PyTree
    value: jax.Array
    grad: PyTree


class TracedOptimizer(NamedTuple):
    """An Optax optimizer whose closed-over data are leaves.

    Attributes:
        init: `init(params, step_sizes) -> state`.
        update: `update(iterate, state, *key) -> (updates, state)`.
    """

    init: TracedFunction
    update: TracedFunction


class StaticConfig(NamedTuple):
    """The options that change the compiled code.

    Attributes:
        solver_type: Builds the `Solver` from a `Problem`.
        allows_restarts: Whether the solver may continue from a point of its choice.
        history_length: The number of steps to record, if any.
    """

    solver_type: Callable[["Problem"], Any] | None = None
    allows_restarts: bool = False
    history_length: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything that a run depends on, apart from its state.

    Attributes:
        value_and_grad: `value_and_grad(params, *key)` of the loss to minimize.
        params: The starting point; in a resumed run, the best point so far.
        fixed: For each leaf, the elements that keep their value in `params`; or None.
        initial_params: In a verification, the start of the run that it verifies.
    """

    value_and_grad: TracedFunction
    params: PyTree
    bounds: Bounds
    fixed: PyTree
    config: StaticConfig = dataclasses.field(metadata={"static": True})
    optimizer: TracedOptimizer | None = None
    tolerances: Tolerances = Tolerances()  # noqa: RUF009
    key: jax.Array | None = None
    max_steps: Any = None
    max_redraws: Any = None
    initial_params: PyTree = None

    @property
    def loss_dtype(self) -> Any:
        return self.value_and_grad.output_types[0].dtype

    @property
    def eps(self) -> float:
        """The machine epsilon of the narrowest parameter, or of the loss."""
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(self.params)]
        return max(float(jnp.finfo(d).eps) for d in (*dtypes, self.loss_dtype))

    @property
    def dtype(self) -> Any:
        """The dtype of losses and flat vectors in a solver."""
        return get_compute_dtype(self.loss_dtype, *jax.tree.leaves(self.params))

    def evaluate(self, params: PyTree, *key: jax.Array) -> Iterate:
        """Evaluates the loss, which is made NaN if its gradient contains NaN.

        That also keeps XLA from reducing this to a forward pass, which can return a
        wrong value on a multithreaded CPU in JAX 0.12.2.
        """
        value, grad = self.value_and_grad(params, *key)
        grad = self.select_free(grad, optax.tree.zeros_like(grad))
        # A sum finds a NaN several times faster than `isnan(...).any()`.
        is_nan = jnp.isnan(optax.tree.norm(grad, ord=1))
        value = jnp.where(is_nan, jnp.nan, value.astype(self.dtype))
        return Iterate(params, value, optax.tree.conj(grad))

    def apply_optimizer(
        self, iterate: Iterate, optimizer_state: optax.OptState, *key: jax.Array
    ) -> tuple[PyTree, optax.OptState]:
        """Returns the next parameters and the next state of `optimizer`."""
        assert self.optimizer is not None
        iterate = iterate._replace(value=iterate.value.astype(self.loss_dtype))
        updates, state = self.optimizer.update(iterate, optimizer_state, *key)
        return self.project(optax.apply_updates(iterate.params, updates)), state

    def create_solver(self) -> Any:
        assert self.config.solver_type is not None
        return self.config.solver_type(self)

    def project(self, params: PyTree) -> PyTree:
        return self.select_free(self.bounds.clip(params), self.params)

    def select_free(self, free: PyTree, fixed: PyTree) -> PyTree:
        """Takes the fixed elements from `fixed`, and the others from `free`."""
        if self.fixed is None:
            return free
        return jax.tree.map(
            lambda flag, x, y: jnp.where(jnp.broadcast_to(flag, x.shape), y, x),
            self.fixed,
            free,
            fixed,
        )


class FlatProblem:
    """A `Problem` as a function of one real vector."""

    def __init__(self, problem: Problem):
        self._problem = problem
        self.dtype, self.eps = problem.dtype, problem.eps
        self.start = self.flatten(problem.params)
        self.size = self.start.size
        self.is_bounded = problem.bounds.is_bounded or problem.fixed is not None
        self.lower, self.upper = -math.inf, math.inf
        if self.is_bounded:
            boxes = problem.bounds.create_boxes(problem.params)
            _, lowers, uppers = zip(
                *(jnp.broadcast_arrays(*box) for box in boxes), strict=True
            )
            is_fixed = self.flatten(
                problem.select_free(
                    optax.tree.zeros_like(problem.params),
                    jax.tree.map(_fill_real_view, problem.params),
                )
            )
            self.lower, self.upper = (
                jnp.where(is_fixed > 0, self.start, self.flatten(bound))
                for bound in (lowers, uppers)
            )

    def flatten(self, tree: PyTree) -> jax.Array:
        replicated = jax.tree.map(lambda leaf: _reshard(leaf, jax.P()), tree)
        return flatten(replicated, self.dtype)

    def unflatten(self, vector: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda leaf, like: _reshard(leaf, jax.typeof(like).sharding.spec),
            unflatten(vector, self._problem.params),
            self._problem.params,
        )

    def average_per_leaf(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        """Gives each element its leaf's mean of `values` where `mask`; NaN if none."""
        shapes = get_flat_shapes(self._problem.params)
        leaves = zip(split_flat(values, shapes), split_flat(mask, shapes), strict=True)
        return jnp.concatenate([jnp.full(x.size, x.mean(where=m)) for x, m in leaves])

    @property
    def leaf_shapes(self) -> Sequence[tuple[int, ...]]:
        return get_flat_shapes(self._problem.params)

    def center_per_leaf(
        self, values: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the deviations from `average_per_leaf`, and their mean square."""
        deviations = values - self.average_per_leaf(values, mask)
        return deviations, self.average_per_leaf(deviations**2, mask)

    def clip(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, self.lower, self.upper) if self.is_bounded else x

    def is_active(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """Whether each parameter is on a bound that `direction` points through."""
        if not self.is_bounded:
            return jnp.zeros(self.size, bool)
        return jnp.where(direction < 0, x <= self.lower, x >= self.upper) & (
            (direction != 0) | (self.lower == self.upper)
        )

    def compute_gradient(self, x: jax.Array) -> jax.Array:
        return self.flatten(self._problem.evaluate(self.unflatten(x)).grad)

    def evaluate(self, x: jax.Array) -> Iterate:
        """Evaluates the loss at `x`, clipped and rounded to the parameters' dtypes.

        The value is infinite wherever it, the point or the gradient is not finite.
        """
        params, value, grad = self._problem.evaluate(self.unflatten(self.clip(x)))
        x, grad = self.flatten(params), self.flatten(grad)
        if self.is_bounded:
            # A loss such as sqrt(x) has an infinite derivative on its bound.
            grad = jnp.where(self.is_active(x, -grad) & jnp.isinf(grad), 0, grad)
        is_finite = jnp.isfinite(value) & jnp.all(jnp.isfinite(grad) & jnp.isfinite(x))
        return Iterate(x, jnp.where(is_finite, value, jnp.inf), grad)


def _fill_real_view(leaf: jax.Array) -> jax.Array:
    return from_real(create_real_zeros(leaf) + 1, leaf)


def _reshard(leaf: jax.Array, spec: jax.sharding.PartitionSpec) -> jax.Array:
    """On an explicit mesh, only replicated leaves can be joined in one vector."""
    is_sharded = any(spec) or any(jax.typeof(leaf).sharding.spec)
    return jax.reshard(leaf, spec) if is_sharded else leaf
