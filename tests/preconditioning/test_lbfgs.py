import numpy as np

from optax_adaptive._preconditioning import lbfgs
from tests.helpers import create_rotated_hessian


def test_two_loops_match_the_dense_bfgs_formula(enable_x64):
    rng, hessian = np.random.default_rng(0), create_rotated_hessian(8, 50)
    diagonal, grad = rng.uniform(1, 2, 8), rng.normal(size=8)
    steps, memory = rng.normal(size=(7, 8)), lbfgs.init_memory(4, 8, float)
    for count, s in enumerate(steps):
        y = hessian @ s
        directions = s / np.linalg.norm(s), y / np.linalg.norm(y)
        memory = lbfgs.append_secant_pair(memory, count, *directions, (s @ y) / (y @ y))
    expected = 0.3 * np.diag(diagonal)
    for s in steps[-4:]:
        y = hessian @ s
        v = np.eye(8) - np.outer(y, s) / (s @ y)
        expected = v.T @ expected @ v + np.outer(s, s) / (s @ y)
    alphas, residual = lbfgs.apply_first_loop(memory, grad)
    step = 0.3 * lbfgs.apply_second_loop(memory, alphas, diagonal * residual, 0.3)
    np.testing.assert_allclose(step, expected @ grad, rtol=1e-10)
