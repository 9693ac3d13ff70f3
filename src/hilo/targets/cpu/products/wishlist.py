"""Prefetching at an even pace: a list of the cache lines that will be needed next, for the tiles to work through.

A burst of prefetches fills the queue of misses and stalls the loads behind it, and the hardware foresees neither a
block of a wide array nor the start of the next task.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hilo.hlo.dims import Dim, Variable, most, product, total, tuning_size, variables_of
from hilo.kernel import terms
from hilo.kernel.nest import Nest, typical
from hilo.kernel.terms import Load, Store, Term
from hilo.targets.cpu.code.frame import Frame, word
from hilo.targets.cpu.code.llvm import PTR, Function, Value, integers
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.loops.accesses import address, lane_stride
from hilo.targets.cpu.machine import LINE_BYTES

_NEXT, _WRITES, _END, _PACE, _FIRST = 0, 1, 2, 3, 8
"""A list's words: the places of the next address, of the first that will be written to, and past the last; how many
to fetch in a round; then the addresses."""

_AT_ONCE = 8
_FEWEST_LINES = 8


class Wish(NamedTuple):
    """What `access` touches over `loops`, where `condition` holds."""

    scope: Scope
    access: Term
    loops: tuple[Variable, ...]
    condition: Value


class _Runs(NamedTuple):
    """For each value of the wish's loops, `length` bytes from its access."""

    wish: Wish
    length: Dim

    @property
    def most_lines(self) -> Dim:
        return product(most(v.extent) for v in self.wish.loops) * (most(self.length) // LINE_BYTES + 2)


def write_wishlist(frame: Frame, wishes: Sequence[Wish], rounds: Value) -> Value | None:
    """A list that takes `rounds` rounds to work through; None if nothing is worth fetching."""
    code, room = frame.code, frame.machine.cache_bytes // LINE_BYTES
    wanted = [x for x in map(_as_runs, wishes) if x and _FEWEST_LINES <= tuning_size(x.most_lines) <= room]
    if not wanted:
        return None
    words = frame.reserve(8 * (_FIRST + total(x.most_lines for x in wanted) + _AT_ONCE))
    end, ends = [frame.scope.scalar(_FIRST)], []
    for kind in (Load, Store):
        for runs in wanted:
            if isinstance(runs.wish.access.op, kind):
                with code.when(runs.wish.condition, end):
                    end[0] = _append(frame, runs.wish.scope, runs, runs.wish.loops, words, end[0])
        ends.append(end[0])
    rounds = code.intrinsic("smax", rounds, 1)
    pace = code.binary("udiv", code.binary("add", code.binary("sub", end[0], _FIRST + 1), rounds), rounds)
    for place, value in zip((_NEXT, _WRITES, _END, _PACE), (frame.scope.scalar(_FIRST), *ends, pace)):
        code.store(value, code.advance(words, place, "i64"))
    return words


def _as_runs(wish: Wish) -> _Runs | None:
    access = wish.access
    used = variables_of(access.op.dim)
    if any(v not in wish.loops and v not in wish.scope.positions for v in used):
        return None
    used = used.union(*(variables_of(v.extent) for v in used))
    memory, offset, zero = access.op.memory, access.op.dim, terms.constant(0, access.dtype)
    bare = terms.store(memory, offset, zero) if isinstance(access.op, Store) else terms.load(memory, offset, zero.dtype)
    nest = Nest((bare,), tuple(v for v in wish.loops if v in used)).coalesced()
    strides = {v: lane_stride(nest.offsets[0], v) for v in nest.loops if v not in nest.bounding}
    dense = {v: x for v, x in strides.items() if isinstance(x, int) and 0 < x * access.dtype.size < LINE_BYTES}
    if not dense:
        return None
    scope = wish.scope
    for v in dense:  # The shorter of them, such as a window's taps, stay on much the same lines.
        scope = scope.inside(v, scope.scalar(0))
    along = max(dense, key=lambda v: dense[v] * typical(v))
    loops = tuple(v for v in nest.loops if v not in dense)
    return _Runs(Wish(scope, nest.stores[0], loops, wish.condition), along.extent * dense[along] * access.dtype.size)


def _append(frame: Frame, scope: Scope, runs: _Runs, loops: Sequence[Variable], words: Value, end: Value) -> Value:
    code = frame.code
    if loops:
        with code.loop(0, scope.scalar(loops[0].extent), carry=[end]) as loop:
            loop.carried = [_append(frame, scope.inside(loops[0], loop.index), runs, loops[1:], words, *loop.carried)]
        return loop.carried[0]
    start = code.cast("ptrtoint", address(frame, scope, runs.wish.access), "i64")
    reach = code.binary("add", code.binary("and", start, LINE_BYTES - 1), scope.scalar(runs.length + LINE_BYTES - 1))
    lines = code.binary("udiv", code.intrinsic("smax", reach, 0), LINE_BYTES)
    steps = integers("i64", range(0, _AT_ONCE * LINE_BYTES, LINE_BYTES))
    with code.loop(0, lines, _AT_ONCE, [code.binary("add", code.splat(start, _AT_ONCE), steps)]) as loop:
        code.store(loop.carried[0], code.advance(words, code.binary("add", end, loop.index), "i64"))
        loop.carried = [code.binary("add", loop.carried[0], _AT_ONCE * LINE_BYTES)]
    return code.binary("add", end, lines)


def fetch_share(code: Function, words: Value) -> None:
    """Prefetch one round's part of a list."""
    first = word(code, words, _NEXT)
    stop = code.intrinsic("smin", code.binary("add", first, word(code, words, _PACE)), word(code, words, _END))
    code.store(stop, code.advance(words, _NEXT, "i64"))
    middle = code.intrinsic("smax", first, code.intrinsic("smin", stop, word(code, words, _WRITES)))
    for span, to_write in (((first, middle), False), ((middle, stop), True)):
        with code.loop(*span) as loop:
            code.prefetch(code.load(PTR, code.advance(words, loop.index, "i64")), level=2, to_write=to_write)
