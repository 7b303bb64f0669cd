"""Results of `minimize` serialize, and states of every format restore."""

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from numpy.testing import assert_allclose

import optax_adaptive as oa
from tests import saved_states

EXACT_RUNS = [name for name in saved_states.MINIMIZE_RUNS if "noisy" not in name]


@pytest.mark.slow
def test_result_round_trips_through_flax_and_orbax(tmp_path):
    start, loss = saved_states.create_params(), saved_states.compute_loss
    template, result = (oa.minimize(loss, start, max_steps=n) for n in (0, 5))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "result", result)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "result", template)
    saved = serialization.to_bytes(result)
    from_flax = serialization.from_bytes(template, saved)
    migrated = oa.migrate_state(serialization.msgpack_restore(saved), template)
    expected = oa.minimize(loss, result.params, state=result.state)
    for restored in (from_orbax, from_flax, migrated):
        chex.assert_trees_all_equal(restored, result)
        assert str(restored.stop_reason) == str(result.stop_reason)
        resumed = oa.minimize(loss, restored.params, state=restored.state)
        chex.assert_trees_all_equal(resumed.params, expected.params)


@pytest.mark.parametrize(
    "name",
    [EXACT_RUNS[0], *(pytest.param(n, marks=pytest.mark.slow) for n in EXACT_RUNS[1:])],
)
def test_format_1_resumes_and_converges(name):
    (options, is_large), loss = (
        saved_states.MINIMIZE_RUNS[name],
        saved_states.compute_loss,
    )
    fresh = oa.minimize(
        loss, saved_states.create_params(is_large), max_steps=0, **options
    )
    path = saved_states.DIRECTORY / f"{name}.msgpack"
    saved = serialization.msgpack_restore(path.read_bytes())
    params, state = oa.migrate_state(saved, (fresh.params, fresh.state))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, fresh.state)
    chex.assert_trees_all_equal(state.last_params, saved["1"]["last_params"])
    result = oa.minimize(loss, params, state=state, **options)
    assert result.converged
    assert result.state.total_steps == saved_states.STEP_COUNT + result.steps
    for leaf in jax.tree.leaves(result.params):
        assert_allclose(leaf, 0.25, atol=1e-3)


def test_mismatched_template_is_refused():
    with pytest.raises(ValueError, match="has no entry 'b'"):
        oa.migrate_state({"a": 1.0}, {"b": jax.numpy.zeros(())})
    with pytest.raises(ValueError, match=r"\['a'\] has shape \(\)"):
        oa.migrate_state({"a": 1.0}, {"a": jax.numpy.zeros(2)})
