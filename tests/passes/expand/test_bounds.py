"""A program with bounded sizes gives what NumPy gives on the part of each array that counts."""

import numpy as np
import pytest

import hilo
from tests.support.cpu import COMBINERS
from tests.support.oracles import assert_close, normal, on_each_target, run

# `x` has 5 columns, and at most 6 rows. The rows beyond its size hold other numbers.
PROGRAM = f"""
HloModule m
{COMBINERS}
less {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = compare(a, b), direction=LT }}
same {{ ROOT x = f32[6,5] parameter(0) }}
ones {{ x = f32[6,5] parameter(0)  one = f32[] constant(1)  ROOT r = f32[6,5] broadcast(one), dimensions={{}} }}
is_long {{ x = f32[6,5] parameter(0)  n = get-dimension-size(x), dimensions={{0}}  two = s32[] constant(2)
           ROOT c = compare(n, two), direction=GT }}
shorten {{ x = f32[6,5] parameter(0)  n = get-dimension-size(x), dimensions={{0}}  one = s32[] constant(1)
           m = subtract(n, one)  ROOT r = set-dimension-size(x, m), dimensions={{0}} }}
ENTRY main {{
  whole = f32[6,5] parameter(0)  n = s32[] parameter(1)  zero = f32[] constant(0)
  x = set-dimension-size(whole, n), dimensions={{0}}
  BODY
}}
"""
WHOLE = normal("f32", 6, 5)
TRANSPOSED = "t = transpose(x), dimensions={1,0}\n"


def sent_to_the_lesser(x):
    result, source, first_is_less = np.zeros_like(x), WHOLE[: len(x[1:])], x[:-1] < x[1:]
    result[:-1] += source * first_is_less
    result[1:] += source * ~first_is_less
    return result


CASES = {
    "ROOT r = negate(x)": np.negative,
    "ROOT r = get-dimension-size(x), dimensions={0}": len,
    "ROOT r = reduce(x, zero), dimensions={0}, to_apply=add_f32": lambda x: x.sum(0),
    "ROOT r = reduce(x, zero), dimensions={1}, to_apply=add_f32": lambda x: x.sum(1),
    "ROOT r = reduce-window(x, zero), window={size=2x1}, to_apply=add_f32": lambda x: x[:-1] + x[1:],
    "ROOT r = f32[5,5] dot(x, whole), lhs_contracting_dims={0}, rhs_contracting_dims={0}": lambda x: x.T @ x,
    "ROOT r = f32[6,6] dot(whole, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}": lambda x: WHOLE @ x.T,
    "ROOT r = f32[2,6,5] broadcast(x), dimensions={1,2}": lambda x: np.stack([x, x]),
    "ROOT r = reverse(x), dimensions={0,1}": np.flip,
    "ROOT r = slice(x), slice={[0:6], [1:3]}": lambda x: x[:, 1:3],
    "ROOT r = concatenate(x, whole, x), dimensions={0}": lambda x: np.concatenate([x, WHOLE, x]),
    "ROOT r = pad(x, zero), padding=1_2x0_0": lambda x: np.pad(x, [(1, 2), (0, 0)]),
    "ROOT r = f32[30] reshape(x)": np.ravel,
    TRANSPOSED + "ROOT r = f32[30] reshape(t)": lambda x: x.T.ravel(),
    "five = s32[] constant(5)\n ROOT r = f32[5,<=6] dynamic-reshape(x, five, n)": lambda x: x.reshape(5, len(x)),
    "ROOT r = sort(x), dimensions={0}, to_apply=less": lambda x: np.sort(x, 0),
    TRANSPOSED + "k = topk(t), k=2\n ROOT r = get-tuple-element(k), index=0": lambda x: -np.sort(-x.T)[:, :2],
    "ROOT r = fft(x), fft_type=RFFT, fft_length={5}": np.fft.rfft,
    TRANSPOSED + "ROOT r = fft(t), fft_type=RFFT, fft_length={6}": lambda x: (
        np.fft.rfft(x.T, 6) if len(x) else np.zeros((5, 4))
    ),
    "s = slice(whole), slice={[0:5], [0:5]}\n "
    "ROOT r = select-and-scatter(x, s, zero), window={size=2x1}, select=less, scatter=add_f32": sent_to_the_lesser,
    "ROOT r = while(x), condition=is_long, body=shorten": lambda x: x[:2],
    "ROOT r = while(whole), condition=is_long, body=shorten": lambda x: WHOLE[:2],
    "ROOT r = conditional(n, x, x), branch_computations={ones, same}": lambda x: x if len(x) else np.ones((6, 5)),
    "i = s32[6] iota(), iota_dimension=0\n ROOT r = scatter(whole, i, x), to_apply=add_f32, update_window_dims={1}, "
    "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1": (
        lambda x: np.concatenate([2 * x, WHOLE[len(x) :]])
    ),
    "i = s32[2] constant({4, 1})\n ROOT r = gather(x, i), offset_dims={0}, collapsed_slice_dims={1}, "
    "start_index_map={1}, index_vector_dim=1, slice_sizes={6,1}": lambda x: x[:, [4, 1]],
    "a = f32[1,6,5] reshape(x)\n one = f32[] constant(1)\n k = f32[2,5,1] broadcast(one), dimensions={}\n "
    "ROOT r = f32[1,5,1] convolution(a, k), window={size=2}, dim_labels=b0f_0io->b0f": (
        lambda x: (x[:-1] + x[1:]).sum(1).reshape(1, -1, 1)
    ),
}


@on_each_target
@pytest.mark.parametrize("body", CASES, ids=lambda body: body.rpartition("ROOT r = ")[2][:30])
def test_padding_never_counts(body, target):
    executable = hilo.compile(hilo.parse(PROGRAM.replace("BODY", body)), target)
    for size in (0, 1, 4, 6, 99):
        assert_close(executable(WHOLE, size), CASES[body](WHOLE[:size]), 1e-6)


@on_each_target
def test_a_bounded_parameter_takes_any_size_up_to_its_bound(target):
    text = (
        "x = f32[<=4,2] parameter(0)\n y = negate(x)\n n = get-dimension-size(x), dimensions={0}\n ROOT r = tuple(y, n)"
    )
    x = normal("f32", 3, 2)
    assert_close(run(text, target, x), (-x, 3))
    with pytest.raises(hilo.HiloError, match=r"argument 0 to be f32\[<=4,2\], not float32\[5, 2\]"):
        run(text, target, normal("f32", 5, 2))


@on_each_target
@pytest.mark.parametrize("lower", [False, True])
def test_matrices_may_have_a_bounded_order(lower, target):
    flag = f"lower={str(lower).lower()}"
    text = f"""
        whole = f32[5,5] parameter(0)  b = f32[5,2] parameter(1)  n = s32[] parameter(2)
        rows = set-dimension-size(whole, n), dimensions={{0}}
        a = set-dimension-size(rows, n), dimensions={{1}}
        factor = cholesky(a), {flag}
        x = triangular-solve(factor, b), left_side=true, {flag}
        ROOT r = tuple(factor, x)
    """
    a, b = np.full((5, 5), np.nan, np.float32), normal("f32", 5, 2)
    a[:3, :3], b[3:] = WHOLE[:3] @ WHOLE[:3].T, np.nan
    factor = np.linalg.cholesky(a[:3, :3], upper=not lower)
    assert_close(run(text, target, a, b, 3), (factor, np.linalg.solve(factor, b[:3])), 1e-5)


@on_each_target
def test_batch_norm_counts_only_the_rows_that_are_there(target):
    text = """
        x = f32[<=6,5] parameter(0)  scale = f32[5] parameter(1)
        ROOT r = batch-norm-training(x, scale, scale), epsilon=0, feature_index=1
    """
    x, scale = WHOLE[:4], WHOLE[5]
    assert_close(run(text, target, x, scale), ((x - x.mean(0)) / x.std(0) * scale + scale, x.mean(0), x.var(0)), 1e-5)


@on_each_target
def test_feeds_and_channels_carry_bounded_arrays_at_their_sizes(target):
    text = """
        start = after-all()
        fed = ((f32[<=4,2], s32[]), token[]) infeed(start)
        pair = get-tuple-element(fed), index=0  t1 = get-tuple-element(fed), index=1
        sending = send(pair, t1), channel_id=1, is_host_transfer=true
        t2 = send-done(sending), channel_id=1, is_host_transfer=true
        waiting = (f32[<=5], u32[], token[]) recv(t2), channel_id=2, is_host_transfer=true
        received = recv-done(waiting), channel_id=2, is_host_transfer=true
        x = get-tuple-element(received), index=0  t3 = get-tuple-element(received), index=1
        y = negate(x)
        ROOT end = outfeed(y, t3)
    """
    executable, pair = hilo.compile(hilo.parse(text), target), (WHOLE[:3, :2], np.int32(7))
    executable.infeed.put(pair)
    executable.channels[2].put(WHOLE[0, :2])
    executable()
    assert_close(executable.channels[1].get_nowait(), pair)
    assert_close(executable.outfeed.get_nowait(), -WHOLE[0, :2])
    executable.infeed.put((WHOLE[:, :2], np.int32(7)))
    with pytest.raises(hilo.HiloError, match=r"the value on infeed to be f32\[<=4,2\], not float32\[6, 2\]"):
        executable()


def test_an_op_without_a_rule_is_named():
    with pytest.raises(hilo.HiloError, match="all-reduce on arrays with bounded sizes"):
        run("x = f32[<=4] parameter(0)\n ROOT r = all-reduce(x), replica_groups={}, to_apply=add_f32", "reference")
