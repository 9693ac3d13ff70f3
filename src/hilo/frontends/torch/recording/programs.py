"""Cuts a program out of recorded HLO, compiles it, and runs it on the memory of tensors."""

import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hilo.errors import Location
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Check
from hilo.hlo.builder import Builder
from hilo.hlo.dims import Symbol
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Alias, Instruction, Module, post_order
from hilo.hlo.shape import Shape
from hilo.passes.options import CompileOptions
from hilo.passes.rewrite import laid_out_as
from hilo.reference.memory import address_of
from hilo.runtime.running.executable import DirectExecutable

_FOUND_LATE = "hilo found this when it ran the compiled program."
_FORMATS = {DType.F64: "d", DType.S64: "q", DType.U64: "Q", DType.PRED: "?7x"}


def substitute(
    roots: Sequence[Instruction], replacements: Mapping[Instruction, Instruction]
) -> dict[Instruction, Instruction]:
    """What each instruction that `roots` need becomes, once `replacements` are made."""
    made = dict(replacements)
    for node in post_order(roots, known=replacements):
        made[node] = node.with_operands([made[x] for x in node.operands])
    return made


def needed(roots: Sequence[Instruction], available: Sequence[Instruction]) -> list[int]:
    """The positions of the available values that `roots` are computed from."""
    read = {*roots, *(x for node in post_order(roots, known=available) for x in node.operands)}
    return [i for i, value in enumerate(available) if value in read]


class TensorProgram:
    """Computes `results` from those of `tensors` and `scalars` that they need, which it lists by position.

    `overwrites` maps values of `tensors` to what replaces them in their own memory. `spent` ones may be destroyed.
    """

    def __init__(
        self,
        name: str,
        *,
        tensors: Sequence[Instruction],
        scalars: Sequence[Instruction],
        results: Sequence[Instruction],
        overwrites: Mapping[Instruction, Instruction] = {},
        spent: Collection[Instruction] = (),
        constants: Mapping[Instruction, Instruction] = {},
        checks: Sequence[Check] = (),
        effects: Sequence[Instruction] = (),
        symbols: Sequence[Symbol] = (),
        options: CompileOptions,
        reason: str,
        source: Location | None,
    ) -> None:
        b = Builder(source)
        roots = [*results, *overwrites.values(), *([first_failure(b, checks)] if checks else [])]
        available = [*tensors, *scalars]
        used = needed([*effects, *roots, *overwrites], available)
        self.tensors = [i for i in used if i < len(tensors)]
        self.scalars = [i - len(tensors) for i in used if i >= len(tensors)]
        parameters = {available[i]: b.parameter(available[i].shape.without_layout()) for i in used}
        # A size that only picks a position is in no shape, and a module knows its symbols from its shapes.
        self._placeholders = [0] * bool(symbols)
        if symbols:
            b.parameter(Shape(DType.PRED, (0, *symbols)))
        made = substitute([*effects, *roots], {**constants, **parameters})
        b.effects = [made[effect] for effect in effects]
        numbers = {value: number for number, value in enumerate(parameters)}
        self._overwritten = [numbers[value] for value in overwrites]
        aliases = tuple(Alias(len(results) + i, number) for i, number in enumerate(self._overwritten))
        row_major = (laid_out_as(b, made[root], root.shape.without_layout()) for root in roots)
        self.module = Module(name, b.build(name, b.pack(row_major)), aliases)
        self._errors = [(check.error, check.message) for check in checks]
        self._packing = struct.Struct("".join(_FORMATS[scalars[i].shape.dtype] for i in self.scalars))
        options = replace(options, spent=tuple(numbers[value] for value in spent if value in numbers))
        executable = DirectExecutable(self.module, options, reason, source)
        self._run_at, self.workspace_bytes = executable._run_at, executable._workspace_bytes

    def run(
        self, tensors: list[int], scalars: Sequence[float], results: list[int], sizes: Sequence[int] = ()
    ) -> Exception | None:
        """Run at these addresses, on the tensors and scalars that it listed. Gives eager's error, if any."""
        if self._overwritten:
            results = results + [tensors[number] for number in self._overwritten]
        if not (scalars or self._errors):
            self._run_at(tensors + self._placeholders, results, sizes, private.profiler_span())
            return None
        words = np.zeros(1 + len(scalars), np.int64)  # Which check failed, then the scalars.
        self._packing.pack_into(words.data, 8, *scalars)
        start = address_of(words)
        tensors = [*tensors, *range(start + 8, start + words.nbytes, 8), *self._placeholders]
        self._run_at(tensors, [*results, start] if self._errors else results, sizes, private.profiler_span())
        return found_late(*self._errors[words[0] - 1]) if words[0] else None


def found_late(kind: type[Exception], message: str) -> Exception:
    """Eager's error for a check that failed."""
    error = kind(message)
    error.add_note(_FOUND_LATE)
    return error


def is_from_program(error: Exception) -> bool:
    return _FOUND_LATE in getattr(error, "__notes__", ())


def first_failure(b: Builder, checks: Sequence[Check]) -> Instruction:
    """The number, counting from 1, of the first check that failed; or 0."""
    number = b.constant(0, DType.S64)
    for position, check in reversed(list(enumerate(checks, 1))):
        number = b.select(check.failed, position, number)
    return number
