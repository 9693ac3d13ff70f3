"""Reduction loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hilo.hlo import ops
from hilo.hlo.dims import Variable, bound
from hilo.hlo.dtypes import DType
from hilo.hlo.literal import Literal
from hilo.kernel.product import is_sum_of_products
from hilo.kernel.terms import Term
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import Value
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements import elementwise
from hilo.targets.cpu.elements.micro_kernels import micro_kernel_of
from hilo.targets.cpu.loops.values import emit_update, run_loop

SUM_BLOCK = 64
"""A long f32 sum adds this many steps at a time and totals those in f64, so that its error does not grow."""


@dataclass
class Folds:
    """Folds over the same loops, run together. `lane`, if given, is one of those loops.

    `prepare(scope, terms)` computes what it can of the terms; `on_step(scope)` runs after each step's values.
    """

    frame: Frame
    folds: Sequence[Term]
    lane: Variable | None
    width: int
    prepare: Callable[[Scope, Sequence[Term]], None]
    on_step: Callable[[Scope], None]
    inputs: list[Term] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = [x for fold in self.folds for x in fold.args[: len(fold.op.update)]]

    def emit(self, scope: Scope) -> list[list[Value]]:
        """The results of each fold."""
        code, order = self.frame.code, sorted(self.folds[0].op.loops, key=lambda v: v is self.lane)
        inner, rows = scope.without(frozenset(order)), scope.width_of(self.folds[0].variables)
        self.prepare(inner, [x for fold in self.folds for x in fold.args])
        initial = [inner.values[x] for fold in self.folds for x in fold.args[len(fold.op.update) :]]
        starts = [code.splat(x, self.width if self.lane else rows) for x in self._starts(initial)]
        if self.lane and rows > 1:
            results = self._row_by_row(inner, order, starts)
        else:
            results = self._by_lane(inner, order, starts)
            results = self._halved(results, 1) if self.lane else results
        return [self._finish(*parts) for parts in zip(self.folds, self._by_fold(results), self._by_fold(initial))]

    def _by_lane(self, scope: Scope, order: Sequence[Variable], starts: list[Value]) -> list[Value]:
        code = self.frame.code
        if not self._is_long_sum(order):
            return self._loops(scope, order, starts)
        totals = self._loops(scope, order, [code.cast("fpext", x, "double") for x in starts], starts)
        return [code.cast("fptrunc", x, "float") for x in totals]

    def _halved(self, results: list[Value], lanes: int) -> list[Value]:
        while (half := results[0].type.lanes // 2) >= lanes:
            low, high = ([self.frame.code.shuffle(x, range(k, k + half)) for x in results] for k in (0, half))
            results = self._combine(low, high)
        return results

    def _row_by_row(self, scope: Scope, order: Sequence[Variable], starts: list[Value]) -> list[Value]:
        """Each of the scope's lanes leaves a vector on the stack. Neighbours are combined until each has one value."""
        assert scope.lanes
        code, (v, rows, mask) = self.frame.code, scope.lanes
        width = min(self.width, self.frame.machine.lanes(max(x.type.bits for x in starts) // 8))
        squares = [code.stack(rows * width * x.type.bits // 8) for x in starts]
        with code.loop(0, rows) as row:
            index = code.binary("add", scope.positions[v], row.index)
            index = code.intrinsic("smin", index, scope.scalar(v.extent - 1)) if mask else index
            self.prepare(single := scope.without(frozenset([v])).inside(v, index), self.inputs)
            for x, square in zip(self._halved(self._by_lane(single, order, starts), width), squares):
                code.store(x, code.advance(square, code.binary("mul", row.index, width), x.type.element))
        results = [code.load(x.type.times(rows * width), square) for x, square in zip(starts, squares)]
        while (lanes := results[0].type.lanes) > rows:
            results = self._combine(*([code.shuffle(x, range(k, lanes, 2)) for x in results] for k in (0, 1)))
        return results

    def _starts(self, initial: list[Value]) -> list[Value]:
        """Every lane starts from the op's true identity, where that is known; the initial value joins once, last."""
        starts = []
        for fold, values in zip(self.folds, self._by_fold(initial)):
            identity = op.identity(fold.dtype) if (op := fold.op.combiner) else None
            starts += values if identity is None else [elementwise.literal(Literal.of(identity, fold.dtype))]
        return starts

    def _finish(self, fold: Term, results: list[Value], initial: list[Value]) -> list[Value]:
        op = fold.op.combiner
        if op is None or (initial[0].known == op.identity(fold.dtype) and not isinstance(op, ops.Add)):
            return results
        return emit_update(self.frame, fold, [self.frame.code.splat(initial[0], results[0].type.lanes)], results)

    def _is_long_sum(self, order: Sequence[Variable]) -> bool:
        return self._steps(order) > 2 * SUM_BLOCK and all(is_f32_sum(fold) for fold in self.folds)

    def _steps(self, loops: Sequence[Variable]) -> float:
        """The most that these loops can take."""
        extents = [(bound(v.extent, upper=True), self.width if v is self.lane else 1) for v in loops]
        return math.prod(math.ceil(x / width) if isinstance(x, int) else math.inf for x, width in extents)

    def _loops(
        self, scope: Scope, order: Sequence[Variable], running: list[Value], zero: Sequence[Value] = ()
    ) -> list[Value]:
        """With `zero`, `running` is in f64 and the innermost loops go by blocks that start from it."""
        code, v, within = self.frame.code, order[0], max(self._steps(order[1:]), 1)
        width, has_blocks = self.width if v is self.lane else 1, zero and within <= SUM_BLOCK

        def body(inner: Scope, carried: list[Value]) -> list[Value]:
            self.prepare(inner, self.inputs)
            return (
                self._loops(inner, order[1:], carried, () if has_blocks else zero)
                if order[1:]
                else self._step(inner, carried)
            )

        if not has_blocks:
            return run_loop(scope, v, width, body, running)
        extent, length = scope.scalar(v.extent), int(SUM_BLOCK // within) * width
        with code.loop(0, extent, length, running) as blocks:
            stop = code.intrinsic("smin", code.binary("add", blocks.index, length), extent)
            sums = run_loop(scope, v, width, body, zero, (blocks.index, stop))
            blocks.carried = [
                code.binary("fadd", t, code.cast("fpext", x, "double")) for t, x in zip(blocks.carried, sums)
            ]
        return blocks.carried

    def _step(self, scope: Scope, running: list[Value]) -> list[Value]:
        code = self.frame.code
        self.on_step(scope)
        new = [
            x for fold, values in zip(self.folds, self._by_fold(running)) for x in self._take_in(scope, fold, values)
        ]
        if self.lane and scope.lanes and scope.lanes.mask:
            return [code.select(scope.lanes.mask, x, old) for x, old in zip(new, running)]
        return new

    def _take_in(self, scope: Scope, fold: Term, running: list[Value]) -> list[Value]:
        code, machine = self.frame.code, self.frame.machine

        def values_of(terms: Sequence[Term]) -> list[Value]:
            return [code.splat(scope.values[x], running[0].type.lanes) for x in terms]

        has_factors = is_sum_of_products(fold) and all(x in scope.values for x in fold.args[0].args)
        if has_factors and (kernel := micro_kernel_of(fold.args[0], machine)):
            x, y = values_of(fold.args[0].args)
            return [kernel.step(code, x, y, running[0])]
        return emit_update(self.frame, fold, running, values_of(fold.args[: len(running)]))

    def _combine(self, running: list[Value], new: list[Value]) -> list[Value]:
        groups = zip(self.folds, self._by_fold(running), self._by_fold(new))
        return [x for group in groups for x in emit_update(self.frame, *group)]

    def _by_fold(self, values: list[Value]) -> list[list[Value]]:
        rest = iter(values)
        return [[next(rest) for _ in fold.op.update] for fold in self.folds]


def is_f32_sum(fold: Term) -> bool:
    return fold.dtype is DType.F32 and isinstance(fold.op.combiner, ops.Add)
