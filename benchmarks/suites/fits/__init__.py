"""The speed of `minimize` on small and on large bounded fits, and NIST's problems."""

import pathlib

import jax

from benchmarks.harness import compute_geometric_mean, format_report, format_table
from benchmarks.problems.bounded import BOUNDED_PROBLEMS
from benchmarks.problems.nist import MODELS
from benchmarks.problems.small_fits import SMALL_FITS
from benchmarks.suites.fits import bounded, loop_overhead, nist, small

QUICK_BATCH_SIZE = 50


def run(quick: bool, output_directory: pathlib.Path) -> str:
    limit = 1 if quick else None
    fits = SMALL_FITS[:limit]
    if quick:
        fits = [fit._replace(batch_size=QUICK_BATCH_SIZE) for fit in fits]
    rounds = 1 if quick else 3
    with jax.enable_x64():
        measurements = [
            small.measure_batches(fits, rounds),
            small.measure_first_calls(fits, rounds),
            small.measure_repeated_calls(fits, rounds),
            bounded.measure_problems(list(BOUNDED_PROBLEMS)[:limit], rounds),
        ]
        nist_table = nist.count_solutions(list(MODELS)[:limit])
    rows = [
        [work, compute_geometric_mean(ratios), min(ratios), max(ratios)]
        for speed_ups, _ in measurements
        for work, ratios in speed_ups.items()
    ]
    header = ["Peer's time over that of `minimize`", "Geometric mean", "Worst", "Best"]
    details = [table for _, table in measurements]
    return format_report(
        [format_table(header, rows), nist_table],
        [*details, loop_overhead.measure_overhead(limit)],
    )
