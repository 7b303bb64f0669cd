"""Laboratory curve fits on simulated data: decays, peaks, kinetics and joint fits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from jax.scipy.special import xlogy

from benchmarks.problems.fit_families.family import Family, Sample

TRUTH_SPREAD = 0.2  # The log-normal spread of the true parameters between seeds.
GAS_CONSTANT = 8.314  # In J / (mol K).
DECAY_COUNT = 150  # With two parameters each, and one shared.
LIGAND_COUNT = 70  # With three parameters each, and one shared.


def vary_params(rng, **typical):
    return {
        name: value * rng.lognormal(0, TRUTH_SPREAD, np.shape(value))
        for name, value in typical.items()
    }


def evaluate_model(model, truth, x):
    with jax.enable_x64():
        return np.asarray(jax.jit(model)(truth, x))


def make_curve_family(name, model, x, noise, typical, draw_positions=None, **options):
    """Returns the weighted least-squares fit of `model(params, x)`.

    Args:
        name: The family's name.
        model: The curve.
        x: The independent variable.
        noise: Maps the true curve to the standard deviation of its measurements.
        typical: Parameters that vary between seeds by a random factor.
        draw_positions: Draws the true and guessed values of parameters such as a peak's
            position, whose uncertainty is unrelated to their magnitude.
        **options: Further fields of the `Family`.
    """

    def draw_sample(rng):
        positions, guess = draw_positions(rng) if draw_positions else ({}, None)
        truth = vary_params(rng, **typical) | positions
        curve = evaluate_model(model, truth, x)
        sigma = np.broadcast_to(noise(curve), curve.shape)
        return Sample((x, rng.normal(curve, sigma), sigma), truth, guess)

    def compute_residuals(p, x, y, sigma):
        return jnp.ravel((model(p, x) - y) / sigma)

    return Family(name, draw_sample, compute_residuals, **options)


def make_position_sampler(name, typical, guess_error):
    def draw_positions(rng):
        truth = rng.normal(typical, guess_error / 2)
        return {name: truth}, {name: rng.normal(truth, guess_error)}

    return draw_positions


def predict_decay(p, time):
    return p["height"] * jnp.exp(-p["rate"] * time) + p["background"]


def predict_biexponential(p, time):
    decays = jnp.exp(-time[:, None] / p["lifetimes"][None])
    return decays @ p["heights"] + p["background"]


def predict_joint_decays(p, time):
    decays = jnp.exp(-p["rates"][:, None] * time[None])
    return p["heights"][:, None] * decays + p["background"]


def predict_peaks(p, wavenumber):
    squares = ((wavenumber[:, None] - p["centers"][None]) / p["widths"][None]) ** 2
    return (0.3 / (1 + squares) + 0.7 * 0.5**squares) @ p["heights"] + p["background"]


def predict_oscillation(p, time):
    phase = 2 * jnp.pi * p["frequency"] * time + p["phase"]
    return p["height"] * jnp.exp(-time / p["lifetime"]) * jnp.cos(phase) + p["offset"]


def draw_oscillation_positions(rng):
    truth = {"frequency": rng.normal(5e3, 200), "phase": rng.normal(0, 0.5)}
    return truth, {"frequency": rng.normal(truth["frequency"], 100), "phase": 0.0}


def predict_inhibited_rate(p, concentrations):
    substrate, inhibitor = concentrations
    apparent_km = p["km"] * (1 + inhibitor / p["ki"])
    return p["vmax"] * substrate / (apparent_km + substrate)


def predict_arrhenius(p, temperature):
    return p["prefactor"] * jnp.exp(-p["energy"] / (GAS_CONSTANT * temperature))


def predict_reactions(p, time):
    """Integrates 2A -> B -> C adaptively. `odeint` has no forward-mode derivative."""

    def compute_rates(state, _, rates):
        first, second = rates[0] * state[0] ** 2, rates[1] * state[1]
        return jnp.stack([-2 * first, first - second])

    start = jnp.stack([p["concentration"], jnp.zeros_like(p["concentration"])])
    return odeint(
        compute_rates, start, time, p["rates"], rtol=1e-7, atol=1e-7, mxstep=100
    )


def predict_epidemic(p, days, population=763):
    """Integrates the SIR model by the midpoint rule, and returns the infected."""

    def compute_rates(state):
        infections = p["contact_rate"] * state[0] * state[1] / population
        return jnp.stack([-infections, infections - p["recovery_rate"] * state[1]])

    def advance(state, step):
        state += step * compute_rates(state + step / 2 * compute_rates(state))
        return state, state[1]

    start = jnp.stack([population - p["infected"], p["infected"]])
    return jax.lax.scan(advance, start, jnp.diff(days))[1]


def predict_dose_response(p, dose):
    response = jax.nn.sigmoid(p["slope"] * jnp.log(dose / p["ec50"]))
    return p["bottom"] + (p["top"] - p["bottom"]) * response


def predict_joint_binding(p, ligand):
    bound = ligand[None] / (p["kds"][:, None] + ligand[None])
    baseline = p["baselines"][:, None] + p["nonspecific"] * ligand[None]
    return p["capacities"][:, None] * bound + baseline


def compute_poisson_deviance(expected, counts):
    return jnp.sum(expected - counts + xlogy(counts, counts) - xlogy(counts, expected))


def draw_template_counts(rng):
    """Draws a histogram in which two of five signal templates are absent."""
    energy = np.linspace(0, 1, 40)[:, None]
    signals = np.exp(-(((energy - np.linspace(0.2, 0.8, 5)) / 0.12) ** 2))
    templates = np.c_[np.exp(-2 * energy), signals]
    truth = vary_params(rng, yields=np.r_[400.0, 60, 0, 25, 0, 90])
    counts = rng.poisson(templates @ truth["yields"]).astype(float)
    return Sample((templates, counts), truth, {"yields": np.full(6, 10.0)})


def compute_template_loss(p, templates, counts):
    return compute_poisson_deviance(templates @ p["yields"], counts)


def predict_spot(p, pixels):
    squares = jnp.sum(((pixels - p["center"][None]) / p["widths"][None]) ** 2, axis=1)
    return p["brightness"] * jnp.exp(-squares / 2) + p["background"]


def draw_spot_counts(rng):
    """Draws a camera's 13 x 13 pixels around one emitter, in nanometres."""
    corner = np.r_[20_000.0, 31_000.0]
    pixels = corner + 100 * np.indices((13, 13)).reshape(2, -1).T
    truth = vary_params(rng, brightness=200.0, background=10.0, widths=np.r_[140, 170])
    truth["center"] = rng.normal(corner + 600, 60)
    counts = rng.poisson(evaluate_model(predict_spot, truth, pixels)).astype(float)
    return Sample((pixels, counts), truth, {"center": corner + 600})


def compute_spot_loss(p, pixels, counts):
    return compute_poisson_deviance(predict_spot(p, pixels), counts)


FAMILIES = [
    make_curve_family(
        "decay",
        predict_decay,
        np.linspace(0, 2e4, 50),
        lambda _: 5.0,
        {"height": 500.0, "rate": 3e-4, "background": 20.0},
        linear=("height", "background"),
    ),
    make_curve_family(
        "biexponential",
        predict_biexponential,
        np.linspace(0, 25e-9, 100),
        np.sqrt,
        {"heights": np.r_[8e3, 2e3], "lifetimes": np.r_[8e-10, 5e-9], "background": 30},
        linear=("heights", "background"),
        lower={"heights": 0.0, "lifetimes": 1e-10},
    ),
    make_curve_family(
        "peaks",
        predict_peaks,
        np.linspace(1500, 1700, 200),
        np.sqrt,
        {"heights": np.r_[5e3, 2200, 900], "widths": np.r_[6, 8, 5], "background": 300},
        make_position_sampler("centers", np.r_[1575.0, 1600, 1640], 2.0),
        linear=("heights", "background"),
    ),
    make_curve_family(
        "oscillation",
        predict_oscillation,
        np.linspace(0, 1e-3, 100),
        lambda _: 1e-4,
        {"height": 3e-3, "lifetime": 5e-4, "offset": 1e-3},
        draw_oscillation_positions,
        linear=("height", "offset"),
    ),
    make_curve_family(
        "enzyme_inhibition",
        predict_inhibited_rate,
        np.stack(
            [np.tile(np.geomspace(2e-6, 5e-4, 8), 3), np.repeat([0, 1e-7, 4e-7], 8)]
        ),
        lambda _: 1e-9,
        {"vmax": 5e-8, "km": 3e-5, "ki": 1e-7},
        linear=("vmax",),
        lower={"vmax": 0.0, "km": 1e-7, "ki": 1e-9},
    ),
    make_curve_family(
        "arrhenius",
        predict_arrhenius,
        np.linspace(290, 350, 13),
        lambda rate: 0.05 * rate,
        {"prefactor": 1e11},
        make_position_sampler("energy", 7.5e4, 5e3),
        linear=("prefactor",),
    ),
    make_curve_family(
        "reactions_odeint",
        predict_reactions,
        np.linspace(0, 60, 8),
        lambda _: 0.01,
        {"concentration": 1.0, "rates": np.r_[0.06, 0.04]},
        lower={"concentration": 0.1, "rates": 0.0},
    ),
    make_curve_family(
        "joint_decays",
        predict_joint_decays,
        np.linspace(0, 2e4, 12),
        lambda _: 5.0,
        {
            "heights": np.full(DECAY_COUNT, 500.0),
            "rates": np.full(DECAY_COUNT, 2e-4),
            "background": 20.0,
        },
        linear=("heights", "background"),
    ),
    Family(
        "template_counts",
        draw_template_counts,
        loss=compute_template_loss,
        convex=True,
        lower={"yields": 0.0},
    ),
    make_curve_family(
        "dose_response",
        predict_dose_response,
        np.repeat(np.geomspace(1e-10, 1e-5, 11), 3),
        lambda _: 400.0,
        {"bottom": 1500.0, "top": 24_000.0, "ec50": 4e-8, "slope": 1.2},
        linear=("bottom", "top"),
        held_out=True,
    ),
    make_curve_family(
        "epidemic",
        predict_epidemic,
        np.linspace(0, 14, 43),
        lambda infected: 3 + np.sqrt(infected),
        {"contact_rate": 1.7, "recovery_rate": 0.45, "infected": 2.0},
        held_out=True,
    ),
    make_curve_family(
        "joint_binding",
        predict_joint_binding,
        np.geomspace(1e-9, 3e-6, 12),
        lambda _: 15.0,
        {
            "capacities": np.full(LIGAND_COUNT, 900.0),
            "kds": np.geomspace(1e-8, 2e-7, LIGAND_COUNT),
            "baselines": np.full(LIGAND_COUNT, 100.0),
            "nonspecific": 4e7,
        },
        linear=("capacities", "baselines", "nonspecific"),
        lower={"kds": 1e-9},
        held_out=True,
    ),
    Family(
        "spot_counts",
        draw_spot_counts,
        loss=compute_spot_loss,
        linear=("brightness", "background"),
        lower={"brightness": 0.0, "background": 0.1, "widths": 50.0},
        held_out=True,
    ),
]
