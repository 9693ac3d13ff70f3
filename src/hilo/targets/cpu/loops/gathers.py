"""Loads whose lanes lie where data says. Many processors' own gathers take three cycles a lane."""

from hilo.targets.cpu.code.llvm import Function, Type, Value, integers

WORD_LANES = 16


def gather(code: Function, kind: Type, start: Value, offsets: Value, mask: Value | None) -> Value:
    """By single loads, unless some lanes are off. An offset too is quicker to load than to take from a register."""
    if mask:
        return code.load(kind, code.advance(start, offsets, kind.element), mask)
    one, memory = offsets.type.times(1), code.stack(kind.lanes * offsets.type.bits // 8)
    code.store(offsets, memory)
    vector = Value(kind, "poison")
    for lane in range(kind.lanes):
        offset = code.emit(one, f"load volatile {one}, {code.advance(memory, lane, one.element)}")
        x = code.load(kind.times(1), code.advance(start, offset, kind.element))
        vector = code.emit(kind, f"insertelement {vector}, {x}, i32 {lane}")
    return vector


def gather_nearby(code: Function, kind: Type, row: Value, length: Value, offsets: Value, mask: Value | None) -> Value:
    """For AVX-512. Offsets often lie just after the first, as in resizing. Then two registers hold every element."""
    first, window, words = code.shuffle(offsets, [0]), 2 * WORD_LANES, kind.of("i32")
    places = code.binary("sub", offsets, code.splat(first, WORD_LANES))
    places = code.select(mask, places, 0) if mask else places
    are_far = code.compare("ne", code.bitcast(code.compare("uge", places, window), Type(f"i{WORD_LANES}")), 0)
    left = code.splat(code.binary("sub", code.resize(length, "i32"), first), window)
    is_inside = code.compare("slt", integers("i32", range(window)), left)
    low, high = code.split(code.load(words.times(window), code.advance(row, first, "i32"), is_inside), WORD_LANES)
    result = [code.bitcast(code.call(words, "llvm.x86.avx512.vpermi2var.d.512", low, places, high), kind)]
    with code.when(are_far, result):
        result[0] = gather(code, kind, row, offsets, mask)
    return result[0]
