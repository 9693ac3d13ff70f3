"""Planning where in one block of memory each temporary lies."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, compress
from typing import NamedTuple

from hilo.buffers.program import ALIGNMENT
from hilo.hlo.dims import Dim, ceil_div, hint, terms_of


class Request(NamedTuple):
    """`size` bytes, from time `start` to time `end` inclusive."""

    size: Dim
    start: int
    end: int


def plan_offsets(requests: Sequence[Request]) -> tuple[list[Dim], Dim]:
    """An aligned offset for each request, and the bytes that all need.

    Sizes that are multiples of one symbolic unit are packed together, in a region of their own. So the plan is right
    for every value of the symbols, and an offset has at most one term for each unit.
    """
    regions: dict[Dim, dict[int, Request]] = defaultdict(dict)
    for number, request in enumerate(requests):
        if request.size != 0:
            count, unit = _in_units(request.size)
            regions[unit][number] = request._replace(size=count)
    offsets: list[Dim] = [0] * len(requests)
    base: Dim = 0
    for unit in sorted(regions, key=lambda unit: not isinstance(unit, int)):
        positions, height = _pack(list(regions[unit].values()))
        for number, position in zip(regions[unit], positions):
            offsets[number] = base + position * unit
        base += height * unit
    return offsets, base


def peak_bytes(requests: Sequence[Request]) -> int:
    """The most that is live at once, at the hinted sizes."""
    changes = [change for size, start, end in requests for change in ((start, hint(size)), (end + 1, -hint(size)))]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _in_units(size: Dim) -> tuple[int, Dim]:
    """A count and an aligned unit whose product is at least `size`."""
    if isinstance(size, int):
        return -(-size // ALIGNMENT), ALIGNMENT
    factor = math.gcd(*terms_of(size).values())
    if factor % ALIGNMENT == 0:
        return factor // ALIGNMENT, size // factor * ALIGNMENT
    return factor, ceil_div(size // factor, ALIGNMENT) * ALIGNMENT


def _pack(requests: Sequence[Request]) -> tuple[list[int], int]:
    """Place each request as low as it goes, trying other orders only while the result is not close to the floor."""
    sizes = [hint(request.size) for request in requests]
    orders = (
        lambda i: (-sizes[i], requests[i].start),
        lambda i: (-sizes[i] * (requests[i].end - requests[i].start + 1), requests[i].start),
        lambda i: (requests[i].start - requests[i].end, -sizes[i]),
        lambda i: (-sizes[i], -requests[i].end),
    )
    good_enough = peak_bytes(requests) * 1.02
    plans = []
    for key in orders:
        occupancy = _Occupancy(max(request.end for request in requests))
        positions = [0] * len(requests)
        for i in sorted(range(len(requests)), key=key):
            positions[i] = occupancy.place(sizes[i], requests[i].start, requests[i].end)
        plans.append((positions, max(position + size for position, size in zip(positions, sizes))))
        if plans[-1][1] <= good_enough:
            break
    return min(plans, key=lambda plan: plan[1])


class _Occupancy:
    """A segment tree over time, whose nodes hold the occupied addresses as sorted `[low, high, low, high, ...]`.

    Neighbouring blocks merge, so these lists stay short however many temporaries are live.
    """

    def __init__(self, last_time: int) -> None:
        self.leaves = 1 << last_time.bit_length()
        self.throughout: dict[int, list[int]] = defaultdict(list)
        self.sometime: dict[int, list[int]] = defaultdict(list)

    def place(self, size: int, start: int, end: int) -> int:
        """Occupy the lowest `size` addresses that are free from `start` to `end`."""
        spans = list(self._spans(start, end))
        ends = (start + self.leaves, end + self.leaves)
        above = {node >> level for node in ends for level in range(1, node.bit_length())}
        obstacles = [self.sometime[node] for node in spans] + [self.throughout[node] for node in above]
        position = _lowest_gap(list(chain.from_iterable(obstacles)), size)
        for edges in [self.throughout[node] for node in spans] + [self.sometime[node] for node in above.union(spans)]:
            _occupy(edges, position, position + size)
        return position

    def _spans(self, start: int, end: int) -> Iterator[int]:
        """The fewest nodes that cover exactly these times."""
        low, high = start + self.leaves, end + self.leaves + 1
        while low < high:
            if low & 1:
                yield low
            if high & 1:
                yield high - 1
            low, high = (low + 1) >> 1, high >> 1


def _lowest_gap(edges: list[int], size: int) -> int:
    """Among blocks that may overlap. Sorted apart, a gap lies between each high edge and the next low one."""
    lows, highs = sorted(edges[::2]), [0, *sorted(edges[1::2])]
    return next(compress(highs, map(size.__le__, map(operator.sub, lows, highs))), highs[-1])


def _occupy(edges: list[int], low: int, high: int) -> None:
    first, last = bisect_left(edges, low), bisect_right(edges, high)
    edges[first:last] = [low] * (first % 2 == 0) + [high] * (last % 2 == 0)
