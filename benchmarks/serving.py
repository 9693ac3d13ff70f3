"""Measures what matters to a server beside raw speed: `python -m benchmarks.serving [NAME ...]`."""

import copy
import pydoc_data.topics
import re
import statistics
import sys
import time

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import hilo
from benchmarks import workloads
from hilo.buffers.assign import assign_buffers
from hilo.passes.pipeline import pipeline
from hilo.targets.cpu.target import CpuTarget

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def in_turns(runs, rounds=5, calls=3):
    """The best round's median for each of `runs`, after a first call."""
    times = {name: [] for name, run in runs.items() if seconds(run)}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(statistics.median(seconds(run) for _ in range(calls)))
    return {name: min(medians) for name, medians in times.items()}


def call():
    trivial, x = hilo.compile(hilo.parse("x = f32[4] parameter(0)\nROOT y = negate(x)")), np.ones(4, np.float32)
    print(f"calling a trivial executable: {in_turns({'call': lambda: trivial(x)}, calls=2000)['call'] * 1e6:.1f} µs")


def threads():
    model, inputs = workloads.MODELS["bert-1x128"]()
    compiled, most = torch.compile(model, backend="hilo"), torch.get_num_threads()

    def on(count):
        torch.set_num_threads(count)
        compiled(*inputs)

    counts = sorted({most, *(1 << n for n in range(most.bit_length()))})
    times = in_turns({count: lambda count=count: on(count) for count in counts})
    for count in counts:
        print(f"bert-1x128 on {count} threads: {times[count] * 1e3:.0f} ms, {times[1] / times[count]:.2f}× one")


def decode(tokens=48):
    prompt = AutoTokenizer.from_pretrained(SMOLLM)("Here is a long story about a lighthouse.", return_tensors="pt")
    eager = workloads.load("AutoModelForCausalLM", SMOLLM)
    models = {"eager": eager, "hilo": copy.deepcopy(eager), "hilo, bf16": copy.deepcopy(eager).bfloat16()}
    for model in list(models.values())[1:]:
        model.compile(backend="hilo")
    options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    runs = {name: lambda model=model: model.generate(**prompt, **options) for name, model in models.items()}
    for name, best in in_turns(runs, rounds=4, calls=1).items():
        print(f"decoding SmolLM2, {name}: {tokens / best:.1f} tokens a second")


def sentence_batches(count):
    """The sentences are those of Python's own help topics."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences, rng = re.findall(r"[A-Z][a-z ,]{20,300}\.", text), np.random.default_rng(0)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    chosen = (rng.choice(sentences, rng.integers(2, 17)).tolist() for _ in range(count))
    return [tokenizer(batch, padding=True, return_tensors="pt") for batch in chosen]


def sizes(batches=200, compared=4):
    model, inputs = AutoModel.from_pretrained(MINILM), sentence_batches(batches)
    general, before = torch.compile(model, backend="hilo"), hilo.metrics().compiles
    for batch in inputs:
        general(**batch)
    shapes = {batch["input_ids"].shape for batch in inputs}
    print(f"{batches} batches of {len(shapes)} shapes through MiniLM: {hilo.metrics().compiles - before} compiles")
    special = torch.compile(lambda **batch: model(**batch), backend="hilo", dynamic=False)
    for batch in inputs[-compared:]:
        times = in_turns({run: lambda run=run, batch=batch: run(**batch) for run in (general, special)})
        print(f"  at {list(batch['input_ids'].shape)}: {times[general] / times[special]:.2f}× the specialised time")


def planned():
    for name, build in workloads.MODELS.items():
        program = assign_buffers(pipeline(CpuTarget())(hilo.export(*build(), freeze=False)))
        ratio = program.temporary_bytes / program.peak_live_bytes
        print(f"{name} plans {program.temporary_bytes / 2**20:.1f} MiB of temporaries, {ratio:.2f}× the most alive")


MEASUREMENTS = {measure.__name__: measure for measure in (call, threads, decode, sizes, planned)}

if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or MEASUREMENTS:
            MEASUREMENTS[name]()
