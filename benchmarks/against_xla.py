"""Races hilo.jax.jit against jax.jit, and hilo's compile time against XLA's on StableHLO's test programs.

python -m benchmarks.against_xla [WORKLOAD...] [--rounds N] [--programs N]

The two take turns in one process; each figure is the best round's median. The compile race needs HILO_STABLEHLO_DIR.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib import xla_client

import hilo
from benchmarks.jax_workloads import WORKLOADS

ROUND_SECONDS = 0.4
SETTLE_SECONDS = 0.05
"""Long enough for the other engine's threads to stop spinning."""


def timed(clock, function, *arguments):
    start = clock()
    result = jax.block_until_ready(function(*arguments))
    return clock() - start, result


def round_median(clock, function, arguments):
    time.sleep(SETTLE_SECONDS)
    times = []
    while len(times) < 3 or sum(times) < ROUND_SECONDS:
        times.append(timed(clock, function, *arguments)[0])
    return statistics.median(times)


def largest_error(actual, expected):
    """Over the largest value of the last result, which for a training step is the loss."""
    a, b = (np.asarray(jax.tree.leaves(result)[-1]) for result in (actual, expected))
    return np.abs(a - b).max() / np.abs(b).max()


def race(name, rounds, clock):
    function, arguments = WORKLOADS[name]()
    engines = hilo.jax.jit(lambda *xs: function(*xs)), jax.jit(lambda *xs: function(*xs))
    (first, ours), (their_first, theirs) = (timed(clock, engine, *arguments) for engine in engines)
    medians = [[round_median(clock, engine, arguments) for engine in engines] for _ in range(rounds)]
    best, their_best = map(min, zip(*medians))
    figures = f"{best * 1e3:.2f} | {their_best * 1e3:.2f} | {their_best / best:.2f} | {first:.2f} | {their_first:.2f}"
    print(f"| {name} | {figures} | {largest_error(ours, theirs):.0e} |", flush=True)


def race_compiles(folder, count, clock):
    """From text to native code. XLA has no targets for the checks, so both compile the programs without them."""
    files = sorted(Path(folder, "testdata").glob("*.mlir"))
    backend, totals = get_backend("cpu"), np.zeros(2)
    compilers = (
        lambda text: hilo.compile(hilo.parse(text), "cpu"),
        lambda text: backend.compile_and_load(text, backend.local_devices()[:1], xla_client.CompileOptions()),
    )
    warm_up, *sample = random.Random(0).sample(files, min(count + 1, len(files)))
    for path in (warm_up, *sample):
        text = "\n".join(line for line in path.read_text().splitlines() if "@check." not in line)
        times = [timed(clock, compiler, text)[0] for compiler in compilers]
        totals += times if path is not warm_up else 0
    ours, theirs = totals / len(sample) * 1e3
    print(
        f"\nCompiling {len(sample)} test programs: hilo {ours:.1f} ms each, XLA {theirs:.1f} ms ({theirs / ours:.2f}x)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} and compile")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--programs", type=int, default=200, help="how many test programs to compile")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is busy")
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*WORKLOADS, "compile"}:
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    chosen = options.workloads or [*WORKLOADS, "compile"]
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["HILO_CACHE_DIR"] = cold_cache
        print("| Workload | hilo, ms | XLA, ms | Speed-up | hilo's first call, s | XLA's, s | Error |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for name in filter(WORKLOADS.__contains__, chosen):
            race(name, options.rounds, clock)
        if "compile" in chosen and (folder := os.environ.get("HILO_STABLEHLO_DIR")):
            race_compiles(folder, options.programs, clock)
        elif "compile" in chosen:
            print("\nThe compile race was skipped: HILO_STABLEHLO_DIR is not set.")


if __name__ == "__main__":
    main()
