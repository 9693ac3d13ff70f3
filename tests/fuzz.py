"""The long run of the differential fuzzer: `python -m tests.fuzz FIRST COUNT`, or `make fuzz`.

Each seed is one module, compiled for the CPU and run against guard pages in a process that is allowed to die.
A module that fails is written to `fuzz-SEED.hlo`, for `hilo run --compare` and `hilo reduce`.
"""

import faulthandler
import os
import random
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import typer

from hilo.targets.cpu import machine
from tests.support.differential import KINDS, assert_agrees
from tests.support.guarded import compile_guarded
from tests.support.random_modules import LARGEST_N

MIXTURE = ["small"] * 95 + ["large"] + ["network"] * 4
_MOST_CPU_SECONDS = 120


def case(seed, only):
    kind, source = only or MIXTURE[seed % len(MIXTURE)], random.Random(seed)
    return kind, KINDS[kind](source.randrange), source


def fault(seed, only):
    """What is wrong with the module of this seed, if anything."""
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS)
    kind, module, source = case(seed, only)
    size, special = source.randint(1, LARGEST_N), source.choice([0, 0.02])
    is_narrowed = source.random() < 0.3 and machine.host().has("avx512f")
    try:
        with mock.patch("hilo.targets.cpu.target.host", return_value=machine.AVX2 if is_narrowed else machine.host()):
            assert_agrees(kind, module, compile_guarded(module), size, special)
    except Exception:
        return f"with n = {size}{', for AVX2' * is_narrowed}\n{traceback.format_exc(limit=-12)}"
    return None


def prepare():
    os.environ["HILO_CACHE_DIR"] = "off"
    faulthandler.enable()


def main(first: int, count: int, only: str = typer.Option("", help=f"One kind of module: {', '.join(KINDS)}.")):
    worker, tried, failed = ProcessPoolExecutor(1, initializer=prepare), Counter(), []
    for seed in range(first, first + count):
        try:
            problem = worker.submit(fault, seed, only).result()
        except BrokenProcessPool:
            worker, problem = ProcessPoolExecutor(1, initializer=prepare), "by killing its process, or running too long"
        tried[only or MIXTURE[seed % len(MIXTURE)]] += 1
        if problem:
            failed.append(seed)
            print(f"Seed {seed} failed {problem}", flush=True)
            Path(f"fuzz-{seed}.hlo").write_text(str(case(seed, only)[1]), encoding="utf-8")
    worker.shutdown()
    print(f"{len(failed)} of {count} modules failed: {failed}. Tried {dict(tried)}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
