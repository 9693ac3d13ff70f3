"""Training steps that are short of memory or made of small steps: `python -m benchmarks.training [NAME ...]`.

Each route has a process of its own. The memory is how far its peak grew over three steps, compiling included; a tiny
model goes first, so that importing the compilers is not.
"""

import argparse
import multiprocessing
import os
import resource
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hilo

ROUTES = ("eager", "compile", "device")


class Blocks(nn.Module):
    def __init__(self, depth, width, hidden, is_checkpointed=False):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(depth))
        self.blocks, self.is_checkpointed = nn.ModuleList(blocks), is_checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x))
        return x


class Attention(nn.Module):
    def __init__(self, depth, heads, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(heads * width, 3 * heads * width) for _ in range(depth))
        self.heads = heads

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x


class Recurrent(nn.Module):
    def __init__(self, kind, *args, **kwargs):
        super().__init__()
        self.layer = kind(*args, **kwargs)

    def forward(self, x):
        return self.layer(x)[0]


WORKLOADS = {  # The model; then the number of micro-batches, and the sizes of one.
    "checkpointed": (partial(Blocks, 16, 16, 512, is_checkpointed=True), (1, 16384, 16)),
    "accumulated": (partial(Blocks, 4, 64, 1024), (16, 2048, 64)),
    "accumulated-wide": (partial(Blocks, 4, 512, 2048), (16, 256, 512)),
    "attention-4096": (partial(Attention, 4, 4, 16), (1, 1, 4096, 64)),
    "attention-4096-wide": (partial(Attention, 1, 8, 64), (1, 1, 4096, 512)),
    "attention-1024": (partial(Attention, 2, 6, 64), (1, 4, 1024, 384)),
    "lstm": (partial(Recurrent, nn.LSTM, 32, 64), (1, 128, 16, 32)),
    "lstm-wide": (partial(Recurrent, nn.LSTM, 256, 512, 2), (1, 64, 32, 256)),
    "gru": (partial(Recurrent, nn.GRU, 32, 64), (1, 128, 16, 32)),
    "gru-wide": (partial(Recurrent, nn.GRU, 128, 256, bidirectional=True), (1, 100, 32, 128)),
    "rnn": (partial(Recurrent, nn.RNN, 32, 128), (1, 128, 16, 32)),
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def prepare(build, sizes, route):
    """The model, and a function that makes a step and gives its seconds."""
    torch.manual_seed(0)
    device = hilo.device() if route == "device" else "cpu"
    model, batches = build().to(device), [torch.randn(sizes[1:]).to(device) for _ in range(sizes[0])]
    run = torch.compile(model, backend="hilo") if route == "compile" else model
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def step():
        started = time.perf_counter()
        optimizer.zero_grad()
        for x in batches:
            run(x).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - started

    return model, step


def measure(name, route):
    """The growth of peak memory, the best step's seconds, and the size of the gradient."""
    torch._dynamo.config.allow_rnn = True
    prepare(partial(Blocks, 1, 4, 4), (1, 4, 4), route)[1]()
    torch.compiler.reset()
    model, step = prepare(*WORKLOADS[name], route)
    before, times = peak_mib(), [step() for _ in range(3)]
    grown = peak_mib() - before
    while sum(times[1:]) < 1:
        times.append(step())
    return grown, min(times), float(sum(p.grad.cpu().square().sum() for p in model.parameters()).sqrt())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"from: {' '.join(WORKLOADS)}")
    parser.add_argument("--routes", nargs="+", default=ROUTES, choices=ROUTES)
    arguments = parser.parse_args()
    os.environ["HILO_CACHE_DIR"] = "off"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.names:
            for route in arguments.routes:
                grown, seconds, norm = pool.apply(measure, (name, route))
                print(f"{name:22}{route:9}{grown:7.0f} MiB{seconds * 1e3:10.1f} ms   gradient {norm:.5g}", flush=True)


if __name__ == "__main__":
    main()
