"""A kernel of plain loops: elementwise work, data movement, reductions, and contractions too thin for tiles."""

from collections.abc import Sequence
from dataclasses import replace

from hilo.hlo.dims import Dim, Variable, variable
from hilo.kernel.nest import Nest, count, typical
from hilo.kernel.partition import Partition
from hilo.kernel.rewriting import bind, renamed_loops
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.loops.emitter import emit_nest
from hilo.targets.cpu.loops.streaming import with_streaming
from hilo.targets.cpu.loops.unrolling import unrolled
from hilo.targets.cpu.loops.vectorize import Vectorizer, VectorPlan

TASK_CYCLES = 3000
"""The least work that is worth handing to another thread."""

_MOST_TASKS = 256


def emit_loop_kernel(frame: Frame, nests: Sequence[Nest]) -> None:
    """Each nest takes a range of the task numbers."""
    code = frame.code
    first: Dim = 0
    vectorizer = Vectorizer(frame.machine)
    for nest in (unrolled(nest, vectorizer) for nest in nests):
        plan = with_streaming(vectorizer.plan(nest), nest)
        partition = _partition(nest, plan)
        number = code.binary("sub", frame.task, frame.scope.scalar(first))
        with code.when(code.compare("ult", number, frame.scope.scalar(partition.count))):
            task = variable("task", partition.count)
            emit_nest(frame, frame.scope.inside(task, number), *_one_task(nest, plan, partition, task))
            if plan.uncached:
                code.do("fence seq_cst")  # Such stores are otherwise not ordered before the task's end.
        first += partition.count
        frame.kernel.cycles += plan.cycles
    frame.kernel.tasks = first


def _partition(nest: Nest, plan: VectorPlan) -> Partition:
    """Threads share the loops that every store has, and that no fold is hoisted out of."""
    hoisted = [*nest.stores, *(fold for fold in nest.folds if fold.variables and fold.variables <= set(nest.loops))]
    shared = [v for v in plan.order if v not in nest.serial and all(v in term.variables for term in hoisted)]
    share = max(TASK_CYCLES / max(plan.cycles, 1), 1 / _MOST_TASKS)
    granules = {v: plan.width for v in (plan.lane, plan.across) if v}
    points = max(int(count(shared) * share), 1)
    if plan.lane and plan.across and shared[-2:] == [plan.lane, plan.across]:
        # Only one loop can be cut, and squares need a part of both. So the other stays whole.
        if typical(plan.lane) <= 2 * plan.width:
            shared[-2:] = plan.across, plan.lane
        points = max(points, plan.width * typical(shared[-1]))
    return Partition.of(shared, points, granules)


def _one_task(nest: Nest, plan: VectorPlan, partition: Partition, task: Variable) -> tuple[Nest, VectorPlan]:
    block = partition.block(task)

    def within(v: Variable | None) -> Variable | None:
        return next(iter(block.remaining.get(v, [v])), None) if v else None

    order, lane = renamed_loops(plan.order, block.remaining), within(plan.lane)
    across = within(plan.across) if lane else None
    turned = tuple(bind(plan.turned, block.values))
    prefetched = tuple(x._replace(access=bind([x.access], block.values)[0]) for x in plan.prefetched)
    plan = replace(plan, order=order, lane=lane, across=across, turned=turned, prefetched=prefetched)
    return nest.bound(block.values, order), plan
