"""Sharded runs equal the run on one device, and the state is updated in place."""

import os
import re
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_adaptive as oa
from tests.contract import (
    build_case,
    create_params,
    get_expected_params,
    parametrize_cases,
    run_steps,
)
from tests.helpers import apply_gradients

SPECS = {"w": P("x"), "b": P()}
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def create_mesh(*axis_types):
    shape, names = ((4,), ("x",)) if len(axis_types) == 1 else ((2, 2), ("x", "y"))
    return jax.make_mesh(shape, names, axis_types, devices=jax.devices("cpu"))


def shard_tree(tree, mesh):
    return jax.device_put(tree, {k: NamedSharding(mesh, s) for k, s in SPECS.items()})


def assert_sharded_like(state, w):
    matching_leaves = [x for x in jax.tree.leaves(state) if x.shape == w.shape]
    assert matching_leaves
    assert all(x.sharding.is_equivalent_to(w.sharding, w.ndim) for x in matching_leaves)


@parametrize_cases
@pytest.mark.parametrize(
    "axis_types", [(AUTO,), (EXPLICIT,), (EXPLICIT, AUTO)], ids=str
)
@pytest.mark.slow
def test_meshes(name, axis_types):
    if name == "rotated_rprop" and EXPLICIT in axis_types:
        pytest.skip("rotated_rprop supports automatic meshes only")
    tx, mesh, expected = (
        build_case(name),
        create_mesh(*axis_types),
        get_expected_params(name),
    )
    params = shard_tree(create_params(), mesh)
    with jax.set_mesh(mesh):
        state = tx.init(params)
        final_params, last_state = jax.jit(lambda p, s: run_steps(tx, p, s))(
            params, state
        )
    chex.assert_trees_all_close(
        jax.device_get(final_params), expected, rtol=1e-4, atol=1e-5
    )
    assert_sharded_like(state, params["w"])
    assert_sharded_like(last_state, params["w"])


def sample_grads():
    rng = np.random.default_rng(0)
    return {
        k: rng.normal(size=(40, *v.shape)).astype("f4")
        for k, v in create_params().items()
    }


def reduce_partial_sums(partial_sums):
    return jax.lax.psum(partial_sums["w"], "x") + partial_sums["b"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rprop_plus", {}),
        ("bounded", {}),
        ("adaptive_sgd", {}),
        ("with_adaptive_gain", {}),
        ("adaptive_sgd", {"reduce_fn": reduce_partial_sums}),
    ],
)
def test_shard_map_with_sharded_and_replicated_leaves(name, options):
    mesh, sequence_specs = create_mesh(AUTO), {"w": P(None, "x"), "b": P()}
    sharded = jax.shard_map(
        lambda params, grads: apply_gradients(
            build_case(name, **options), params, grads
        )[0],
        mesh=mesh,
        in_specs=(SPECS, sequence_specs),
        out_specs=sequence_specs,
        check_vma=not options,
    )
    actual = jax.jit(sharded)(shard_tree(create_params(), mesh), sample_grads())
    expected = apply_gradients(build_case(name), create_params(), sample_grads())[0]
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), atol=1e-5)


def compile_update(tx, params, **extra):
    def take_step(params, state, grads, extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    step = jax.jit(take_step, donate_argnums=(0, 1))
    return step.lower(params, tx.init(params), params, extra).compile()


@pytest.mark.parametrize(("name", "count"), [("bounded", 0), ("adaptive_sgd", 1)])
def test_collectives(name, count):
    text = compile_update(
        build_case(name), shard_tree(create_params(), create_mesh(AUTO))
    ).as_text()
    collectives = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+)\(", text)
    assert len(collectives) == count
    assert not any(re.search(r"\[\d", shape) for shape in collectives)


@pytest.mark.parametrize(
    ("name", "array_count"),
    [
        ("rprop_plus", 1),
        ("rprop_minus", 1),
        ("irprop_plus", 1),
        ("irprop_minus", 1),
        ("adaptive_sgd", 1),
        ("bounded", 2),
    ],
)
def test_state_is_small_and_never_copied(name, array_count):
    tx, params = build_case(name), jnp.zeros((1000, 1000))
    stored = sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))
    assert stored < array_count * params.nbytes + 100
    memory = compile_update(tx, params, value=1.0).memory_analysis()
    assert memory.temp_size_in_bytes < params.nbytes / 10


@pytest.mark.parametrize(
    "tx",
    [oa.adaptive_sgd(0.1), oa.with_adaptive_gain(optax.adam(0.1))],
    ids=["adaptive_sgd", "with_adaptive_gain"],
)
def test_gain_needs_no_temporary_for_leaves_of_equal_shape(tx):
    params = [jnp.zeros((1000, 1000))] * 2
    memory = compile_update(tx, params).memory_analysis()
    assert memory.temp_size_in_bytes < params[0].nbytes / 10


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.slow
def test_large_sharded_tree_matches_one_device(mode):
    tx, size = oa.adaptive_sgd(1.0, initial_time=9.0), 2**21
    grads = 1e20 * np.random.default_rng(0).standard_normal((5, size), np.float32)

    def compute_times(params, grads):
        return apply_gradients(tx, params, grads, None, oa.diagnostics)[1].time

    expected = compute_times(jnp.zeros(size), grads)
    specs = P("x"), P(None, "x")
    if mode == "shard_map":
        compute_times = jax.shard_map(compute_times, in_specs=specs, out_specs=P())
    with jax.set_mesh(create_mesh(AUTO if mode == "auto" else EXPLICIT)):
        inputs = jax.device_put((np.zeros(size, np.float32), grads), specs)
        np.testing.assert_array_equal(jax.jit(compute_times)(*inputs), expected)


WORKER = """
import sys
import jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
)
from tests.transforms.test_devices import run_as_worker
run_as_worker()
"""


def run_as_worker():
    params = shard_tree(jax.device_get(create_params()), create_mesh(AUTO))
    for name in ("irprop_plus", "adaptive_sgd", "adaptive_soap"):
        tx = build_case(name)
        final_params, state = jax.jit(run_steps, static_argnums=0)(
            tx, params, tx.init(params)
        )
        assert not final_params["w"].is_fully_addressable
        assert_sharded_like(state, params["w"])
        for key, leaf in final_params.items():
            for shard in leaf.addressable_shards:
                np.testing.assert_allclose(
                    shard.data, get_expected_params(name)[key][shard.index], 1e-4
                )


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    env = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", WORKER, address]
    workers = [subprocess.Popen([*command, rank], env=env) for rank in "01"]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
