"""Checks that memory stays flat, and results right, over many calls and compiles: `python -m benchmarks.memory`."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hilo


def scaling(factor):
    text = f"""x = f32[n] parameter(0)
        c = f32[] constant({factor})
        b = f32[n] broadcast(c), dimensions={{}}
        y = multiply(x, b)"""
    return hilo.compile(hilo.parse(text))


def call(executable, factor, size):
    assert executable(np.ones(size, np.float32))[-1] == factor


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def report(name, step, count, threads=1):
    """The resident memory after each fifth of the steps."""
    readings = []
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, count, count // 5):
            shares = (range(start + thread, start + count // 5, threads) for thread in range(threads))
            list(pool.map(lambda share: any(map(step, share)), shares))
            readings.append(f"{resident_mib():6.1f}")
    print(f"{name:<44}{' '.join(readings)} MiB", flush=True)


def main():
    os.environ["HILO_CACHE_DIR"] = "off"
    double = scaling(2)
    report("100,000 calls", lambda i: call(double, 2, 50_000), 100_000)
    report("100,000 calls at 5,000 sizes", lambda i: call(double, 2, 1 + i % 5000 * 11), 100_000)
    report("100,000 calls from 8 threads", lambda i: call(double, 2, 50_000), 100_000, threads=8)
    report("1,000 compiles and calls from 8 threads", lambda i: call(scaling(i), i, 50_000), 1000, threads=8)


if __name__ == "__main__":
    main()
