"""LLVM's syntax. Emitters build functions with these few methods; no optimiser runs on what they write."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}


class Type(NamedTuple):
    """A scalar type such as `float`, `i64` or `ptr`; a vector of it where `lanes` is above 1."""

    element: str
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return 64 if self.element == "ptr" else _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = "p0" if self.element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


VOID, I1, I8, I32, I64, PTR = map(Type, ("void", "i1", "i8", "i32", "i64", "ptr"))


class Value(NamedTuple):
    """A register or a constant. `known` is a constant's value, the same in every lane."""

    type: Type
    text: str
    known: float | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def constant(kind: Type, value: float) -> Value:
    if kind.is_float:
        exact = struct.unpack("f", struct.pack("f", value))[0] if kind.bits == 32 else value
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        half = 1 << kind.bits - 1
        text = str((int(value) + half) % (2 * half) - half)
    return Value(kind, text if kind.lanes == 1 else f"splat ({kind.element} {text})", value)


def integers(element: str, values: Sequence[int]) -> Value:
    return Value(Type(element, len(values)), f"<{', '.join(f'{element} {value}' for value in values)}>")


def floats(values: Sequence[float]) -> Value:
    return Value(Type("float", len(values)), f"<{', '.join(str(constant(Type('float'), x)) for x in values)}>")


def zeros(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


@dataclass
class CountedLoop:
    """Inside a loop, `carried` holds this round's values: assign the next round's. Afterwards, the last."""

    index: Value
    carried: list[Value]


@dataclass
class Unit:
    """One LLVM module under construction."""

    definitions: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    _names: dict[Hashable, str] = field(default_factory=dict)

    def once(self, key: Hashable, prefix: str, define: Callable[[str], object]) -> str:
        """The name of the function for `key`, which `define(name)` writes the first time."""
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            define(name)
        return self._names[key]

    def data(self, content: bytes) -> Value:
        """The address of constant bytes, followed by a zero."""

        def define(name: str) -> None:
            escaped = "".join(f"\\{byte:02x}" for byte in content)
            self.definitions.append(f'@{name} = private constant [{len(content) + 1} x i8] c"{escaped}\\00"')

        return Value(PTR, "@" + self.once(content, "data", define))

    @contextmanager
    def function(self, name: str, parameters: Sequence[Type], result: Type = VOID) -> Iterator[Function]:
        code = Function(self, [Value(kind, f"%a{i}") for i, kind in enumerate(parameters)])
        self.declarations[name] = ""
        yield code
        if result == VOID:
            code.do("ret void")
        header = f"define {result} @{name}({', '.join(map(str, code.parameters))}) #0 {{"
        self.definitions.append("\n".join([header, "start:", *code.prologue, *code.lines, "}"]))

    def parts(self, length: int, most: int) -> list[Unit]:
        """The same code as units to be compiled apart and linked: at `most` so many, of at least about `length`."""
        count = min(most, sum(map(len, self.definitions)) // length)
        if count < 2:
            return [self]
        data = [text for text in self.definitions if not text.startswith("define")]
        functions = sorted((text for text in self.definitions if text.startswith("define")), key=len)
        headers = [text[: text.index(" #0 {")].replace("define", "declare", 1) for text in functions]
        shares = ([text if n % count == i else headers[n] for n, text in enumerate(functions)] for i in range(count))
        return [Unit([*data, *share], self.declarations) for share in shares]

    def __str__(self) -> str:
        # Without the width attribute LLVM splits 512-bit vectors in two on CPUs that it deems to prefer that.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n\n".join([*self.definitions, "\n".join(filter(None, self.declarations.values())), attributes, ""])


class Function:
    """The body of one function. Where a method takes a plain number, it gets the other operand's type."""

    def __init__(self, unit: Unit, parameters: list[Value]) -> None:
        self.unit, self.parameters = unit, parameters
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self._block = "start"
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def emit(self, kind: Type, text: str) -> Value:
        value = Value(kind, self._fresh("%v"))
        self.do(f"{value.text} = {text}")
        return value

    # Arithmetic

    def binary(self, opcode: str, x: Value, y: Value | float) -> Value:
        y = _like(x, y)
        if x.type == I64 and opcode in _FOLDED and x.known is not None and y.known is not None:
            return constant(I64, _FOLDED[opcode](int(x.known), int(y.known)))
        return self.emit(x.type, f"{opcode} {x}, {y.text}")

    def compare(self, predicate: str, x: Value, y: Value | float) -> Value:
        opcode = "fcmp" if x.type.is_float else "icmp"
        return self.emit(x.type.of("i1"), f"{opcode} {predicate} {x}, {_like(x, y).text}")

    def select(self, condition: Value, x: Value, y: Value | float) -> Value:
        return self.emit(x.type, f"select {condition}, {x}, {_like(x, y)}")

    def cast(self, opcode: str, x: Value, element: str) -> Value:
        kind = x.type.of(element)
        return x if kind == x.type else self.emit(kind, f"{opcode} {x} to {kind}")

    def bitcast(self, x: Value, kind: Type) -> Value:
        """The same bits, in any number of lanes."""
        return x if kind == x.type else self.emit(kind, f"bitcast {x} to {kind}")

    def resize(self, x: Value, element: str, signed: bool = True) -> Value:
        """An integer as one of another width."""
        widen = "sext" if signed else "zext"
        return self.cast("trunc" if Type(element).bits < x.type.bits else widen, x, element)

    def call(self, result: Type, callee: str | Value, *arguments: Value) -> Value:
        if isinstance(callee, str) and callee not in self.unit.declarations:
            signature = ", ".join(str(argument.type) for argument in arguments)
            self.unit.declarations[callee] = f"declare {result} @{callee}({signature})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        text = f"call {result} {target}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, text)
        self.do(text)
        return Value(VOID, "")

    def intrinsic(self, name: str, x: Value, *others: Value | float) -> Value:
        """An intrinsic whose result has the type of its first operand, such as `fma` or `smin`."""
        return self.call(x.type, f"llvm.{name}.{x.type.suffix}", x, *(_like(x, other) for other in others))

    # Vectors

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        kind = x.type.times(lanes)
        if x.known is not None:
            return constant(kind, x.known)
        first = self.emit(kind, f"insertelement {kind} poison, {x}, i32 0")
        return self.emit(kind, f"shufflevector {first}, {kind} poison, {zeros(kind.of('i32'))}")

    def shuffle(self, x: Value, picks: Sequence[int], y: Value | None = None) -> Value:
        """Lanes of `x` followed by `y`, by number."""
        if len(picks) == 1:
            return self.emit(x.type.times(1), f"extractelement {x}, i32 {picks[0]}")
        second = y or f"{x.type} poison"
        return self.emit(x.type.times(len(picks)), f"shufflevector {x}, {second}, {integers('i32', picks)}")

    def split(self, x: Value, lanes: int) -> list[Value]:
        starts = range(0, x.type.lanes, lanes)
        return [self.shuffle(x, range(start, start + lanes)) for start in starts] if starts[1:] else [x]

    def join(self, parts: Sequence[Value]) -> Value:
        """A power of two of them."""
        while len(parts) > 1:
            parts = [self.shuffle(low, range(2 * low.type.lanes), high) for low, high in zip(parts[::2], parts[1::2])]
        return parts[0]

    # Memory

    def stack(self, size: int) -> Value:
        """Bytes in the function's frame, aligned to a cache line."""
        value = Value(PTR, self._fresh("%s"))
        self.prologue.append(f"  {value.text} = alloca [{size} x i8], align 64")
        return value

    def advance(self, pointer: Value, count: Value | int, element: str = "i8") -> Value:
        """`pointer` plus `count` elements; a vector of counts gives a vector of pointers."""
        count = _like(Value(I64, ""), count)
        if count.known == 0 and count.type.lanes == 1:
            return pointer
        return self.emit(PTR.times(count.type.lanes), f"getelementptr {element}, {pointer}, {count}")

    def load(self, kind: Type, pointer: Value, mask: Value | None = None) -> Value:
        """Consecutive elements, or one from each of a vector of pointers. Lanes that are masked off read as zero."""
        if mask is None and pointer.type.lanes == 1:
            return self.emit(kind, f"load {kind}, {pointer}, align 1")
        name = f"llvm.masked.{'load' if pointer.type.lanes == 1 else 'gather'}.{kind.suffix}.{pointer.type.suffix}"
        return self.call(kind, name, pointer, mask or constant(kind.of("i1"), 1), zeros(kind))

    def store(self, x: Value, pointer: Value, mask: Value | None = None) -> None:
        if mask is None and pointer.type.lanes == 1:
            self.do(f"store {x}, {pointer}, align 1")
        elif mask is not None and x.type.lanes == 1:
            with self.when(mask):
                self.store(x, pointer)
        else:
            if mask is not None and not x.type.is_float:
                # LLVM 22 drops the truncation of a narrowing store when it can tell that only one lane is on.
                mask = self.hidden(mask)
            name = f"llvm.masked.{'store' if pointer.type.lanes == 1 else 'scatter'}.{x.type.suffix}"
            self.call(VOID, f"{name}.{pointer.type.suffix}", x, pointer, mask or constant(x.type.of("i1"), 1))

    def hidden(self, mask: Value) -> Value:
        """The same mask, of which LLVM cannot tell that any lane is on."""
        always = self.emit(I1, f"load volatile i1, {self.unit.data(bytes([1]))}")
        return self.select(always, mask, zeros(mask.type))

    def stream(self, x: Value, pointer: Value) -> None:
        """Store a vector. If it is aligned, that neither reads its cache lines first nor keeps them."""
        alignment = min(x.type.lanes * x.type.bits // 8, 64)
        past = self.binary("and", self.cast("ptrtoint", pointer, "i64"), alignment - 1)
        with self.when(self.compare("eq", past, 0)):
            self.do(f"store {x}, {pointer}, align {alignment}, !nontemporal !{{i32 1}}")
        with self.when(self.compare("ne", past, 0)):
            self.store(x, pointer)

    def prefetch(self, pointer: Value, level: int = 1, to_write: bool = False) -> None:
        """Ask for a line in the cache of that level. Any address is safe."""
        self.call(VOID, "llvm.prefetch.p0", pointer, *(constant(I32, n) for n in (to_write, 4 - level, 1)))

    # Control

    def label(self) -> str:
        return self._fresh("b")

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def mark_rare(self) -> None:
        """Has LLVM keep this block, and the spills that it needs, out of the usual path."""
        self.unit.declarations["llvm.donothing"] = "declare void @llvm.donothing()"
        self.do("call void @llvm.donothing() cold")

    def jump(self, label: str, condition: Value | None = None, otherwise: str = "") -> None:
        self.do(f"br {condition}, label %{label}, label %{otherwise}" if condition else f"br label %{label}")

    @contextmanager
    def when(self, condition: Value, carried: list[Value] | None = None) -> Iterator[None]:
        """Run the block if `condition` holds. Changes to the items of `carried` count only if it ran."""
        before, skipped, inside, after = list(carried or []), self._block, self.label(), self.label()
        self.jump(inside, condition, after)
        self.begin(inside)
        yield
        self._join(after, skipped, before, carried or [])

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, carry: Sequence[Value] = ()
    ) -> Iterator[CountedLoop]:
        """`for index in range(start, stop, step)`."""
        start, stop = (_like(Value(I64, ""), end) for end in (start, stop))
        span = None if start.known is None or stop.known is None else stop.known - start.known
        if span is not None and 0 < span <= step:
            yield CountedLoop(start, list(carry))
            return
        before, body, after = self._block, self.label(), self.label()
        may_skip = span is None or span <= 0
        self.jump(body, self.compare("slt", start, stop) if may_skip else None, after)
        self.begin(body)
        top = len(self.lines)
        phis = [Value(x.type, self._fresh("%v")) for x in (start, *carry)]
        loop = CountedLoop(phis[0], phis[1:])
        yield loop
        following = self.binary("add nsw", loop.index, step)
        self.lines[top:top] = [
            f"  {phi.text} = phi {phi.type} [{first.text}, %{before}], [{then.text}, %{self._block}]"
            for phi, first, then in zip(phis, (start, *carry), (following, *loop.carried))
        ]
        self._join(after, before, carry, loop.carried if may_skip else [], (self.compare("slt", following, stop), body))

    def _join(
        self,
        label: str,
        skipped: str,
        unchanged: Sequence[Value],
        values: list[Value],
        repeat: tuple[Value, str] | None = None,
    ) -> None:
        last = self._block
        self.jump(repeat[1], repeat[0], label) if repeat else self.jump(label)
        self.begin(label)
        for i, (old, new) in enumerate(zip(unchanged, values)):
            values[i] = self.emit(old.type, f"phi {old.type} [{old.text}, %{skipped}], [{new.text}, %{last}]")


def _like(model: Value, x: Value | float) -> Value:
    return x if isinstance(x, Value) else constant(model.type, x)
