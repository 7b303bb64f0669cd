"""Loss against cost, the speed-up that two such curves imply, and rate sweeps."""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks.harness import RATIO_HEADER, format_table, summarize_ratios

BUDGET = 2000  # Gradient evaluations per run.
LOSS_SLACK = 1e-6  # Relative. It keeps rounding error in the loss from deciding.
RATES_PER_DECADE = 2
INITIAL_RATE_INDEX = -4  # A sweep starts at 0.01.


def compute_running_minimum(losses) -> np.ndarray:
    losses = np.nan_to_num(np.asarray(losses, float), nan=np.inf, posinf=np.inf)
    return np.minimum.accumulate(losses)


def find_common_loss(*curves) -> float:
    """Returns the lowest loss that all curves reach."""
    loss = max(compute_running_minimum(curve)[-1] for curve in curves)
    return loss + LOSS_SLACK * abs(loss)


def find_first_index(losses, target: float) -> int:
    """Returns the first index with a loss of at most `target`, or the length."""
    return int(np.sum(compute_running_minimum(losses) > target))


def sweep_rates(
    compute_losses: Callable[[float], np.ndarray],
    initial_index: int = INITIAL_RATE_INDEX,
    margin: int = 2,
) -> tuple[int, np.ndarray]:
    """Returns the index and the curve of the best learning rate.

    The best rate ends lowest; among rates that tie, it gets there first. The grid grows
    until the best has `margin` rates on each side, so the optimum is interior.
    """
    curves, best = {}, initial_index
    while missing := set(range(best - margin, best + margin + 1)) - set(curves):
        curves |= {index: compute_losses(get_rate(index)) for index in sorted(missing)}
        target = min(map(find_common_loss, curves.values()))
        best = min(curves, key=lambda index: find_first_index(curves[index], target))
    return best, curves[best]


def get_rate(index: int) -> float:
    return 10 ** (index / RATES_PER_DECADE)


def format_summary(header, problems, results) -> str:
    """Summarizes each ratio of `results`, apart for held-out and tuning problems."""
    keys = dict.fromkeys(key for ratios in results for key in ratios)
    rows = []
    for key, held_out in itertools.product(keys, (True, False)):
        pairs = zip(problems, results, strict=True)
        group = [r[key] for p, r in pairs if p.held_out == held_out and key in r]
        if group:
            label = "held out" if held_out else "tuned on"
            rows.append([*key, label, *summarize_ratios(group)])
    return format_table([*header, "Problems", *RATIO_HEADER], rows)
