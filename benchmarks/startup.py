"""Times first results: `python -m benchmarks.startup`. Each figure comes from a new process.

A saved MiniLM is timed from the start of its process. For BERT-base under `torch.compile`, the time is that inside
hilo, from importing the backend to the first result, and leaves out Dynamo's. Python's bytecode is cached, as it is
once pip has installed hilo.
"""

import compileall
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN_SAVED = """
import sys, numpy, hilo
ids = numpy.full((1, 32), 2000)
hilo.load_executable(sys.argv[1])(ids, numpy.ones_like(ids))
"""


def save_minilm(path):
    import hilo
    from benchmarks.workloads import MODELS

    model, inputs = MODELS["minilm-1x32"]()
    hilo.compile(hilo.export(model.eval(), inputs)).save(path)


def time_in_hilo(label, freeze):
    import torch

    from benchmarks.workloads import MODELS

    def timed(function):
        def call(*arguments):
            wall, cpu = time.perf_counter(), time.process_time()
            result = function(*arguments)
            spent.append((time.perf_counter() - wall, time.process_time() - cpu))
            return result

        return call

    @timed
    def backend(graph, examples):
        from hilo.frontends.torch.backend import compile_graph

        return timed(compile_graph(graph, examples, options={"freeze": freeze == "True"}))

    spent = []
    model, inputs = MODELS["bert-1x128"]()
    with torch.no_grad():
        torch.compile(model.eval(), backend=backend)(*inputs)
    report(label, *map(sum, zip(*spent)))


def report(label, wall, cpu):
    print(f"{label:<44}{wall:6.2f} s, {cpu:.2f} s of CPU", flush=True)


def in_new_process(function, *arguments):
    subprocess.run([sys.executable, "-m", "benchmarks.startup", function.__name__, *map(str, arguments)], check=True)


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HILO_CACHE_DIR="off", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
        compileall.compile_dir(*importlib.util.find_spec("hilo").submodule_search_locations, quiet=1)
        in_new_process(save_minilm, saved := Path(folder) / "minilm.hilo")
        wall, cpu = time.perf_counter(), children_cpu()
        subprocess.run([sys.executable, "-c", RUN_SAVED, saved], check=True)
        report(f"MiniLM, saved ({saved.stat().st_size >> 20} MiB)", time.perf_counter() - wall, children_cpu() - cpu)
        for freeze in (False, True):
            os.environ["HILO_CACHE_DIR"] = f"{folder}/{freeze}"
            for cache in ("cold", "warm"):
                in_new_process(time_in_hilo, f"BERT-base, {'frozen, ' * freeze}{cache} cache", freeze)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
