"""The gradients of attention over long sequences, with the scores in memory only a tile at a time.

A tile is a few heads, by a run of queries, by a run of keys: small enough to stay in the cache between the kernels that
make and use it. Tiles that a causal mask hides are left out. All have one size, so the last along an axis moves back to
overlap the one before it, and hides the positions that they share.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hilo.frontends.torch.lowerings.array import Array, Size, where
from hilo.frontends.torch.lowerings.loops import for_loop, window, with_window
from hilo.frontends.torch.lowerings.operators.products import contract
from hilo.hlo.dims import ceil_div, concrete, hint, minimum

FEWEST_SCORES = 512 * 512
"""For each head. With fewer, the scores take little more room than the activations around them."""

_SIDE = 256
_TILE_ELEMENTS = 1 << 18
_ALIGNMENT = 32
_BATCH, _HEAD, _GROUP, _ROW, _KEY = range(5)


class _Run(NamedTuple):
    """The queries or the keys of a tile. Those before `first_new` are the previous tile's too."""

    start: Array
    first_new: Array | None


class _Axis(NamedTuple):
    length: Size
    side: Size

    @staticmethod
    def of(length: Size) -> _Axis:
        if isinstance(length, int):
            even = ceil_div(length, ceil_div(length, _SIDE))
            return _Axis(length, min(length, concrete(ceil_div(even, _ALIGNMENT)) * _ALIGNMENT))
        return _Axis(length, minimum(length, _SIDE))

    @property
    def runs(self) -> Size:
        return ceil_div(self.length, self.side if isinstance(self.side, int) else _SIDE)

    def run(self, number: Array) -> _Run:
        start = number * self.side
        is_even = self.runs * self.side == self.length
        return _Run(start, None) if is_even else _Run(start.minimum(self.length - self.side), start)


class _Tile(NamedTuple):
    batch: Array
    head: Array
    queries: _Run
    keys: _Run


class Tiling(NamedTuple):
    """Every array has the axes batch, head of the keys, head within its group, row, and feature or key."""

    query: Array
    key: Array
    mask: Array | None
    is_causal: bool
    scale: float
    heads: int
    is_whole: bool
    """Whether a tile has the whole batch and every head, so that those can be split among devices."""
    queries: _Axis
    keys: _Axis

    @staticmethod
    def of(query: Array, key: Array, mask: Array | None, is_causal: bool, scale: float, is_whole: bool) -> Tiling:
        queries, keys = _Axis.of(query.dims[2]), _Axis.of(key.dims[2])
        groups = concrete(key.dims[1])
        fitting = _TILE_ELEMENTS // hint(query.dims[1] // groups * queries.side * keys.side)
        heads = groups if is_whole else max(n for n in range(1, max(fitting, 1) + 1) if groups % n == 0)
        mask = mask and _grouped(mask.unsqueeze(*range(4 - mask.rank)), key)
        return Tiling(_grouped(query, key), _grouped(key, key), mask, is_causal, scale, heads, is_whole, queries, keys)

    @property
    def batch(self) -> Size:
        return self.key.dims[_BATCH] if self.is_whole else 1

    def turns(self, axis: _Axis) -> Size:
        """Of the turns of a loop over the batch, the heads and one axis."""
        return axis.runs * (1 if self.is_whole else self.key.dims[_BATCH] * (self.key.dims[_HEAD] // self.heads))

    def place(self, turn: Array, axis: _Axis) -> tuple[Array, Array, _Run]:
        rest, parts = turn / axis.runs, self.key.dims[_HEAD] // self.heads
        return rest / parts, rest.fmod(parts) * self.heads, axis.run(turn.fmod(axis.runs))

    def rows(self, x: Array, batch: Array, head: Array, run: _Run, axis: _Axis) -> Array:
        return window(x, _starts(batch, head, run), {_BATCH: self.batch, _HEAD: self.heads, _ROW: axis.side})

    def of_queries(self, x: Array, tile: _Tile) -> Array:
        return self.rows(x, tile.batch, tile.head, tile.queries, self.queries)

    def of_keys(self, x: Array, tile: _Tile) -> Array:
        return self.rows(x, tile.batch, tile.head, tile.keys, self.keys).squeeze(_GROUP)

    def scores(self, tile: _Tile) -> Array:
        scores = _across(self.of_queries(self.query, tile), self.of_keys(self.key, tile)) * self.scale
        query, key = scores.positions(_ROW) + tile.queries.start, scores.positions(_KEY) + tile.keys.start
        if self.mask:
            starts = _starts(tile.batch, tile.head, tile.queries) | {_KEY: tile.keys.start}
            mask = window(
                self.mask, {d: starts[d] for d in starts if self.mask.dims[d] != 1}, dict(enumerate(scores.dims))
            )
            scores = scores + mask if mask.dtype.is_float else where(mask, scores, -math.inf)
        for later, earlier in (
            (query, self.is_causal and key),
            (query, tile.queries.first_new),
            (key, tile.keys.first_new),
        ):
            scores = where(later >= earlier, scores, -math.inf) if earlier else scores
        return scores

    def gradients(self, grad: Array, value: Array, logsumexp: Array, expected: Array) -> list[Array]:
        """Of the queries, keys and values. `expected` is each query's `grad` times its result."""
        given = _Backward(self, *(_grouped(x, value) for x in (grad, value, logsumexp, expected)))
        zeros = [logsumexp.like(0).broadcast_to(x.dims) for x in (self.query, self.key, given.value)]
        return for_loop(0, self.turns(self.keys), _gradients_of_run, given, zeros)


class _Backward(NamedTuple):
    tiling: Tiling
    grad: Array
    value: Array
    logsumexp: Array
    expected: Array


def _grouped(x: Array, key: Array) -> Array:
    heads = 1 if x.dims[_HEAD] == 1 else key.dims[_HEAD]
    return x.resize_axis(_HEAD, heads, x.dims[_HEAD] // heads)


def _starts(batch: Array, head: Array, run: _Run) -> dict[int, Array]:
    return {_BATCH: batch, _HEAD: head, _ROW: run.start}


def _across(of_queries: Array, of_keys: Array) -> Array:
    return contract(of_queries, "bhgqd", of_keys, "bhkd", "bhgqk")


def _gradients_of_run(turn: Array, given: _Backward, grad_query: Array, *wholes: Array) -> list[Array]:
    """Adds the share of one run of keys."""
    tiling = given.tiling
    place = tiling.place(turn, tiling.keys)
    start = place[2].start / tiling.queries.side if tiling.is_causal else 0
    parts = [tiling.rows(x, *place, tiling.keys) for x in wholes]
    grad_query, *parts = for_loop(start, tiling.queries.runs, _gradients_of_tile, (given, *place), [grad_query, *parts])
    return [grad_query, *(with_window(x, _starts(*place), part) for x, part in zip(wholes, parts))]


def _gradients_of_tile(
    number: Array, fixed: tuple[_Backward, Array, Array, _Run], grad_query: Array, grad_key: Array, grad_value: Array
) -> list[Array]:
    given, batch, head, keys = fixed
    tiling, dtype = given.tiling, given.grad.dtype
    tile = _Tile(batch, head, tiling.queries.run(number), keys)
    query, grad, logsumexp, expected = (
        tiling.of_queries(x, tile) for x in (tiling.query, given.grad, given.logsumexp, given.expected)
    )
    weights = (tiling.scores(tile) - logsumexp.unsqueeze(_KEY)).exp()
    grad_weights = _across(grad, tiling.of_keys(given.value, tile))
    grad_scores = (weights * (grad_weights - expected.unsqueeze(_KEY)) * tiling.scale).to(dtype)
    share = contract(grad_scores, "bhgqk", tiling.of_keys(tiling.key, tile), "bhkd", "bhgqd")
    return [
        with_window(grad_query, _starts(batch, head, tile.queries), tiling.of_queries(grad_query, tile) + share),
        grad_key + contract(grad_scores, "bhgqk", query, "bhgqd", "bhkd").unsqueeze(_GROUP),
        grad_value + contract(weights.to(dtype), "bhgqk", grad, "bhgqd", "bhkd").unsqueeze(_GROUP),
    ]
