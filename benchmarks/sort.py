"""Times a stable sort of a million f32s with their positions, in hilo, XLA and eager: `python -m benchmarks.sort`."""

import timeit

import jax
import numpy as np
import torch

import hilo.jax

CASES = [((1_000_000,), 0), ((65536, 16), 1), ((1024, 1024), 1), ((1024, 1024), 0), ((20, 50257), 1)]


def milliseconds(run):
    run()
    return 1e3 * min(timeit.repeat(run, number=1, repeat=3))


def compare(dims, dimension):
    def with_positions(x):
        return jax.lax.sort((x, jax.lax.broadcasted_iota(np.int32, dims, dimension)), dimension)

    x = np.random.default_rng(0).standard_normal(dims, np.float32)
    ours, xla = hilo.jax.jit(with_positions), jax.jit(with_positions)
    np.testing.assert_array_equal(ours(x)[1], xla(x)[1])
    runs = {
        "hilo": lambda: ours(x),
        "XLA": lambda: jax.block_until_ready(xla(x)),
        "eager": lambda: torch.sort(torch.from_numpy(x), dim=dimension, stable=True),
    }
    print(f"{dims} along {dimension}:", ", ".join(f"{name} {milliseconds(run):.1f} ms" for name, run in runs.items()))


if __name__ == "__main__":
    for case in CASES:
        compare(*case)
