"""The changelog's upgrade step loads a pickle that 0.1.0 wrote."""

import pickle

import chex
import jax
import numpy as np
import optax
import pytest

import optax_adaptive as oa
from tests.saved_states import (
    DIRECTORY,
    MINIMIZE_RUNS,
    STEP_COUNT,
    TRANSFORMATIONS,
    compute_loss,
    create_params,
    run_transformation,
)
from tests.test_docs import BLOCK, ROOT


@pytest.fixture(scope="module")
def saved():
    blocks = BLOCK.findall((ROOT / "CHANGELOG.md").read_text())
    [code] = (block for block in blocks if "class UpgradeUnpickler" in block)
    namespace = {}
    exec(code, namespace)
    with (DIRECTORY / "format_1.pickle").open("rb") as file:
        return namespace["UpgradeUnpickler"](file).load()


@pytest.mark.parametrize("name", ["per_leaf_step_limits", "non_adaptive_gain"])
def test_transformation_state_is_restored_and_pickles_again(saved, name):
    (tx, _), (params, state) = TRANSFORMATIONS[name], saved[name]
    state = pickle.loads(pickle.dumps(oa.migrate_state(state, tx.init(params))))
    expected = run_transformation(tx, create_params(), tx.init(params))
    actual, expected = ((p, oa.diagnostics(s)) for p, s in [(params, state), expected])
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_nested_states_are_restored(saved):
    params, state = saved["annealed_svrg"]
    template = oa.with_adaptive_gain(optax.chain(oa.svrg(), optax.sgd(0.1))).init(
        params
    )
    chex.assert_trees_all_equal(oa.migrate_state(state, template), template)


def test_result_is_readable(saved):
    result = saved["result"]
    assert result.stop_reason.code == oa.StopReason.STEP_LIMIT
    assert isinstance(result.history, oa.History)
    np.testing.assert_allclose(result.value, compute_loss(result.params), rtol=1e-5)


@pytest.mark.parametrize("name", ["minimize_exact", "minimize_noisy", "minimize_rprop"])
@pytest.mark.slow
def test_minimize_resumes(saved, name):
    (options, _), (params, state) = MINIMIZE_RUNS[name], saved[name]
    template = oa.minimize(compute_loss, params, max_steps=0, **options).state
    state = oa.migrate_state(state, template)
    assert state.total_steps == STEP_COUNT
    result = oa.minimize(compute_loss, params, state=state, max_steps=1000, **options)
    np.testing.assert_allclose(jax.tree.leaves(result.params)[1], 0.25, atol=0.03)
