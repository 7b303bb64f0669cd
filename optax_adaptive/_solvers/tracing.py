"""Splits a Python function into a hashable program and the data that it reads.

`jax.jit` keys its cache on the identity of a function, so it misses changed data and
recompiles every new closure. A `TracedFunction` is traced anew by each call of
`minimize`: its program is the cache key, and its data are ordinary arguments.
"""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from optax_adaptive._utils.types import PyTree

# Rules of `custom_jvp` and `custom_vjp`. They are new objects in every trace, and a
# program that already contains its derivatives does not call them.
_DERIVATIVE_RULES = frozenset(
    {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}
)
# XLA recognizes these reductions by their constant initial values.
_CONSTANT_OPERAND_PRIMITIVES = frozenset({"reduce", "reduce_window"})


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr that compares equal to every jaxpr with the same operations."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    fingerprint: Hashable = dataclasses.field(repr=False)
    output_treedef: Any
    output_types: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A callable pytree, whose leaves are the data that the function closed over.

    Attributes:
        constants: The closed-over arrays and tracers.
        literals: The closed-over floats, in one vector per dtype.
        program: The operations.
    """

    constants: list[Any]
    literals: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def trace(cls, fn: Callable[..., PyTree], *args: PyTree) -> Self:
        """Traces `fn` at the shapes and dtypes of `args`."""
        # A new wrapper bypasses JAX's own trace cache.
        closed, output = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
            *args
        )
        jaxpr, literals = _hoist_literals(closed.jaxpr)
        outputs, treedef = jax.tree.flatten(output)
        types = tuple(x.update(weak_type=False) for x in outputs)
        program = Program(jaxpr, _get_fingerprint(jaxpr), treedef, types)
        # While JAX's 32-bit copy of a NumPy array is alive, JAX reuses it, even after
        # the array has changed in place. So that copy must not be kept.
        constants = [
            np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts
        ]
        return cls(constants, literals, program)

    @property
    def output_types(self) -> PyTree:
        return self.program.output_treedef.unflatten(self.program.output_types)

    def __call__(self, *args: PyTree) -> PyTree:
        literals = [x for vector in self.literals for x in jnp.unstack(vector)]
        inputs = *self.constants, *literals, *jax.tree.leaves(args)
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *inputs)
        return self.program.output_treedef.unflatten(map(jnp.asarray, outputs))


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _hoist_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """Turns constants and float literals into inputs; returns the literals' values."""
    hoisted: dict[np.dtype, dict[Var, Any]] = defaultdict(dict)
    # A power with a literal exponent compiles to a much faster operation.
    exponents: set[Var] = set()

    def hoist(atom: Any) -> Any:
        if not isinstance(atom, Literal) or np.ndim(atom.val):
            return atom
        dtype = np.asarray(atom.val, getattr(atom.aval, "dtype", None)).dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return atom
        var = Var(atom.aval)
        hoisted[dtype][var] = atom.val
        return var

    equations = []
    for equation in reversed(jaxpr.eqns):
        name, operands = equation.primitive.name, equation.invars
        if exponents.intersection(equation.outvars) and not any(
            getattr(atom.aval, "shape", ()) for atom in operands
        ):
            exponents.update(atom for atom in operands if isinstance(atom, Var))
        elif name == "pow":
            exponents.update(atom for atom in operands[1:] if isinstance(atom, Var))
        elif name not in _CONSTANT_OPERAND_PRIMITIVES:
            operands = [hoist(atom) for atom in operands]
        equations.append(equation.replace(invars=operands))

    literal_vars = [var for group in hoisted.values() for var in group]
    inputs = [*jaxpr.constvars, *literal_vars, *jaxpr.invars]
    debug_info = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
    return (
        Jaxpr([], inputs, jaxpr.outvars, equations[::-1], jaxpr.effects, debug_info),
        [np.array(list(group.values()), dtype) for dtype, group in hoisted.items()],
    )


def _get_fingerprint(value: Any) -> Hashable:
    """Returns a key that is equal for equal jaxprs, or equal parameters of one."""
    if isinstance(value, Jaxpr):
        return _get_jaxpr_fingerprint(value)
    if isinstance(value, list | tuple):
        return tuple(map(_get_fingerprint, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(
        value.dtype, jax.dtypes.prng_key
    ):
        return value.dtype, _get_fingerprint(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return value


def _get_jaxpr_fingerprint(jaxpr: Jaxpr) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    indices = {var: index for index, var in enumerate(inputs)}

    def identify(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _get_fingerprint(atom.val)
        return indices[atom]

    equations = []
    for equation in jaxpr.eqns:
        parameters = tuple(
            (name, _get_fingerprint(parameter))
            for name, parameter in equation.params.items()
            if name not in _DERIVATIVE_RULES
        )
        operands = tuple(map(identify, equation.invars))
        equations.append((equation.primitive, operands, parameters))
        indices.update({var: i for i, var in enumerate(equation.outvars, len(indices))})
    return (
        tuple(var.aval for var in inputs),
        _get_fingerprint(jaxpr.consts),
        tuple(equations),
        tuple(map(identify, jaxpr.outvars)),
    )
