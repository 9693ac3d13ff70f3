"""Cutting loops into numbered blocks, for threads to share or for a cache to hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hilo.hlo.dims import Dim, Variable, ceil_div, exact_quotient, minimum, product, variable
from hilo.hlo.indexing import delinearize
from hilo.kernel.nest import typical


@dataclass(frozen=True)
class Block:
    """One block: the value of each cut variable, and the loop, if any, that stands in for it within the block."""

    values: dict[Variable, Dim]
    remaining: dict[Variable, Sequence[Variable]]


@dataclass(frozen=True)
class Partition:
    """Each block takes one value of every variable in `outer` and up to `size` values of `cut`."""

    outer: tuple[Variable, ...] = ()
    cut: Variable | None = None
    size: int = 1

    @staticmethod
    def of(loops: Sequence[Variable], points: int, granules: Mapping[Variable, int] | None = None) -> "Partition":
        """Blocks of about `points` iterations. A variable in `granules` is cut only at multiples of its entry."""
        granules = granules or {}
        for depth, v in reversed(list(enumerate(loops))):
            if typical(v) > points or (depth == 0 and not isinstance(v.extent, int)):
                return Partition(tuple(loops[:depth]), v, _block_size(v, points, granules.get(v, 1)))
            points //= typical(v)
            if points == 1 and depth and not granules.keys() & loops[:depth]:
                return Partition(tuple(loops[:depth]))
        return Partition()

    @property
    def grid(self) -> tuple[Dim, ...]:
        return *(v.extent for v in self.outer), ceil_div(self.cut.extent, self.size) if self.cut else 1

    @property
    def count(self) -> Dim:
        return product(self.grid)

    def block(self, number: Dim) -> Block:
        *fixed, part = delinearize(number, self.grid)
        block = Block(dict(zip(self.outer, fixed)), dict.fromkeys(self.outer, ()))
        if self.cut:
            within = variable(f"{self.cut}b", block_length(self.cut.extent, self.size, part))
            block.values[self.cut] = part * self.size + (within if self.size > 1 else 0)
            block.remaining[self.cut] = [within] if self.size > 1 else []
        return block


def block_length(extent: Dim, size: int, number: Dim) -> Dim:
    """How many of `extent` things fall in block `number`, at `size` to a block."""
    return size if exact_quotient(extent, size) is not None else minimum(size, extent - number * size)


def _block_size(v: Variable, points: int, granule: int) -> int:
    """Near `points`, evening out the blocks of a known extent, and dividing it if that is close."""
    wanted = max(points // granule, 1)
    if not isinstance(v.extent, int):
        return wanted * granule
    granules = math.ceil(v.extent / granule)
    divisor = next(n for n in range(min(wanted, granules), 0, -1) if granules % n == 0)
    return granule * (divisor if 2 * divisor > wanted else math.ceil(granules / math.ceil(granules / wanted)))
