"""What it would take to compute one group inside another, or why that cannot be done.

The consumer reads the producer at some indices, its visits. Following them back through the producer's index maps gives
where each member would be evaluated, and the loops in those indices say how often. That is the cost of the merge, and
also shows what no kernel could do well. Nothing changes until `apply`, so a plan can be priced and dropped.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hilo.hlo import ops
from hilo.hlo.analysis.index_maps import covers, folded_dims
from hilo.hlo.dims import Dim, Variable, exact_quotient, product, tuning_size, variables_of
from hilo.hlo.indexing import operations_in, reshape_runs, stride_along
from hilo.hlo.module import Instruction
from hilo.passes.fusion.cost import CostModel
from hilo.passes.fusion.group import IN_PLACE, Group, Loops, Visit, Visits, destinations, operand_visits, points

MAX_MEMBERS, MAX_REPEATS, MAX_PARTS = 400, 64, 4
"""Bounds on a kernel's code: instructions, copies that one merge makes, and parts of a concatenation inside it."""

MAX_OUTPUTS, MAX_INPUTS = 12, 64
"""More streams than a core follows save no time, and each later merge would have to look at them all."""

_MOST_DIVISIONS = 32
"""In one index. Reshapes that cut across each other double their number at each step."""

_WRITTEN_OUT = 4
"""Kernels unroll loops this short, so a value that does not depend on one is not computed again for it."""

_FEW_ROWS, _FEW_RESULTS, _LARGE = 4, 64, 1 << 16
_SCATTERED = 16
"""How much dearer an op is under a gather along the last dimension, where each of its loads goes lane by lane."""

_FOLDS = (ops.Reduction, ops.Contraction, ops.RowTransform)
_WEIGHTLESS = (ops.View, ops.Constant, ops.Iota, ops.GetDimensionSize, ops.Convert, ops.BitcastConvert)
_DECODING = (
    *(*_WEIGHTLESS, ops.Add, ops.Subtract, ops.Multiply, ops.Fma),
    *(ops.And, ops.Or, ops.Xor, ops.Shift, ops.Compare, ops.Select),
)
_LONGEST_DECODING = 20
_INTERLEAVED = "an epilogue would gather the interleaved parts of another array"


class Refusal(Exception):
    """Its message says why two groups stay apart."""


def own_work(node: Instruction, evaluations: float, model: CostModel) -> float:
    if isinstance(node.op, ops.View | ops.Constant):
        return 0
    return model.compute(
        node.op, next(node.shape.leaves()).dtype, evaluations * tuning_size(product(folded_dims(node)))
    )


def growth(node: Instruction) -> int:
    """The bits that a conversion adds to each element. Memory should hold its narrower side."""
    return node.shape.dtype.bits - node.operands[0].shape.dtype.bits if isinstance(node.op, ops.Convert) else 0


def is_long_fold(node: Instruction) -> bool:
    """Whether it passes over a row, and one long enough for each kernel to take in an order of its own."""
    if not isinstance(node.op, ops.Reduction):
        return isinstance(node.op, ops.RowTransform)
    return not (isinstance(count := product(folded_dims(node)), int) and count <= _WRITTEN_OUT)


def _depends_on_order(node: Instruction) -> bool:
    steps = node.op.to_apply.instructions if isinstance(node.op, ops.Reduction) else ()
    return any(isinstance(x.op, ops.Add | ops.Multiply) and x.shape.dtype.is_float for x in steps) and is_long_fold(
        node
    )


def is_weightless(group: Group) -> bool:
    """Whether the group only renames elements, or computes a little from their positions."""
    computing = [node for node in group.members if not isinstance(node.op, _WEIGHTLESS)]
    return not computing or (not group.reads and len(computing) <= 3 and not group.has((*_FOLDS, ops.Transcendental)))


def picks_matrices(group: Group, model: CostModel) -> bool:
    """Whether the group only picks out whole matrices, which the target's products can read where they lie."""
    computing = [node for node in group.members if not isinstance(node.op, _WEIGHTLESS)]
    arrays = [node.op for node in computing if node.shape.rank]
    if len(arrays) == 1 and isinstance(arrays[0], ops.DynamicSlice):
        return not group.has(_FOLDS)
    are_picks = all(isinstance(x.op, ops.Gather) and sum(size != 1 for size in x.op.slice_sizes) > 1 for x in computing)
    return bool(computing) and are_picks and model.gathers_matrices


def decodes_weights(group: Group) -> bool:
    """Whether a few cheap ops turn given integers into a larger array, as they do quantised weights."""
    if not all(issubclass(kind, _DECODING) for kind in group.kinds) or group.has(ops.Copy) or not group.reads:
        return False
    if sum(not isinstance(node.op, _WEIGHTLESS) for node in group.members) > _LONGEST_DECODING:
        return False
    sizes = {x: tuning_size(x.shape.without_layout().byte_size) for x in group.reads}
    codes, result = max(sizes, key=sizes.__getitem__), tuning_size(group.root.shape.byte_size)
    is_narrow = codes.shape.dtype.is_integer or codes.shape.dtype.is_narrow
    return is_narrow and _is_given(codes) and sum(sizes.values()) < result <= 16 * sizes[codes]


@dataclass
class Merge:
    """`producer` traced through at the places where `consumer` needs it. `outputs` are its values still stored."""

    producer: Group
    consumer: Group
    outputs: list[Instruction]
    reads: Visits = field(default_factory=dict)
    rows: list[Loops] = field(default_factory=list)
    levels: dict[Loops, int] = field(default_factory=dict)
    work: float = 0
    crosses_rows: bool = False
    """Whether a reduction that is not hoisted runs along one of the kernel's own loops."""

    def trace(self, position: Mapping[Instruction, int], model: CostModel) -> Merge:
        producer, consumer = self.producer, self.consumer
        self.rows, self.levels = list(consumer.rows), dict(consumer.levels)
        visits = {
            node: dict(consumer.reads[node]) for node in (producer.root, *producer.outputs) if node in consumer.reads
        }
        repeats = 0
        for node in sorted(producer.members, key=position.__getitem__, reverse=True):
            here = visits.pop(node, {})
            repeats += 0 if isinstance(node.op, ops.View | ops.Constant) else len(here) - 1
            if repeats > MAX_REPEATS or len(here) > MAX_REPEATS:
                raise Refusal(f"{node.op.name} would be computed at {len(here)} places")
            if len(here) > 1 and _depends_on_order(node) and len({visit.at for visit in here}) > 1:
                raise Refusal("a sum that is computed twice may be rounded in two ways")
            if isinstance(node.op, ops.RunningFold) and not all(map(self._goes_by_rows, here)):
                raise Refusal("a running fold would be repeated for parts of its rows")
            is_scanned = isinstance(node.op, ops.Reduce) and consumer.has(ops.RunningFold) and is_long_fold(node)
            if is_scanned and any(not visit.loops.isdisjoint(consumer.loops[:1]) for visit in here):
                raise Refusal("a running fold would have the lanes run across the rows that it reduces")
            for visit in here:
                is_scattered = any(v.source for i in visit.at[-1:] for v in variables_of(i))
                self.work += own_work(node, self._evaluations(node, visit), model) * (_SCATTERED if is_scattered else 1)
                preferred = [*(v for level in self.levels for v in level if v not in consumer.loops), *consumer.loops]
                folded, needed = operand_visits(node, visit, preferred)
                if folded:
                    self.levels.setdefault(visit.loops | folded, self._evaluations(node, visit) * points(folded))
                is_same_for_all = visit.loops.isdisjoint(consumer.loops) and points(consumer.loops) > 1
                if isinstance(node.op, ops.Reduce) and is_same_for_all and points(visit.loops | folded) > _LARGE:
                    raise Refusal("each of the kernel's tasks would repeat its whole reduction")
                if isinstance(node.op, ops.Reduce) and points(folded) > _WRITTEN_OUT and visit.loops not in self.rows:
                    self.crosses_rows |= bool(visit.loops) and not folded.isdisjoint(consumer.loops)
                for operand, its_visit in needed:
                    visits.setdefault(operand, {})[its_visit] = None
            if node in self.outputs and not any(self._can_store(node, visit) for visit in here):
                raise Refusal(f"the kernel does not pass over all of {node.op.name}, which others need")
        self.reads = visits
        return self

    @cached_property
    def _row_counts(self) -> set[Dim]:
        """The sizes of the producer's reductions. Values of such a size are computed once a row, with them."""
        reductions = (x for x in self.producer.members if isinstance(x.op, ops.Reduction))
        return {x.shape.count for x in reductions if tuning_size(product(folded_dims(x))) > _WRITTEN_OUT}

    def _evaluations(self, node: Instruction, visit: Visit) -> int:
        """How often the kernel computes the element: once for each round of the innermost loop that it needs."""
        loops, all_loops = visit.loops, frozenset(self.consumer.loops)
        is_row = loops <= all_loops and node.shape.count in self._row_counts
        if is_row and loops not in self.rows and all(loops <= row or row <= loops for row in self.rows):
            count = _distinct(visit)
            if count < _FEW_ROWS and points(all_loops) > _LARGE:
                raise Refusal("too few rows to share among the cores")
            self.rows.append(loops)
            self.levels[loops] = count
        around = [
            count // points(v for v in level - loops if isinstance(v.extent, int) and 0 < v.extent <= _WRITTEN_OUT)
            for level, count in self.levels.items()
            if loops <= level
        ]
        return min(around, default=points(loops)) if loops else 1

    def _goes_by_rows(self, visit: Visit) -> bool:
        """Whether the kernel's innermost loop runs along each row, and the others number the rows."""
        rows, along, loops = Visit(visit.at[:-1]).loops, Visit(visit.at[-1:]).loops, self.consumer.loops
        is_from_data = any(v.source for i in visit.at for v in variables_of(i))
        return not is_from_data and along == set(loops[:1]) and rows == set(loops[1:])

    def _can_store(self, node: Instruction, visit: Visit) -> bool:
        is_level = (visit.loops == frozenset(self.consumer.loops) and not visit.is_factor) or visit.loops in self.rows
        return is_level and not visit.is_guarded and covers(visit.at, node.shape.dims)

    def apply(self) -> None:
        group = self.consumer
        group.members.update(self.producer.members)
        group.kinds |= self.producer.kinds
        for node in (self.producer.root, *self.producer.outputs):
            group.reads.pop(node, None)
        for node, visits in self.reads.items():
            group.reads.setdefault(node, {}).update(visits)
        group.outputs += self.outputs
        group.rows, group.levels = self.rows, self.levels
        group.work += self.work


def plan_merge(
    producer: Group, consumer: Group, outputs: list[Instruction], position: Mapping[Instruction, int], model: CostModel
) -> Merge:
    """The merge, if the targets' kernels can take its form; raises `Refusal` otherwise."""
    root, visits = producer.root, consumer.reads[producer.root]
    if isinstance(consumer.root.op, ops.Bitcast):
        raise Refusal("a bitcast needs its operand in memory")
    if isinstance(root.op, IN_PLACE) or root.shape.is_tuple:
        raise Refusal(f"{root.op.name} writes its own results")
    if len(producer.members) + len(consumer.members) > MAX_MEMBERS * (2 if is_weightless(producer) else 1):
        raise Refusal("the kernel would be too long")
    if outputs and len(outputs) + len(consumer.outputs) > MAX_OUTPUTS:
        raise Refusal("the kernel would store too many values")
    is_wider = len(producer.reads) > 1 and not isinstance(consumer.root.op, ops.Concatenate)
    if is_wider and len(consumer.reads) > MAX_INPUTS:
        raise Refusal("the kernel would read too many arrays")
    parts = (len(x.operands) for x in producer.members if isinstance(x.op, ops.Concatenate))
    if producer.has(ops.Concatenate) and max(parts) > MAX_PARTS:
        raise Refusal("a concatenation has too many parts")
    if is_factor := any(visit.is_factor for visit in visits):
        is_picked = picks_matrices(producer, model)
        if producer.has(ops.Copy) or not (is_weightless(producer) or decodes_weights(producer) or is_picked):
            raise Refusal("a product reads its factors many times")
        if any(growth(x) < 0 for x in producer.members) and not all(map(_is_given, producer.reads)):
            raise Refusal("a product's factor is better stored once it is rounded")
    if outputs and isinstance(consumer.root.op, (*IN_PLACE, ops.Concatenate)):
        raise Refusal(f"{consumer.root.op.name} writes one result")
    if producer.has(ops.Contraction):
        _require_epilogue(producer, consumer)
    elif producer.has(_FOLDS) and consumer.has(ops.Contraction):
        raise Refusal("an epilogue sees a tile, not whole rows")
    elif consumer.has(ops.Contraction) and not is_factor and _breaks_rows(producer, (ops.Reshape,)):
        raise Refusal(_INTERLEAVED)
    if consumer.has(ops.Reduce) and _breaks_rows(producer, (ops.Copy, ops.Concatenate, ops.Reshape, ops.Gather)):
        raise Refusal("a reduction needs its rows to lie together")
    if producer.has((ops.Reduce, ops.Gather)) and _breaks_rows(consumer, (ops.Copy,)):
        raise Refusal("it would be computed across its rows")
    loses_rows = producer.has(ops.Reduction) and points(consumer.loops) < min(points(producer.loops), _FEW_RESULTS)
    if loses_rows and max(producer.levels.values()) > _LARGE:
        raise Refusal("too few results to share among the cores")
    merge = Merge(producer, consumer, outputs).trace(position, model)
    if merge.crosses_rows:  # Each would be computed again inside the other, at a cost that compounds.
        raise Refusal("its reduction runs across the kernel's rows")
    indices = (i for at in merge.reads.values() for visit in at for i in visit.at)
    if producer.has((ops.Reshape, ops.Bitcast)) and any(len([*operations_in(i)]) > _MOST_DIVISIONS for i in indices):
        raise Refusal("its indices would cost more than its elements")
    along_rows = (i for x, at in merge.reads.items() for v in at for i in _minor_index(x, v))
    if _breaks_rows(producer, (ops.Reshape,)) and not _divide_into_digits(along_rows):
        raise Refusal("its rows are in pieces, and the kernel's loops cannot be cut to match")
    if any(_memory(x) in map(_memory, merge.reads) for x in destinations(consumer.root)):
        raise Refusal("the kernel would read what it is overwriting")
    return merge


def _breaks_rows(moving: Group, kinds: tuple[type, ...]) -> bool:
    """Whether one of those ops changes what lies along the most minor dimension of a large array."""

    def breaks(node: Instruction) -> bool:
        x, minor = node.operands[0].shape, node.shape.minor_dimension
        match node.op:
            case ops.Concatenate(dimension):
                return dimension == minor and len(node.operands) > 2
            case ops.Reshape():
                runs = reshape_runs(x.dims, node.shape.dims)
                return not any(x.minor_dimension in old[-1:] and minor in new[-1:] for old, new in runs)
            case ops.Gather():
                links = enumerate(node.dimension_map()[0])
                return any(link and link.number == minor and d != x.minor_dimension for d, link in links)
        return minor != x.minor_dimension

    large = (x for x in moving.members if isinstance(x.op, kinds) and tuning_size(x.shape.count) > _LARGE // 16)
    return moving.has(kinds) and any(map(breaks, large))


def _minor_index(x: Instruction, visit: Visit) -> list[Dim]:
    return [i for d, i in enumerate(visit.at) if d == x.shape.minor_dimension]


def _divide_into_digits(indices: Iterable[Dim]) -> bool:
    """Whether splitting loops would leave no division."""
    divisions = (x for i in indices for x in operations_in(i))
    return all(isinstance(x.left, Variable) and exact_quotient(x.left.extent, x.right) for x in divisions)


def _require_epilogue(producer: Group, consumer: Group) -> None:
    if consumer.has(_FOLDS) or isinstance(consumer.root.op, (*IN_PLACE, ops.Concatenate)):
        raise Refusal("only elementwise work can follow a product")
    visit, *others = {v: None for x in (producer.root, *producer.outputs) for v in consumer.reads.get(x, ())}
    if (
        others
        or visit.is_guarded
        or not _divide_into_digits(visit.at)
        or not covers(visit.at, producer.root.shape.dims)
    ):
        raise Refusal("the product's elements are not each used once")
    if visit.loops != frozenset(consumer.loops):
        raise Refusal("the product's elements are broadcast")
    if not any([*operations_in(i)] for i in visit.at) and _breaks_rows(consumer, (ops.Reshape,)):
        raise Refusal(_INTERLEAVED)


def _distinct(visit: Visit) -> int:
    """How many elements a visit touches. A loop that is only ever divided is split, and counts by its quotient."""
    count = 1
    for v in visit.loops:
        uses = {x for i in visit.at for x in operations_in(i) if v in x.variables}
        only = next(iter(uses)) if len(uses) == 1 and all(stride_along(i, v) in (None, 0) for i in visit.at) else None
        is_split = only and only.name == "floordiv" and only.left is v and exact_quotient(v.extent, only.right)
        count *= tuning_size(v.extent // only.right if only and is_split else v.extent)
    return count


def _is_given(node: Instruction) -> bool:
    return isinstance(_memory(node).op, ops.Parameter | ops.Constant)


def _memory(node: Instruction) -> Instruction:
    while isinstance(node.op, ops.Bitcast):
        node = node.operands[0]
    return node
