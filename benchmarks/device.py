"""Measures the lazy device: `python -m benchmarks.device [NAME ...]`."""

import copy
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import hilo
from benchmarks import engines, workloads
from benchmarks.serving import MINILM, in_turns, sentence_batches

OPERATORS = {
    "x + y": lambda x, y: x + y,
    "x * 1.5": lambda x, y: x * 1.5,
    "x.add_(y)": lambda x, y: x.add_(y),
    "x @ y": lambda x, y: x @ y,
    "F.linear(x, y)": F.linear,
    "x.sum(1)": lambda x, y: x.sum(1),
    "x.view(-1)": lambda x, y: x.view(-1),
    "x.t()": lambda x, y: x.t(),
}


class Classifier(torch.nn.Module):
    """A ResNet, by default ResNet-18, whose forward returns its loss."""

    def __init__(self, hidden_sizes=(64, 128, 256, 512), depths=(2, 2, 2, 2), **config):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        config |= {"hidden_sizes": list(hidden_sizes), "depths": list(depths), "layer_type": "basic", "num_labels": 10}
        self.net = ResNetForImageClassification(ResNetConfig(**config))

    def forward(self, pixels, labels):
        return F.cross_entropy(self.net(pixels).logits, labels)


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += 1
        return operator(*args, **kwargs or {})


def recording_time(record, rounds=20):
    """The median, with what was recorded running in between, as it would in a real loop."""
    times = []
    for _ in range(rounds):
        with hilo.step():
            start = time.perf_counter()
            kept = record()
            times.append(time.perf_counter() - start)
        del kept
    return sorted(times)[rounds // 2]


def on_device(model, inputs):
    return model.to(hilo.device()), [x.to(hilo.device()) for x in inputs]


def recording(calls=200):
    for name, operator in OPERATORS.items():

        def repeat(operator=operator):
            x, y = (torch.ones(8, 8, device=hilo.device()) for _ in range(2))
            for _ in range(calls):
                operator(x, y)

        print(f"recording {name:16}{recording_time(repeat) / calls * 1e6:6.1f} µs")
    step = engines.training(*on_device(*workloads.TRAINING["train-gpt"]()), lambda model: model)
    seconds = recording_time(step)
    with hilo.step(), Counting() as counting:
        step()
    each = f"{seconds / counting.calls * 1e6:.1f} µs for each of {counting.calls} operators"
    print(f"recording a step of train-gpt: {seconds * 1e3:.1f} ms, {each}, with autograd and the model's own Python")


def speed():
    for name, runners in ("minilm-1x32", engines.INFERENCE), ("train-gpt", engines.TRAINING):
        workload = (workloads.MODELS | workloads.TRAINING)[name]()
        runs = {engine: runners[engine](*copy.deepcopy(workload)) for engine in ("eager", "hilo", "hilo-device")}
        times = in_turns(runs, calls=20 if runners is engines.INFERENCE else 3)
        print(f"{name}: {', '.join(f'{engine} {best * 1e3:.1f} ms' for engine, best in times.items())}")


def peaks(name, route, steps=50):
    """This process's peak memory in MiB after each step, and how often the steps after the third compiled."""
    if name == "train-gpt":
        model, inputs = workloads.TRAINING[name]()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    else:
        model, inputs = Classifier(), [torch.randn(8, 3, 64, 64), torch.randint(10, (8,))]
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    device, schedule = "cpu", torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.to(device := hilo.device()) if route == "device" else model.compile(backend="hilo")
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        model(*(x.to(device) for x in inputs)).backward()
        optimizer.step()
        schedule.step()
        seen.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, hilo.metrics().compiles))
    return [peak for peak, _ in seen], seen[-1][1] - seen[2][1]


def memory():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for name, route in ((name, route) for name in ("train-gpt", "resnet-18") for route in ("device", "compile")):
            seen, compiles = processes.submit(peaks, name, route).result()
            after = ", ".join(f"{seen[step - 1]:.0f} after {step}" for step in (3, 10, 25, 50))
            print(f"{name}, {route}: peak MiB {after} steps; {compiles} compiles after the third")


def sizes(batches=200):
    model = workloads.load("AutoModelForSequenceClassification", MINILM).to(hilo.device()).train()
    optimizer, before, shapes = torch.optim.AdamW(model.parameters(), 1e-5), hilo.metrics().compiles, set()
    for batch in sentence_batches(batches):
        shapes.add(batch["input_ids"].shape)
        model(**batch.to(model.device), labels=batch["input_ids"][:, 1] % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = hilo.metrics()
    print(f"fine-tuning MiniLM on {batches} batches of {len(shapes)} shapes: {after.compiles - before} compiles")


MEASUREMENTS = {measure.__name__: measure for measure in (recording, speed, memory, sizes)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        MEASUREMENTS[name]()
