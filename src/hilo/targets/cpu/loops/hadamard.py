"""Hadamard's transform of a row, in place: butterflies first within each register, then between registers."""

from hilo.targets.cpu.code.llvm import I64, PTR, VOID, Function, Type, Unit, Value, floats


def emit_hadamard(code: Function, row: Value, length: Value, block: int, lanes: int) -> None:
    name = code.unit.once((_define, block, lanes), "hadamard", lambda name: _define(code.unit, name, block, lanes))
    code.call(VOID, name, row, length)


def _define(unit: Unit, name: str, block: int, lanes: int) -> None:
    with unit.function(name, [PTR, I64]) as code, code.loop(0, code.parameters[1], block) as loop:
        first = code.advance(code.parameters[0], loop.index, "float")
        places = [code.advance(first, offset, "float") for offset in range(0, block, lanes)]
        registers = [_within(code, code.load(Type("float", lanes), place)) for place in places]
        for x, place in zip(_between(code, registers), places):
            code.store(x, place)


def _within(code: Function, x: Value) -> Value:
    lanes = range(x.type.lanes)
    for apart in (1 << stage for stage in range(len(lanes).bit_length() - 1)):
        signs = floats([-1 if lane & apart else 1 for lane in lanes])
        x = code.intrinsic("fmuladd", x, signs, code.shuffle(x, [lane ^ apart for lane in lanes]))
    return x


def _between(code: Function, registers: list[Value]) -> list[Value]:
    if not (half := len(registers) // 2):
        return registers
    pairs = list(zip(_between(code, registers[:half]), _between(code, registers[half:])))
    return [code.binary(opcode, low, high) for opcode in ("fadd", "fsub") for low, high in pairs]
