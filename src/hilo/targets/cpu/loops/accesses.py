"""Loads and stores, by how their offsets move from lane to lane."""

from hilo.hlo import ops
from hilo.hlo.dims import Dim, Variable, variables_of
from hilo.hlo.indexing import stride_along
from hilo.kernel.terms import TRUE, Term
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import Type, Value, constant, zeros
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements.elementwise import from_memory, memory_element, to_memory

SHORT_STRIDES = (-1, 2, 3, 4)
"""Strides that one wide access and a shuffle serve better than a gather."""


def lane_stride(offset: Dim, lane: Variable) -> Dim | None:
    """How far apart neighbouring lanes lie; None if that varies."""
    through_data = any(v.source and lane in v.source.variables for v in variables_of(offset))
    return None if through_data else stride_along(offset, lane)


def address(frame: Frame, scope: Scope, access: Term, offset: Dim | None = None) -> Value:
    """Where the first lane of a load or a store lies, or else another `offset` in its memory."""
    index = scope.scalar(access.op.dim if offset is None else offset)
    return frame.code.advance(frame.pointers[access.op.memory], index, memory_element(access.dtype))


def emit_load(frame: Frame, scope: Scope, term: Term) -> Value:
    return from_memory(frame.code, frame.machine, _load(frame, scope, term), term.dtype)


def _load(frame: Frame, scope: Scope, term: Term) -> Value:
    code = frame.code
    kind = Type(memory_element(term.dtype), scope.width_of(term.variables))
    mask, stride = _mask(scope, term), _stride(scope, term)
    if kind.lanes == 1:
        pointer = address(frame, scope, term)
        return code.load(kind, code.select(mask, pointer, code.unit.data(bytes(8))) if mask else pointer)
    if stride == 1:
        return code.load(kind, _unless_unused(frame, scope, term, address(frame, scope, term)), mask)
    if stride in SHORT_STRIDES:
        pointer, places, wide_mask = _spread(frame, scope, term, stride, mask)
        wide = code.load(kind.times(kind.lanes * _span(stride)), _unless_unused(frame, scope, term, pointer), wide_mask)
        return code.shuffle(wide, places)
    return code.load(kind, _pointers(frame, scope, term), mask)


def _unless_unused(frame: Frame, scope: Scope, load: Term, pointer: Value) -> Value:
    """The array's start if the guard rules out all lanes alike: a masked load from an unmapped page is very slow."""
    conditions = [load.args[0]]
    for condition in conditions:
        if scope.width_of(condition.variables) > 1:
            conditions += condition.args if isinstance(condition.op, ops.And) else ()
        elif condition is not TRUE and condition in scope.values:
            pointer = frame.code.select(scope.values[condition], pointer, frame.pointers[load.op.memory])
    return pointer


def emit_store(frame: Frame, scope: Scope, term: Term, past_caches: bool = False) -> None:
    code, width = frame.code, scope.width_of(term.variables)
    raw = code.splat(to_memory(code, frame.machine, scope.values[term.args[1]], term.dtype), width)
    mask, stride = _mask(scope, term), _stride(scope, term)
    if past_caches and stride == 1 and mask is None and width * term.dtype.size >= frame.machine.vector_bytes:
        code.stream(raw, address(frame, scope, term))
    elif width == 1 or stride == 1:
        code.store(raw, address(frame, scope, term), mask)
    elif stride in SHORT_STRIDES:
        pointer, places, wide_mask = _spread(frame, scope, term, stride, mask)
        code.store(code.shuffle(raw, _inverse(places, _span(stride), 0)), pointer, wide_mask)
    else:
        code.store(raw, _pointers(frame, scope, term), mask)


def _stride(scope: Scope, access: Term) -> Dim | None:
    return lane_stride(access.op.dim, scope.lanes.variable) if scope.lanes else 0


def _mask(scope: Scope, access: Term) -> Value | None:
    width = scope.width_of(access.variables)
    tail = scope.lanes.mask if scope.lanes and width > 1 else None
    if access.args[0] is TRUE:
        return tail
    guard = scope.code.splat(scope.values[access.args[0]], width)
    return scope.code.binary("and", guard, tail) if tail else guard


def _pointers(frame: Frame, scope: Scope, access: Term) -> Value:
    shared, varying = scope.split(access.op.dim)
    offsets = frame.code.splat(scope.vector(varying), scope.width_of(access.variables))
    return frame.code.advance(address(frame, scope, access, shared), offsets, memory_element(access.dtype))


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
