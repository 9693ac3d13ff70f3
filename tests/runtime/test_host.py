"""Custom calls, feeds and channels."""

import ctypes
import threading

import numpy as np
import pytest

import hilo
from hilo.errors import ArgumentError
from hilo.hlo.registry import NATIVE_SIGNATURE
from tests.support.cpu import module_of
from tests.support.oracles import assert_close, normal, on_each_target, run

X = normal("f32", 2, 3)


def calling(target, result="f32[2,3]", attributes=""):
    hilo.register_custom_call("test.target", target)
    return f'x = f32[2,3] parameter(0)\n ROOT y = {result} custom-call(x), custom_call_target="test.target"{attributes}'


@on_each_target
def test_a_python_target_gets_the_op_and_logical_arrays(target):
    def scaled(op, x):
        return x * float(op.backend_config), (np.int32(op.window[0].size),)

    attributes = ', backend_config="2.5", window={size=7}, operand_layout_constraints={f32[2,3]{0,1}}'
    assert_close(run(calling(scaled, "(f32[2,3]{0,1}, (s32[]))", attributes), target, X), (2.5 * X, 7))


@on_each_target
def test_its_exception_reaches_the_caller(target):
    executable = hilo.compile(module_of(calling(lambda op, x: {1.0: x}[float(x[0, 0])])), target)
    with pytest.raises(KeyError):
        executable(X)
    assert (executable(X * 0 + 1) == 1).all()


@on_each_target
def test_it_cannot_write_to_its_operands(target):
    with pytest.raises(ValueError, match="read-only"):
        run(calling(lambda op, x: x.fill(0)), target, X)


@on_each_target
def test_it_may_write_an_operand_that_a_result_aliases_and_return_views_of_it(target):
    def doubled(op, x):
        x *= 2
        return x[::-1], x, x[0]

    text, x = calling(doubled, "(f32[2,3], f32[2,3], f32[3])", ", output_to_operand_aliasing={{0}: (0, {})}"), X.copy()
    assert_close((*run(text, target, x), x), (2 * X[::-1], 2 * X, 2 * X[0], X))


@on_each_target
@pytest.mark.parametrize("wrong", [None, X.T, X.astype(np.float64), (X, X)], ids=["none", "dims", "type", "tuple"])
def test_a_wrong_result_is_refused(wrong, target):
    with pytest.raises(ArgumentError, match=r"result of 'test.target' to be f32\[2,3\]"):
        run(calling(lambda op, x: wrong), target, X)


def test_a_tiled_symbolic_operand():
    hilo.register_custom_call("test.flip", lambda op, x: x[::-1])
    text = """
        x = f32[n] parameter(0)
        ROOT y = f32[n]{0:T(2)} custom-call(x), custom_call_target="test.flip",
            operand_layout_constraints={f32[n]{0:T(2)}}
    """
    assert_close(run(text, "cpu", X[0]), X[0, ::-1])


@NATIVE_SIGNATURE
def copy_memory(operands, results, config, length):
    source, destination = (ctypes.c_void_p.from_address(table) for table in (operands, results))
    ctypes.memmove(destination, source, X.nbytes)
    return int(config[:length])


@on_each_target
def test_a_native_target_sees_memory_in_its_layouts(target):
    attributes = ', backend_config="0", operand_layout_constraints={f32[2,3]{0,1}}'
    assert_close(run(calling(copy_memory, "f32[6]", attributes), target, X), X.T.ravel())
    with pytest.raises(hilo.HiloError, match=r"test\.target.* failed"):
        run(calling(copy_memory, attributes=', backend_config="3"'), target, X)


@on_each_target
def test_an_unknown_target_is_a_compile_error(target):
    with pytest.raises(hilo.HiloError, match="'missing' is not registered"):
        hilo.compile(module_of('ROOT y = f32[] custom-call(), custom_call_target="missing"'), target)


@pytest.mark.parametrize("target", ["name", 0, True, None])
def test_a_target_is_a_function_or_an_address(target):
    with pytest.raises(ArgumentError, match="function or an address"):
        hilo.register_custom_call("test.target", target)


ECHO = """
    t0 = after-all()
    in = ((c64[2], s32[]), token[]) infeed(t0)
    value = get-tuple-element(in), index=0
    t1 = get-tuple-element(in), index=1
    t2 = outfeed(value, t1)
    z = get-tuple-element(value), index=0
    n = negate(z)
    ROOT t3 = outfeed(n, t2)
"""


@on_each_target
def test_feeds_keep_their_order(target):
    echo, z = hilo.compile(module_of(ECHO), target), normal("c64", 2)
    echo.infeed.put((z, np.int32(5)))
    assert echo() is None
    assert_close((echo.outfeed.get_nowait(), echo.outfeed.get_nowait()), (z, 5, -z))


@on_each_target
def test_an_empty_infeed_times_out(target):
    echo = hilo.compile(module_of(ECHO), target)
    echo.infeed.timeout = 0.01
    with pytest.raises(hilo.HiloError, match="Nothing arrived on infeed"):
        echo()


@on_each_target
def test_a_conversation_with_another_thread(target):
    text = """
        x = f32[2,3] parameter(0)
        t0 = after-all()
        s = send(x, t0), channel_id=1, is_host_transfer=true
        t1 = send-done(s), channel_id=1, is_host_transfer=true
        r = (f32[2,3], u32[], token[]) recv(t1), channel_id=2, is_host_transfer=true
        d = recv-done(r), channel_id=2, is_host_transfer=true
        ROOT y = get-tuple-element(d), index=0
    """
    ask = hilo.compile(module_of(text), target)
    threading.Thread(target=lambda: ask.channels[2].put(-ask.channels[1].get(timeout=60))).start()
    assert_close(ask(X), -X)


@on_each_target
def test_trace(target, capsys):
    run('x = s32[] parameter(0)\n t = trace(x), tag="count"\n ROOT y = negate(x)', target, 3)
    assert capsys.readouterr().err == "count: 3\n"
