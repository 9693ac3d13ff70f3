"""A valid use of every op, as HLO text."""

import re

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dtypes import Kind
from hilo.hlo.literal import Literal
from hilo.hlo.module import Module
from hilo.hlo.op import OPS
from hilo.hlo.text.parser import parse_module

_COMPUTATIONS = {
    "sum": "sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }\n",
    "above": "above { a = f32[] parameter(0)  b = f32[] parameter(1)  c = compare(a, b), direction=GT }\n",
    "double": "double { a = f32[3,4] parameter(0)  c = add(a, a) }\n",
    "square": "square { a = f32[3,4] parameter(0)  c = multiply(a, a) }\n",
    "small": """sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
        small { a = f32[3,4] parameter(0)  z = f32[] constant(0)  m = multiply(a, a)
        s = reduce(m, z), dimensions={0,1}, to_apply=sum  l = f32[] constant(900)
        c = compare(s, l), direction=LT }\n""",
}
_PARAMETERS = {
    **dict.fromkeys("xy", "f32[3,4]"),
    **dict.fromkeys("ij", "s32[3,4]"),
    "v": "f32[4]",
    "s": "f32[]",
    "k": "s32[]",
    "p": "pred[]",
    "u": "u32[3,4]",
    "z": "c64[3,4]",
    "image": "f32[2,4,5,6]",
    "kernel": "f32[6,2,2,3]",
    "state": "u64[2]",
    "rows": "s32[3,1]",
}
_TOKEN = "t = token[] after-all()\n"
_SEND = f"""{_TOKEN}a = send(x, t), channel_id=1, is_host_transfer=true
    b = send-done(a), channel_id=1, is_host_transfer=true"""
_RECV = f"""{_TOKEN}a = (f32[4], u32[], token[]) recv(t), channel_id=2, is_host_transfer=true
    b = recv-done(a), channel_id=2, is_host_transfer=true"""
_BEGINNINGS = {
    "begin-all-reduce": "to_apply=sum",
    "begin-reduce-scatter": "dimensions={1}, to_apply=sum",
    "begin-all-gather": "dimensions={1}",
    "begin-all-to-all": "dimensions={1}",
    "begin-collective-broadcast": "replica_groups={{0}}",
    "begin-collective-permute": "source_target_pairs={{0,0}}",
}
_BEGUN = {name: f"a = {name}(x), {rest}  r = f32[3,4] end-collective(a)" for name, rest in _BEGINNINGS.items()}
NOT_IN_XLA = (*_BEGUN, "end-collective", "dft", "dot-nibbles", "fma", "hadamard", "label", "running-fold")
_MATRIX = "a = f32[2,2] constant({{4, 1}, {1, 3}})\n"

EXAMPLES = {
    **{
        name: f"r = {name}({', '.join(('xy' if Kind.FLOAT in op.kinds else 'ij')[: 1 + issubclass(op, ops.Binary)])})"
        for name, op in OPS.items()
        if issubclass(op, ops.Unary | ops.Binary)
    },
    "add-dependency": f"{_TOKEN}r = add-dependency(x, t)",
    "after-all": f"{_TOKEN}r = after-all(t, t)",
    "all-gather": "r = all-gather(x), dimensions={1}, replica_groups={{0}}, channel_id=1, use_global_device_ids=true",
    "all-reduce": "r = all-reduce(x, v), to_apply=sum, replica_groups={{0}}",
    **_BEGUN,
    "end-collective": _BEGUN["begin-all-reduce"],
    "all-to-all": "r = all-to-all(x), dimensions={1}, replica_groups={{0}}",
    "batch-norm-grad": "a = abs(v)  r = batch-norm-grad(x, v, v, a, y), epsilon=0.25, feature_index=1",
    "batch-norm-inference": "a = abs(v)  r = batch-norm-inference(x, v, v, v, a), epsilon=0.25, feature_index=1",
    "batch-norm-training": "r = batch-norm-training(x, v, v), epsilon=0.25, feature_index=1",
    "bitcast": "a = f32[3,4]{0,1:T(2,2)} copy(x)  r = s32[2,2,4]{0,2,1} bitcast(a)",
    "bitcast-convert": "r = u8[3,4,4] bitcast-convert(x)",
    "broadcast": "r = f32[4,2,3] broadcast(x), dimensions={2,0}",
    "call": "r = call(x), to_apply=double",
    "cholesky": f"{_MATRIX}b = cholesky(a), lower=true  r = slice(b), slice={{[0:2], [0:1]}}",
    "clamp": "r = clamp(s, x, y)",
    "collective-broadcast": "r = collective-broadcast(x), replica_groups={{0}}",
    "collective-permute": "r = collective-permute(x), source_target_pairs={{0,0}}",
    "compare": "r = compare(x, y), direction=LE, type=TOTALORDER",
    "concatenate": "r = concatenate(x, y, x), dimensions={1}",
    "conditional": """a = conditional(p, x, y), true_computation=double, false_computation=square
        r = conditional(k, a, x, y), branch_computations={square, double, square}""",
    "constant": """r = (bf16[2], c128[], pred[3], u64[], f16[0,2]) constant(({1.5, -0.0}, (1, -inf), {true,
        false, true}, 18446744073709551615, {}))""",
    "convert": "a = pred[3,4] convert(z)  r = f16[3,4] convert(a)",
    "convolution": """r = f32[2,6,5,9] convolution(image, kernel), dim_labels=bf01_oi01->bf01, feature_group_count=2,
        window={size=2x3 stride=2x1 pad=1_0x2_3 lhs_dilate=2x1 rhs_dilate=1x1 rhs_reversal=0x1},
        operand_precision={high,highest}""",
    "copy": "r = f32[3,4]{0,1} copy(x)",
    "custom-call": """r = (f32[3,4]{0,1}, s32[]) custom-call(x), custom_call_target="example",
        backend_config={n = 1 : i32},
        api_version=API_VERSION_TYPED_FFI, operand_layout_constraints={f32[3,4]{0,1}},
        output_to_operand_aliasing={{0}: (0, {})}, custom_call_has_side_effect=true
        a = f32[] custom-call(r), custom_call_target="other", called_computations={sum}, backend_config="\\001"
        b = tuple(r, a)""",
    "dot": """r = f32[3] dot(x, i), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={1},
        rhs_contracting_dims={1}""",
    "dynamic-reshape": """a = s32[] constant(2)  b = s32[] constant(8)
        c = f32[<=3,4] set-dimension-size(x, a), dimensions={0}
        d = f32[<=12] dynamic-reshape(c, b)  zero = f32[] constant(0)
        r = reduce(d, zero), dimensions={0}, to_apply=sum""",
    "dynamic-slice": "a = u8[] convert(k)  r = dynamic-slice(x, k, a), dynamic_slice_sizes={2,1}",
    "dynamic-update-slice": "a = f32[2,2] reshape(v)  r = dynamic-update-slice(x, a, k, k)",
    "dft": "a = f32[1,1,3,4] reshape(x)  r = dft(a), length=6, sign=-1, frequencies=4",
    "fft": "r = fft(x), fft_type=RFFT, fft_length={3,4}",
    "fma": "r = fma(x, y, x)",
    "fusion": "r = fusion(x), kind=kLoop, calls=square",
    "gather": """r = gather(x, rows), offset_dims={1}, collapsed_slice_dims={}, start_index_map={1}, index_vector_dim=1,
        slice_sizes={1,2}, operand_batching_dims={0}, start_indices_batching_dims={0}""",
    "get-dimension-size": "r = get-dimension-size(x), dimensions={1}",
    "get-tuple-element": "a = tuple(x, i)  r = get-tuple-element(a), index=1",
    "label": "r = label(x), part=scores",
    "hadamard": "a = f32[3,2,64] broadcast(s), dimensions={}  b = f32[3,2,64] iota(), iota_dimension=2\n"
    "c = add(a, b)  r = hadamard(c), block=32",
    "dot-nibbles": "a = s8[3,64] iota(), iota_dimension=1\n"
    "b = s32[1,2,4] constant({{{7, -9, 305419896, -1}, {0, 1, 2, 3}}})\n"
    "c = s8[1,2] constant({{3, 16}})  d = s8[1,2] constant({{-20, -128}})  r = dot-nibbles(a, b, c, d)",
    "infeed": f'{_TOKEN}r = ((f32[4], s32[]), token[]) infeed(t), infeed_config="a"',
    "iota": "r = u8[2,3] iota(), iota_dimension=1",
    "map": "r = map(x, y), to_apply=sum",
    "opt-barrier": "a = tuple(x, k)  r = opt-barrier(a)",
    "outfeed": f"{_TOKEN}r = outfeed(x, t), outfeed_shape=f32[3,4]",
    "pad": "r = pad(x, s), padding=1_-1_2x0_2_0",
    "parameter": "r = tuple(x)",
    "partition-id": "r = partition-id()",
    "recv": _RECV,
    "recv-done": _RECV,
    "reduce": "zero = f32[] constant(0)  r = reduce(x, zero), dimensions={0}, to_apply=sum",
    "reduce-precision": "r = reduce-precision(x), exponent_bits=3, mantissa_bits=2",
    "reduce-scatter": "r = reduce-scatter(x), dimensions={0}, to_apply=sum, replica_groups={{0}}",
    "reduce-window": """zero = f32[] constant(0)
        r = reduce-window(x, zero), window={size=2x2 stride=1x2 pad=0_1x1_0 lhs_dilate=2x1 rhs_dilate=1x2},
        to_apply=sum""",
    "running-fold": "zero = f32[] constant(0)  r = running-fold(x, zero), to_apply=sum",
    "replica-id": "r = replica-id()",
    "reshape": "r = f32[2,6] reshape(x)",
    "reverse": "r = reverse(x), dimensions={1}",
    "rng": "r = f32[5] rng(s, s), distribution=rng_normal",
    "rng-bit-generator": "r = (u64[2], u32[5]) rng-bit-generator(state), algorithm=rng_three_fry",
    "rng-get-and-update-state": "r = rng-get-and-update-state(), delta=4",
    "scatter": """a = slice(y), slice={[0:3], [0:1]}
        r = scatter(x, rows, a), update_window_dims={1}, inserted_window_dims={}, scatter_dims_to_operand_dims={1},
        index_vector_dim=1, input_batching_dims={0}, scatter_indices_batching_dims={0}, unique_indices=true,
        to_apply=sum""",
    "select": "r = select(p, x, y)",
    "select-and-scatter": """a = slice(y), slice={[0:2], [0:2]}  zero = f32[] constant(0)
        r = select-and-scatter(x, a, zero), window={size=2x2 stride=2x2 pad=0_1x0_0}, select=above, scatter=sum""",
    "send": _SEND,
    "send-done": _SEND,
    "set-dimension-size": """a = s32[] constant(3)  b = f32[<=4] set-dimension-size(v, a), dimensions={0}
        zero = f32[] constant(0)  r = reduce(b, zero), dimensions={0}, to_apply=sum""",
    "sign": "a = sign(u)  b = abs(u)  c = sign(x)  r = tuple(a, b, c)",
    "slice": "r = slice(x), slice={[1:3], [0:4:3]}",
    "sort": "r = sort(x), dimensions={0}, is_stable=true, to_apply=above",
    "topk": "a = topk(x), k=2  b = topk(x), k=3, largest=false  c = topk(i), k=3, largest=false  r = tuple(a, b, c)",
    "trace": 'r = trace(x), tag="x"',
    "transpose": "r = transpose(image), dimensions={2,0,3,1}",
    "triangular-solve": f"""{_MATRIX}b = f32[2,6] reshape(x)
        r = triangular-solve(a, b), left_side=true, lower=true, transpose_a=TRANSPOSE""",
    "tuple": "a = tuple()  b = tuple(x, a)  r = tuple(b, k)",
    "while": "r = while(x), condition=small, body=double",
}


def example(name, dtype="f32"):
    """With another `dtype` in place of f32, the op may refuse it."""
    assert name in EXAMPLES, f"Add an example of {name} to {__file__}."
    text = EXAMPLES[name]
    used = [word for word in _PARAMETERS if re.search(rf"[(, ]{word}[,)]", text)]
    parameters = "".join(f"{word} = {_PARAMETERS[word]} parameter({number})\n" for number, word in enumerate(used))
    computations = "".join(lines for word, lines in _COMPUTATIONS.items() if re.search(rf"\b{word}\b", text))
    module = parse_module(_in_type(computations + parameters + text, dtype))
    assert any(node.op.name == name for node in module.instructions)
    return module


def _in_type(text, dtype):
    spelled = {"pred": "constant(false)", "c64": "constant((0, 0))", "c128": "constant((0, 0))"}
    return re.sub(r"\bf32\b", dtype, text).replace("constant(0)", spelled.get(dtype, "constant(0)"))


def constant_module(array):
    return Module("m", Builder().computation("main", [], lambda b: b.emit(ops.Constant(Literal(array)))))
