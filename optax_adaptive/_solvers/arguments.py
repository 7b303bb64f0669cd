"""Converts the data of a loss to arrays, and traces the loss."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_adaptive._solvers.tracing import has_tracers


@jax.tree_util.register_pytree_node_class
class Table:
    """A pandas `DataFrame` inside a loss: a matrix whose columns have labels."""

    def __init__(self, labels: tuple, columns: list[Any]):
        self._columns = dict(zip(labels, columns, strict=True))

    def tree_flatten(self) -> tuple[list[Any], tuple]:
        return list(self._columns.values()), tuple(self._columns)

    @classmethod
    def tree_unflatten(cls, labels: tuple, columns: list[Any]) -> "Table":
        return cls(labels, columns)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return Table(tuple(key), [self._columns[label] for label in key])
        return self._columns[key] if isinstance(key, str | int) else self.values[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self._columns else getattr(self.values, name)

    def __len__(self) -> int:
        return len(self.values)

    def to_numpy(self) -> jax.Array:
        return jnp.stack(list(self._columns.values()), axis=1)

    values = property(to_numpy)
    __jax_array__ = to_numpy


def _forward_operator(name: str) -> None:
    apply = getattr(operator, name)
    setattr(Table, f"__{name}__", lambda table, other: apply(table.values, other))
    setattr(Table, f"__r{name}__", lambda table, other: apply(other, table.values))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    _forward_operator(_name)


def is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def is_number_sequence(node: Any) -> bool:
    """Whether `node` is a rectangular nest of lists or tuples of real scalars."""
    return bool(_get_nest_shape(node))


def stack_numbers(numbers: list | tuple) -> Any:
    return jnp.asarray(numbers) if has_tracers(numbers) else np.asarray(numbers)


def _get_nest_shape(node: Any) -> tuple[int, ...] | None:
    if type(node) in (list, tuple):
        shapes = set(map(_get_nest_shape, node))
        shape = shapes.pop() if len(shapes) == 1 else None
        return None if shape is None else (len(node), *shape)
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        is_real = jnp.isdtype(node.dtype, ("integral", "real floating"))
        return () if is_real and not node.ndim else None
    return () if type(node) in (int, float) else None


def bind_args(
    args: tuple[Any, ...],
) -> Callable[[], tuple[Any, ...]]:
    """Checks `args`, and returns a function that gives them to a trace as JAX arrays.

    Integers, strings and lists of integers stay constants, as they may be shapes.
    """
    if not isinstance(args, tuple):
        raise ValueError(
            f"args must be a tuple, got {type(args).__name__}. Write args=(data,) for "
            "one argument."
        )

    def is_data(node: Any) -> bool:
        return type(node) is list and is_number_sequence(node)

    def convert(path: Any, leaf: Any) -> Any:
        label = f"args{jax.tree_util.keystr(path)}"
        if is_pandas(leaf) and leaf.ndim == 2:
            columns = [convert(path, column) for _, column in leaf.items()]
            return Table(tuple(leaf.columns), columns)
        if is_data(leaf):
            if all(isinstance(number, int) for number in jax.tree.leaves(leaf)):
                check_integer_range(label, np.asarray(leaf))
                return np.asarray(leaf)
            leaf = stack_numbers(leaf)
        elif is_pandas(leaf):
            leaf = leaf.to_numpy()
        if isinstance(leaf, np.ndarray | np.integer):
            check_integer_range(label, leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm":
            return _as_tracer(leaf)
        is_traced = isinstance(leaf, jax.Array | np.inexact | float | complex)
        return _as_tracer(leaf) if is_traced else leaf

    return lambda: jax.tree.map_with_path(convert, args, is_leaf=is_data)


def _as_tracer(leaf: Any) -> jax.Array:
    """Keeps a scalar out of the program, where each new value would recompile it."""
    if isinstance(leaf, np.ndarray):
        # A new view also bypasses JAX's cache of converted arrays.
        return jnp.asarray(leaf.view()) if leaf.ndim else jnp.asarray(leaf[None])[0]
    return jax.device_put(leaf) if np.isscalar(leaf) else leaf


def check_integer_range(label: str, array: Any) -> None:
    """Rejects 64-bit integers that JAX's conversion to 32 bits would wrap around."""
    if array.dtype.kind not in "iu" or not array.size:
        return
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            raise ValueError(
                f"{label} has dtype {array.dtype} and holds {value}, which would wrap "
                f"around in {limits.dtype}. Subtract an origin first, or call "
                "jax.config.update('jax_enable_x64', True)."
            )
