"""What fusion asks of a target."""

from typing import Protocol

from hilo.hlo.dtypes import DType
from hilo.hlo.op import Op


class CostModel(Protocol):
    """Times, in any one unit."""

    @property
    def launch(self) -> float:
        """Starting one more kernel."""

    @property
    def trains_attention(self) -> bool:
        """Whether an attention kernel can also rebuild its weights from the statistics that another has stored."""

    @property
    def fewest_queries(self) -> int:
        """With fewer for each key, attention is not one kernel."""

    @property
    def gathers_matrices(self) -> bool:
        """Whether a product can read each matrix of its batch from where an index says."""

    @property
    def has_fma(self) -> bool:
        """Whether a fused multiply-add is one instruction."""

    def compute(self, op: Op, dtype: DType, elements: float) -> float:
        """Applying an op that many times."""

    def traffic(self, size: float) -> float:
        """Reading or writing an array of that many bytes."""
