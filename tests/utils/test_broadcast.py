import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_adaptive as oa

FACTORIES = {
    "initial_step_size": oa.rprop_plus,
    "min_step_size": lambda x: oa.rprop_plus(min_step_size=x),
    "max_step_size": lambda x: oa.rprop_plus(8.0, max_step_size=x),
    "upper": lambda x: oa.rprop_plus(8.0, upper=x),
    "scales": lambda x: oa.adaptive_sgd(1.0, scales=x),
}


def run_updates(tx, params):
    state, update_fn = tx.init(params), jax.jit(tx.update)
    for sign in (-1, -1, 1, -1):
        grads = jax.tree.map(lambda x, sign=sign: x + sign, params)
        updates, state = update_fn(grads, state, params)
    return np.ravel(jax.tree.leaves(updates))


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
def test_lists_and_pandas_data_equal_arrays(factory):
    values, vector = [1, 2], jnp.zeros(2)
    expected = run_updates(factory(jnp.array([1.0, 2.0])), vector)
    assert expected[0] != expected[1]
    for setting, params in [
        (values, vector),
        (pd.Series(values, index=[7, 3]), vector),
        ({"w": pd.DataFrame([values])}, {"w": vector[None]}),
        (pd.Series({"b": 2, "a": 1}), {"a": 0.0, "b": 0.0}),
    ]:
        tx = factory(setting)
        assert_allclose(run_updates(tx, params), expected)
        oa.diagnostics(tx.update(params, tx.init(params), params)[1])


def test_none_in_a_list_of_bounds_is_unbounded():
    tx, params = oa.rprop_plus(2.0, lower=[None, -1]), jnp.zeros(2)
    assert_array_equal(tx.update(jnp.ones(2), tx.init(params), params)[0], [-2, -1])


@pytest.mark.parametrize(
    "params",
    [
        {"value": {"w": 1.0}, "w": 1.0},
        {"value": 1.0},
        collections.namedtuple("Params", "value")(1.0),
    ],
)
def test_key_named_value_needs_its_own_entry(params):
    with pytest.raises(ValueError, match=r"no entry for params.*value"):
        oa.rprop_plus({"w": 0.5}).init(params)


def test_key_named_value_gets_its_own_entry():
    tx, params = oa.rprop_plus({"value": 0.5, "w": 2.0}), {"value": 1.0, "w": 1.0}
    assert tx.update(params, tx.init(params))[0] == {"value": -0.5, "w": -2.0}
