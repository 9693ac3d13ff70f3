"""The numbers that may differ between calls of one traced program, and the conditions on them."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import torch

from hilo.frontends.torch import private
from hilo.hlo import dims
from hilo.hlo.dims import Dim
from hilo.hlo.limits import MAX_ELEMENTS

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_size(number: int) -> bool:
    return 2 <= number <= MAX_ELEMENTS


class Symbols:
    """`numbers` stand for `values` during a trace: symbolic, unless their positions are `fixed`.

    Like torch, this takes 0 and 1 to be special cases, and so every symbolic size is at least 2.
    A float that is NaN or zero is fixed too, since a guard on it would never hold, or hold for both zeros.
    With `merge_equal`, sizes that are equal now are one symbol, as those of each layer's cache should be.
    Or the same ones are merged and fixed as in symbols that these are `like`.
    """

    def __init__(
        self,
        values: Sequence[Any] = (),
        fixed: Collection[int] = (),
        merge_equal: bool = False,
        like: "Symbols | None" = None,
    ) -> None:
        self.values = values
        firsts = {x: i for i, x in reversed(list(enumerate(values))) if merge_equal and type(x) is int}
        self._leaders: list[int] = [firsts.get(x, i) if type(x) is int else i for i, x in enumerate(values)]
        may_vary = [i not in fixed and (abs(x) > 0 if type(x) is float else _is_size(x)) for i, x in enumerate(values)]
        if like:
            self._leaders, may_vary = like._leaders, [i not in like._fixed for i in range(len(values))]
        free = [i for i, leader in enumerate(self._leaders) if i == leader and may_vary[i]]
        self.shape_env = private.new_shape_env() if free else None
        symbols = {i: private.new_symbol(self.shape_env, f"n{i}", values[i]) for i in free}
        self.numbers = [symbols.get(leader, values[leader]) for leader in self._leaders]
        self._fixed: dict[int, str] = {
            i: repr(values[i]) for i, leader in enumerate(self._leaders) if leader not in symbols
        }
        self._positions = {private.expression_of(self.numbers[i]): i for i in free}
        self._sizes = {i: dims.symbol(f"n{i}", values[i]) for i in free if type(values[i]) is int}
        self._dims: dict[Any, Dim] = {e: self._sizes[i] for e, i in self._positions.items() if i in self._sizes}
        self._assumed: set[Dim] = set()
        self._used: set[dims.Symbol] = set()

    @property
    def has_sizes(self) -> bool:
        return bool(self._sizes)

    @property
    def constrained(self) -> set[int]:
        """The positions of the values that `hold` looks at."""
        guards = private.guards_of(self.shape_env) if self.shape_env else ()
        guarded = {self._positions[symbol] for guard in guards for symbol in guard.free_symbols}
        assumed = self.positions_of({symbol for size in self._assumed for symbol in dims.symbols_of(size)})
        merged = {x for i, leader in enumerate(self._leaders) if i != leader for x in (i, leader)}
        return {*self._fixed, *guarded, *assumed, *merged}

    @property
    def used(self) -> list[dims.Symbol]:
        """The HLO symbols that have been asked for."""
        return [symbol for symbol in self._sizes.values() if symbol in self._used]

    def dim(self, number: int | torch.SymInt) -> Dim:
        if isinstance(number, int):
            return number
        try:
            dim = self._dim(private.expression_of(number))
        except KeyError:
            return int(number)
        self._used |= dims.symbols_of(dim)
        return dim

    def number(self, dim: Dim) -> Any:
        """The inverse of `dim`."""
        if isinstance(dim, int):
            return dim
        if isinstance(dim, dims.Symbol):
            return self.numbers[int(dim.text[1:])]
        if isinstance(dim, dims.Operation):
            left, right = self.number(dim.left), self.number(dim.right)
            return left // right if dim.name == "floordiv" else left % right
        return sum(reduce(lambda x, atom: x * self.number(atom), atoms, n) for atoms, n in dim.terms.items())

    def assume(self, size: Dim) -> bool:
        """Whether `size` is not negative, which later calls must then agree with."""
        holds = dims.hint(size) >= 0
        if not dims.provably_nonnegative(assumed := size if holds else -size - 1):
            self._assumed.add(assumed)
        return holds

    def settled(self) -> set[int]:
        """The positions of the sizes that the trace turned out to depend on."""
        replaced = private.replaced_symbols(self.shape_env) if self.shape_env else ()
        return {i for symbol, i in self._positions.items() if symbol in replaced} & self._sizes.keys()

    def positions_of(self, symbols: Collection[dims.Symbol]) -> set[int]:
        return {i for i, symbol in self._sizes.items() if symbol in symbols}

    def admit(self, values: Sequence[Any]) -> bool:
        """Whether the trace is right for these values too."""
        return all(_is_size(values[i]) for i in self._sizes) and self.hold(values)

    def hold(self, values: Sequence[Any]) -> bool:
        """The same for a function whose general path serves sizes of 0 and 1 too, as `torch.export` takes it to."""
        if any(repr(values[i]) != text for i, text in self._fixed.items()):
            return False
        if any(values[i] != values[leader] for i, leader in enumerate(self._leaders) if i != leader):
            return False
        guards = private.guards_of(self.shape_env) if self.shape_env else ()
        sizes, named = self.sizes(values), self._named(values)
        return all(private.evaluate_expression(guard, named) for guard in guards) and all(
            dims.evaluate(size, sizes) >= 0 for size in self._assumed
        )

    def sizes(self, values: Sequence[Any]) -> dict[str, int]:
        """The values of the HLO symbols, by name."""
        return {symbol.text: values[i] for i, symbol in self._sizes.items()}

    def evaluate(self, number: Any, values: Sequence[Any]) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        return private.evaluate_expression(private.expression_of(number), self._named(values))

    def _named(self, values: Sequence[Any]) -> dict[Any, Any]:
        return {expression: values[i] for expression, i in self._positions.items()}

    def _dim(self, expression: Any) -> Dim:
        if expression not in self._dims:
            self._dims[expression] = int(expression) if expression.is_Integer else self._combine(expression)
        return self._dims[expression]

    def _combine(self, expression: Any) -> Dim:
        parts = list(map(self._dim, expression.args))
        match type(expression).__name__, parts:
            case "Add", _:
                return dims.total(parts)
            case "Mul", _:
                return dims.product(parts)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return dims.product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [left, right] if self.assume(right - 1):
                return left // right
            case "Mod" | "PythonMod", [left, right] if self.assume(right - 1):
                return left % right
            case "Max", _:
                return reduce(lambda x, y: x if self.assume(x - y) else y, reversed(parts))
            case "Min", _:
                return reduce(lambda x, y: x if self.assume(y - x) else y, reversed(parts))
        raise KeyError(expression)
