import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from optax_adaptive._preconditioning import blocks, eigenbasis
from tests.helpers import create_rotated_hessian


@jax.jit
def add_sample_and_refresh(basis, sample):
    basis = eigenbasis.update_second_moments(basis, [sample], 0.9)
    return eigenbasis.update_eigenvectors(basis, eigenbasis.compute_eigenvectors)


def create_identity_basis():
    return eigenbasis.init_basis(blocks.build_matrix_layout([(3, 3)] * 2, 3), float)


def test_basis_of_each_matrix_is_its_singular_vectors(enable_x64):
    samples = np.random.default_rng(0).normal(size=(2, 3, 3))
    basis, _ = add_sample_and_refresh(create_identity_basis(), samples)
    rotated = eigenbasis.rotate([samples], basis)
    expected = [np.diag(values[::-1]) for values in np.linalg.svdvals(samples)]
    assert_allclose(abs(rotated[0]), expected, atol=1e-9)
    assert_allclose(eigenbasis.rotate(rotated, basis, inverse=True)[0], samples)


@pytest.mark.parametrize(("is_geometric", "order"), [(False, 1), (True, 8)])
def test_magnitudes_are_transferred_by_squared_overlap(is_geometric, order, enable_x64):
    rng = np.random.default_rng(0)
    first, second, magnitudes = rng.lognormal(size=(3, 2, 3, 3))
    old, _ = add_sample_and_refresh(create_identity_basis(), first)
    new, transition = add_sample_and_refresh(old, second)
    (actual,) = eigenbasis.transfer_magnitudes([magnitudes], transition, is_geometric)
    for i in range(2):
        before, after = (np.kron(*(f.vectors[i] for f in b[0])) for b in (old, new))
        means = (after.T @ before) ** 2 @ magnitudes[i].ravel() ** (1 / order)
        assert_allclose(actual[i].ravel(), means**order)


def test_orthogonal_iteration_converges_and_stays_orthogonal():
    size, rng = 48, np.random.default_rng(0)
    vector = rng.normal(size=size)
    hessian = create_rotated_hessian(size, 1e4)
    moments = np.float32(
        [hessian, np.outer(vector, vector), 0 * hessian, 1e20 * hessian]
    )
    identity = np.tile(np.eye(size, dtype="f4"), (4, 1, 1))

    def refine(vectors, _):
        factor = eigenbasis.KroneckerFactor(moments, vectors)
        return (eigenbasis.refine_eigenvectors(factor),) * 2

    final, path = jax.lax.scan(refine, identity, length=200)
    assert abs(path.mT @ path - identity[None]).max() < 1e-3
    # Up to the signs of its columns, one step is the Q of a QR decomposition.
    expected = np.linalg.qr(hessian)[0]
    assert_allclose(abs(np.diag(expected.T @ path[0, 0]))[:10], 1, atol=1e-3)
    for index in (0, 3):
        values = np.diag(final[index].T @ hessian @ final[index])
        assert_allclose(values, np.linalg.eigvalsh(hessian)[::-1], rtol=0.02)
    assert_allclose(abs(vector @ final[1, :, 0]), np.linalg.norm(vector), rtol=1e-4)
    assert_allclose(final[2], identity[2], atol=1e-5)
