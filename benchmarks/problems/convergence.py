"""The problems of the convergence benchmarks. All load offline.

`loss(params)` is exact. Where `noisy` is set, `loss(params, key)` is an unbiased
sample of it. A problem is `held_out` only if no default of this package was chosen on
it or on its data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage
import statsmodels.datasets

from benchmarks.cache import hash_sources
from benchmarks.problems import datasets, models, nist
from benchmarks.problems.datasets import draw_normal, load_dataset, load_image
from benchmarks.problems.models import (
    apply_layers,
    blur_image,
    build_classifier,
    build_mean_loss,
    build_registration,
    build_regression,
    compute_roughness,
    init_layers,
)
from examples.registration.transforms import Affine, BSpline

SOURCE_HASH = hash_sources(__file__, datasets.__file__, models.__file__)


class Problem(NamedTuple):
    name: str
    build: Callable[[], tuple]  # Returns the loss and the starting parameters.
    noisy: bool
    held_out: bool
    use_x64: bool

    @property
    def label(self):
        return self.name + " (held out)" * self.held_out


PROBLEMS: list[Problem] = []


def register_problem(name, *, noisy=False, held_out=False, use_x64=False):
    def register(build):
        def build_with_arrays():
            loss, params = build()
            return loss, jax.tree.map(lambda x: jnp.asarray(x, float), params)

        PROBLEMS.append(Problem(name, build_with_arrays, noisy, held_out, use_x64))
        return build

    return register


@register_problem("softmax, digits", noisy=True)
def build_softmax_digits():
    return build_classifier(*load_dataset("digits"), init_layers(64, 10, scale=0), 1e-4)


@register_problem("tanh network, digits", noisy=True)
def build_tanh_network_digits():
    return build_classifier(*load_dataset("digits"), init_layers(64, 32, 10), 1e-4)


@register_problem("autoencoder, digits", noisy=True)
def build_autoencoder_digits():
    x = load_dataset("digits")[0][:600]
    return build_regression(x, x, init_layers(64, 32, 8, 32, 64), optax.l2_loss)


@register_problem("wide ReLU network, digits")
def build_wide_relu_network_digits():
    x, y = load_dataset("digits")
    return build_classifier(
        x[:200], y[:200], init_layers(64, 256, 256, 10), 1e-3, jax.nn.relu
    )


@register_problem("ReLU network, diabetes", noisy=True)
def build_relu_network_diabetes():
    x, y = load_dataset("diabetes")
    params = init_layers(10, 16, 1)
    return build_regression(x, y / y.std(), params, optax.l2_loss, 1e-3, jax.nn.relu)


@register_problem("logistic, unscaled cancer", noisy=True)
def build_logistic_unscaled_cancer():
    x, y = load_dataset("breast_cancer", standardize=False)
    params = init_layers(30, 1, scale=0)
    return build_regression(x, y, params, optax.sigmoid_binary_cross_entropy, 1e-3)


@register_problem("linear, unscaled diabetes", noisy=True)
def build_linear_unscaled_diabetes():
    x, y = load_dataset("diabetes", standardize=False)
    return build_regression(x, y, init_layers(10, 1, scale=0), optax.l2_loss)


@register_problem("linear, diabetes", noisy=True)
def build_linear_diabetes():
    x, y = load_dataset("diabetes")
    return build_regression(x, y / y.std(), init_layers(10, 1, scale=0), optax.l2_loss)


@register_problem("least absolute deviations, diabetes")
def build_least_absolute_deviations_diabetes():
    return build_regression(
        *load_dataset("diabetes"), init_layers(10, 1, scale=0), lambda a, b: abs(a - b)
    )


@register_problem("variational logistic, cancer", noisy=True)
def build_variational_logistic_cancer():
    (x, y), draws = load_dataset("breast_cancer"), draw_normal(64, 30)

    def compute_loss(p, key=None):
        noise = draws if key is None else draws[jax.random.randint(key, (1,), 0, 64)]
        w = p["mean"][None] + jnp.exp(p["log_sd"])[None] * noise
        negative_log_likelihood = jax.nn.softplus(w @ (x.T * (1 - 2 * y))).sum(1).mean()
        return negative_log_likelihood + jnp.sum(
            (p["mean"] ** 2 + jnp.exp(2 * p["log_sd"])) / 2 - p["log_sd"]
        )

    draws = jnp.asarray(draws)
    return compute_loss, {"mean": np.zeros(30), "log_sd": np.zeros(30)}


@register_problem("Gaussian process, diabetes", use_x64=True)
def build_gaussian_process_diabetes():
    x, y = (column[:100] for column in load_dataset("diabetes"))
    y, squared_distances = (y - y.mean()) / y.std(), (x[:, None] - x[None]) ** 2

    def compute_loss(p):
        kernel = jnp.exp(
            p["signal"] - squared_distances @ jnp.exp(-2 * p["lengths"]) / 2
        )
        cholesky = jnp.linalg.cholesky(kernel + jnp.exp(p["noise"]) * jnp.eye(len(y)))
        whitened = jax.scipy.linalg.solve_triangular(cholesky, y, lower=True)
        prior = jnp.sum(p["lengths"] ** 2) / 50
        return whitened @ whitened / 2 + jnp.log(jnp.diag(cholesky)).sum() + prior

    return compute_loss, {"lengths": np.zeros(10), "signal": 0.0, "noise": 0.0}


@register_problem("affine registration, camera", noisy=True)
def build_affine_registration_camera():
    offset = {
        "matrix": np.array([[0.04, 0.05], [-0.06, -0.03]]),
        "shift": np.r_[1.5, -1],
    }
    return build_registration(Affine((64, 64)), offset, 0.0)


@register_problem("B-spline registration, camera", noisy=True)
def build_b_spline_registration_camera():
    transform = BSpline.create((64, 64), 6)
    return build_registration(
        transform, 1.5 * draw_normal(*transform.identity().shape), 1e-7
    )


@register_problem("Rosenbrock", use_x64=True)
def build_rosenbrock():
    return lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, np.r_[-1.2, 1.0]


@register_problem("rational fit, NIST Thurber", use_x64=True)
def build_rational_fit_nist_thurber():
    return nist.build_loss("Thurber"), nist.get_starts("Thurber")[0]


@register_problem("matrix completion, camera")
def build_matrix_completion_camera():
    image, observed = load_image("camera", 4), draw_normal(128, 128) > 0.3

    def compute_loss(p):
        error = jnp.sum(observed * (p[0] @ p[1] - image) ** 2)
        return error + 0.1 * optax.tree.norm(p, squared=True)

    return compute_loss, [0.1 * draw_normal(128, 10), 0.1 * draw_normal(10, 128)]


@register_problem("inpainting, coins")
def build_inpainting_coins():
    image = load_image("coins", 3)
    observed = draw_normal(*image.shape) > 1

    def compute_loss(u):
        edges = jnp.diff(u, axis=0)[:, 1:] ** 2 + jnp.diff(u, axis=1)[1:] ** 2
        return (
            jnp.sum(observed * (u - image) ** 2) + 0.02 * jnp.sqrt(edges + 1e-3).sum()
        )

    return compute_loss, np.zeros_like(image)


@register_problem("Gaussian mixture, wine", noisy=True, held_out=True)
def build_gaussian_mixture_wine():
    x, _ = load_dataset("wine")

    def compute_row_losses(p, x):
        z = (x[:, None] - p["means"][None]) * jnp.exp(-p["log_sds"])[None]
        weights = jax.nn.log_softmax(p["logits"]) - p["log_sds"].sum(1)
        return -jax.nn.logsumexp(weights[None] - (z**2).sum(2) / 2, axis=1)

    start = {
        "means": x[[0, 80, 160]],
        "log_sds": np.zeros((3, 13)),
        "logits": np.zeros(3),
    }
    return build_mean_loss([x], compute_row_losses), start


@register_problem("hinge loss, cancer", noisy=True)
def build_hinge_loss_cancer():
    x, y = load_dataset("breast_cancer")
    return build_regression(
        x, 2.0 * y - 1, init_layers(30, 1, scale=0), optax.hinge_loss, 1e-3
    )


@register_problem("Poisson, unscaled diabetes", use_x64=True)
def build_poisson_unscaled_diabetes():
    x, y = load_dataset("diabetes", standardize=False)
    params = init_layers(10, 1, scale=0)
    return build_regression(
        x, y, params, lambda z, y: jnp.exp(z) - y * z + y * jnp.log(y) - y
    )


@register_problem("softmax, unscaled wine", noisy=True, held_out=True)
def build_softmax_unscaled_wine():
    return build_classifier(
        *load_dataset("wine", standardize=False), init_layers(13, 3, scale=0), 1e-3
    )


@register_problem("multidimensional scaling, digits")
def build_multidimensional_scaling_digits():
    x = load_dataset("digits")[0][:200]
    distances = np.linalg.norm(x[:, None] - x[None], axis=2)

    def compute_loss(z):
        squares = sum((z[:, None, k] - z[None, :, k]) ** 2 for k in range(2))
        return jnp.mean((jnp.sqrt(squares + 1e-6) - distances) ** 2)

    return compute_loss, draw_normal(200, 2)


@register_problem("sine network, moon", noisy=True, held_out=True)
def build_sine_network_moon():
    image = load_image("moon", 16)
    x = np.stack(np.meshgrid(*[np.linspace(-8, 8, 32)] * 2), -1).reshape(-1, 2)
    y = (image.ravel() - image.mean()) / image.std()
    return build_regression(
        x, y, init_layers(2, 32, 32, 1), optax.l2_loss, activation=jnp.sin
    )


@register_problem("GELU network, faces", noisy=True, held_out=True)
def build_gelu_network_faces():
    x, y = skimage.data.lfw_subset().reshape(200, -1), np.arange(200) // 100
    return build_classifier(x, y, init_layers(625, 32, 2), 1e-2, jax.nn.gelu)


@register_problem("peak fit, NIST Gauss3", use_x64=True)
def build_peak_fit_nist_gauss3():
    return nist.build_loss("Gauss3"), nist.get_starts("Gauss3")[0]


@register_problem("predator-prey equations", held_out=True, use_x64=True)
def build_predator_prey_equations():
    def simulate_populations(p):
        def advance(z, _):
            rates = jnp.stack([p[0] - p[1] * z[1], p[2] * z[0] - p[3]])
            return z * jnp.exp(0.1 * rates), jnp.log(z)

        return jax.lax.scan(advance, p[4:], length=120)[1]

    observed = simulate_populations(
        jnp.array([0.55, 0.028, 0.024, 0.8, 33, 6])
    ) + 0.1 * draw_normal(120, 2)
    start = np.r_[0.7, 0.04, 0.03, 0.7, 30, 4]
    return lambda p: jnp.mean((simulate_populations(p) - observed) ** 2), start


@register_problem("deblurring, camera")
def build_deblurring_camera():
    image = load_image("camera", 1)[50:366, 100:416]
    observed = blur_image(image) + 0.01 * draw_normal(312, 312)

    def compute_loss(u):
        return jnp.sum((blur_image(u) - observed) ** 2) + 0.003 * compute_roughness(u)

    return compute_loss, np.zeros_like(image)


@register_problem("Huber, unscaled schools", noisy=True, held_out=True)
def build_huber_unscaled_schools():
    frame = statsmodels.datasets.star98.load_pandas().data
    x, above, below = np.split(np.roll(frame.to_numpy()[:, :14], -2, 1), [12, 13], 1)
    percentage = 100 * above / (above + below)
    return build_regression(
        x, percentage, init_layers(12, 1, scale=0), optax.huber_loss
    )


@register_problem("ReLU network, sunspots", noisy=True, held_out=True)
def build_relu_network_sunspots():
    activity = statsmodels.datasets.sunspots.load_pandas().data["SUNACTIVITY"]
    windows = np.lib.stride_tricks.sliding_window_view(activity / activity.std(), 13)
    x, y, params = windows[:, :-1], windows[:, -1], init_layers(12, 24, 1)
    return build_regression(x, y, params, optax.l2_loss, 1e-3, jax.nn.relu)


@register_problem(
    "physics-informed network, Poisson equation", held_out=True, use_x64=True
)
def build_physics_informed_network_poisson_equation():
    points = np.random.default_rng(0).random((128, 2))
    source = 5 * np.pi**2 * np.sin(np.pi * points * [1, 2]).prod(axis=1)

    def compute_solution(params, point):
        # The first factor makes the solution zero on the boundary of the unit square.
        return (
            jnp.prod(4 * point * (1 - point))
            * apply_layers(params, 2 * point[None] - 1)[0, 0]
        )

    def compute_laplacian(params, point):
        return jnp.trace(jax.jacfwd(jax.jacfwd(compute_solution, 1), 1)(params, point))

    def compute_loss(params):
        laplacians = jax.vmap(compute_laplacian, (None, 0))(params, points)
        return jnp.mean((laplacians + source) ** 2)

    return compute_loss, init_layers(2, 16, 16, 1)
