"""The contract that every public transformation satisfies."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_adaptive as oa
from tests.contract import (
    CASES,
    build_case,
    compute_gradient,
    compute_quadratic_loss,
    create_params,
    get_expected_params,
    parametrize_cases,
    run_steps,
    take_step,
)
from tests.helpers import DATA


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


def build_injected_case(name):
    factory, settings, static = CASES[name]
    return optax.inject_hyperparams(factory, static_args=static)(**settings, **static)


def get_types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_every_public_factory_is_covered():
    factories = {
        function
        for _, function in inspect.getmembers(oa, inspect.isfunction)
        if inspect.signature(function).return_annotation
        is optax.GradientTransformationExtraArgs
    }
    assert factories == {factory for factory, _, _ in CASES.values()}


@parametrize_cases
def test_jit_compiles_once_and_supports_donation(name):
    tx, traces = build_case(name), []
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    def take_counted_step(params, state):
        traces.append(1)
        return take_step(tx, params, state)

    jitted, params = jax.jit(take_counted_step, donate_argnums=(0, 1)), create_params()
    state = tx.init(params)
    for _ in range(5):
        params, state = jitted(params, state)
    assert len(traces) == 1
    assert_close(params, get_expected_params(name))


@parametrize_cases
def test_eager_calls_with_numpy_and_python_floats(name):
    tx, params = build_case(name), {"w": np.ones(3), "b": 1.0}
    state = tx.init(params)
    first, new_state = take_step(tx, params, state)
    assert get_types(new_state) == get_types(state)
    assert first["b"] != 1
    assert_close(first["w"], jnp.full(3, first["b"]))


@parametrize_cases
def test_vmap_over_params_and_settings(name):
    def compute_final_params(params, settings):
        return run_steps(build_case(name, **settings), params)[0]

    initial_params = jax.tree.map(
        lambda x: jnp.stack([x * jnp.nan, x, x / 2]), create_params()
    )
    settings = jax.tree.map(lambda x: x * jnp.array([1, 1, 1.25]), CASES[name][1])
    results = jax.jit(jax.vmap(compute_final_params))(initial_params, settings)
    assert_close(jax.tree.map(lambda x: x[1], results), get_expected_params(name))
    params, settings = jax.tree.map(lambda x: x[2], (initial_params, settings))
    expected = compute_final_params(params, jax.tree.map(float, settings))
    assert_close(jax.tree.map(lambda x: x[2], results), expected)


@parametrize_cases
@pytest.mark.parametrize("use_x64", [False, True])
def test_types_never_change(name, use_x64):
    floats = ["float16", "bfloat16", "float32"] + ["float64"] * use_x64
    pairs = [([d], [d]) for d in [*floats, "complex64"]] + [(floats, floats[::-1])]
    pairs += [(["bfloat16"], ["float32"]), (["float32"], ["bfloat16"])]
    with jax.enable_x64(use_x64):
        tx = build_case(name, **jax.tree.map(np.float64, CASES[name][1]))
        for pair in pairs:
            params, grads = ([jax.ShapeDtypeStruct((3,), d) for d in ds] for ds in pair)
            state = tx.init(params)
            value_fn = jax.tree_util.Partial(compute_quadratic_loss)
            updates, new = jax.eval_shape(
                tx.update, grads, state, params, value=jnp.float16(1), value_fn=value_fn
            )
            chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
            assert get_types(new) == get_types(state)


@parametrize_cases
@pytest.mark.slow
def test_mixed_precision_with_none_and_empty_leaves(name, enable_x64):
    dtypes = "float16", "bfloat16", "float32", "float64"
    params = {d: jnp.ones(2, d) for d in dtypes} | {"none": None, "empty": jnp.ones(0)}
    final, _ = run_steps(build_case(name), params)
    assert final["float64"][0] != 1
    for dtype in dtypes:
        np.testing.assert_allclose(
            np.float64(final[dtype]), final["float64"], rtol=0.01, atol=0.05
        )
    assert (
        run_steps(build_case(name), {"empty": jnp.ones(0)}, steps=2)[0]["empty"].size
        == 0
    )


@parametrize_cases
@pytest.mark.slow
def test_complex_is_a_pair_of_reals(name):
    def compute_cost(x):
        return jnp.sum((x - jnp.array([[0.25, -0.25]])) ** 2) + x[0, 0] * x[1, 1]

    def compute_final_params(params, fn):
        def take_one_step(carry, _):
            value, grad = jax.value_and_grad(fn)(carry[0])
            u, state = tx.update(grad.conj(), *carry[::-1], value=value, value_fn=fn)
            return (carry[0] + u, state), None

        return jax.lax.scan(take_one_step, (params, tx.init(params)), length=5)[0][0]

    def to_pair(z):
        return jnp.stack([z.real, z.imag], axis=-1)

    z = jnp.array([1 + 0.5j, -0.125 + 1j])
    results = []
    for params, fn in [
        (z, lambda z: compute_cost(to_pair(z))),
        (to_pair(z), compute_cost),
    ]:
        full = {"full_grad_fn": lambda p, fn=fn: jax.grad(fn)(p).conj()}
        tx = build_case(name, **(full if "full_grad_fn" in CASES[name][2] else {}))
        results.append(compute_final_params(params, fn))
    assert_close(to_pair(results[0]), results[1])


@parametrize_cases
def test_integer_parameters_and_wrong_shapes_raise(name):
    tx = build_case(name)
    with pytest.raises(ValueError, match=r"params\['n'\] has dtype int32"):
        tx.init({"n": jnp.arange(3)})
    params = {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"params\['w'\] has shape \(2, 1\)"):
        tx.update(
            {"w": jnp.ones((2, 1))},
            tx.init(params),
            params,
            value=1.0,
            value_fn=compute_quadratic_loss,
        )


@parametrize_cases
@pytest.mark.slow
def test_inside_optax_wrappers(name):
    tx = build_injected_case(name)
    tx = optax.apply_if_finite(optax.chain(optax.identity(), tx), 3)
    tx = optax.partition(
        {"all": tx, "none": build_case(name)}, {"w": "all", "b": "all"}
    )
    assert_close(
        run_steps(tx, create_params(), jax.jit(tx.init)(create_params()))[0],
        get_expected_params(name),
    )


@parametrize_cases
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.slow
def test_injected_settings_take_the_dtype_of_the_parameters(name, dtype):
    params = jnp.ones(2, dtype)
    actual, plain = (
        run_steps(tx, params, steps=2)[0]
        for tx in (build_injected_case(name), build_case(name))
    )
    np.testing.assert_allclose(actual, plain, atol=5e-3)


@parametrize_cases
@pytest.mark.slow
def test_multi_steps(name):
    tx = optax.MultiSteps(build_case(name), 2)
    assert_close(run_steps(tx, create_params(), steps=10)[0], get_expected_params(name))


@parametrize_cases
def test_masked_leaves_pass_through(name):
    def compute_masked_loss(params):
        return compute_quadratic_loss({"w": params["w"]})

    params, unmasked_tx = create_params(), build_case(name)
    tx = optax.masked(unmasked_tx, {"w": True, "b": False})
    grads = {**jax.grad(compute_masked_loss)(params), "b": jnp.full(2, 7.0)}
    extra = {"value": 1.0, "value_fn": compute_masked_loss}
    updates, _ = tx.update(grads, tx.init(params), params, **extra)
    params, grads = {"w": params["w"]}, {"w": grads["w"]}
    unmasked_updates, _ = unmasked_tx.update(
        grads, unmasked_tx.init(params), params, **extra
    )
    assert_close(updates, {**unmasked_updates, "b": jnp.full(2, 7.0)})


@parametrize_cases
@pytest.mark.slow
def test_lookahead(name):
    tx = optax.lookahead(build_case(name), 2, 0.5, reset_state=True)
    params = optax.LookaheadParams.init_synced(create_params())
    state, update = tx.init(params), jax.jit(tx.update)
    if name == "irprop_plus" or "svrg" in name:
        # lookahead does not forward extra arguments.
        with pytest.raises(ValueError, match="value"):
            update(compute_gradient(params.fast), state, params)
        return
    for _ in range(2):
        initial_state = build_case(name).init(params.fast)
        updates, state = update(compute_gradient(params.fast), state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_equal(state.fast_state, initial_state)
    chex.assert_tree_all_finite(params)


@parametrize_cases
def test_map_params(name):
    tx, shapes = build_case(name), set()
    state = tx.init(create_params())
    mapped = optax.tree.map_params(
        tx, lambda x, p: shapes.add(p.shape) or x, state, create_params()
    )
    chex.assert_trees_all_equal(mapped, state)
    assert shapes == {(4, 2), (2,)}


@parametrize_cases
def test_saved_state_continues_bit_for_bit(name, tmp_path):
    tx = build_case(name)
    run_fn = jax.jit(lambda params, state: run_steps(tx, params, state))
    template = create_params(), tx.init(create_params())
    saved = run_fn(*template)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", template)
    from_flax = serialization.from_bytes(template, serialization.to_bytes(saved))
    for restored in (from_orbax, from_flax):
        chex.assert_trees_all_equal(run_fn(*restored), run_fn(*saved))

    # Format 1, saved after five steps. These files never change.
    stored = (DATA / "states" / f"{name}.msgpack").read_bytes()
    format_1 = serialization.from_bytes(template, stored)
    chex.assert_trees_all_equal_shapes_and_dtypes(format_1, saved)
    assert_close(run_fn(*format_1)[0], run_fn(*saved)[0])


@parametrize_cases
def test_lowers_for_cuda_and_tpu(name):
    tx = build_case(name)
    export = jax.export.export(
        jax.jit(lambda *carry: take_step(tx, *carry)), platforms=["cuda", "tpu"]
    )
    module = export(create_params(), tx.init(create_params())).mlir_module()
    products = [line for line in module.splitlines() if "hlo.dot_general" in line]
    assert "xf64>" not in module
    assert bool(products) == (name in ("rotated_rprop", "adaptive_soap"))
    assert all("HIGHEST" in line for line in products)
