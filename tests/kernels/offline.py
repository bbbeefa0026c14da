"""Compiles what the public functions launch, for GPUs that are not here, and prints it as JSON.

It runs as a script, because it replaces Triton's driver: python offline.py ARCH [CALL ...]
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import fzero_kernels as fk
from fzero_kernels import gpu
from fzero_kernels.lists import Encoded, Place, ShardList
from fzero_kernels.ops import recode_


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def describe(compiled):
    ptx = compiled.asm["ptx"]
    # Basic blocks: the aligned loop is the one with vector accesses.
    blocks = [re.findall(r"\b((?:ld|st)\.global[\w.:]*)", block) for block in re.split(r"\n\$L__BB", ptx)]
    return {"name": compiled.name, "blocks": blocks, "atomics": bool(re.search(r"\b(atom|red)\.", ptx))}


def main(arch, names):
    triton.runtime.driver.set_active(AbsentGpu(arch))
    launches = []

    def compile_only(kernel, grid, *args, **options):
        compiled = gpu.with_usable_cache(
            kernel, lambda: kernel.warmup(*args, grid=grid, enable_fp_fusion=False, **options)
        )
        launches.append(describe(compiled))

    gpu._launch, gpu.accepts = compile_only, lambda device: True
    # Scalars on the host become numbers; these must reach the kernel as pointers, as CUDA ones do.
    as_number = gpu._argument
    gpu._argument = lambda value: value if isinstance(value, torch.Tensor) else as_number(value)
    x, bf16, fp16 = ([torch.ones(8, dtype=dtype)] for dtype in (torch.float32, torch.bfloat16, torch.float16))
    byte, scale = torch.ones(8, dtype=torch.int8), torch.ones(1, dtype=torch.int16)
    masters = ShardList([Encoded(bf16[0], byte)], places=[Place(1, gaps=((32, 64),))])
    signed, unsigned = [Encoded(byte, scale)], [Encoded(byte.byte(), scale)]
    options = {"step": torch.tensor(1), "lr": 0.1, "skip": torch.tensor(False), "backend": "triton"}
    calls = {
        "norm": lambda: fk.norm(bf16, backend="triton"),
        "adam": lambda: fk.adam_(x, bf16, x, x, copies=bf16, **options),
        "amsgrad": lambda: fk.adam_(x, fp16, x, x, max_nus=x, copies=fp16, decoupled=False, **options),
        "sgd": lambda: fk.sgd_(x, x, x, momentum=0.9, nesterov=True, **options),
        "lamb": lambda: fk.lamb_(x, fp16, x, x, copies=fp16, **options),
        "lion": lambda: fk.lion_(x, bf16, bf16, copies=bf16, **options),
        "low-bit": lambda: fk.adam_(masters, bf16, signed, unsigned, **options),
        "recode": lambda: recode_(signed, x, backend="triton"),
        "average": lambda: fk.average_(x, x, decay=0.9, backend="triton"),
        "scale": lambda: fk.scale_into_(x[0], bf16[0], 0.5, add=True, backend="triton"),
    }
    report = {}
    for name in names or calls:
        calls[name]()
        report[name], launches[:] = launches[:], []
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
