"""The registration example and plain `adaptive_sgd` against elastix.

All get the same images, metric, control grids, bending penalty and cores. None of them
resamples the result.
"""

import itertools
import pathlib
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt

from benchmarks.harness import (
    compute_geometric_mean,
    format_report,
    format_table,
    summarize_ratios,
    time_call,
    time_interleaved,
)
from benchmarks.peers.elastix import build_elastix
from benchmarks.peers.plain_registration import register_like
from benchmarks.problems.image_pairs import (
    BENDING_WEIGHT,
    TRANSFORMS,
    TUNING_IMAGES,
    Case,
    generate_cases,
)
from examples.registration import mean_error, register, voxels
from examples.registration.transforms import Affine, BSpline, Rigid

METHODS = "example", "plain"
ROUNDS = 3
SLOW_ROUNDS = 1  # For 3-D splines, which take elastix tens of seconds.


class Measurement(NamedTuple):
    """Errors in voxels and times in seconds, by method."""

    image: str
    ndim: int
    transform: str
    metric: str
    errors: dict[str, float]
    times: dict[str, float]
    first_call_times: dict[str, float]


def create_transform(case: Case):
    if case.transform == "bspline":
        return BSpline.create(case.fixed.shape, case.spacing)
    return {"rigid": Rigid, "affine": Affine}[case.transform](case.fixed.shape)


def measure_case(case: Case, needs_compilation: bool, quick: bool) -> Measurement:
    images, results = (case.fixed, case.moving), {}

    def run_example():
        options = {"spacing": case.spacing, "bending": BENDING_WEIGHT}
        results["example"] = register(*images, case.transform, case.metric, **options)

    def run_plain():
        arguments = create_transform(case), images, case.metric, BENDING_WEIGHT
        results["plain"] = register_like(results["example"], *arguments)

    run_elastix, get_elastix_positions = build_elastix(case)
    methods, first_call_times = {"example": run_example, "plain": run_plain}, {}
    if needs_compilation:
        jax.clear_caches()
        first_call_times = {name: time_call(call) for name, call in methods.items()}
    else:
        run_example()
    is_slow = quick or (case.fixed.ndim == 3 and case.transform == "bspline")
    methods["elastix"] = run_elastix
    times = time_interleaved(methods, SLOW_ROUNDS if is_slow else ROUNDS, warm_up=False)
    positions = {
        "initial": voxels(case.fixed.shape),
        "elastix": get_elastix_positions(),
        **{name: result.positions() for name, result in results.items()},
    }
    errors = {k: mean_error(x, case.truth, case.mask) for k, x in positions.items()}
    labels = case.name, case.fixed.ndim, case.transform, case.metric.replace("_", " ")
    return Measurement(*labels, errors, times, first_call_times)


def plot_measurements(measurements: list[Measurement], path: pathlib.Path) -> None:
    figure, panels = plt.subplots(
        1, 2, figsize=(10, 4), layout="constrained", sharex=True, sharey=True
    )
    styles = list(itertools.product(enumerate(TRANSFORMS), ((2, "o"), (3, "^"))))
    for axes, method in zip(panels, METHODS, strict=True):
        for (color, transform), (ndim, marker) in styles:
            group = [
                m for m in measurements if (m.transform, m.ndim) == (transform, ndim)
            ]
            axes.scatter(
                [m.times[method] / m.times["elastix"] for m in group],
                [m.errors[method] / m.errors["elastix"] for m in group],
                color=f"C{color}",
                marker=marker,
                label=f"{transform}, {ndim}-D",
            )
        axes.plot(1, 1, "k*", markersize=12, label="elastix")
        axes.axhline(1, color="k", linestyle=":")
        axes.set(title=method, xlabel="compiled time over elastix's", yscale="log")
    panels[0].set(ylabel="mean error over elastix's", xlim=0)
    panels[0].legend(loc="upper right", ncols=2, fontsize="small")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def format_summary(measurements: list[Measurement]) -> str:
    rows = []
    for method, is_tuning in itertools.product(METHODS, (False, True)):
        group = [m for m in measurements if (m.image in TUNING_IMAGES) == is_tuning]
        if group:
            errors = [m.errors["elastix"] / m.errors[method] for m in group]
            times = [m.times["elastix"] / m.times[method] for m in group]
            # Compilation depends on the shapes alone, so every case has a first call.
            first_times = [
                m.times["elastix"] / m.first_call_times[method] for m in group
            ]
            label = "tuned on" if is_tuning else "held out"
            speed_ups = map(compute_geometric_mean, (times, first_times))
            rows.append([method, label, *summarize_ratios(errors), *speed_ups])
    header = [
        *("elastix over", "Images", "Error, geometric mean", "Median"),
        *("Wins", "Ties", "Losses", "Time, compiled", "Time, first call"),
    ]
    return format_table(header, rows)


def format_details(measurements: list[Measurement]) -> str:
    error_names, time_names = ("initial", "elastix", *METHODS), ("elastix", *METHODS)
    header = [
        *("Image", "Transform", "Metric"),
        *(f"Error, {name}" for name in error_names),
        *(f"Seconds, {name}" for name in time_names),
        *(f"First call, {name}" for name in METHODS),
    ]
    rows = [
        [
            f"{m.image}, {m.ndim}-D" + " (held out)" * (m.image not in TUNING_IMAGES),
            *(m.transform, m.metric),
            *(m.errors[name] for name in error_names),
            *(m.times[name] for name in time_names),
            *(m.first_call_times[name] for name in METHODS),
        ]
        for m in measurements
    ]
    return (
        "Errors are mean distances in voxels. Cases with the same shape, transform and "
        "metric share one measurement of the first call.\n\n"
        + format_table(header, rows)
    )


def run(quick: bool, output_directory: pathlib.Path) -> str:
    measurements, first_call_times = [], {}
    for case in itertools.islice(generate_cases(), 1 if quick else None):
        program = case.transform, case.metric, case.fixed.shape
        measurement = measure_case(case, program not in first_call_times, quick)
        times = first_call_times.setdefault(program, measurement.first_call_times)
        measurements.append(measurement._replace(first_call_times=times))
    plot_measurements(measurements, output_directory / "registration.png")
    return format_report([format_summary(measurements)], [format_details(measurements)])
