import jax
import numpy as np
import pytest
import skimage
from numpy.testing import assert_allclose
from scipy import interpolate as splines
from scipy import ndimage
from scipy.spatial.transform import Rotation
from sklearn.metrics import mutual_info_score

from examples.registration import mean_error, random_warp, register, resample, voxels
from examples.registration.alignment import (
    get_coarse_axes,
    score_alignment,
    search_translation,
)
from examples.registration.metrics import compute_mutual_information, interpolate
from examples.registration.transforms import BSpline, Rigid, multiply_along_axes

PHOTOGRAPH = skimage.data.coins()[::3, ::3].astype("f4")
VOLUME = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(36, 40, 32)), 2)


@pytest.mark.parametrize("image", [PHOTOGRAPH, VOLUME], ids=["2d", "3d"])
def test_interpolation_matches_scipy(image):
    points = np.random.default_rng(0).uniform(0, image.shape, (50, image.ndim))
    points = np.minimum(points, np.array(image.shape) - 1)
    expected = ndimage.map_coordinates(image, points.T, order=1)
    assert_allclose(jax.jit(interpolate)(image, points), expected, rtol=1e-4, atol=1e-6)


def test_mutual_information_matches_scikit_learn():
    rng = np.random.default_rng(0)
    # Classes this far apart share no bin, so the windows lose no information.
    fixed = rng.integers(4, size=500)
    moving = (3 - fixed + (rng.random(500) < 0.3)) % 4
    actual = jax.jit(compute_mutual_information)(
        fixed / 3, moving / 3, np.full(500, 1 / 500)
    )
    assert_allclose(-actual, mutual_info_score(fixed, moving), rtol=1e-5)


def test_rigid_matrix_matches_scipy():
    a, b, c = angles = np.array([0.3, -0.5, 0.8])
    expected = Rotation.from_euler("zyx", [a, -b, c]).as_matrix()
    assert_allclose(
        Rigid((9, 9, 9)).compute_matrix({"angles": angles}), expected, atol=1e-6
    )


def test_spline_and_its_bending_energy_match_scipy():
    spline = BSpline.create((41, 31), 10)
    spline, zeros = spline.refit_to_level(0, spline.identity())
    params = np.random.default_rng(0).normal(size=zeros.shape).astype("f4")
    controls = np.moveaxis(multiply_along_axes(spline.smoothers, params), 0, -1)
    knots = 10.0 * np.arange(-3, 8), 10.0 * np.arange(-3, 7)
    reference = splines.NdBSpline(knots, controls, 3)
    points = voxels((40, 30)) + 0.5

    actual = jax.jit(spline.__call__)(params, [points[:, 0, 0], points[0, :, 1]])
    assert_allclose(actual - points, reference(points), atol=1e-5)
    orders = [(2, 0), (1, 1), (1, 1), (0, 2)]
    energy = sum(np.sum(reference(points, nu=nu) ** 2) for nu in orders) / (40 * 30)
    value, grad = jax.jit(jax.value_and_grad(spline.compute_bending_energy))(params)
    assert_allclose(value, energy, rtol=0.05)
    assert_allclose(np.sum(grad * params), 2 * value, rtol=1e-4)


def test_a_finer_grid_keeps_the_deformation():
    spline = BSpline.create((60, 50), 5)
    coarse, zeros = spline.refit_to_level(2, spline.identity())
    params = np.random.default_rng(0).normal(size=zeros.shape).astype("f4")
    fine, refitted = coarse.refit_to_level(1, params)
    axes = [np.arange(60.0), np.arange(50.0)]
    before = multiply_along_axes(coarse.compute_bases(axes), params)
    after = multiply_along_axes(fine.compute_bases(axes), refitted)
    assert np.abs(after - before).mean() < 0.02 * np.abs(before).mean()


@pytest.mark.parametrize(
    ("image", "transform", "metric", "max_error"),
    [
        (PHOTOGRAPH, "affine", "mutual_information", 0.05),
        (VOLUME, "rigid", "mean_squares", 0.03),
        (VOLUME, "bspline", "mean_squares", 0.3),
    ],
    ids=["affine-2d", "rigid-3d", "bspline-3d"],
)
@pytest.mark.slow
def test_recovers_a_known_warp(image, transform, metric, max_error):
    truth = random_warp(image.shape, transform, bumps=3)
    fixed = resample(image, truth)
    if metric == "mutual_information":
        fixed = np.abs(fixed - 100)
    result = register(fixed, image, transform, metric, levels=3, steps=48)
    assert mean_error(voxels(image.shape), truth) > 1.5
    assert mean_error(result.positions(), truth) < max_error
    assert [len(gains) for gains in result.gains] == [48, 48, 144]


@pytest.mark.parametrize("transform", ["rigid", "bspline"])
@pytest.mark.slow
def test_recovers_from_a_large_shift(transform):
    image = skimage.data.coins()
    result = register(image[20:200, 70:250], image[20:200, 10:190], transform)
    truth = voxels((180, 180)) + np.array([0, 60])
    assert mean_error(result.positions(), truth) < 0.5


@pytest.mark.slow
def test_failed_alignment_warns():
    image = skimage.data.camera()[::2, ::2][20:200, 20:200]
    with pytest.warns(RuntimeWarning, match="alignment probably failed"):
        register(image[::-1, ::-1], image, "rigid")


@pytest.mark.parametrize("image", [PHOTOGRAPH, VOLUME], ids=["2d", "3d"])
def test_translation_search_and_score_ignore_contrast(image):
    shift = np.array([8, -12, 4][: image.ndim])
    fixed = -ndimage.shift(image, -shift, mode="mirror")
    actual, score = search_translation(fixed, image)
    assert_allclose(actual, shift, atol=1)
    assert score > 0.8
    points = np.stack(np.meshgrid(*get_coarse_axes(image.shape), indexing="ij"), -1)
    assert score_alignment(fixed, image, points) < 0.2


@pytest.mark.parametrize(
    ("fixed", "options", "message"),
    [
        (PHOTOGRAPH, {"transform": "euler"}, "rigid"),
        (PHOTOGRAPH, {"metric": "mse"}, "mean_squares"),
        (np.dstack([PHOTOGRAPH] * 3), {}, "grey"),
        (0 * PHOTOGRAPH, {}, "constant"),
        (np.nan * PHOTOGRAPH, {}, "finite"),
    ],
)
def test_invalid_input_is_named(fixed, options, message):
    with pytest.raises(ValueError, match=message):
        register(fixed, PHOTOGRAPH, **options)
