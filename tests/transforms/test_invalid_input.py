import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_adaptive as oa

PARAMS = {"w": jnp.zeros(2), "b": jnp.zeros(())}
SCHEDULE = optax.constant_schedule(0.1)


def create_adaptive_sgd(**settings):
    return oa.adaptive_sgd(**{"gain": 1.0, **settings})


@pytest.mark.parametrize(
    ("factory", "settings", "message"),
    [
        (oa.rprop_plus, {"initial_step_size": 0}, "initial_step_size must be positive"),
        (oa.rprop_plus, {"initial_step_size": SCHEDULE}, "inject_hyperparams"),
        (oa.rprop_plus, {"initial_step_size": "0.1"}, "must be a number"),
        (oa.rprop_plus, {"eta_minus": 1.0}, "eta_minus must be between"),
        (oa.rprop_plus, {"eta_plus": jnp.float32(1)}, "eta_plus must be above 1"),
        (oa.rprop_plus, {"eta_plus": [1.1, 1.2]}, "eta_plus must be a single"),
        (oa.rprop_plus, {"min_step_size": -1.0}, "min_step_size must be"),
        (oa.rprop_plus, {"min_step_size": 2, "max_step_size": 1}, "exceeds max_step"),
        (oa.rprop_plus, {"lower": 1.0, "upper": 0.0}, "lower exceeds upper"),
        (oa.rprop_plus, {"upper": np.nan}, "upper must be"),
        (oa.rprop_plus, {"is_feasible": True}, "is_feasible must be a function"),
        (create_adaptive_sgd, {"gain": np.nan}, "gain must be positive"),
        (create_adaptive_sgd, {"gain": SCHEDULE}, "gain must be a number"),
        (create_adaptive_sgd, {"offset": -1}, "offset must be"),
        (create_adaptive_sgd, {"sigmoid_min": 0.5}, "sigmoid_min must be negative"),
        (
            create_adaptive_sgd,
            {"sigmoid_min": -2.0, "adaptive": False},
            "sigmoid_max \\+ sigmoid_min",
        ),
        (
            create_adaptive_sgd,
            {"scales": {"w": np.r_[1, 0], "b": 1}},
            r"scales\['w'\] must be positive",
        ),
        (oa.with_adaptive_gain, {"inner": optax.adam}, "inner must be an optimizer"),
    ],
)
def test_invalid_setting_raises_in_the_factory(factory, settings, message):
    with pytest.raises(ValueError, match=message):
        factory(**settings)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (oa.rprop_plus({"w": 0.1}), r"no entry for params\['b'\]"),
        (oa.rprop_plus(upper={"w": np.ones(3), "b": 1}), r"upper has shape.*'w'"),
        (oa.rprop_plus(lower={"w": [0, 2], "b": 0}, upper=1), r"lower exceeds.*'w'"),
        (
            create_adaptive_sgd(scales={"w": np.ones((2, 1)), "b": 1}),
            r"scales has shape.*'w'",
        ),
    ],
)
def test_mismatched_setting_names_its_leaf(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(PARAMS)


@pytest.mark.parametrize(
    ("tx", "arguments", "message"),
    [
        (oa.irprop_plus(), {}, "value=loss"),
        (oa.rprop_plus(), {"value": jnp.ones(2)}, "value must be the scalar loss"),
        (oa.rprop_plus(lower=0.0), {}, "need the parameters"),
        (oa.rprop_plus(is_feasible=lambda p: p), {"params": PARAMS}, "booleans"),
    ],
)
def test_invalid_update_call_names_the_remedy(tx, arguments, message):
    with pytest.raises(ValueError, match=message):
        tx.update(PARAMS, tx.init(PARAMS), **arguments)


def test_diagnostics_rejects_other_optimizers():
    with pytest.raises(ValueError, match="holds no Rprop or adaptive gain"):
        oa.diagnostics(optax.adam(0.1).init(PARAMS))
