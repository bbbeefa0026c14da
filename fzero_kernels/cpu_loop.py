"""Traces a formula into a loop of vector LLVM IR."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fzero_kernels.encodings import BLOCK, Elements
from fzero_kernels.formulas import Coefficients, Kernel

Operands = tuple[tuple[str, torch.dtype], ...]

_LANES = 16
_PREFETCH_BYTES = 1024
_STORED_AS = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "i16",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
}
_SUFFIXES = {"float": "f32", "double": "f64"}


@dataclass(frozen=True)
class _Value:
    """A vector in the loop that is being traced. One of width 1 is the same for all elements."""

    loop: "Loop"
    name: str
    kind: str
    width: int

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.kind}>"

    def _apply(self, op: str, other: "_Value | int") -> "_Value":
        a, b = self.loop.alike(self, other)
        return self.loop.emit(f"{'f' * (a.kind == 'float')}{op} {a}, {b.name}", a.kind, a.width)

    __add__ = functools.partialmethod(_apply, "add")
    __sub__ = functools.partialmethod(_apply, "sub")
    __mul__ = functools.partialmethod(_apply, "mul")
    __truediv__ = functools.partialmethod(_apply, "div")
    __floordiv__ = functools.partialmethod(_apply, "udiv")
    __and__ = functools.partialmethod(_apply, "and")
    __or__ = functools.partialmethod(_apply, "or")
    __xor__ = functools.partialmethod(_apply, "xor")
    __lshift__ = functools.partialmethod(_apply, "shl")
    __rshift__ = functools.partialmethod(_apply, "ashr")


class Loop(Elements):
    """`Elements` for one vector at a time: each method appends instructions.

    The "body" takes the whole vectors of a chunk. The "tail" takes what is left through the same
    instructions, by way of a spare vector on the stack.
    """

    def __init__(
        self,
        kernel: Kernel,
        operands: Operands,
        place_width: int,
        part: Literal["body", "tail"],
        streamed: str | None,
    ) -> None:
        self.dtypes, self.sums, self.part, self.streamed = dict(operands), kernel.sums, part, streamed
        self.width, self._paired = (BLOCK, True) if place_width else (_LANES, False)
        # Which element each 32-bit lane holds, and the reverse. 16-bit vectors are in the order of memory.
        # With even elements apart from odd ones, no bits cross lanes between the two, which is slow.
        self._order = sorted(range(self.width), key=lambda element: element % 2 if self._paired else 0)
        self._lanes = [self._order.index(element) for element in range(self.width)]
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        scalars = Coefficients(*(self._scalar("%k", index) for index in range(len(Coefficients._fields))))
        k = Coefficients(*map(self._splat, scalars))
        self.step = self._cast("fptosi", scalars.step, "i32")
        self._ratio = self._splat(self._scalar("%ratio", 0))
        self._place = [
            self._cast("trunc", self._entry("%place", i, "i64"), "i32") for i in range(place_width)
        ]
        self._invariant = len(self.lines)
        kernel.formula(self, k, kernel.variant)

    def text(self, start: str) -> str:
        """The loop from element `start`. It leaves its end in %<part>.i and its sums in %<part>.total<j>."""
        p, wide, sums = self.part, f"<{self.width} x double>", range(self.sums)
        reduce = f"double @llvm.vector.reduce.fadd.v{self.width}f64"
        self.declarations.add(f"declare {reduce}(double, {wide})")
        return "\n".join([
            f"br label %{p}.enter\n{p}.enter:",
            *self.lines[: self._invariant],
            f"br label %{p}.head\n{p}.head:",
            f"%{p}.i = phi i64 [{start}, %{p}.enter], [%{p}.next, %{p}.do]",
            *(f"%{p}.sum{j} = phi {wide} [zeroinitializer, %{p}.enter], [%{p}.to{j}, %{p}.do]" for j in sums),
            f"%{p}.next = add i64 %{p}.i, {self.width}",
            f"%{p}.left = sub i64 %count, %{p}.i",
            f"%{p}.fits = icmp sge i64 %{p}.left, {self.width if p == 'body' else 1}",
            f"br i1 %{p}.fits, label %{p}.do, label %{p}.done\n{p}.do:",
            *self.lines[self._invariant :],
            f"br label %{p}.head\n{p}.done:",
            *(f"%{p}.total{j} = call {reduce}(double 0.0, {wide} %{p}.sum{j})" for j in sums),
        ])  # fmt: skip

    def emit(self, instruction: str, kind: str, width: int = 1) -> _Value:
        name = f"%{self.part}.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return _Value(self, name, kind, width)

    def alike(self, a: _Value, b: _Value | float) -> tuple[_Value, _Value]:
        """Both, as vectors of one type."""
        if not isinstance(b, _Value):
            return a, _Value(self, f"splat ({a.kind} {b})", a.kind, a.width)
        return (a, b) if a.width == b.width else (self._splat(a), self._splat(b))

    def read(self, name: str) -> _Value:
        return self._widen(self._fetch(name))

    def write(self, name: str, value: _Value) -> _Value:
        narrow = self._narrow(value, _STORED_AS[self.dtypes[name]])
        self._put(name, narrow)
        return self._widen(narrow)

    def read_bits(self, name: str) -> _Value:
        return self._cast("sext" if self.dtypes[name].is_signed else "zext", self._fetch(name), "i16")

    def write_bits(self, name: str, value: _Value) -> None:
        self._put(name, self._cast("trunc", value, _STORED_AS[self.dtypes[name]]))

    def place(self) -> tuple[_Value, _Value, _Value, list[tuple[_Value, _Value]]]:
        key, start, offset, *gaps = self._place
        block = start + self._counter("i") // BLOCK
        return key, block, offset, list(zip(gaps[::2], gaps[1::2], strict=True))

    def lane(self) -> _Value:
        return self._constant(self._order)

    def block_max(self, value: _Value) -> _Value:
        function = f"{value.kind} @llvm.vector.reduce.umax.v{value.width}{value.kind}"
        self.declarations.add(f"declare {function}({value.type})")
        largest = self.emit(f"call {function}({self._zero_past_the_end(value)})", value.kind)
        return self.emit(f"bitcast {value.kind} {largest.name} to {largest.type}", value.kind)

    def ratio(self) -> _Value:
        return self._ratio

    def sum_squares(self, *values: _Value) -> None:
        # The square of a float32 is exact in float64, so a fused multiply-add gives the same bits.
        for j, value in enumerate(values):
            wide = self._cast("fpext", self._zero_past_the_end(value), "double")
            more = self._call(
                "fmuladd", wide, wide, _Value(self, f"%{self.part}.sum{j}", "double", self.width)
            )
            self.lines.append(f"%{self.part}.to{j} = bitcast {more} to {more.type}")

    def quiet(self, value: _Value) -> _Value:
        nan = _Value(self, "splat (float 0x7FF8000000000000)", "float", value.width)
        return self._select(self._compare("fcmp uno", value, value), nan, value)

    def bits(self, value: _Value) -> _Value:
        return self._cast("bitcast", value, "i32")

    def floats(self, value: _Value) -> _Value:
        return self._cast("bitcast", value, "float")

    def high(self, value: _Value) -> _Value:
        if not self._paired:
            return self._cast("trunc", value >> 16, "i16")
        even, odd = self._parities(value)
        return self._blend(even >> 16, odd)

    def low(self, value: _Value) -> _Value:
        even, odd = self._parities(value)
        return self._blend(even, odd << 16)

    def join(self, high: _Value, low: _Value | int) -> _Value:
        if not self._paired:
            return self.floats(self._cast("zext", high, "i32") << 16)
        highs = self._pairs(high)
        even, odd = highs << 16, highs & -0x10000
        if isinstance(low, _Value):
            lows = self._pairs(low)
            even, odd = self._pairs(self._blend(lows, even)), self._pairs(self._blend(lows >> 16, highs))
        return self.floats(self._shuffle(range(self.width), even, odd))

    def excess(self, a: _Value, b: _Value | int) -> _Value:
        return self._call("usub.sat", *self.alike(a, b))

    def sqrt(self, value: _Value) -> _Value:
        return self._call("sqrt", value)

    def sign(self, value: _Value) -> _Value:
        one = self.alike(value, 1.0)[1]
        return self._select(self._compare("fcmp one", value, 0.0), self._call("copysign", one, value), value)

    def maximum(self, a: _Value, b: _Value) -> _Value:
        return self._call("maximum" if a.kind == "float" else "smax", a, b)

    def minimum(self, a: _Value, b: _Value) -> _Value:
        return self._call("smin", a, b)

    def if_zero(self, test: _Value, then: _Value | float, otherwise: _Value) -> _Value:
        is_zero = (
            self._compare("fcmp oeq", test, 0.0)
            if test.kind == "float"
            else self._compare("icmp eq", test, 0)
        )
        return self._select(is_zero, then, otherwise)

    def _entry(self, array: str, index: int, kind: str) -> _Value:
        at = self.emit(f"getelementptr {kind}, ptr {array}, i64 {index}", "ptr")
        return self.emit(f"load <1 x {kind}>, ptr {at.name}, align 1", kind)

    def _scalar(self, array: str, index: int) -> _Value:
        return self._cast("fptrunc", self._entry(array, index, "double"), "float")

    def _counter(self, name: str) -> _Value:
        """`i` or `left` of the loop, which both fit 32 bits."""
        return self._cast("trunc", self.emit(f"bitcast i64 %{self.part}.{name} to <1 x i64>", "i64"), "i32")

    def _splat(self, value: _Value) -> _Value:
        return value if value.width > 1 else self._shuffle([0] * self.width, value)

    def _at(self, name: str) -> tuple[str, int]:
        """The address and the width of the list's part of this vector."""
        index, width = f"%{self.part}.i", self.width
        if self.dtypes[name] == torch.int16:  # a scale for each block
            index, width = self.emit(f"udiv i64 {index}, {BLOCK}", "i64").name, 1
        return self.emit(
            f"getelementptr {_STORED_AS[self.dtypes[name]]}, ptr %{name}, i64 {index}", "ptr"
        ).name, width

    def _copy_rest(self, target: str, source: str, dtype: torch.dtype) -> None:
        nbytes = self.emit(f"mul i64 %tail.left, {dtype.itemsize}", "i64")
        self.lines.append(f"call void @copy(ptr {target}, ptr {source}, i64 {nbytes.name})")

    def _fetch(self, name: str) -> _Value:
        dtype = self.dtypes[name]
        kind, (at, width) = _STORED_AS[dtype], self._at(name)
        if width > 1:
            for line in range(0, width * dtype.itemsize, 64):
                ahead = self.emit(f"getelementptr i8, ptr {at}, i64 {_PREFETCH_BYTES + line}", "ptr").name
                self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")
        if width > 1 and self.part == "tail":
            self.lines.append(f"store <{width} x {kind}> zeroinitializer, ptr %spare, align 1")
            self._copy_rest("%spare", at, dtype)
            at = "%spare"
        return self.emit(f"load <{width} x {kind}>, ptr {at}, align 1", kind, width)

    def _put(self, name: str, value: _Value) -> None:
        at, width = self._at(name)
        if width > 1 and self.part == "tail":
            self.lines.append(f"store {value}, ptr %spare, align 1")
            self._copy_rest(at, "%spare", self.dtypes[name])
        else:
            how = "align 16, !nontemporal !{i32 1}" if name == self.streamed else "align 1"
            self.lines.append(f"store {value}, ptr {at}, {how}")

    def _zero_past_the_end(self, value: _Value) -> _Value:
        if self.part == "body":
            return value
        lanes = self.lane() if value.kind == "float" else self._constant(range(self.width))
        past = self._compare("icmp sge", lanes, self._counter("left"))
        return self._select(past, 0.0 if value.kind == "float" else 0, value)

    def _widen(self, value: _Value) -> _Value:
        if value.kind == "i16":
            return self.join(value, 0)
        return self._shuffle(self._order, self._cast("fpext", value, "float"))

    def _narrow(self, value: _Value, kind: str) -> _Value:
        if kind != "i16":
            return self._cast("fptrunc", self._shuffle(self._lanes, value), kind)
        # bfloat16, to nearest even. LLVM's own conversion calls a library on most CPUs.
        bits = self.bits(value)
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return self.high(self._select(self._compare("fcmp uno", value, value), -1, rounded))

    def _parities(self, value: _Value) -> tuple[_Value, _Value]:
        """The even elements of a 32-bit vector, and the odd ones."""
        half = self.width // 2
        return self._shuffle(range(half), value), self._shuffle(range(half, self.width), value)

    def _pairs(self, value: _Value) -> _Value:
        """A 16-bit vector as int32, each with an even element in its low half and an odd one in its high."""
        return self.emit(f"bitcast {value} to <{self.width // 2} x i32>", "i32", self.width // 2)

    def _blend(self, lows: _Value, highs: _Value) -> _Value:
        """The reverse, from the low halves of one vector and the high halves of another."""
        a, b = (self.emit(f"bitcast {x} to <{self.width} x i16>", "i16", self.width) for x in (lows, highs))
        return self._shuffle([i + i % 2 * self.width for i in range(self.width)], a, b)

    def _constant(self, numbers: Sequence[int]) -> _Value:
        return _Value(self, f"<{', '.join(f'i32 {number}' for number in numbers)}>", "i32", len(numbers))

    def _shuffle(self, picks: Sequence[int], first: _Value, second: _Value | None = None) -> _Value:
        instruction = f"shufflevector {first}, {second or first}, {self._constant(picks)}"
        return self.emit(instruction, first.kind, len(picks))

    def _cast(self, op: str, value: _Value, kind: str) -> _Value:
        if value.kind == kind:
            return value
        return self.emit(f"{op} {value} to <{value.width} x {kind}>", kind, value.width)

    def _compare(self, op: str, a: _Value, b: Any) -> _Value:
        a, b = self.alike(a, b)
        return self.emit(f"{op} {a}, {b.name}", "i1", a.width)

    def _select(self, test: _Value, then: Any, otherwise: _Value) -> _Value:
        otherwise, then = self.alike(otherwise, then)
        return self.emit(f"select {test}, {then}, {otherwise}", then.kind, then.width)

    def _call(self, intrinsic: str, *args: _Value) -> _Value:
        first = args[0]
        function = f"{first.type} @llvm.{intrinsic}.v{first.width}{_SUFFIXES.get(first.kind, first.kind)}"
        self.declarations.add(f"declare {function}({', '.join(arg.type for arg in args)})")
        return self.emit(f"call {function}({', '.join(map(str, args))})", first.kind, first.width)
