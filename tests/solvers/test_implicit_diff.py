"""Derivatives of a solution, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import optax_adaptive as oa

slow = pytest.mark.slow


@pytest.mark.parametrize("optimizer", [None, pytest.param(oa.rprop_plus(), marks=slow)])
def test_arguments_and_closed_over_values(optimizer):
    def fit(inputs):
        result = oa.minimize(
            lambda x, a: ((x - a) ** 2 + inputs[1] * x**2, 3 * x),
            0.0,
            optimizer,
            args=(inputs[0],),
            has_aux=True,
        )
        return jnp.stack([result.params, result.value, result.aux])

    def solve(inputs):
        a, b = inputs
        return jnp.stack([a / (1 + b), a**2 * b / (1 + b), 3 * a / (1 + b)])

    inputs = jnp.array([3.0, 2.0])
    for differentiate in (jax.jacfwd, jax.jacrev):
        assert_allclose(differentiate(fit)(inputs), jax.jacfwd(solve)(inputs), 2e-3)


@slow
def test_second_derivative_under_jit_and_vmap():
    def fit(a):
        return oa.minimize(lambda x: jnp.exp(x) - a * x, 0.0).params

    a = jnp.array([0.5, 2.0])
    assert_allclose(jax.jit(jax.vmap(jax.hessian(fit)))(a), -1 / a**2, rtol=1e-3)


@slow
def test_active_bounds_and_fixed_parameters():
    def fit(inputs):
        bound, held, start = inputs
        result = oa.minimize(
            lambda x: (x[0] - 5) ** 2 + (x[1] - 2 * x[0] - 3 * x[2]) ** 2 + x[2] ** 2,
            jnp.stack([0.0, start, held]),
            upper=jnp.stack([bound, 100.0, 100.0]),
            fixed=[False, False, True],
        )
        return jnp.append(result.params, result.value)

    expected = [[1, 0, 0], [2, 3, 0], [0, 1, 0], [-8, 4, 0]]
    for differentiate in (jax.jacfwd, jax.jacrev):
        actual = differentiate(fit)(jnp.array([1.0, 2.0, 3.0]))
        assert_allclose(actual, expected, atol=1e-3)


@slow
def test_large_problem_in_mixed_units(enable_x64):
    rng = np.random.default_rng(0)
    matrix, targets = rng.normal(size=(700, 600)), rng.normal(size=700)
    units = 10 ** rng.uniform(-3, 3, 600)

    def fit(penalty):
        def compute_loss(x):
            x = x * units
            return jnp.sum((matrix @ x - targets) ** 2) + penalty * jnp.sum(x**2)

        return oa.minimize(compute_loss, np.zeros(600)).params @ units

    hessian = matrix.T @ matrix + 50 * np.eye(600)
    solution = np.linalg.solve(hessian, matrix.T @ targets)
    assert_allclose(
        jax.grad(fit)(50.0), -np.linalg.solve(hessian, solution).sum(), 1e-4
    )


@slow
def test_loss_with_a_reverse_mode_ode_solver(enable_x64):
    def fit(target):
        def compute_loss(rate):
            path = odeint(lambda y, _, k: -k * y, 1.0, jnp.array([0.0, 1.0]), rate)
            return (path[1] - target) ** 2

        return oa.minimize(compute_loss, 1.0).params

    assert_allclose(jax.value_and_grad(fit)(0.25), [np.log(4), -4], rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("compute_loss", "options"),
    [
        (lambda x, a: jnp.sum(jnp.cosh(x - a)), {"max_steps": 1}),
        (lambda x, a: (x.sum() - a) ** 2, {}),
        (lambda x, key, a: jnp.sum((x - a) ** 2), {"key": jax.random.key(0)}),
    ],
    ids=["unconverged", "singular", "noisy"],
)
def test_undefined_derivative_is_nan(compute_loss, options):
    def fit(a):
        return oa.minimize(compute_loss, jnp.zeros(2), args=(a,), **options).params[0]

    assert np.isnan([jax.grad(fit)(3.0), jax.jacfwd(fit)(3.0)]).all()
