"""Rough costs, in cycles for one vector register's worth of elements."""

from dataclasses import dataclass

from hilo.hlo import ops
from hilo.hlo.dtypes import DType
from hilo.hlo.op import Op
from hilo.targets.cpu.machine import Machine
from hilo.targets.cpu.tuning import Tuning

_SCAN_STEPS = 8


def op_cycles(op: Op, dtype: DType, tuning: Tuning) -> float:
    match op:
        case ops.Divide():
            cycles = tuning.divide
        case ops.Sqrt() | ops.Rsqrt():
            cycles = tuning.root
        case ops.Remainder() | ops.Power() | ops.Atan2():
            cycles = tuning.long_function
        case ops.Hadamard(block):
            cycles = block.bit_length()
        case ops.RunningFold(combiner):
            steps = (x for x in combiner.instructions if isinstance(x.op, ops.Elementwise))
            return _SCAN_STEPS * sum(op_cycles(x.op, dtype, tuning) for x in steps)
        case _:
            cycles = tuning.transcendental if isinstance(op, ops.Transcendental) else 1
    is_slow = cycles > 1 and (dtype.is_integer or (dtype is DType.F64 and cycles > tuning.root))
    return tuning.lane_by_lane if is_slow else cycles * max(dtype.bits // 32, 1)


@dataclass(frozen=True)
class CpuCostModel:
    """Answers fusion's questions, in cycles of one core."""

    machine: Machine
    trains_attention = gathers_matrices = False
    fewest_queries = 1

    @property
    def launch(self) -> float:
        return self.machine.tuning.launch

    @property
    def has_fma(self) -> bool:
        return self.machine.has("fma") or not self.machine.is_x86

    def compute(self, op: Op, dtype: DType, elements: float) -> float:
        return elements * op_cycles(op, dtype, self.machine.tuning) / self.machine.lanes(4)

    def traffic(self, size: float) -> float:
        tuning = self.machine.tuning
        return size / (tuning.near_bytes if size <= self.machine.cache_bytes // 2 else tuning.far_bytes)
