"""Code for a nest. Each term is computed in the outermost loop that has all its variables."""

from collections.abc import Hashable, Sequence
from itertools import groupby

from hilo.hlo.dims import Variable, exact_quotient, variables_of
from hilo.kernel.nest import Nest
from hilo.kernel.terms import Fold, Store, Term, Transform, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I64, Type, Value, constant
from hilo.targets.cpu.code.scope import Kept, Scope
from hilo.targets.cpu.elements import elementwise
from hilo.targets.cpu.loops.accesses import address, emit_stores, lane_stride
from hilo.targets.cpu.loops.folds import Folds, is_f32_sum
from hilo.targets.cpu.loops.rows import Row, worth_keeping
from hilo.targets.cpu.loops.streaming import emit_prefetches
from hilo.targets.cpu.loops.transforms import emit_transform
from hilo.targets.cpu.loops.transpose import transpose_tile
from hilo.targets.cpu.loops.updates import emit_in_batches, inputs_of_updates
from hilo.targets.cpu.loops.values import emit_term, run_loop
from hilo.targets.cpu.loops.vectorize import Vectorizer, VectorPlan


def emit_nest(frame: Frame, scope: Scope, nest: Nest, plan: VectorPlan | None = None) -> None:
    vectorizer = Vectorizer(frame.machine)
    emitter = _NestEmitter(frame, vectorizer, plan or vectorizer.plan(nest), nest.serial)
    emitter.emit(scope.without(frozenset(nest.loops)), nest.stores, emitter.plan.order)


def emit_terms(frame: Frame, scope: Scope, terms: Sequence[Term]) -> None:
    """Gives `scope` their values."""
    _NestEmitter(frame, Vectorizer(frame.machine), VectorPlan((), 0), frozenset()).prepare(scope, terms)


class _NestEmitter:
    def __init__(self, frame: Frame, vectorizer: Vectorizer, plan: VectorPlan, serial: frozenset[Variable]) -> None:
        self.serial = serial
        self.frame, self.code, self.vectorizer, self.plan = frame, frame.code, vectorizer, plan

    def emit(self, scope: Scope, stores: Sequence[Term], order: Sequence[Variable]) -> None:
        self.prepare(scope, stores)
        by_loop: dict[Variable | None, list[Term]] = {}
        for store in stores:
            # A loop that bounds another's extent must open first, even for a store that does not mention it.
            needed = store.variables.union(*(variables_of(v.extent) for v in store.variables))
            by_loop.setdefault(next((v for v in order if v in needed), None), []).append(store)
        emit_stores(self.frame, scope, by_loop.pop(None, []), self.plan.uncached)
        for v, inner in by_loop.items():
            assert v
            self._loop(scope, v, inner, order[order.index(v) + 1 :])

    def _loop(self, scope: Scope, v: Variable, stores: Sequence[Term], order: Sequence[Variable]) -> None:
        def body(inner: Scope, _: list[Value]) -> list[Value]:
            if v is self.plan.lane and self.plan.across:
                self._tiles(inner, self.plan.across, stores)
            else:
                emit_prefetches(self.frame, inner, self.plan.prefetched if v is self.plan.lane else (), in_fold=False)
                self.emit(inner, stores, order)
            return []

        is_scalar_scatter = v in self.serial and not order and scope.lanes is None
        if is_scalar_scatter and (inputs := inputs_of_updates(stores, v)):
            emit_in_batches(self.frame, scope, v, inputs, self.prepare, lambda inner: self.emit(inner, stores, ()))
        else:
            run_loop(scope, v, self.plan.width if v is self.plan.lane else 1, body)

    def _tiles(self, scope: Scope, across: Variable, stores: Sequence[Term]) -> None:
        """The innermost loop, by squares: transpose the loads that run along it, then take a row at a time."""
        assert scope.lanes
        code, (lane, side, mask) = self.code, scope.lanes
        self.prepare(scope, stores)
        extent, full = scope.scalar(across.extent), constant(I64, side)
        rows = code.binary("sub", scope.scalar(lane.extent), scope.positions[lane]) if mask else full
        with code.loop(0, extent, side) as tiles:
            corner, squares = scope.inside(across, tiles.index), {}
            is_whole = exact_quotient(across.extent, side) is not None
            columns = full if is_whole else code.intrinsic("smin", code.binary("sub", extent, tiles.index), side)
            for load in self.plan.turned:
                kind = Type(elementwise.memory_element(load.dtype), side)
                squares[load] = kind, code.stack(side * side * load.dtype.size)
                stride = corner.scalar(lane_stride(load.op.dim, lane) or 0)
                transpose_tile(code, kind, address(self.frame, corner, load), stride, rows, columns, squares[load][1])
            with code.loop(0, columns) as row:
                inner = scope.inside(across, code.binary("add", tiles.index, row.index))
                for load, (kind, square) in squares.items():
                    raw = code.load(kind, code.advance(square, code.binary("mul", row.index, side), kind.element))
                    inner.values[load] = elementwise.from_memory(code, self.frame.machine, raw, load.dtype)
                self.emit(inner, stores, ())

    def prepare(self, scope: Scope, roots: Sequence[Term]) -> None:
        """Compute every term under `roots` whose variables all have values, running independent folds together."""
        depth: dict[Term, int] = {}
        ready = []
        for term in _pending(scope, roots):
            is_ready = term.variables <= scope.positions.keys() and not isinstance(term.op, Store)
            depth[term] = max((depth.get(x, 0) for x in term.args), default=0) + (
                is_ready and isinstance(term.op, Fold)
            )
            ready += [term] * is_ready
        ready.sort(key=lambda term: (depth[term], not isinstance(term.op, Fold)))
        for (_, are_folds), batch in groupby(ready, lambda term: (depth[term], isinstance(term.op, Fold))):
            siblings: dict[Hashable, list[Term]] = {}
            for term in batch:
                if isinstance(term.op, Transform):
                    scope.values[term] = emit_transform(self.frame, scope, term, self.prepare)
                elif are_folds:
                    width = scope.width_of(term.variables)
                    lane = self.vectorizer.fold_lane(term, scope.lanes.variable if scope.lanes and width > 1 else None)
                    siblings.setdefault((term.op.loops, width, is_f32_sum(term), lane), []).append(term)
                else:
                    scope.values[term] = emit_term(self.frame, scope, term)
            for (*_, lane), folds in siblings.items():  # type: ignore[misc]
                self._fold(scope, folds, lane, roots)

    def _fold(self, scope: Scope, folds: list[Term], lane: Variable | None, roots: Sequence[Term]) -> None:
        is_row_by_row = lane and scope.width_of(folds[0].variables) > 1
        kept = [] if is_row_by_row else worth_keeping(scope, folds, roots, self.frame.machine.tuning)
        rows = {term: Row(self.frame, scope, term, folds[0].op.loops[0]) for term in kept}

        def on_step(inner: Scope) -> None:
            emit_prefetches(self.frame, inner, self.plan.prefetched, in_fold=True)
            for term, row in rows.items():
                row.write(inner, inner.values[term])

        width = self.vectorizer.fold_width(folds, lane) if lane else 1
        for fold, results in zip(folds, Folds(self.frame, folds, lane, width, self.prepare, on_step).emit(scope)):
            scope.values[fold] = results if len(results) > 1 else results[0]
        scope.kept.update({term: Kept(row.variable, row.read) for term, row in rows.items()})


def _pending(scope: Scope, roots: Sequence[Term]) -> list[Term]:
    """The terms that are still to be computed, arguments first.

    Not those inside a term that is kept, nor inside a fold that reuses the variable of an open loop.
    """

    def arguments(term: Term) -> Sequence[Term]:
        is_closed = term in scope.kept or (isinstance(term.op, Fold) and scope.positions.keys() & term.op.loops)
        return () if is_closed else term.args

    return walk(roots, lambda term: term not in scope.values, arguments)
