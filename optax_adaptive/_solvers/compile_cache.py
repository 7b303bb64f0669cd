"""A bounded cache of compiled functions."""

import functools
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from optax_adaptive._utils.types import PyTree

# Compiled code is kept for this many combinations of loss, options and shapes.
_CACHE_SIZE = 32


class Compiler:
    """Jits functions for one problem. JAX frees their code when this is dropped."""

    def __init__(self):
        self.is_warm = False
        self._jit = functools.lru_cache(_CACHE_SIZE)(_jit_partial)

    def __call__(self, fn: Callable[..., Any], *static_args: Hashable) -> Any:
        """Returns `fn(*static_args, ...)`, jitted."""
        return self._jit(fn, *static_args)

    def compile_concurrently(self, functions: Iterable[tuple], *args: PyTree) -> None:
        """Compiles each `(fn, *static_args)` for `args`; XLA releases the GIL."""
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(self(*fn).lower(*args).compile) for fn in functions]
        for job in jobs:
            job.result()
        self.is_warm = True


def get_compiler(tree: PyTree) -> Compiler:
    """Returns the same `Compiler` for trees of the same structure and shapes."""
    leaves, treedef = jax.tree.flatten(tree)
    return _create_compiler((treedef, *(getattr(x, "shape", ()) for x in leaves)))


@functools.lru_cache(_CACHE_SIZE)
def _create_compiler(_key: Hashable) -> Compiler:
    return Compiler()


def _jit_partial(fn: Callable[..., Any], *static_args: Hashable) -> Any:
    return jax.jit(functools.partial(fn, *static_args))
