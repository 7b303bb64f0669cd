import os

import jax
import pytest

# The first worker would otherwise take most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The references are exact; a GPU would otherwise round the tests' own products.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def enable_x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def use_cpu():
    """For millions of scalar steps, each of which costs a GPU several launches."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
