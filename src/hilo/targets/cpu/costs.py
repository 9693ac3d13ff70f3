"""Rough costs, in cycles for one vector register's worth of elements."""

from dataclasses import dataclass

from hilo.hlo import ops
from hilo.hlo.dtypes import DType
from hilo.hlo.op import Op
from hilo.targets.cpu.machine import Machine

SHUFFLED, TRANSPOSED, GATHERED = 3, 6, 48
"""An access whose lanes are a short stride apart, are turned in tiles, or lie anywhere."""

HORIZONTAL = 16
"""Combining a vector's lanes."""

_BY_OP: dict[type[Op], int] = {
    ops.Divide: 6,
    ops.Sqrt: 8,
    ops.Rsqrt: 8,
    ops.Remainder: 40,
    ops.Power: 40,
    ops.Atan2: 40,
}
_LANE_BY_LANE = 100


def op_cycles(op: Op, dtype: DType) -> float:
    cycles = _BY_OP.get(type(op), 16 if isinstance(op, ops.Transcendental) else 1)
    is_slow = cycles > 1 and (dtype.is_integer or (dtype is DType.F64 and cycles > 8))
    return _LANE_BY_LANE if is_slow else cycles * max(dtype.size // 4, 1)


@dataclass(frozen=True)
class CpuCostModel:
    """Answers fusion's questions, in cycles of one core."""

    machine: Machine
    launch: float = 300
    trains_attention = False

    def compute(self, op: Op, dtype: DType, elements: float) -> float:
        return elements * op_cycles(op, dtype) / self.machine.lanes(4)

    def traffic(self, size: float) -> float:
        return size / (24 if size <= self.machine.cache_bytes // 2 else 8)
