"""Loads and stores, by how their offsets move from lane to lane."""

from collections.abc import Container, Hashable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import repeat

from hilo.hlo import ops
from hilo.hlo.dims import Dim, Variable, exact_quotient, variables_of
from hilo.hlo.indexing import stride_along
from hilo.kernel.terms import TRANSFORMED, TRUE, Load, Term
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import Type, Value, constant, zeros
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements.elementwise import from_memory, memory_element, to_memory
from hilo.targets.cpu.loops.gathers import WORD_LANES, gather, gather_nearby

SHORT_STRIDES = (-1, 2, 3, 4)
"""Strides that one wide access and a shuffle serve better than a gather."""


def lane_stride(offset: Dim, lane: Variable) -> Dim | None:
    """How far apart neighbouring lanes lie; None if that varies."""
    through_data = any(v.source and lane in v.source.variables for v in variables_of(offset))
    return None if through_data else stride_along(offset, lane)


def address(frame: Frame, scope: Scope, access: Term, offset: Dim | None = None) -> Value:
    """Where the first lane of a load or a store lies, or else another `offset` in its memory."""
    parts = access.op.parts if isinstance(access.op, Load) else 1
    index = scope.scalar((access.op.dim if offset is None else offset) // parts)
    start = scope.values[access.args[1]] if access.op.memory is TRANSFORMED else frame.pointers[access.op.memory]
    return frame.code.advance(start, index, memory_element(access.dtype))


def emit_load(frame: Frame, scope: Scope, term: Term) -> Value:
    raw = _load(frame, scope, term) if term.op.parts == 1 else _load_packed(frame, scope, term)
    return from_memory(frame.code, frame.machine, raw, term.dtype)


def _load_packed(frame: Frame, scope: Scope, term: Term) -> Value:
    """Along a dense row, lanes that are `parts` apart lie at one place in consecutive bytes. Others are gathered."""
    code, offset, parts = frame.code, term.op.dim, term.op.parts
    width, mask = scope.width_of(term.variables), _mask(scope, term, [term.args[0]])

    def shifted(raw: Value, place: Value) -> Value:
        return code.binary("lshr", raw, code.splat(code.resize(place, "i8"), raw.type.lanes))

    if width < 2 * parts or _stride(scope, term) != 1:
        places = code.splat(scope.vector(offset // parts), width)
        pointers = code.advance(frame.pointers[term.op.memory], places)
        if mask and width == 1:
            pointers, mask = code.select(mask, pointers, code.unit.data(bytes(1))), None
        raw = code.load(Type("i8", width), pointers, mask)
        return shifted(raw, scope.vector(offset % parts * (8 // parts)))
    assert scope.lanes
    starts_byte = exact_quotient(offset - scope.lanes.variable, parts) is not None
    runs = []
    for part in range(parts):
        own_mask = mask and code.shuffle(mask, range(part, width, parts))
        start = address(frame, scope, term, offset if starts_byte else offset + part)
        place = part if starts_byte else (offset + part) % parts
        runs.append(shifted(code.load(Type("i8", width // parts), start, own_mask), scope.scalar(place * (8 // parts))))
    while runs[1:]:
        half, count = len(runs) // 2, runs[0].type.lanes
        in_turn = [lane + side for lane in range(count) for side in (0, count)]
        runs = [code.shuffle(x, in_turn, y) for x, y in zip(runs[:half], runs[half:])]
    return runs[0]


def _load(frame: Frame, scope: Scope, term: Term) -> Value:
    code, stride = frame.code, _stride(scope, term)
    kind = Type(memory_element(term.dtype), scope.width_of(term.variables))
    if kind.lanes > 1 and stride not in (1, *SHORT_STRIDES):
        return _gather(frame, scope, term, kind)
    for_all, by_lane = _conditions(scope, term.args[0])
    mask, places, wide = _mask(scope, term, by_lane), None, kind
    if kind.lanes == 1 or stride == 1:
        pointer = address(frame, scope, term)
    else:
        assert isinstance(stride, int)
        pointer, places, mask = _spread(frame, scope, term, stride, mask)
        wide = kind.times(kind.lanes * _span(stride))
    if for_all:  # Reading zeros needs no mask, and a masked load from an unmapped page is very slow.
        pointer = code.select(_all_of(scope, for_all), pointer, code.unit.data(bytes(wide.lanes * term.dtype.size)))
    value = code.load(wide, pointer, mask)
    return code.shuffle(value, places) if places else value


def _gather(frame: Frame, scope: Scope, term: Term, kind: Type) -> Value:
    code, mask, index = frame.code, _mask(scope, term, [term.args[0]]), scope.split(term.op.dim)[1]
    start, offsets = _start_and_offsets(frame, scope, term)
    if _stride(scope, term) is not None:
        return code.load(kind, code.advance(start, offsets, kind.element), mask)
    are_words = frame.machine.has("avx512f") and kind.bits == offsets.type.bits == 32 and kind.lanes >= WORD_LANES
    if are_words and isinstance(index, Variable) and index.source and term.args[0] is TRUE:
        masks = code.split(mask, WORD_LANES) if mask else repeat(None)
        length, one = scope.scalar(index.extent), kind.times(WORD_LANES)
        parts = zip(code.split(offsets, WORD_LANES), masks)
        return code.join([gather_nearby(code, one, start, length, *part) for part in parts])
    return gather(code, kind, start, offsets, mask)


def _conditions(scope: Scope, guard: Term) -> tuple[list[Term], list[Term]]:
    """A guard as the conditions that are the same in all lanes, and those that are not."""
    waiting, for_all, by_lane = [guard] * (guard is not TRUE), [], []
    for condition in waiting:
        if scope.width_of(condition.variables) == 1:
            for_all.append(condition)
        elif isinstance(condition.op, ops.And) and all(x in scope.values for x in condition.args):
            waiting += condition.args
        else:
            by_lane.append(condition)
    return for_all, by_lane


def emit_stores(frame: Frame, scope: Scope, stores: Sequence[Term], uncached: Container[Hashable]) -> None:
    """Strided stores that fill each other's gaps become one, since masked stores are slow on some processors."""
    by_place = {(x.op.memory, x.op.dim): x for x in stores if x.args[0] is TRUE}
    done: set[Term] = set()
    for store in (x for x in stores if x not in done):
        stride = _stride(scope, store)
        apart = range(stride) if isinstance(stride, int) and stride in SHORT_STRIDES else ()
        group = [x for k in apart if (x := by_place.get((store.op.memory, store.op.dim + k))) and x not in done]
        if len(group) == stride and group[:1] == [store]:
            _store_in_turn(frame, scope, group)
            done.update(group)
        else:
            _store(frame, scope, store, store.op.memory in uncached)


def _stored_value(frame: Frame, scope: Scope, store: Term) -> Value:
    raw = to_memory(frame.code, frame.machine, scope.values[store.args[1]], store.dtype)
    return frame.code.splat(raw, scope.width_of(store.variables))


def _store_in_turn(frame: Frame, scope: Scope, stores: Sequence[Term]) -> None:
    code, values = frame.code, [_stored_value(frame, scope, store) for store in stores]
    width, mask = values[0].type.lanes, _mask(scope, stores[0], [])
    whole = code.join([*values, *values[: _span(len(values)) - len(values)]])
    lanes = [(lane, number) for lane in range(width) for number in range(len(values))]
    mask = mask and code.shuffle(mask, [lane for lane, _ in lanes])
    code.store(
        code.shuffle(whole, [number * width + lane for lane, number in lanes]), address(frame, scope, stores[0]), mask
    )


def _store(frame: Frame, scope: Scope, term: Term, past_caches: bool) -> None:
    code, raw, stride = frame.code, _stored_value(frame, scope, term), _stride(scope, term)
    width, (for_all, by_lane) = raw.type.lanes, _conditions(scope, term.args[0])
    mask = _mask(scope, term, by_lane)
    with code.when(_all_of(scope, for_all)) if for_all else nullcontext():
        if past_caches and stride == 1 and mask is None and width * term.dtype.size >= frame.machine.vector_bytes:
            code.stream(raw, address(frame, scope, term))
        elif width == 1 or stride == 1:
            code.store(raw, address(frame, scope, term), mask)
        elif stride in SHORT_STRIDES:
            pointer, places, wide_mask = _spread(frame, scope, term, stride, mask)
            code.store(code.shuffle(raw, _inverse(places, _span(stride), 0)), pointer, wide_mask)
        else:
            code.store(raw, _pointers(frame, scope, term), mask)


def _all_of(scope: Scope, conditions: Sequence[Term]) -> Value:
    return reduce(partial(scope.code.binary, "and"), (scope.values[x] for x in conditions))


def _stride(scope: Scope, access: Term) -> Dim | None:
    return lane_stride(access.op.dim, scope.lanes.variable) if scope.lanes else 0


def _mask(scope: Scope, access: Term, conditions: Sequence[Term]) -> Value | None:
    width = scope.width_of(access.variables)
    masks = [scope.code.splat(scope.values[x], width) for x in conditions if x is not TRUE]
    masks += [scope.lanes.mask] if scope.lanes and scope.lanes.mask and width > 1 else []
    return reduce(partial(scope.code.binary, "and"), masks) if masks else None


def _start_and_offsets(frame: Frame, scope: Scope, access: Term) -> tuple[Value, Value]:
    shared, varying = scope.split(access.op.dim)
    offsets = frame.code.splat(scope.vector(varying), scope.width_of(access.variables))
    return address(frame, scope, access, shared), offsets


def _pointers(frame: Frame, scope: Scope, access: Term) -> Value:
    return frame.code.advance(*_start_and_offsets(frame, scope, access), memory_element(access.dtype))


def _span(stride: int) -> int:
    return 1 << (abs(stride) - 1).bit_length()


def _spread(
    frame: Frame, scope: Scope, access: Term, stride: int, mask: Value | None
) -> tuple[Value, list[int], Value | None]:
    """One wide access that covers all lanes: its address, each lane's place in it, and its mask."""
    width = scope.width_of(access.variables)
    first = min(stride * (width - 1), 0)
    places = [stride * lane - first for lane in range(width)]
    if mask or stride > 1:
        narrow = mask or constant(Type("i1", width), 1)
        wide = frame.code.shuffle(narrow, _inverse(places, _span(stride), width), zeros(narrow.type))
        # Without mask registers, LLVM 22 may load the whole of a vector that it can tell is masked off.
        mask = frame.code.hidden(wide) if mask and not frame.machine.has("avx512f") else wide
    return address(frame, scope, access, access.op.dim + first), places, mask


def _inverse(places: list[int], span: int, filler: int) -> list[int]:
    lanes = {place: lane for lane, place in enumerate(places)}
    return [lanes.get(place, filler) for place in range(span * len(places))]
