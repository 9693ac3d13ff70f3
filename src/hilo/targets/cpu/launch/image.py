"""A compiled program as plain data, with no address in it, so that it can be kept in a file and loaded anywhere."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from hilo.hlo.dims import OPERATIONS, Dim, Operation, Symbol

Size: TypeAlias = int | str | list[Any]
"""A number, a symbol's name, or a list: the name of an operation, then its operands."""

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
}


class Stage(NamedTuple):
    """One run of a kernel.

    `tasks` is the place in the table of its task count, and `buffers` are the words that `frame.py` describes.
    `exits` are the numbers of the stages that may follow; None ends the program.
    `call` is the HLO text of a call to outside code, and otherwise empty.
    """

    kernel: str
    title: str
    tasks: int
    cycles: int
    buffers: list[int]
    exits: list[int | None]
    call: str = ""


class Image(NamedTuple):
    """`code` has object files. `derived` are the sizes at the end of the table, of which the first is always 1."""

    code: list[bytes]
    stages: list[Stage]
    first: int | None
    symbols: list[str]
    argument_count: int
    result_count: int
    derived: list[Size]
    temporary_bytes: Size
    scratch_bytes: list[Size]

    def to_json(self) -> str:
        """All but the code."""
        return json.dumps({name: value for name, value in self._asdict().items() if name != "code"})

    @staticmethod
    def from_json(text: str | bytes, code: list[bytes]) -> Image:
        fields = json.loads(text)
        return Image(code, [Stage(*stage) for stage in fields.pop("stages")], **fields)


def plain_size(dim: Dim) -> Size:
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return dim.text
    if isinstance(dim, Operation):
        return [dim.name, plain_size(dim.left), plain_size(dim.right)]
    return ["sum", *(["product", factor, *map(plain_size, atoms)] for atoms, factor in dim.terms.items())]


def value_of(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, list):
        return _OPERATIONS[size[0]](*(value_of(operand, symbols) for operand in size[1:]))
    return symbols[size] if isinstance(size, str) else size
