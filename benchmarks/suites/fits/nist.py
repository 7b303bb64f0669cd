"""How many of NIST's regressions each solver solves, from two kinds of start."""

import collections
import functools

import jax
import numpy as np

import optax_adaptive as oa
from benchmarks.cache import hash_sources, load_or_compute
from benchmarks.harness import format_table
from benchmarks.peers import nist as peers
from benchmarks.problems import nist

PERTURBATION_COUNT = 3  # For each of NIST's two starts.
PERTURBATION_SPREAD = 0.2
SOURCE_HASH = hash_sources(__file__, peers.__file__, nist.__file__)


def draw_starts(name: str) -> list[tuple[str, np.ndarray]]:
    given, rng = nist.get_starts(name), np.random.default_rng(list(name.encode()))
    noise = rng.normal(size=(PERTURBATION_COUNT, *given.shape))
    perturbed = (given * np.exp(PERTURBATION_SPREAD * noise)).reshape(
        -1, given.shape[1]
    )
    return [("NIST's", x) for x in given] + [("perturbed", x) for x in perturbed]


def load_peer_solutions(name: str) -> dict[str, list[tuple[np.ndarray, bool]]]:
    starts = [start for _, start in draw_starts(name)]
    return {
        solver: load_or_compute(
            f"nist-{name}-{solver}-{SOURCE_HASH}",
            functools.partial(peers.solve_from_starts, solver, name, starts),
        )
        for solver in peers.SOLVERS
    }


def count_solutions(names: list[str]) -> str:
    counts = collections.defaultdict(lambda: np.zeros(3, int))
    for name in names:
        kinds, starts = zip(*draw_starts(name), strict=True)
        loss = nist.build_loss(name)
        results = [oa.minimize(loss, start) for start in starts]
        ours = [(np.asarray(r.params), bool(r.converged)) for r in results]
        compute_loss = jax.jit(loss)
        for solver, solutions in (
            {"minimize": ours} | load_peer_solutions(name)
        ).items():
            for kind, (point, converged) in zip(kinds, solutions, strict=True):
                solved = nist.is_solved(name, point, compute_loss(point))
                counts[kind, solver] += 1, solved, converged and not solved
        jax.clear_caches()
    rows = [[*key, *row.tolist()] for key, row in counts.items()]
    header = ["NIST, starts", "Solver", "Runs", "Solved", "Converged elsewhere"]
    return format_table(header, sorted(rows, key=lambda row: row[0]))
