"""How often `minimize` solves an ordinary fit, and how often it falsely says so.

To run only `minimize` and print each failure:

    python -m benchmarks.suites.reliability                 # The tuning families.
    python -m benchmarks.suites.reliability peaks decay --bits 32 --seeds 3 8
    python -m benchmarks.suites.reliability --held-out      # Never while tuning.

To rebuild one fit:

    from benchmarks.problems.fit_instances import build_fit

    fit = build_fit("peaks", 3)
    with jax.enable_x64(False):
        result = oa.minimize(**fit.get_minimize_arguments())
    # Compare with fit.reference_loss, fit.tolerances[32] and fit.optimum.

References and peers' results are cached in benchmarks/results/cache on first use.

`benchmarks.fit_scoring` defines "solved" and "falsely converged".
"""

import argparse
import collections
import itertools
import pathlib
import time
from collections.abc import Iterable

import jax
import numpy as np

import optax_adaptive as oa
from benchmarks import fit_scoring
from benchmarks.cache import hash_sources, load_or_compute
from benchmarks.fit_scoring import Outcome, score_solution
from benchmarks.harness import format_report, format_table
from benchmarks.peers import fitting
from benchmarks.peers.fitting import Solution
from benchmarks.problems.fit_families import FAMILIES
from benchmarks.problems.fit_instances import SEED_COUNT, SOURCE_HASH, Fit, load_fits
from benchmarks.problems.fit_objective import flatten_params

PRECISIONS = (64, 32)
MAX_MINUIT_SIZE = 100  # With hundreds of parameters, one fit can take it minutes.
COUNT_HEADER = "Solver", "Fits", "Solved", "Falsely converged", "Solved, unconverged"


def solve_with_minimize(fit: Fit, bits: int) -> Solution:
    with jax.enable_x64(bits == 64):
        result = oa.minimize(**fit.get_minimize_arguments())
    point, reason = flatten_params(result.params), str(result.stop_reason)
    return Solution(point, bool(result.converged), reason, int(result.steps))


def measure_family(name: str, seed_count: int) -> dict[str, list[Outcome]]:
    """Returns each applicable solver's outcomes on a family."""
    fits = load_fits(name, seed_count)
    outcomes = {
        f"minimize, float{bits}": [
            score_solution(fit, solve_with_minimize(fit, bits), bits) for fit in fits
        ]
        for bits in PRECISIONS
    }
    return outcomes | load_peer_outcomes(name, seed_count)


def load_peer_outcomes(name: str, seed_count: int) -> dict[str, list[Outcome]]:
    fits = load_fits(name, seed_count)

    def load_outcomes(peer):
        key = (
            f"{name}-{seed_count}-{peer}-{SOURCE_HASH}{hash_sources(fitting.__file__)}"
        )
        solutions = load_or_compute(
            f"solutions-{key}", lambda: [fitting.solve_with_peer(peer, f) for f in fits]
        )
        pairs = zip(fits, solutions, strict=True)
        return load_or_compute(
            f"outcomes-{key}-{hash_sources(fit_scoring.__file__)}",
            lambda: [score_solution(*pair, bits=64) for pair in pairs],
        )

    is_applicable = {
        "SciPy least_squares": FAMILIES[name].residuals is not None,
        "iminuit": len(fits[0].start) <= MAX_MINUIT_SIZE,
    }
    return {p: load_outcomes(p) for p in fitting.SOLVERS if is_applicable.get(p, True)}


def count_outcomes(outcomes: Iterable[Outcome]) -> list[int]:
    """Returns the numbers of fits, solved, falsely converged and solved unconverged."""
    flags = np.array([(True, *outcome[:3]) for outcome in outcomes])
    return flags.sum(axis=0).tolist()


def format_summary(results: dict[str, dict[str, list[Outcome]]]) -> str:
    """Pools the families, and those with residuals apart for `least_squares`."""
    rows = []
    for residuals_only, held_out in itertools.product((False, True), (True, False)):
        pooled = collections.defaultdict(list)
        for name, outcomes in results.items():
            family = FAMILIES[name]
            if family.held_out == held_out and (family.residuals or not residuals_only):
                for solver in outcomes:
                    pooled[solver] += outcomes[solver]
        label = "held out" if held_out else "tuned on"
        label += ", with residuals" * residuals_only
        for solver, outcomes in pooled.items():
            if "minimize" in solver or ("least_squares" in solver) == residuals_only:
                rows.append([label, solver, *count_outcomes(outcomes)])
    return format_table(["Families", *COUNT_HEADER], rows)


def run(quick: bool, output_directory: pathlib.Path) -> str:
    names, seed_count = (["decay"], 2) if quick else (list(FAMILIES), SEED_COUNT)
    results, rows = {}, []
    for name in names:
        results[name] = measure_family(name, seed_count)
        label = name + " (held out)" * FAMILIES[name].held_out
        rows += [[label, k, *count_outcomes(v)] for k, v in results[name].items()]
        jax.clear_caches()
    details = format_table(["Family", *COUNT_HEADER], rows)
    return format_report([format_summary(results)], [details])


def print_failures(names: list[str], precisions: list[int], seeds: list[int]) -> None:
    totals = {bits: [] for bits in precisions}
    for name in names:
        fits = [fit for fit in load_fits(name) if fit.seed in seeds]
        for bits in precisions:
            start_time, outcomes, steps = time.perf_counter(), [], []
            for fit in fits:
                solution = solve_with_minimize(fit, bits)
                outcome = score_solution(fit, solution, bits)
                outcomes.append(outcome)
                steps.append(solution.steps)
                if not (outcome.solved and solution.converged):
                    print_failure(fit, bits, solution, outcome)
            totals[bits] += outcomes
            elapsed = time.perf_counter() - start_time
            print(
                f"{name}, float{bits}: {format_counts(outcomes)}; median "
                f"{np.median(steps):.0f} steps, {elapsed:.1f} s",
                flush=True,
            )
    for bits, outcomes in totals.items():
        print(f"Total, float{bits}: {format_counts(outcomes)}")


def print_failure(fit: Fit, bits: int, solution: Solution, outcome: Outcome) -> None:
    label = "local minimum" if solution.converged else "unsolved"
    if outcome.falsely_converged:
        label = "FALSELY CONVERGED"
    elif outcome.solved:
        label = "solved but unconverged"
    excess = (outcome.loss - fit.reference_loss) / fit.tolerances[bits]
    print(
        f"  {label}: {fit.family_name} seed {fit.seed} float{bits}, {fit.start_kind} "
        f"start, loss {outcome.loss:.7g} against {fit.reference_loss:.7g} "
        f"({excess:+.3g} tolerances), {solution.steps} steps: "
        f"{solution.stop_reason:.50}"
    )


def format_counts(outcomes: list[Outcome]) -> str:
    total, solved, false, unconverged = count_outcomes(outcomes)
    return (
        f"{solved} of {total} solved, {false} falsely converged, "
        f"{unconverged} solved but unconverged"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", choices=list(FAMILIES), metavar="family")
    parser.add_argument("--held-out", action="store_true", help="not the tuning ones")
    parser.add_argument("--bits", type=int, nargs="+", choices=PRECISIONS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(SEED_COUNT))
    options = parser.parse_args()
    names = options.families or [
        name for name, family in FAMILIES.items() if family.held_out == options.held_out
    ]
    print_failures(names, options.bits or list(PRECISIONS), options.seeds)


if __name__ == "__main__":
    main()
