"""Compiles a formula for this CPU, from the LLVM IR of its loops.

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

from fzero_kernels.cpu_loop import Loop, Operands
from fzero_kernels.encodings import BLOCK
from fzero_kernels.formulas import Kernel

_LOCK = threading.Lock()

_MODULE = """
define void @chunk(i64 %count, ptr %k, ptr %ratio, ptr %sums, ptr %place, {pointers}) noinline nounwind {{
  %spare = alloca [{block} x float], align 64
  {body}
  {tail}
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
  %place = getelementptr [{place_width} x i64], ptr %places, i64 %c
  call void @chunk(i64 %counts.c, ptr %k, ptr %ratio, ptr %sums.c, ptr %place, {chunk_pointers})
  br label %take
done:
  ret void
}}

; Copies at least one byte. The compiled code has no library, and so no memcpy.
define internal void @copy(ptr %to, ptr %from, i64 %bytes) noinline nounwind {{
enter:
  br label %next
next:
  %i = phi i64 [0, %enter], [%j, %next]
  %source = getelementptr i8, ptr %from, i64 %i
  %target = getelementptr i8, ptr %to, i64 %i
  %byte = load i8, ptr %source
  store i8 %byte, ptr %target
  %j = add i64 %i, 1
  %more = icmp slt i64 %j, %bytes
  br i1 %more, label %next, label %done
done:
  ret void
}}
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
{declarations}
"""


def source(kernel: Kernel, operands: Operands, streamed: str | None, place_width: int) -> str:
    """The kernel as LLVM IR."""
    body = Loop(kernel, operands, place_width, "body", streamed)
    tail = Loop(kernel, operands, place_width, "tail", None)
    names = [name for name, _ in operands]
    columns = [("counts", "i64"), ("owners", "i64"), *((name, "ptr") for name in names)]
    fields = [
        ("chunks", "i64"),
        *((name, "ptr") for name in ("k", "ratios", "sums", "places", "counts", "owners", *names)),
    ]
    return _MODULE.format(
        pointers=", ".join(f"ptr %{name}" for name in names),
        chunk_pointers=", ".join(f"ptr %{name}.c" for name in names),
        block=BLOCK,
        body=body.text("0"),
        tail=tail.text("%body.i"),
        place_width=place_width,
        store_sums="\n".join(
            f"%both{j} = fadd double %body.total{j}, %tail.total{j}\n"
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
        declarations="\n".join(body.declarations | tail.declarations),
    )


@dataclass(frozen=True)
class Compiled:
    """The two entry points in `_MODULE`. ctypes releases the GIL around each call.

    `sweep` takes an int64 array: 0, the number of chunks, then the addresses of the coefficients, the
    ratios, the sums, the chunks' places, counts and owners, and each list's table of chunk addresses.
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
def build(kernel: Kernel, operands: Operands, streamed: str | None, place_width: int) -> Compiled:
    """Compiles the kernel for lists of these names and dtypes.

    Stores to the list named `streamed`, whose tensors must start on 16 bytes, go around the cache.
    `place_width` is that of `lists.place_rows`, or 0 if the call needs no blocks.
    """
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), _features(), jit=True)
        module = llvm.parse_assembly(source(kernel, operands, streamed, place_width))
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        size, pointer = ctypes.c_int64, ctypes.c_void_p
        chunk = ctypes.CFUNCTYPE(None, size, *[pointer] * (4 + len(operands)))
        sweep = ctypes.CFUNCTYPE(None, pointer)
        return Compiled(
            chunk(engine.get_function_address("chunk")), sweep(engine.get_function_address("sweep")), engine
        )
