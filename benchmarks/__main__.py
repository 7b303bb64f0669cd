"""Runs benchmark suites, and writes each one's report and figures to a directory."""

import argparse
import importlib
import pathlib
import shutil
import time

import jax

from benchmarks.publishing import DOCS_DIRECTORY, describe_platform, publish_report

SUITES = [
    "update",
    "interfaces",
    "transformer",
    "convergence",
    "fits",
    "reliability",
    "noisy",
    "networks",
    "estimation",
    "preconditioning",
    "variance_reduction",
    "registration",
]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITES)}; default all")
parser.add_argument("--out", type=pathlib.Path, default="benchmarks/results")
modes = parser.add_mutually_exclusive_group()
modes.add_argument("--quick", action="store_true", help="only check that they run")
modes.add_argument("--publish", action="store_true", help="also update the docs")
options = parser.parse_args()
if unknown := set(options.names) - set(SUITES):
    parser.error(f"there is no benchmark named {', '.join(unknown)}")

jax.config.update("jax_num_cpu_devices", 2)  # For the sharded rows.
options.out.mkdir(parents=True, exist_ok=True)
for name in options.names or SUITES:
    print(f"## {name}: {describe_platform()}\n", flush=True)
    start_time = time.perf_counter()
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    report = suite.run(options.quick, options.out)
    (options.out / f"{name}.md").write_text(report)
    if options.publish:
        publish_report(name, report)
        for figure in options.out.glob(f"{name}*.png"):
            shutil.copy(figure, DOCS_DIRECTORY)
    print(
        f"{report}\n{name} took {time.perf_counter() - start_time:.0f} s.\n", flush=True
    )
    jax.clear_caches()
