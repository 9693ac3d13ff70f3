"""Streams, graphs and memory."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hilo
from hilo.hlo.registry import register_custom_call
from hilo.reference.memory import address_of
from hilo.targets.cuda import compiling as cuda
from hilo.targets.cuda.launch.addresses import DeviceAddress
from tests.support.cpu import module_of
from tests.support.cuda import assert_runs_right, needs_device
from tests.support.cuda_programs import CASES
from tests.support.programs import linear, softmax

pytestmark = needs_device


def doubling(size, steps=3):
    """In that many kernels, with temporaries between them that are too wide for the result to hold."""
    lines = [f"b{k} = opt-barrier(y{k})  y{k + 1} = abs(b{k})" for k in range(steps - 1)]
    first = f"x = f32[{size}] parameter(0)  twice = add(x, x)  y0 = f64[{size}] convert(twice)"
    return hilo.compile(module_of("\n".join([first, *lines, f"z = f32[{size}] convert(y{steps - 1})"])), "cuda")


def on_gpu(*sizes):
    return torch.empty(sizes, device="cuda").uniform_()


def at(*tensors):
    return [DeviceAddress(x.data_ptr()) for x in tensors]


def run_on(executable, x, y, *sizes):
    executable._run_at(at(x), at(y), sizes)
    torch.cuda.synchronize()
    assert torch.equal(y, x + x)


def test_a_repeated_call_replays_one_graph_on_the_callers_memory(device):
    executable, (x, y) = doubling(99), on_gpu(2, 99)
    for is_inference in True, True, False, False, True:
        with torch.inference_mode(is_inference):
            run_on(executable, x.uniform_(), y)
    assert (device.captures, device.replays) == (1, 4)


def test_a_single_kernel_needs_no_graph_wherever_its_arrays_lie(device):
    executable, memory = doubling(8, steps=1), on_gpu(40)
    for offset in 0, 0, 0, 1, 3:
        run_on(executable, memory[offset : offset + 8], memory[24:32])
    assert device.captures == 0


def test_small_arrays_that_keep_moving_come_to_share_a_graph(device):
    executable, pairs = doubling(8), on_gpu(20, 2, 8)
    for x, y in pairs:
        run_on(executable, x, y)
    assert device.captures == 1 and device.replays >= 10
    assert torch.equal(pairs[:, 1], 2 * pairs[:, 0])


def test_arrays_that_move_now_and_then_are_not_copied(device, fake_gpu):
    executable = doubling(8)
    for x, y in on_gpu(12, 2, 8):
        run_on(executable, x, y)
        run_on(executable, x, y)
    assert fake_gpu.copies == 0


def test_large_arrays_are_never_copied(device, monkeypatch):
    monkeypatch.setattr("hilo.targets.cuda.launch.loaded._STAGED_BYTES_PER_STEP", 16)
    executable = doubling(8)
    for x, y in on_gpu(20, 2, 8):
        run_on(executable, x, y)
    assert device.captures == 0


def test_sizes_that_take_turns_keep_their_results(device):
    executable = doubling("n")
    arrays = [np.random.default_rng(k).random(n, np.float32) for k, n in enumerate([3, 3, 3, 700, 3, 700, 3, 700, 0])]
    for x, y in zip(arrays, [executable(x) for x in arrays]):
        np.testing.assert_array_equal(y, x + x)
    assert device.replays == 5


@pytest.mark.parametrize("staged", [False, True])
def test_a_size_that_keeps_growing_replays_one_graph(device, staged):
    executable, (x, y), launchers, launcher = doubling("n"), on_gpu(2, 300), [], device.launcher
    device.launcher = lambda *arguments: launchers.append(1) or launcher(*arguments)
    if staged:
        x, y = x.cpu(), y.cpu()
    for n in range(241, 271):
        y.zero_()
        executable._run_at(*([z.data_ptr()] if staged else at(z) for z in (x, y)), [n])
        torch.cuda.synchronize()
        assert torch.equal(y[:n], 2 * x[:n]) and not y[n:].any()
    # Two exact sizes, then up to 256, and up to 512. The first call of each is launched step by step.
    assert (len(launchers), device.captures, device.replays) == (4 * 3, 2, 30 - 4)


SHRINKING = """x = f32[n] parameter(0)  room = f32[m] parameter(1)  rest = f32[m-n] slice(room), slice={[n:m]}
    y = negate(rest)  b = opt-barrier(y)  z = abs(x)  c = opt-barrier(z)  ROOT r = concatenate(b, c), dimensions={0}"""
CHANGING = {
    "an array that shrinks": (SHRINKING, [{"m": 40, "n": n} for n in (3, 4, 5, 6, 2, 40, 39, 0, 7)]),
    "multiples of 16": (linear(20, "k", 24), [{"k": k} for k in (16, 32, 48, 64, 70, 80, 0, 3)]),
    "two sizes": (softmax(("m", "n"), 1), [{"m": m, "n": 9 * m} for m in (2, 3, 4, 5, 33, 1)]),
    "a sort": (CASES["sort"].text, [{"n": n} for n in (2, 3, 4, 5, 9)]),
}


@pytest.mark.parametrize("name", CHANGING)
def test_sizes_may_change_in_any_way(device, name):
    text, sizes = CHANGING[name]
    assert_runs_right(text, *sizes)


def test_headroom_is_given_up_before_it_takes_much_memory(device, fake_gpu, monkeypatch):
    monkeypatch.setattr("hilo.targets.cuda.launch.headroom._SPARE_BYTES", 0)
    executable, fake_gpu.room = doubling("n,n"), 10 * 4 * 24 * 24
    for n in range(20, 25):
        run_on(executable, on_gpu(n, n), on_gpu(n, n), n)


def test_programs_share_their_weights(device):
    text = "x = f32[4] parameter(0)  w = f32[4] constant({{1,2,3,5}})  y = {}(x, w)"
    sums, products = (hilo.compile(module_of(text.format(op)), "cuda") for op in ("add", "multiply"))
    assert len(cuda.current_context().constants) == 1
    assert products(sums(np.ones(4, np.float32))).tolist() == [2, 6, 12, 30]


def test_each_stream_and_thread_gets_its_own_results(device):
    executable, side, pairs = doubling(8), torch.cuda.Stream(), on_gpu(2, 2, 8)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(3):
            other_thread.submit(executable._run_at, at(pairs[0, 0]), at(pairs[0, 1])).result()
            with torch.cuda.stream(side):
                executable._run_at(at(pairs[1, 0]), at(pairs[1, 1]))
    torch.cuda.synchronize()
    assert torch.equal(pairs[:, 1], 2 * pairs[:, 0]) and device.captures == 2


def test_programs_on_one_stream_share_their_temporaries(device):
    executables = [doubling(size) for size in (999, 500, 999)]
    for executable, size in zip(executables, (999, 500, 999)):
        run_on(executable, *on_gpu(2, size))
    assert len(cuda.current_context().workspaces._living) == 1


def test_a_kernel_overlaps_only_another_of_the_programs(device, fake_gpu):
    run_on(doubling(8), *on_gpu(2, 8))
    assert [overlaps for _, overlaps in fake_gpu.launches] == [False, True, True]


CHECKED = """x = f32[8] parameter(0)  a = f32[] parameter(1)  b = f32[] parameter(2)  flag = add(a, b)
    held = opt-barrier(flag)  scale = f32[8] broadcast(held), dimensions={}  y = multiply(x, scale)
    z = opt-barrier(y)  w = negate(z)  ROOT r = tuple(w, flag)"""


def test_the_host_waits_only_for_what_it_reads(device, fake_gpu):
    executable, (x, y), words = hilo.compile(module_of(CHECKED), "cuda"), on_gpu(2, 8), np.float32([1, 2, 0])
    a, b, flag = range(address_of(words), address_of(words) + 12, 4)
    executable._run_at([*at(x), a, b], [*at(y), flag])
    assert words[2] == 3 and fake_gpu.stream.queue and fake_gpu.copies == 2
    words[:] = 0
    torch.cuda.synchronize()
    assert torch.equal(y, -3 * x)


def captured_by_the_caller(device, call):
    with device.current() as stream:
        return device.capture(lambda stream: call(), stream), stream


def test_the_caller_may_capture_a_program(device):
    executable, (x, y) = doubling(8), on_gpu(2, 8)
    run_on(executable, x, y)
    replay, stream = captured_by_the_caller(device, lambda: executable._run_at(at(x), at(y)))
    x.uniform_()
    replay(stream)
    torch.cuda.synchronize()
    assert torch.equal(y, x + x)


def test_a_callers_graph_keeps_its_temporaries_and_its_sizes(device):
    executable, (x, y), living = doubling("n"), on_gpu(2, 2000), cuda.current_context().workspaces._living
    for n in range(4, 9):
        run_on(executable, x[:n], y[:n], n)
    before = {id(workspace) for workspace in living}
    replay, stream = captured_by_the_caller(device, lambda: executable._run_at(at(x), at(y), [8]))
    [recorded] = [weakref.ref(workspace) for workspace in living if id(workspace) not in before]
    captured_by_the_caller(device, lambda: executable._run_at(at(x), at(y), [2000]))
    gc.collect()
    assert recorded()
    y.zero_()
    replay(stream)
    torch.cuda.synchronize()
    assert torch.equal(y[:8], 2 * x[:8]) and not y[8:].any()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_caller_cannot_capture_what_needs_the_host(device):
    looping, results = hilo.compile(hilo.load("examples/fibonacci.hlo"), "cuda"), on_gpu(4, 256)
    with pytest.raises(hilo.HiloError, match="cannot capture a program with a loop"):
        captured_by_the_caller(device, lambda: looping._run_at([], at(*results)))
    doubled = doubling(8)
    with pytest.raises(hilo.HiloError, match="arrays from the host"):
        captured_by_the_caller(device, lambda: doubled(np.ones(8, np.float32)))


class OnGpu:
    """Says that it is on a GPU even where none is."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device, copy):
        return self._tensor.__dlpack__(dl_device=dl_device, copy=copy)


def test_an_executable_takes_arrays_that_are_on_the_gpu(device):
    x = on_gpu(8)
    assert doubling(8)(OnGpu(x)).tolist() == (x + x).tolist()


def test_a_loop_replays_its_body(device):
    executable = hilo.compile(hilo.load("examples/fibonacci.hlo"), "cuda")
    np.testing.assert_equal(executable(), hilo.compile(executable.module, "reference")())
    assert device.captures and device.replays > 5


@pytest.mark.parametrize(("selector", "choices"), [("pred", [True, False]), ("s32", [0, 1, -1, 7])])
def test_a_conditional_reads_its_selector(device, selector, choices):
    arms = "true_computation=up, false_computation=down" if selector == "pred" else "branch_computations={up, down}"
    module = hilo.parse(f"""up {{ a = f32[4] parameter(0)  b = add(a, a) }}
        down {{ a = f32[4] parameter(0)  b = negate(a) }}
        k = {selector}[] parameter(0)  x = f32[4] parameter(1)  r = conditional(k, x, x), {arms}""")
    ours, reference = (hilo.compile(module, target) for target in ("cuda", "reference"))
    for choice in choices:
        arguments = np.array(choice, module.entry.parameters[0].shape.dtype.numpy), np.float32([1, 2, 3, 4])
        np.testing.assert_equal(ours(*arguments), reference(*arguments))


@pytest.mark.parametrize("name", ["sort", "scatter add"])
def test_kernels_of_several_launches_replay(device, name):
    case = CASES[name]
    assert_runs_right(case.text, *[case.sizes[-1] if case.sizes else {}] * 3, tolerance=case.tolerance)


def test_host_calls_split_the_graph_and_are_counted(device):
    def sorting(op, x):
        if np.isnan(x).any():
            raise ValueError("not a number")
        return np.sort(x)

    register_custom_call("sorted_on_the_host", sorting)
    text = """x = f32[4] parameter(0)  y = negate(x)
        z = f32[4] custom-call(y), custom_call_target="sorted_on_the_host"  ROOT r = negate(z)"""
    executable = hilo.compile(module_of(text), "cuda")
    with pytest.raises(ValueError, match="not a number"):
        executable(np.full(4, np.nan, np.float32))
    for _ in range(2):
        assert executable(np.float32([1, 4, 2, 3])).tolist() == [4, 3, 2, 1]
    assert hilo.metrics().fallbacks["sorted_on_the_host, through the host"] == 3


def test_a_program_runs_again_after_running_out_of_memory(device, fake_gpu):
    executable, (x, y), fake_gpu.room = doubling(99), on_gpu(2, 99), 100
    with pytest.raises(torch.OutOfMemoryError):
        run_on(executable, x, y)
    fake_gpu.room = 10_000
    run_on(executable, x, y)


@pytest.mark.parametrize(("status", "error"), [(2, MemoryError), (200, hilo.HiloError)])
def test_a_failure_in_the_driver_names_its_call(device, fake_gpu, monkeypatch, status, error):
    monkeypatch.setattr(ctypes.c_int.in_dll(fake_gpu.library, "next_failure"), "value", status)
    with pytest.raises(error, match="cuModuleLoadData: the stand-in refuses"):
        doubling(8)


def test_an_old_gpu_is_refused(fake_gpu):
    from hilo.targets.cuda.launch.device import CudaDevice

    torch.cuda.get_device_properties(0).major = 7
    with pytest.raises(hilo.HiloError, match="needs sm_80 or later; stand-in is sm_70"):
        CudaDevice(0)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_device_follows_torchs_tf32_settings(device, allowed):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        with torch.backends.cudnn.flags(allow_tf32=not allowed):
            gpu = device.gpu
    finally:
        torch.set_float32_matmul_precision(before)
    assert (gpu.tf32_dots, gpu.tf32_convolutions) == (allowed, not allowed)


def test_a_kernel_that_needs_more_shared_memory_than_was_thought_loads_nothing_ahead(device):
    build = device.build
    device.build = lambda kernel, aligned: build(kernel, aligned) if kernel.stages == 1 else None
    assert_runs_right(linear(20, 30, 40))


def test_a_kernel_that_fits_no_way_is_an_error(device):
    device.build = lambda *arguments: None
    with pytest.raises(hilo.HiloError, match="shared memory"):
        hilo.compile(module_of(linear(64, 64, 64)), "cuda")
