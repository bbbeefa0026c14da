"""Traces a formula into vector LLVM IR and compiles it for this CPU.

A kernel builds in milliseconds, so nothing is cached on disk. No operation is fused or reordered:
an element gets the same bits wherever it lies in a tensor, and however the tensor was sharded.
"""

import ctypes
import functools
import platform
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import torch

from fzero_kernels.formulas import Coefficients, Kernel
from fzero_kernels.lists import DROPPED_BITS

_LANES = 16
_PREFETCH_BYTES = 1024
_STORED_AS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "i16"}
_LOCK = threading.Lock()

Operands = tuple[tuple[str, torch.dtype], ...]


@dataclass(frozen=True)
class _Value:
    """A vector of float32 in the loop that is being traced."""

    loop: "_Loop"
    name: str

    def __str__(self) -> str:
        return self.name

    def _apply(self, op: str, other: "_Value") -> "_Value":
        return self.loop.emit(f"{op} {self.loop.of('float')} {self}, {other}")

    __add__ = functools.partialmethod(_apply, "fadd")
    __sub__ = functools.partialmethod(_apply, "fsub")
    __mul__ = functools.partialmethod(_apply, "fmul")
    __truediv__ = functools.partialmethod(_apply, "fdiv")


class _Loop:
    """`formulas.Elements` for `width` elements at a time: each method appends instructions."""

    def __init__(self, kernel: Kernel, operands: Operands, width: int, streamed: str | None) -> None:
        self.dtypes, self.width, self.sums = dict(operands), width, kernel.sums
        self.streamed = streamed
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        k = Coefficients(*(self._scalar("%k", index) for index in range(len(Coefficients._fields))))
        self._ratio = self._scalar("%ratio", 0)
        self._invariant = len(self.lines)
        kernel.formula(self, k, kernel.variant)

    def text(self, start: str) -> str:
        """The loop from element `start`. It leaves its end in %i<width> and its sums in %total<width>.<j>."""
        w, wide = self.width, self.of("double")
        reduce = f"double @llvm.vector.reduce.fadd.v{w}f64"
        self.declarations.add(f"declare {reduce}(double, {wide})")
        sums = [f"{w}.{j}" for j in range(self.sums)]
        return "\n".join([
            f"br label %enter{w}\nenter{w}:",
            *self.lines[: self._invariant],
            f"br label %head{w}\nhead{w}:",
            f"%i{w} = phi i64 [{start}, %enter{w}], [%next{w}, %body{w}]",
            *(f"%sum{s} = phi {wide} [zeroinitializer, %enter{w}], [%more{s}, %body{w}]" for s in sums),
            f"%next{w} = add i64 %i{w}, {w}",
            f"%fits{w} = icmp sle i64 %next{w}, %count",
            f"br i1 %fits{w}, label %body{w}, label %done{w}\nbody{w}:",
            *self.lines[self._invariant :],
            f"br label %head{w}\ndone{w}:",
            *(f"%total{s} = call {reduce}(double 0.0, {wide} %sum{s})" for s in sums),
        ])  # fmt: skip

    def of(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def emit(self, instruction: str) -> _Value:
        name = f"%v{self.width}.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return _Value(self, name)

    def has(self, name: str) -> bool:
        return name in self.dtypes

    def load(self, name: str) -> _Value:
        kind = _STORED_AS[self.dtypes[name]]
        at = self._at(name)
        ahead = self.emit(f"getelementptr i8, ptr {at}, i64 {_PREFETCH_BYTES}")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")
        return self._widen(self.emit(f"load {self.of(kind)}, ptr {at}, align 1"), kind)

    def store(self, name: str, value: _Value) -> _Value:
        kind = _STORED_AS[self.dtypes[name]]
        value = self._narrow(value, kind)
        how = "align 16, !nontemporal !{i32 1}" if name == self.streamed else "align 1"
        self.lines.append(f"store {self.of(kind)} {value}, ptr {self._at(name)}, {how}")
        return self._widen(value, kind)

    def dither(self, name: str, value: _Value, offset: _Value) -> _Value:
        if not (dropped := DROPPED_BITS.get(self.dtypes[name])):
            return value
        offset = self._bits("lshr", self._cast("fptosi", offset, "float", "i32"), 16 - dropped)
        bits = self.emit(f"add {self.of('i32')} {self._cast('bitcast', value, 'float', 'i32')}, {offset}")
        rounded = self._cast("bitcast", self._bits("and", bits, -(1 << dropped)), "i32", "float")
        return self._select(
            self.emit(f"fcmp uno {self.of('float')} {value}, {value}"), "float", value, rounded
        )

    def ratio(self) -> _Value:
        return self._ratio

    def sum_squares(self, *values: _Value) -> None:
        # The square of a float32 is exact in float64, so a fused multiply-add gives the same bits.
        for j, value in enumerate(values):
            wide = self._cast("fpext", value, "float", "double")
            more = self._call("fmuladd", "double", wide, wide, f"%sum{self.width}.{j}")
            self.lines.append(
                f"%more{self.width}.{j} = bitcast {self.of('double')} {more} to {self.of('double')}"
            )

    def sqrt(self, value: _Value) -> _Value:
        return self._call("sqrt", "float", value)

    def sign(self, value: _Value) -> _Value:
        is_signed = self.emit(f"fcmp one {self.of('float')} {value}, zeroinitializer")
        return self._select(
            is_signed, "float", self._call("copysign", "float", "splat (float 1.0)", value), value
        )

    def maximum(self, a: _Value, b: _Value) -> _Value:
        return self._call("maximum", "float", a, b)

    def if_zero(self, test: _Value, then: _Value | float, otherwise: _Value) -> _Value:
        is_zero = self.emit(f"fcmp oeq {self.of('float')} {test}, zeroinitializer")
        return self._select(
            is_zero, "float", f"splat (float {then})" if isinstance(then, float) else then, otherwise
        )

    def _scalar(self, array: str, index: int) -> _Value:
        at = self.emit(f"getelementptr double, ptr {array}, i64 {index}")
        value = self.emit(f"load <1 x double>, ptr {at}, align 1")
        value = self.emit(f"fptrunc <1 x double> {value} to <1 x float>")
        return self.emit(
            f"shufflevector <1 x float> {value}, <1 x float> poison, {self.of('i32')} zeroinitializer"
        )

    def _at(self, name: str) -> _Value:
        return self.emit(f"getelementptr {_STORED_AS[self.dtypes[name]]}, ptr %{name}, i64 %i{self.width}")

    def _widen(self, value: _Value, kind: str) -> _Value:
        if kind == "i16":
            return self._cast(
                "bitcast", self._bits("shl", self._cast("zext", value, kind, "i32"), 16), "i32", "float"
            )
        return value if kind == "float" else self._cast("fpext", value, kind, "float")

    def _narrow(self, value: _Value, kind: str) -> _Value:
        if kind != "i16":
            return value if kind == "float" else self._cast("fptrunc", value, "float", kind)
        # bfloat16, to nearest even. LLVM's own conversion calls a library on most CPUs.
        bits = self._cast("bitcast", value, "float", "i32")
        odd = self._bits("and", self._bits("lshr", bits, 16), 1)
        rounded = self.emit(f"add {self.of('i32')} {self._bits('add', bits, 0x7FFF)}, {odd}")
        is_nan = self.emit(f"fcmp uno {self.of('float')} {value}, {value}")
        rounded = self._select(is_nan, "i32", "splat (i32 -1)", rounded)
        return self._cast("trunc", self._bits("lshr", rounded, 16), "i32", kind)

    def _bits(self, op: str, value: _Value, constant: int) -> _Value:
        return self.emit(f"{op} {self.of('i32')} {value}, splat (i32 {constant})")

    def _cast(self, op: str, value: _Value, source: str, target: str) -> _Value:
        return self.emit(f"{op} {self.of(source)} {value} to {self.of(target)}")

    def _select(self, test: _Value, kind: str, then: object, otherwise: object) -> _Value:
        return self.emit(
            f"select {self.of('i1')} {test}, {self.of(kind)} {then}, {self.of(kind)} {otherwise}"
        )

    def _call(self, intrinsic: str, kind: str, *args: object) -> _Value:
        vector = self.of(kind)
        function = f"{vector} @llvm.{intrinsic}.v{self.width}f{32 if kind == 'float' else 64}"
        self.declarations.add(f"declare {function}({', '.join([vector] * len(args))})")
        return self.emit(f"call {function}({', '.join(f'{vector} {arg}' for arg in args)})")


_MODULE = """
define void @chunk(i64 %count, ptr %k, ptr %ratio, ptr %sums, {pointers}) noinline nounwind {{
  {vector_loop}
  {scalar_loop}
  {store_sums}
  {fence}
  ret void
}}

; Threads take chunks in turn. Every chunk has its own sums, so it does not matter who takes which.
define void @sweep(ptr %job) nounwind {{
  {fields}
  br label %take
take:
  %c = atomicrmw add ptr %job, i64 1 monotonic
  %any = icmp slt i64 %c, %chunks
  br i1 %any, label %work, label %done
work:
  {lookups}
  %ratio = getelementptr double, ptr %ratios, i64 %owners.c
  %sums.c = getelementptr [{sums} x double], ptr %sums, i64 %c
  call void @chunk(i64 %counts.c, ptr %k, ptr %ratio, ptr %sums.c, {chunk_pointers})
  br label %take
done:
  ret void
}}
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
{declarations}
"""


def source(kernel: Kernel, operands: Operands, streamed: str | None) -> str:
    """The kernel as LLVM IR."""
    vector, scalar = _Loop(kernel, operands, _LANES, streamed), _Loop(kernel, operands, 1, None)
    names = [name for name, _ in operands]
    columns = [("counts", "i64"), ("owners", "i64"), *((name, "ptr") for name in names)]
    fields = [
        ("chunks", "i64"),
        *((name, "ptr") for name in ("k", "ratios", "sums", "counts", "owners", *names)),
    ]
    return _MODULE.format(
        pointers=", ".join(f"ptr %{name}" for name in names),
        chunk_pointers=", ".join(f"ptr %{name}.c" for name in names),
        vector_loop=vector.text("0"),
        scalar_loop=scalar.text(f"%i{_LANES}"),
        store_sums="\n".join(
            f"%both{j} = fadd double %total{_LANES}.{j}, %total1.{j}\n"
            f"%slot{j} = getelementptr double, ptr %sums, i64 {j}\nstore double %both{j}, ptr %slot{j}"
            for j in range(kernel.sums)
        ),
        fields="\n".join(
            f"%{name}.field = getelementptr i64, ptr %job, i64 {index}\n"
            f"%{name} = load {kind}, ptr %{name}.field"
            for index, (name, kind) in enumerate(fields, 1)
        ),
        lookups="\n".join(
            f"%{name}.at = getelementptr {kind}, ptr %{name}, i64 %c\n%{name}.c = load {kind}, ptr %{name}.at"
            for name, kind in columns
        ),
        fence="fence seq_cst" if streamed else "",
        sums=kernel.sums,
        declarations="\n".join(vector.declarations | scalar.declarations),
    )


@dataclass(frozen=True)
class Compiled:
    """The two entry points in `_MODULE`. ctypes releases the GIL around each call.

    `sweep` takes an int64 array: 0, the number of chunks, then the addresses of the coefficients, the
    ratios, the sums, the chunks' counts, their owners, and each list's table of chunk addresses.
    """

    chunk: Callable[..., None]
    sweep: Callable[..., None]
    engine: Any  # owns the machine code


@functools.cache
def _features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def available() -> bool:
    """Whether this CPU converts float16 in hardware; the compiled code has no library to fall back on."""
    return platform.machine().lower() in ("aarch64", "arm64") or "+f16c" in _features().split(",")


@functools.cache
def build(kernel: Kernel, operands: Operands, streamed: str | None) -> Compiled:
    """Compiles the kernel for lists of these names and dtypes.

    Stores to the list named `streamed`, whose tensors must start on 16 bytes, go around the cache.
    """
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), _features(), jit=True)
        module = llvm.parse_assembly(source(kernel, operands, streamed))
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        size, pointer = ctypes.c_int64, ctypes.c_void_p
        chunk = ctypes.CFUNCTYPE(None, size, *[pointer] * (3 + len(operands)))
        sweep = ctypes.CFUNCTYPE(None, pointer)
        return Compiled(
            chunk(engine.get_function_address("chunk")), sweep(engine.get_function_address("sweep")), engine
        )
