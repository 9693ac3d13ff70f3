"""What a user may choose about a compile."""

from dataclasses import dataclass, field

from hilo import settings
from hilo.errors import ArgumentError
from hilo.reference.collectives import Grid

QUANTIZED_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True, slots=True)
class CompileOptions:
    """Every cache of compiled programs has these in its key, and `pipeline` is given them, so a new one is a field.

    `freeze` lets a front end make a model's weights constants, for as long as it sees no change in them.
    `quantize` names the integers that constant weights are rounded to. It implies `freeze`.
    `fuses_multiply_adds` is off for programs that compute some of each other's values again, and must agree on them.
    `grid` has the processes that a module with shardings is partitioned for.
    `spent` numbers the arguments that the caller will not read again, so that their memory may hold other values.
    """

    target: str = field(default_factory=settings.target)
    freeze: bool = False
    quantize: str | None = None
    fuses_multiply_adds: bool = True
    grid: Grid | None = None
    spent: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.freeze, bool):
            raise ArgumentError(f"The option 'freeze' must be True or False, not {self.freeze!r}.")
        if self.quantize not in (None, *QUANTIZED_BITS):
            choices = ", ".join(map(repr, QUANTIZED_BITS))
            raise ArgumentError(f"The option 'quantize' must be {choices} or None, not {self.quantize!r}.")


def options_for(target: str | None, quantize: str | None = None) -> CompileOptions:
    """With the default target if none is named."""
    return CompileOptions(settings.target() if target is None else target, quantize=quantize)
