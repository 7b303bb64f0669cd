import types

import jax.numpy as jnp
import optax
import pytest

import optax_adaptive as oa
from optax_adaptive._utils.validation import as_optimizer


@pytest.mark.parametrize(
    ("update_fn", "expected"),
    [
        (lambda updates, state, params: {}, {}),
        (lambda updates, state, params, *, value: {"value": value}, {"value": 1}),
        (lambda updates, state, params, **extra: extra, {"value": 1, "other": 2}),
    ],
)
def test_as_optimizer_forwards_declared_arguments(update_fn, expected):
    tx = as_optimizer("tx", types.SimpleNamespace(init=jnp.copy, update=update_fn))
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert tx.update(0.0, 0.0, value=1, other=2) == expected


@pytest.mark.parametrize("optimizer", [optax.adam, optax.MultiSteps, {}, "adam", None])
def test_as_optimizer_rejects_other_objects(optimizer):
    with pytest.raises(ValueError, match="tx must be an optimizer"):
        as_optimizer("tx", optimizer)


def test_with_adaptive_gain_wraps_multi_steps():
    tx = oa.with_adaptive_gain(optax.MultiSteps(oa.irprop_plus(0.5), 2))
    state, updates = tx.init(jnp.zeros(())), []
    for grad in jnp.array([3.0, -1.0]):
        update, state = tx.update(grad, state, value=1.0)
        updates.append(update)
    assert updates == [0, -0.5]
