"""Everyday layers and operators against eager, without `freeze`: `python -m benchmarks.layers [NAME ...]`.

Each is timed alone and with its backward pass, taking turns with eager. The figure is eager's best time over hilo's.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import hilo
from benchmarks.layer_cases import LAYERS

FLOOR = 0.9


def best_seconds(runs):
    best = [float("inf")] * len(runs)
    for _ in range(3):
        for number, run in enumerate(runs):
            end = time.perf_counter() + 0.05
            while (started := time.perf_counter()) < end:
                run()
                best[number] = min(best[number], time.perf_counter() - started)
    return best


def race(name, backward, bfloat16=False, dynamic=False):
    """Eager's seconds and hilo's. It raises if their values differ."""
    torch.manual_seed(0)
    torch.compiler.reset()
    layer, *args = LAYERS[name]()
    if bfloat16:
        layer = layer.bfloat16() if isinstance(layer, nn.Module) else layer
        args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    args = [x.clone().requires_grad_(backward and x.is_floating_point()) for x in args]
    leaves = [*(x for x in args if x.requires_grad), *(layer.parameters() if isinstance(layer, nn.Module) else ())]
    tolerance = 5e-2 if bfloat16 else 1e-3
    with torch.set_grad_enabled(backward):
        seed = torch.randn_like(layer(*args))
        runs = [
            lambda run=run: torch.autograd.grad(run(*args), leaves, seed) if backward else [run(*args)]
            for run in (layer, torch.compile(lambda *args: layer(*args), backend="hilo", dynamic=dynamic))
        ]
        for expected, actual in zip(*(run() for run in runs)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
        return best_seconds(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help=f"or their beginnings, from: {' '.join(LAYERS)}")
    parser.add_argument("--bfloat16", action="store_true", help="name only layers that eager has in it")
    parser.add_argument("--dynamic", action="store_true", help="with every size symbolic")
    options, ratios = parser.parse_args(), {}
    for name in (name for name in LAYERS if name.startswith(tuple(options.names))):
        for label, backward in ((name, False), (f"{name}, with backward", True)):
            before = sum(hilo.metrics().fallbacks.values())
            eager, ours = race(name, backward, options.bfloat16, options.dynamic)
            ratios[label], note = eager / ours, "  (falls back)" * (sum(hilo.metrics().fallbacks.values()) > before)
            print(f"{label:42}{eager * 1e3:8.2f} ms {ours * 1e3:8.2f} ms {ratios[label]:6.2f}{note}", flush=True)
    slow = sorted((label for label in ratios if ratios[label] < FLOOR), key=ratios.get)
    print(
        f"Geometric mean {statistics.geometric_mean(ratios.values()):.2f}; {len(slow)} of {len(ratios)} under {FLOOR}:"
    )
    print("; ".join(f"{label} {ratios[label]:.2f}" for label in slow))


if __name__ == "__main__":
    main()
