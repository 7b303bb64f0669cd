"""Timing, statistics and Markdown reports, shared by every suite."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

# In a suite's report, this separates the summary from the per-problem rows.
DETAILS_HEADING = "\n## Details\n\n"
TIE_RATIO = 1.05  # Ratios closer to 1 than this are neither a win nor a loss.
RATIO_HEADER = ("Geometric mean", "Median", "Wins", "Ties", "Losses")


def time_call(function: Callable[[], object]) -> float:
    """Returns the wall time of one call in seconds, including asynchronous work."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_interleaved(
    methods: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, float]:
    """Returns each method's median seconds per call, after an optional warm-up round.

    Interleaving spreads machine noise over the methods. The order is shuffled so that
    no method always follows the same one, whose threads may still be spinning.
    """
    rng = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(rounds + warm_up):
        for name, function in rng.sample(list(methods.items()), len(methods)):
            times[name].append(time_call(function))
    return {name: statistics.median(runs[warm_up:]) for name, runs in times.items()}


def compute_geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(float(value) for value in values)


def summarize_ratios(ratios: Sequence[float]) -> list[float | int]:
    """Returns the columns of `RATIO_HEADER`, for ratios above 1 where we win."""
    wins = sum(bool(ratio > TIE_RATIO) for ratio in ratios)
    losses = sum(bool(ratio < 1 / TIE_RATIO) for ratio in ratios)
    averages = compute_geometric_mean(ratios), float(statistics.median(ratios))
    return [*averages, wins, len(ratios) - wins - losses, losses]


def format_cell(value: object) -> str:
    """Formats floats to three significant digits, and thousands with separators."""
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(format_cell, line))} |\n" for line in lines)


def format_report(summary: Sequence[str], details: Sequence[str]) -> str:
    """Joins Markdown blocks into a suite's report."""
    return "\n".join(summary) + DETAILS_HEADING + "\n".join(details)
