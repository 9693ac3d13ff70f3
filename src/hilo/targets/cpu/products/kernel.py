"""A kernel around a matrix product: dots and convolutions with their epilogues, and attention.

A task multiplies one block of rows by one panel into scratch, then runs the rest of the nest on that block. Tasks
that share the leading factor are numbered consecutively, and a thread copies that only when it differs from its last.
Each multiplication prefetches what the one after it will read.
"""

from hilo.hlo.dims import Dim, Variable, ceil_div, concrete, maximum, minimum, product, variable
from hilo.hlo.indexing import delinearize
from hilo.kernel import terms
from hilo.kernel.nest import Nest, count
from hilo.kernel.product import Span
from hilo.kernel.rewriting import bind, renamed_loops, swap
from hilo.kernel.terms import Load, is_plain_load
from hilo.targets.cpu.code.frame import Frame, Stream
from hilo.targets.cpu.code.llvm import I64, Value
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.loops.emitter import emit_nest, emit_terms
from hilo.targets.cpu.products.attention import Scores, scores_schedule
from hilo.targets.cpu.products.blocking import Blocking
from hilo.targets.cpu.products.macro_kernel import ALWAYS, FRESH, NEVER, Copies, MacroKernel, Matrix, Section
from hilo.targets.cpu.products.prefetch import Region
from hilo.targets.cpu.products.problem import Problem
from hilo.targets.cpu.products.schedule import Schedule


def emit_product_kernel(frame: Frame, problem: Problem, plan: Schedule) -> None:
    _ProductKernel(frame, problem, plan).emit()


class _ProductKernel:
    """The work is a grid of steps: by the leading factor's part, the other's, and the section of the sum."""

    def __init__(self, frame: Frame, problem: Problem, plan: Schedule) -> None:
        self.frame, self.code, self.nest, self.plan = frame, frame.code, problem.nest, plan
        self.problem = problem
        self.blocking = blocking = Blocking.of(plan, problem)
        self.macro, inner = MacroKernel(frame, plan, blocking), scores_schedule(plan)

        block, panel = variable("block", ceil_div(plan.row_count, blocking.height)), variable("panel", plan.panel_count)
        outer = [v for v in self.nest.loops if v not in plan.rows.loops + plan.panel.loops]
        if blocking.rows_lead:
            leading = [*(v for v in outer if v in plan.rows.term.variables), block]
        else:
            in_panels = plan.panel.term.variables | (inner.panel.term.variables if inner else set())
            leading = [*(v for v in outer if v in in_panels), panel]
        trailing = [v for v in (*outer, block, panel) if v not in leading]
        self.grid = [variable(f"block{number}", v.extent) for number, v in enumerate(leading + trailing)]
        at: dict[Variable, Dim] = {v: 0 if v.extent == 1 else new for v, new in zip(leading + trailing, self.grid)}
        self.rows = Span.block("row", plan.rows.loops, blocking.height, at.pop(block))
        self.columns = Span.block("column", plan.panel.loops, plan.panel_width, at.pop(panel))
        self.values = at
        self.scores = Scores(MacroKernel(frame, inner, blocking), plan, at, self.rows) if inner else None

        self.task = variable("task", product(v.extent for v in self.grid))
        self.leader = self.task // product(v.extent for v in trailing)
        self.sections = maximum(blocking.sections.count, 1)
        self.number = variable("section", self.sections)
        part = blocking.sections.block(self.number)
        self.section = Section(self.values | part.values, renamed_loops(plan.depth, part.remaining))

    def _enter(self, task: Value) -> Scope:
        scope = self.frame.scope.inside(self.task, task)
        for v, position in zip(self.grid, delinearize(self.task, [v.extent for v in self.grid])):
            scope = scope.inside(v, scope.scalar(position))
        return scope

    def emit(self) -> None:
        code, plan, macro, blocking = self.code, self.plan, self.macro, self.blocking
        self.frame.kernel.tasks = self.task.extent
        starts = (x for load in self.nest.terms if is_plain_load(load) for x in load.args[1:])
        emit_terms(self.frame, self.frame.scope, list(starts))
        scope = self._enter(self.frame.task)
        stale = code.compare("ne", code.load(I64, self.frame.scratch), scope.scalar(self.leader))
        code.store(scope.scalar(self.leader), self.frame.scratch)

        sums = Matrix(macro.reserve(blocking.height * plan.panel_width * plan.fold.dtype.size), plan.panel_width)
        section, made = self.section, [plan.rows.term, *self.problem.row_stores]
        if self.scores:
            regions = macro.regions(scope, plan.panel, section, self.columns, stale)
            scope, section, made = self.scores.multiply(scope, stale, regions, made)
        epilogue = self._epilogue(sums.start)
        is_replaced = NEVER  # Whether each section of the leading factor takes the place of the last.
        if blocking.copies != self.sections:
            is_replaced = code.compare("ne", scope.scalar(self.sections), 1)
        stale = code.binary("or", stale, is_replaced)
        kept = Copies(stale, self.number % blocking.copies, blocking.copies)
        of_rows, of_panel = (kept, FRESH) if blocking.rows_lead else (FRESH, kept)
        with code.loop(0, scope.scalar(self.sections)) as loop:
            inner = scope.inside(self.number, loop.index)
            panel = macro.panel(inner, self.section, self.columns, of_panel)
            matrices = macro.rows(inner, section, self.rows, of_rows, made if plan.attention else ()), panel, sums
            sizes = self.rows.length, self.columns.length, section.length
            regions = [] if macro.is_thin else self._regions(inner, stale, is_replaced, epilogue)
            prefetches = macro.prefetch_list(inner, regions, sizes)
            accumulate = NEVER if self.sections == 1 else code.compare("ne", loop.index, 0)
            macro.multiply(inner, matrices, sizes, accumulate, prefetches)
        emit_nest(self.frame, scope, epilogue)

    def _regions(self, scope: Scope, stale: Value, is_replaced: Value, epilogue: Nest) -> list[Region]:
        """What the epilogue reads, if it comes next, and what the next step reads."""
        code, plan, macro = self.code, self.plan, self.macro
        is_last = code.compare("eq", scope.scalar(self.number), scope.scalar(self.sections - 1))
        task = minimum(self.task + (self.number + 1) // self.sections, self.task.extent - 1)
        ahead = self._enter(scope.scalar(task)).inside(self.number, scope.scalar((self.number + 1) % self.sections))
        moves_on = code.compare("ne", ahead.scalar(self.leader), scope.scalar(self.leader))
        is_new = code.select(is_last, code.binary("or", moves_on, is_replaced), stale)

        loads = (x for x in epilogue.terms if isinstance(x.op, Load) and isinstance(x.op.memory, int))
        regions = [Region(scope, x, epilogue.loops, is_last) for x in loads if x.variables >= set(epilogue.loops)]
        if self.scores:
            return regions + self.scores.regions(ahead, is_new)
        for_rows, for_panel = (is_new, ALWAYS) if self.blocking.rows_lead else (ALWAYS, is_new)
        next_panel = macro.regions(ahead, plan.panel, self.section, self.columns, for_panel)
        regions += self._or_next_kernels(next_panel[0], is_last) if next_panel and self._streams else next_panel
        if macro.prefetches_row_blocks:
            regions += macro.regions(ahead, plan.rows, self.section, self.rows, for_rows)
        return regions

    @property
    def _streams(self) -> bool:
        """Whether each task reads a panel of its own, straight from a buffer."""
        is_regular = isinstance(self.task.extent, int) and self.leader is self.task and not self.blocking.rows_lead
        is_fixed = self.plan.panel_lies_ready and not self.plan.panel.term.args[1:]
        return is_regular and is_fixed and self.frame.is_whole_kernel

    def _or_next_kernels(self, region: Region, is_last_section: Value) -> list[Region]:
        """The panel after a thread's last is another thread's. Its own next one belongs to the next such kernel."""
        code, term, tasks = self.code, self.plan.panel.term, concrete(self.task.extent)
        self.frame.kernel.stream = Stream(term.op.memory, count(term.variables) * term.dtype.size // tasks)
        is_last_task, start = self.frame.stream_ahead(tasks)
        leaves = code.binary("and", is_last_task, is_last_section)
        own = self.macro.in_place(region.scope, self.plan.panel, self.section, self.columns).start
        shift = code.select(leaves, code.binary("sub", *(code.cast("ptrtoint", x, "i64") for x in (start, own))), 0)
        return [region._replace(condition=code.binary("or", region.condition, leaves), shift=shift)]

    def _epilogue(self, memory: Value) -> Nest:
        """The rest of the nest, for a block whose sums are in `memory`."""
        plan, offsets = self.plan, self.problem.epilogue_offsets
        down, across = self.rows.cover(offsets), self.columns.cover(offsets)
        values = self.values | down.values | across.values
        (fold,) = bind([plan.fold], values)
        total = terms.load(memory, down.place * plan.panel_width + across.place, plan.fold.dtype)
        stores = swap(bind(self.nest.stores, values), {fold: total})
        return Nest(tuple(stores), (*across.loops[:-1], *down.loops, across.loops[-1]))
