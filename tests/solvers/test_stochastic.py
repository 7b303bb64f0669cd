import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from numpy.testing import assert_allclose

import optax_adaptive as oa
from optax_adaptive import StopReason
from tests import saved_states


def compute_noisy_loss(x, key, center):
    return jnp.sum((x - center - jax.random.normal(key, x.shape)) ** 2)


@pytest.mark.slow
def test_step_below_the_resolution_of_a_parameter_does_not_freeze_it():
    center, starts = jnp.array([1.0, 2, 3]), jnp.array([[1e4, 1, 1], [1, -1e5, 1e-3]])
    for start in starts:
        result = oa.minimize(
            compute_noisy_loss, start, key=jax.random.key(0), args=(center,)
        )
        assert_allclose(result.params, center, atol=0.2)


def test_bounds_do_not_bias_the_average():
    options = {"args": (jnp.array([-0.1, 1.1, 0.05]),), "lower": 0.0, "upper": 1.0}

    def fit(key):
        return oa.minimize(compute_noisy_loss, jnp.zeros(3), key=key, **options).params

    solutions = jax.vmap(fit)(jax.random.split(jax.random.key(0), 64))
    assert_allclose(solutions.mean(0), [0, 1, 0.05], atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in saved_states.MINIMIZE_RUNS if "noisy" in n]
)
def test_format_1_resumes_like_an_uninterrupted_run(name):
    options, is_large = saved_states.MINIMIZE_RUNS[name]
    start = saved_states.create_params(is_large)

    def run(params, step_count, state=None):
        return oa.minimize(
            saved_states.compute_loss,
            params,
            max_steps=step_count,
            state=state,
            **options,
        )

    reference = run(start, saved_states.STEP_COUNT)
    content = (saved_states.DIRECTORY / f"{name}.msgpack").read_bytes()
    params, state = oa.migrate_state(
        serialization.msgpack_restore(content), (reference.params, reference.state)
    )
    actual, expected = (s.optimizer_state.soap_state for s in (state, reference.state))
    assert actual.soap_count == saved_states.STEP_COUNT
    assert_allclose(actual.estimated_rate, expected.estimated_rate, rtol=0.3)
    result = run(params, 2000, state)
    assert (
        np.abs(np.concatenate([x.ravel() for x in result.params.values()]) - 0.25).max()
        < 0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64"])
def test_other_dtypes_with_a_fixed_element(dtype):
    def compute_loss(x, key):
        error = x - 2 - 0.1 * jax.random.normal(key, x.shape)
        return jnp.sum(jnp.real(error * error.conj())) + jnp.real(x[0] * x[2])

    start, fixed = jnp.ones(3, dtype), np.array([False, False, True])
    result = oa.minimize(compute_loss, start, key=jax.random.key(0), fixed=fixed)
    assert result.params.dtype == dtype
    assert_allclose(result.params.astype("complex64"), [1.5, 2, 1], atol=0.03)


def compute_sampled_loss(x, key, scale=1.0, nan_fraction=0.0):
    sample = scale * jnp.sum(
        (x + jax.random.normal(key, (2,)) - jnp.array([2, 1])) ** 2
    )
    return jnp.where(jax.random.uniform(key) < nan_fraction, jnp.nan, sample)


KEY, START = jax.random.key(0), np.array([-1.2, 1.0], "f4")


def test_noisy_default_averages_and_ignores_the_units_of_the_loss():
    def run(scale, nan_fraction=0.0):
        return oa.minimize(
            compute_sampled_loss,
            START,
            key=KEY,
            args=(scale, nan_fraction),
            history=True,
        )

    for scale in (1e-20, 1.0, 1e20):
        result = run(scale)
        assert_allclose(result.params, [2, 1], atol=0.08)
        assert_allclose(result.value / scale, 2, atol=1)
    assert (result.steps, result.converged) == (5000, False)
    assert result.history.gain[-1] < 0.1 * result.history.gain[0]
    chex.assert_trees_all_equal(run(1e20).params, result.params)

    assert run(1.0, nan_fraction=0.1).steps == 5000
    failed = run(1.0, nan_fraction=0.7)
    assert failed.stop_reason == StopReason.NON_FINITE
    assert np.isfinite(failed.params).all()


@pytest.mark.slow
def test_noisy_stop_waits_until_the_loss_has_stationary():
    def run(optimizer):
        return oa.minimize(
            compute_sampled_loss, START, optimizer, key=KEY, patience=100
        )

    stationary = run(None)
    assert stationary.converged
    assert_allclose(stationary.params, [2, 1], atol=0.25)
    assert run(optax.sgd(1e-5)).stop_reason == StopReason.STEP_LIMIT


@pytest.mark.slow
def test_noisy_with_bounds_and_resuming():
    def run(params, **options):
        return oa.minimize(
            compute_sampled_loss, params, key=KEY, upper=[0.0, 5.0], **options
        )

    first = run(START, max_steps=1000)
    second = run(first.params, max_steps=1000, state=first.state)
    assert_allclose(second.params, [0, 1], atol=0.1)
    assert_allclose(second.params, run(START, max_steps=2000).params, atol=1e-4)
