"""Regressions, likelihoods and small networks, mostly on real, unscaled data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sklearn.datasets
import statsmodels.datasets
from jax.scipy.special import gammaln, log_ndtr
from jax.scipy.stats import norm

from benchmarks.problems.fit_families.family import Family, Sample

ROW_COUNT = 300  # Larger data sets are subsampled, which varies them between seeds.
HIDDEN_SIZE = 6
WEIGHT_DECAY = 1e-2  # Gives a network isolated minima at finite weights.
NETWORK_SLACK = 0.5  # Good local minima of a network differ by this relative loss.
NETWORK_LEAVES = ("hidden_weights", "hidden_bias", "weights", "intercept")


@functools.cache
def load_columns(name, target, features=None):
    """Returns the feature matrix and targets of a statsmodels data set."""
    frame = getattr(statsmodels.datasets, name).load_pandas().data
    columns = features.split() if features else frame.columns.drop(target)
    return frame[columns].to_numpy(float), frame[target].to_numpy(float)


@functools.cache
def load_sklearn(name, feature_count):
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True, **options)
    return x[:, :feature_count], y.astype(float)


def make_sampler(load, *arguments, intercept=lambda y: 0.0, **extra_params):
    """Returns `draw_sample` for a linear predictor with `extra_params` beside it."""

    def draw_sample(rng):
        x, y = load(*arguments)
        rows = rng.permutation(len(y))[:ROW_COUNT]
        initial = {"weights": np.zeros(x.shape[1]), "intercept": intercept(y)}
        return Sample((x[rows], y[rows]), initial | extra_params)

    return draw_sample


def compute_log_mean(y):
    return np.log(y.mean())


def predict_linear(p, x):
    return x @ p["weights"] + p["intercept"]


def compute_linear_residuals(p, x, y):
    return predict_linear(p, x) - y


def load_co2_trend():
    """Returns a parabola in calendar years and an annual cycle, with CO2 in ppm."""
    series = statsmodels.datasets.co2.load_pandas().data["co2"].dropna()
    year = (series.index.year + series.index.dayofyear / 365.25).to_numpy()
    phase = 2 * np.pi * year
    return np.c_[year, year**2, np.sin(phase), np.cos(phase)], series.to_numpy()


def compute_logistic_loss(p, x, y):
    return optax.sigmoid_binary_cross_entropy(predict_linear(p, x), y).sum()


def compute_probit_loss(p, x, y):
    return -log_ndtr(jnp.where(y > 0, 1, -1) * predict_linear(p, x)).sum()


def compute_poisson_loss(p, x, y):
    log_mean = predict_linear(p, x)
    return jnp.sum(jnp.exp(log_mean) - y * log_mean + gammaln(y + 1))


def compute_gamma_loss(p, x, y, shape=100):
    log_mean = predict_linear(p, x)
    return shape * jnp.sum(y * jnp.exp(-log_mean) + log_mean)


def compute_normal_loss(p, x, y):
    return -norm.logpdf(y, predict_linear(p, x), p["sigma"]).sum()


def compute_weibull_loss(p, x, y):
    z = p["shape"] * (jnp.log(y) - predict_linear(p, x))
    return jnp.sum(jnp.exp(z) - z - jnp.log(p["shape"] / y))


def compute_negative_binomial_loss(p, x, y):
    mean, size = p["rate"] * x[:, 0] ** p["exponent"], 1 / p["dispersion"]
    log_coefficient = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    log_power = y * jnp.log(mean / (mean + size)) - size * jnp.log1p(mean / size)
    return -jnp.sum(log_coefficient + log_power)


def draw_cancer_counts(rng):
    x, y = load_columns("cancer", "cancer")
    rows = rng.integers(len(y), size=ROW_COUNT)
    initial = {"rate": 3e-3, "exponent": 1.0, "dispersion": 0.05}
    return Sample((x[rows], y[rows]), initial, {"exponent": rng.uniform(0.8, 1.2)})


def compute_quantile_loss(p, x, y, quantile):
    error = y - predict_linear(p, x)
    return jnp.maximum(quantile * error, (quantile - 1) * error).sum()


def draw_party_identification(rng):
    x, y = load_columns("anes96", "PID", "popul selfLR age educ income")
    rows, class_count = rng.permutation(len(y))[: 2 * ROW_COUNT], 7
    weights = np.zeros((x.shape[1], class_count - 1))
    labels = np.eye(class_count)[y[rows].astype(int)]
    return Sample((x[rows], labels), {"weights": weights, "intercept": weights[0]})


def compute_multinomial_loss(p, x, labels):
    logits = jnp.pad(x @ p["weights"] + p["intercept"][None], ((0, 0), (1, 0)))
    return optax.softmax_cross_entropy(logits, labels).sum()


def draw_petal_lengths(rng):
    lengths = load_sklearn("iris", 3)[0][:, 2]
    initial = {"fraction": 0.33, "means": np.r_[1.5, 4.9], "sigmas": np.r_[0.2, 0.8]}
    guess = {"fraction": 0.5, "means": np.r_[2.0, 5.0] + 0.4 * rng.normal(size=2)}
    return Sample((rng.choice(lengths, len(lengths)),), initial, guess)


def compute_mixture_loss(p, x):
    log_densities = norm.logpdf(x[:, None], p["means"][None], p["sigmas"][None])
    log_weights = jnp.log(jnp.stack([p["fraction"], 1 - p["fraction"]]))
    return -jax.nn.logsumexp(log_densities + log_weights[None], axis=1).sum()


def draw_inflation_changes(rng):
    changes = np.diff(load_columns("macrodata", "infl", "year")[1][1:])
    window = changes[rng.integers(20) :][:180]
    return Sample((window,), {"mean": 0.0, "omega": 1.0, "alpha": 0.3, "beta": 0.5})


def compute_garch_loss(p, y):
    def advance(variance, error):
        return p["omega"] + p["alpha"] * error**2 + p["beta"] * variance, variance

    errors = y - p["mean"]
    variances = jax.lax.scan(advance, jnp.var(y), errors)[1]
    return jnp.sum(jnp.log(variances) + errors**2 / variances) / 2


def draw_network(rng, x, y):
    def draw_params():
        input_size = x.shape[1]
        hidden = rng.normal(size=(input_size, HIDDEN_SIZE)) / np.sqrt(input_size)
        weights = rng.normal(size=HIDDEN_SIZE) / np.sqrt(HIDDEN_SIZE)
        values = hidden, np.zeros(HIDDEN_SIZE), weights, 0.0
        return dict(zip(NETWORK_LEAVES, values, strict=True))

    return Sample((x, y), draw_params(), draw_params())


def draw_sine_network(rng):
    x = np.linspace(-1, 1, 50)
    return draw_network(rng, x[:, None], np.sin(3 * x) + 0.1 * rng.normal(size=50))


def draw_crime_network(rng):
    x, y = load_columns("statecrime", "violent", "hs_grad poverty single urban")
    return draw_network(rng, (x - x.mean(0)) / x.std(0), y / y.std())


def compute_network_residuals(p, x, y, activation):
    hidden = activation(x @ p["hidden_weights"] + p["hidden_bias"][None])
    penalties = [WEIGHT_DECAY**0.5 * jnp.ravel(leaf) for leaf in p.values()]
    return jnp.concatenate([predict_linear(p, hidden) - y, *penalties])


FAMILIES = [
    Family(
        "linear_longley",
        make_sampler(load_columns, "longley", "TOTEMP"),
        compute_linear_residuals,
        convex=True,
    ),
    Family(
        "trend_co2", make_sampler(load_co2_trend), compute_linear_residuals, convex=True
    ),
    Family(
        "nonnegative_diabetes",
        make_sampler(load_sklearn, "diabetes", 10),
        compute_linear_residuals,
        convex=True,
        lower={"weights": 0.0},
    ),
    Family(
        "normal_copper",
        make_sampler(
            load_columns, "copper", "WORLDCONSUMPTION", intercept=np.mean, sigma=1e3
        ),
        loss=compute_normal_loss,
        linear=("weights", "intercept"),
        lower={"sigma": 1.0},
    ),
    Family(
        "logistic_breast_cancer",
        make_sampler(load_sklearn, "breast_cancer", 10),
        loss=compute_logistic_loss,
        convex=True,
    ),
    Family(
        "poisson_randhie",
        make_sampler(
            load_columns, "randhie", "mdvis", "lncoins idp lpi fmde physlm disea hlthg"
        ),
        loss=compute_poisson_loss,
        convex=True,
    ),
    Family(
        "multinomial_anes",
        draw_party_identification,
        loss=compute_multinomial_loss,
        convex=True,
    ),
    Family(
        "weibull_strikes",
        make_sampler(
            load_columns, "strikes", "duration", intercept=compute_log_mean, shape=1.0
        ),
        loss=compute_weibull_loss,
        linear=("weights", "intercept"),
    ),
    Family(
        "quantile_engel",
        make_sampler(load_columns, "engel", "foodexp"),
        loss=functools.partial(compute_quantile_loss, quantile=0.75),
        convex=True,
        quantile=0.75,
    ),
    Family(
        "mixture_iris",
        draw_petal_lengths,
        loss=compute_mixture_loss,
        lower={"fraction": 0.01, "sigmas": 0.1},
        upper={"fraction": 0.99},
    ),
    Family(
        "network_sine",
        draw_sine_network,
        functools.partial(compute_network_residuals, activation=jnp.tanh),
        linear=NETWORK_LEAVES,
        loss_slack=NETWORK_SLACK,
    ),
    Family(
        "probit_fair",
        make_sampler(load_columns, "fair", "affairs"),
        loss=compute_probit_loss,
        convex=True,
        held_out=True,
    ),
    Family(
        "gamma_scotland",
        make_sampler(load_columns, "scotland", "YES", intercept=compute_log_mean),
        loss=compute_gamma_loss,
        convex=True,
        held_out=True,
    ),
    Family(
        "negative_binomial_counties",
        draw_cancer_counts,
        loss=compute_negative_binomial_loss,
        lower={"rate": 1e-6, "dispersion": 1e-3},
        held_out=True,
    ),
    Family(
        "median_stackloss",
        make_sampler(load_columns, "stackloss", "STACKLOSS"),
        loss=functools.partial(compute_quantile_loss, quantile=0.5),
        convex=True,
        quantile=0.5,
        held_out=True,
    ),
    Family(
        "garch_inflation",
        draw_inflation_changes,
        loss=compute_garch_loss,
        linear=("mean",),
        lower={"omega": 1e-3, "alpha": 0.0, "beta": 0.0},
        upper={"alpha": 1.0, "beta": 1.0},
        held_out=True,
    ),
    Family(
        "network_crime",
        draw_crime_network,
        functools.partial(compute_network_residuals, activation=jax.nn.softplus),
        linear=NETWORK_LEAVES,
        loss_slack=NETWORK_SLACK,
        held_out=True,
    ),
]
