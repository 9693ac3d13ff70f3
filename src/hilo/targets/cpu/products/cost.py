"""How long a schedule takes, in cycles of one core."""

import math

from hilo.hlo.dims import tuning_size
from hilo.kernel.nest import count
from hilo.kernel.product import Factor
from hilo.targets.cpu.loops.accesses import SHORT_STRIDES, lane_stride
from hilo.targets.cpu.machine import LINE_BYTES, Machine
from hilo.targets.cpu.products.problem import Problem
from hilo.targets.cpu.products.schedule import Schedule, schedules

_SECTION = 1024
"""A tile that runs along the sum totals its lanes about once in this many terms."""


def best_schedule(problem: Problem, machine: Machine) -> tuple[Schedule, float] | None:
    return min(((x, _cycles(x, problem)) for x in schedules(problem, machine)), key=lambda x: x[1], default=None)


def _cycles(plan: Schedule, problem: Problem) -> float:
    rows, columns, depth = map(count, (plan.rows.loops, plan.panel.loops, plan.depth))
    vectors, panels = math.ceil(columns / plan.lanes), math.ceil(columns / plan.panel_width)
    products, machine, tuning = count(problem.nest.loops) / (rows * columns), plan.machine, plan.machine.tuning
    multiply = machine.vector_bytes / tuning.multiplied_bytes
    steps = math.ceil(depth / (plan.tile.terms_in_step if plan.along_sum else plan.lanes))
    one_along_sum = tuning.both_loaded * steps * multiply + tuning.across_lanes * math.ceil(depth / _SECTION)
    if plan.along_sum:
        multiplying = rows * columns * one_along_sum
    else:
        whole = vectors - bool(plan.stragglers)
        multiplying = rows * (whole * depth * _slowdown(plan) * multiply + plan.stragglers * one_along_sum)
    writing = rows * vectors * _epilogue(plan, problem)
    staging = panels * rows * depth / plan.lanes * _copying(plan, plan.rows) if plan.copies_rows else 0
    packing = 0 if plan.panel_lies_ready else count(plan.panel.term.variables) / plan.lanes * _copying(plan, plan.panel)
    return products * (multiplying + writing + staging) + packing * max(1, machine.cores / (products * panels))


def _slowdown(plan: Schedule) -> float:
    """What a tile loses to reading its rows."""
    tuning = plan.machine.tuning
    narrow = max(1, 0.5 + tuning.broadcast / plan.tile.registers)
    if not plan.by_tables:
        return narrow
    step = lane_stride(plan.rows.term.op.dim, plan.depth[-1])
    is_near = step is not None and abs(tuning_size(step)) * plan.tile.dtype.size < LINE_BYTES
    return tuning.tabled if is_near else tuning.tabled**2 * narrow


def _epilogue(plan: Schedule, problem: Problem) -> float:
    """One vector of results. An array that runs along neither side of the block is accessed lane by lane."""
    sides, tuning = (plan.panel.loops[-1], plan.rows.loops[-1]), plan.machine.tuning
    strides = [{lane_stride(offset, v) for v in sides} for offset in problem.epilogue_offsets]
    scattered = sum(not own & {None, 0, 1, *SHORT_STRIDES} for own in strides)
    return (tuning.in_order if problem.stores_in_order(sides[0]) else tuning.transposed) + scattered * tuning.gathered


def _copying(plan: Schedule, factor: Factor) -> float:
    """One vector of a factor, into scratch."""
    is_across = plan.copies_rows_across if factor is plan.rows else not plan.along_sum
    return plan.copy_cycles(factor, is_across) + plan.machine.tuning.from_far * plan.is_far(factor.term)
