import jax
import numpy as np
import optax
import pytest

import optax_adaptive as oa


def pytest_configure(config):
    """Compilation is most of the default run, so only other selections optimize."""
    is_default = config.option.markexpr == "not slow"
    jax.config.update("jax_disable_most_optimizations", is_default)


@pytest.fixture(autouse=True)
def add_doctest_imports(doctest_namespace):
    """Provides the imports that the API reference says all examples assume."""
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, optax=optax, oa=oa)
