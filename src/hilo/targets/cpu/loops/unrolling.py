"""Writing out short loops, so that their rounds share terms and run side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from hilo.hlo.dims import Variable
from hilo.kernel import terms
from hilo.kernel.nest import Nest, typical
from hilo.kernel.product import is_sum_of_products, offsets_in
from hilo.kernel.rewriting import bind, swap
from hilo.kernel.terms import Inside, Term, walk
from hilo.targets.cpu.loops.accesses import lane_stride
from hilo.targets.cpu.loops.vectorize import Vectorizer

_SHORT_LOOP, _MOST_COPIES, _MOST_TERMS = 4, 8, 600
_WIDEST_WINDOW = 7


def unrolled(nest: Nest, vectorizer: Vectorizer) -> Nest:
    nest = _with_short_loops_unrolled(nest)
    windows = [fold for fold in nest.folds if _is_window(fold, nest)]
    if not windows or len(nest.terms) * _WIDEST_WINDOW > _MOST_TERMS:
        return nest
    neighbours = vectorizer.plan(nest).order[-2:-1]
    nest = replace(nest, stores=tuple(swap(nest.stores, {fold: _by_lines(fold, neighbours) for fold in windows})))
    return _with_neighbours_together(nest, vectorizer)


def _with_short_loops_unrolled(nest: Nest) -> Nest:
    """Besides sharing terms and folds, this settles conditions on the loop."""
    copies = 1
    for v in reversed(nest.loops):
        longest = min(_SHORT_LOOP, _MOST_COPIES // copies, _MOST_TERMS // len(nest.terms))
        is_short = isinstance(v.extent, int) and v.extent <= longest and v not in nest.serial
        if is_short and (len(nest.loops) > 1 or any(isinstance(x.op, Inside) and v in x.variables for x in nest.terms)):
            nest, copies = nest.unrolled(v), copies * typical(v)
    return nest


def _is_window(fold: Term, nest: Nest) -> bool:
    """Whether each element has a fold of its own over padded taps, as in pooling or a depthwise convolution."""
    is_padded = any(isinstance(x.op, Inside) and x.variables & set(fold.op.loops) for x in walk(fold.args))
    is_square = len({v.extent for v in fold.op.loops}) == 1 < len(fold.op.loops)
    is_plain = bool(fold.op.combiner) and not isinstance(fold.op, terms.Transform)
    return is_plain and (is_padded or is_square) and fold.variables >= set(nest.loops)


def _by_lines(fold: Term, neighbours: Sequence[Variable]) -> Term:
    """The fold with a whole line of taps in each step: one along which its `neighbours` lie, and share its loads."""
    offsets = offsets_in(fold.args)

    def runs_with_neighbours(tap: Variable) -> bool:
        return any(
            (step := lane_stride(x, tap)) not in (None, 0) and lane_stride(x, v) == step
            for x in offsets
            for v in neighbours
        )

    *outer, tap = sorted(fold.op.loops, key=runs_with_neighbours)
    if not (outer and isinstance(tap.extent, int) and 0 < tap.extent <= _WIDEST_WINDOW):
        return fold
    value, initial = fold.args
    taps = (x for k in range(tap.extent) for x in bind([value], {tap: k}))
    row = reduce(terms.add_product if is_sum_of_products(fold) else partial(terms.apply, fold.op.combiner), taps)
    return terms.make(replace(fold.op, loops=tuple(outer)), (row, initial), fold.dtype)


def _with_neighbours_together(nest: Nest, vectorizer: Vectorizer) -> Nest:
    """Neighbouring windows overlap, and share their weights."""
    plan = vectorizer.plan(nest)
    if len(plan.order) < 2 or plan.lane is not plan.order[-1] or (v := plan.order[-2]) in nest.serial | nest.bounding:
        return nest
    fitting = (n for n in (4, 3, 2) if n * len(nest.terms) <= _MOST_TERMS)
    together = next((n for n in fitting if isinstance(v.extent, int) and v.extent > n and v.extent % n == 0), None)
    if together is None:
        return nest
    nest, _, inner = nest.split(v, together)
    return nest.unrolled(inner)
