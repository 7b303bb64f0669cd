"""States saved in format 1 restore and continue, and new pickles use public names."""

import inspect
import pickle

import chex
import jax
import pytest
from flax import serialization

import optax_adaptive as oa
from tests.saved_states import (
    DIRECTORY,
    TRANSFORMATIONS,
    compute_loss,
    create_params,
    run_transformation,
)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_format_1_state_restores_and_continues(name):
    tx, is_large = TRANSFORMATIONS[name]
    params = create_params(is_large)
    template = params, tx.init(params)
    stored = (DIRECTORY / f"{name}.msgpack").read_bytes()
    restored = serialization.from_bytes(template, stored)
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, template)

    run_fn = jax.jit(lambda params, state: run_transformation(tx, params, state))
    actual, _ = run_fn(*restored)
    if name == "per_axis_basis":
        # Eigenvectors amplify rounding, so the iterates of two runs are not comparable.
        assert compute_loss(actual) < compute_loss(restored[0]) / 10
    else:
        chex.assert_trees_all_close(actual, run_fn(*run_fn(*template))[0], atol=1e-5)


@pytest.mark.parametrize(
    "name", [n for n in oa.__all__ if inspect.isclass(vars(oa)[n])]
)
def test_class_pickles_under_its_public_name(name):
    stored = pickle.dumps(getattr(oa, name), protocol=0)
    assert stored.startswith(f"coptax_adaptive\n{name}\n".encode())


def test_rprop_state_round_trips_through_pickle():
    state = oa.rprop_plus(lower=0.0).init(create_params())
    stored = pickle.dumps(state)
    assert b"optax_adaptive._" not in stored
    chex.assert_trees_all_equal(pickle.loads(stored), state)
