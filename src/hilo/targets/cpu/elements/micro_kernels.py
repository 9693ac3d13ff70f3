"""The instructions that multiply and add a register of sums: a row for each kind of factor and processor."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from hilo.hlo.dtypes import DType
from hilo.kernel.terms import DotWords, Term
from hilo.targets.cpu.code.llvm import Function, Type, Value, constant
from hilo.targets.cpu.machine import Machine

Step: TypeAlias = Callable[[Function, Value, Value, Value], Value]


class MicroKernel(NamedTuple):
    """`step(code, lhs, rhs, sums)` adds `depth` products to each lane of `sums`, on a processor that has `needs`.

    It holds each factor in `registers` registers. With more than `unrolled` steps in a round, LLVM would spill.
    With `seven_bits`, it is right only if the unsigned factor is below 128.
    """

    lhs: DType
    rhs: DType
    total: DType
    needs: str | None
    depth: int
    step: Step
    registers: int = 1
    unrolled: int = 4
    seven_bits: bool = False


def _multiply_add(code: Function, x: Value, y: Value, sums: Value) -> Value:
    return code.intrinsic("fmuladd", x, y, sums)


def _multiply_then_add(code: Function, x: Value, y: Value, sums: Value) -> Value:
    return code.binary("add", code.binary("mul", x, y), sums)


def _dot_bf16_pairs(code: Function, x: Value, y: Value, sums: Value) -> Value:
    if sums.type.lanes == 16:
        pairs = (code.bitcast(factor, Type("bfloat", 32)) for factor in (x, y))
        return code.call(sums.type, "llvm.x86.avx512bf16.dpbf16ps.512", sums, *pairs)
    words = [code.bitcast(factor, sums.type.of("i32")) for factor in (x, y)]
    for opcode, operand in ("shl", 16), ("and", -1 << 16):
        left, right = (code.bitcast(code.binary(opcode, word, operand), sums.type) for word in words)
        sums = _multiply_add(code, left, right, sums)
    return sums


def _term_by_term(lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
    depth = 32 // lhs.bits

    def terms_of(factor: Value, dtype: DType) -> list[Value]:
        """Each term of every word, extended to 32 bits."""
        words = code.resize(code.bitcast(factor, sums.type.of(f"i{depth * dtype.bits}")), "i32")
        raised = (code.binary("shl", words, 32 - (k + 1) * dtype.bits) for k in range(depth))
        return [code.binary("ashr" if dtype.is_signed else "lshr", term, 32 - dtype.bits) for term in raised]

    for left, right in zip(terms_of(x, lhs), terms_of(y, rhs)):
        sums = _multiply_then_add(code, left, right, sums)
    return sums


def _dot_halves(name: str, lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
    """Without VNNI, x86's product of bytes saturates. That of 16-bit numbers is exact, and as fast in the end."""
    products = code.call(sums.type, name, x, code.resize(y, "i16", rhs.is_signed))
    return _in_order(code, code.binary("add", sums, products))


def _dot_bytes(name: str, lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
    """It takes the unsigned factor first."""
    return code.call(sums.type, name, sums, *((y, x) if lhs.is_signed and not rhs.is_signed else (x, y)))


def _dot_seven_bits(names: str, lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
    """With a bit to spare, x86's product of bytes does not saturate."""
    of_bytes, of_halves = names.split()
    pairs = code.call(Type("i16", 2 * sums.type.lanes), of_bytes, *((y, x) if lhs.is_signed else (x, y)))
    return _in_order(code, code.binary("add", sums, code.call(sums.type, of_halves, pairs, constant(pairs.type, 1))))


def _dot_pairs(name: str, code: Function, x: Value, y: Value, sums: Value) -> Value:
    """Each lane has two 16-bit sums. Codes of four bits are too small to saturate those within a group."""
    halves, bytes_ = Type("i16", 2 * sums.type.lanes), Type("i8", 4 * sums.type.lanes)
    products = code.call(halves, name, code.bitcast(y, bytes_), code.bitcast(x, bytes_))
    return code.bitcast(_in_order(code, code.binary("add", code.bitcast(sums, halves), products)), sums.type)


def _dot_widening(sign: str, lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
    """Without Arm's dot product, bytes are multiplied into 16 bits, and neighbours added twice."""
    neon, halves = "llvm.aarch64.neon", zip(code.split(x, 8), code.split(y, 8))
    products = (code.call(Type("i16", 8), f"{neon}.{sign}mull.v8i16", *half) for half in halves)
    pairs = (code.call(sums.type, f"{neon}.{sign}addlp.v4i32.v8i16", half) for half in products)
    total = code.binary("add", sums, code.call(sums.type, f"{neon}.addp.v4i32", *pairs))
    # Without this empty assembly, LLVM starts all the multiplications first, and spills them.
    return code.emit(total.type, f'call {total.type} asm sideeffect "", "=w,0"({total})')


def _in_order(code: Function, total: Value) -> Value:
    """Without this empty assembly, LLVM regroups the additions of successive steps and runs out of registers."""
    return code.emit(total.type, f'call {total.type} asm "", "=v,0"({total})')


def _for_words(
    types: list[tuple[DType, DType]], needs: str, lanes: int, step: Callable[..., Value], name: str, **rest: Any
) -> list[MicroKernel]:
    """Rows for an instruction on so many `lanes`, which serve vectors of any length."""

    def in_registers(lhs: DType, rhs: DType, code: Function, x: Value, y: Value, sums: Value) -> Value:
        if sums.type.lanes < lanes:
            return _term_by_term(lhs, rhs, code, x, y, sums)
        depth = 32 // lhs.bits
        factors = (code.bitcast(v, Type(f"i{t.bits}", depth * sums.type.lanes)) for v, t in ((x, lhs), (y, rhs)))
        parts = zip(*(code.split(v, depth * lanes) for v in factors), code.split(sums, lanes))
        return code.join([step(name, lhs, rhs, code, *part) for part in parts])

    return [MicroKernel(x, y, DType.S32, needs, 32 // x.bits, partial(in_registers, x, y), **rest) for x, y in types]


_U8, _S8 = DType.U8, DType.S8
_MIXED, _HALVES = [(_U8, _S8), (_S8, _U8)], [(DType.S16, _S8), (DType.S16, _U8)]
_ANY = list(product((_S8, _U8), (_S8, _U8)))


def _without_vnni(needs: str, lanes: int, of_bytes: str, of_halves: str) -> list[MicroKernel]:
    return [
        *_for_words(_MIXED, needs, lanes, _dot_seven_bits, f"{of_bytes} {of_halves}", unrolled=2, seven_bits=True),
        *_for_words(_HALVES, needs, lanes, _dot_halves, of_halves, unrolled=2),
        MicroKernel(_S8, DType.U4, DType.S16, needs, 4, partial(_dot_pairs, of_bytes)),
    ]


MICRO_KERNELS = (  # The best come first.
    *_for_words(_MIXED, "avx512vnni", 16, _dot_bytes, "llvm.x86.avx512.vpdpbusd.512"),
    *_for_words(_MIXED, "avxvnni", 8, _dot_bytes, "llvm.x86.avx512.vpdpbusd.256"),
    *_for_words([(_S8, _S8)], "dotprod", 4, _dot_bytes, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    *_for_words([(_U8, _U8)], "dotprod", 4, _dot_bytes, "llvm.aarch64.neon.udot.v4i32.v16i8"),
    *_for_words([(_S8, _S8)], "neon", 4, _dot_widening, "s", registers=2, unrolled=1),
    *_for_words([(_U8, _U8)], "neon", 4, _dot_widening, "u", registers=2, unrolled=1),
    *_without_vnni("avx512bw", 16, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    *_without_vnni("avx2", 8, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    *(MicroKernel(x, y, DType.S32, None, 32 // x.bits, partial(_term_by_term, x, y), 2, 1) for x, y in _ANY + _HALVES),
    MicroKernel(DType.BF16, DType.BF16, DType.F32, needs="avx512bf16", depth=2, step=_dot_bf16_pairs),
    *(MicroKernel(t, t, t, None, 1, _multiply_add) for t in (DType.F32, DType.F64)),
    *(MicroKernel(t, t, t, None, 1, _multiply_then_add) for t in (DType.S32, DType.U32, DType.S64, DType.U64)),
)


def micro_kernel_for(
    lhs: DType, rhs: DType, total: DType, machine: Machine, seven_bits: bool = False
) -> MicroKernel | None:
    """The first whose types fit, and that the machine has."""
    fitting = (x for x in MICRO_KERNELS if (x.lhs, x.rhs, x.total) == (lhs, rhs, total) and x.seven_bits <= seven_bits)
    return next((x for x in fitting if x.needs is None or machine.has(x.needs)), None)


def nibble_kernel(machine: Machine) -> MicroKernel:
    """For signed bytes times 4-bit codes that have a byte each, and so are of either sign."""
    types = (_U8, DType.S32), (_S8, DType.S32), (DType.U4, DType.S16)
    return min(filter(None, (micro_kernel_for(_S8, *x, machine) for x in types)), key=MICRO_KERNELS.index)


def micro_kernel_of(product: Term, machine: Machine, swapped: bool = False) -> MicroKernel | None:
    """For a step of a sum of such products, which may take its factors the other way round."""
    lhs, rhs, seven_bits = (
        product.op.packed if isinstance(product.op, DotWords) else (product.dtype, product.dtype, False)
    )
    return micro_kernel_for(*((rhs, lhs) if swapped else (lhs, rhs)), product.dtype, machine, seven_bits)
