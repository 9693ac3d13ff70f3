"""Prefetching at an even pace: a list of the cache lines that will be needed next, for the tiles to work through.

A burst of prefetches fills the queue of misses and stalls the loads behind it, and the hardware foresees neither a
block of a wide array nor the start of the next task.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hilo.hlo.dims import Dim, Variable, most, product, total, tuning_size, variables_of
from hilo.kernel import terms
from hilo.kernel.nest import Nest, typical
from hilo.kernel.terms import Term
from hilo.targets.cpu.code.frame import Frame, word
from hilo.targets.cpu.code.llvm import I64, PTR, Function, Value, constant, integers
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.loops.accesses import address, lane_stride
from hilo.targets.cpu.machine import LINE_BYTES

_NEXT, _STEP, _FIRST = 0, 1, 8
"""A list's words: the place of the next address, how far that moves for each multiplication, then the addresses."""

_FRACTION = 32
"""The place and the step have this many bits after the point. A tile that comes too soon fetches a line again."""

_DENSITY_STEPS = 48
"""Densities are rounded up coarsely, so that similar kernels share their tiles."""

_SPARSE = 2 / _DENSITY_STEPS
_AT_ONCE = _MOST_FETCHES = 8
_FEWEST_LINES = 8


class Region(NamedTuple):
    """What `access` reads over `loops`, where `condition` holds; or as much from `shift` bytes further on."""

    scope: Scope
    access: Term
    loops: tuple[Variable, ...]
    condition: Value
    shift: Value = constant(I64, 0)


class _Runs(NamedTuple):
    """For each value of the region's loops, `length` bytes from its access."""

    region: Region
    length: Dim

    @property
    def most_lines(self) -> Dim:
        return product(most(v.extent) for v in self.region.loops) * (most(self.length) // LINE_BYTES + 2)

    @property
    def typical_lines(self) -> int:
        return math.prod(map(typical, self.region.loops)) * math.ceil(tuning_size(most(self.length)) / LINE_BYTES)


class PrefetchList(NamedTuple):
    """`density` is the most lines that it is likely to hold for each multiplication of vectors."""

    words: Value
    density: float


NO_PREFETCHES = PrefetchList(Value(PTR, "null", 0), 0)


def write_prefetch_list(frame: Frame, regions: Sequence[Region], work: Value, typical_work: int) -> PrefetchList:
    """A list that lasts for `work` multiplications."""
    code, room = frame.code, frame.machine.cache_bytes // LINE_BYTES
    wanted = [x for x in map(_as_runs, regions) if x and _FEWEST_LINES <= x.typical_lines <= room]
    if not wanted:
        return NO_PREFETCHES
    words, end = frame.reserve(8 * (_FIRST + total(x.most_lines for x in wanted) + _AT_ONCE)), [constant(I64, _FIRST)]
    for runs in wanted:
        with code.when(runs.region.condition, end):
            end[0] = _append(frame, runs.region.scope, runs, runs.region.loops, words, end[0])
    near = code.splat(code.cast("ptrtoint", words, "i64"), _AT_ONCE)  # For the fetches that run past the end.
    code.store(near, code.advance(words, end[0], "i64"))
    length = code.binary("shl", code.binary("sub", end[0], _FIRST), _FRACTION)
    code.store(code.binary("udiv", length, code.intrinsic("smax", work, 1)), code.advance(words, _STEP, "i64"))
    code.store(constant(I64, _FIRST << _FRACTION), code.advance(words, _NEXT, "i64"))
    density = sum(x.typical_lines for x in wanted) / max(typical_work, 1)
    return PrefetchList(words, math.ceil(density * _DENSITY_STEPS) / _DENSITY_STEPS)


class Prefetcher:
    """Works through a list in a loop, each round of which has `work` multiplications. The loop carries the place."""

    def __init__(self, code: Function, prefetches: PrefetchList, work: int) -> None:
        self._code, self._words = code, prefetches.words
        self._fetches = min(math.ceil(prefetches.density * work), _MOST_FETCHES)
        # The first-level cache is the better goal, but it can await only a few lines at once.
        self._level = 1 if prefetches.density <= _SPARSE else 2
        if self._fetches:
            self._step = code.binary("mul", word(code, self._words, _STEP), work)

    def start(self) -> Value:
        return word(self._code, self._words, _NEXT) if self._fetches else constant(I64, 0)

    def fetch(self, place: Value) -> Value:
        code = self._code
        if not self._fetches:
            return place
        first = code.advance(self._words, code.binary("lshr", place, _FRACTION), "i64")
        for number in range(self._fetches):
            code.prefetch(code.load(PTR, code.advance(first, number, "i64")), self._level)
        return code.binary("add", place, self._step)

    def finish(self, place: Value) -> None:
        if self._fetches:
            self._code.store(place, self._code.advance(self._words, _NEXT, "i64"))


def _as_runs(region: Region) -> _Runs | None:
    access = region.access
    used = variables_of(access.op.dim)
    if not all(v in region.loops or v in region.scope.positions or v.source in region.scope.values for v in used):
        return None
    used = used.union(*(variables_of(v.extent) for v in used))
    bare = terms.load(access.op.memory, access.op.dim, access.dtype)
    nest = Nest((bare,), tuple(v for v in region.loops if v in used)).coalesced()
    strides = {v: lane_stride(nest.offsets[0], v) for v in nest.loops if v not in nest.bounding}
    dense = {v: x for v, x in strides.items() if isinstance(x, int) and 0 < abs(x) * access.dtype.size < LINE_BYTES}
    if max(dense.values(), default=0) <= 0:
        return None
    scope = region.scope
    for v in dense:  # The shorter of them, such as a window's taps, stay on much the same lines.
        scope = scope.inside(v, scope.scalar(0))
    along = max(dense, key=lambda v: dense[v] * typical(v))
    loops = tuple(v for v in nest.loops if v not in dense)
    length = along.extent * dense[along] * access.dtype.size
    return _Runs(region._replace(scope=scope, access=nest.stores[0], loops=loops), length)


def _append(frame: Frame, scope: Scope, runs: _Runs, loops: Sequence[Variable], words: Value, end: Value) -> Value:
    code = frame.code
    if loops:
        with code.loop(0, scope.scalar(loops[0].extent), carry=[end]) as loop:
            loop.carried = [_append(frame, scope.inside(loops[0], loop.index), runs, loops[1:], words, *loop.carried)]
        return loop.carried[0]
    start = code.cast("ptrtoint", code.advance(address(frame, scope, runs.region.access), runs.region.shift), "i64")
    reach = code.binary("add", code.binary("and", start, LINE_BYTES - 1), scope.scalar(runs.length + LINE_BYTES - 1))
    lines = code.binary("udiv", code.intrinsic("smax", reach, 0), LINE_BYTES)
    steps = integers("i64", range(0, _AT_ONCE * LINE_BYTES, LINE_BYTES))
    with code.loop(0, lines, _AT_ONCE, [code.binary("add", code.splat(start, _AT_ONCE), steps)]) as loop:
        code.store(loop.carried[0], code.advance(words, code.binary("add", end, loop.index), "i64"))
        loop.carried = [code.binary("add", loop.carried[0], _AT_ONCE * LINE_BYTES)]
    return code.binary("add", end, lines)
