"""Trains and decodes Llama models whose state lies on disk, and measures memory and time.

    python benchmarks/offload.py [--dir DIR] [--only train|generate] [--fractions 0.1 0.5 1] [--json FILE]

Each size runs in a process of its own, on the CPU. Memory is the peak resident size above the imports.
The I/O floor moves each byte once for each pass that needs it, at the best sequential speed that plain
direct reads and writes reach just before and after. The compute time is that of the same work in RAM.
It needs Linux, about 10 GB of disk, and 8 GB of RAM for the runs without offload.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import fzero as fz

# Width, layers and dtype, for over 4 GB of state. Most CPUs are far too slow at backward in 16 bits.
SIZES = {"train": (1024, 30, torch.float32), "generate": (2048, 40, torch.bfloat16)}
# Bytes a parameter. The state is the weight and two moments. Forward and backward read the weight, and
# backward writes the gradient; the update reads all four, and writes the state.
STATE = {"train": 12, "generate": 2}
READ = {"train": 4 + 4 + 16, "generate": 2}
WRITTEN = {"train": 4 + 12, "generate": 0}
BLOCK = 8 << 20


def llama(width, layers, dtype):
    heads = max(width // 128, 1)
    config = LlamaConfig(
        vocab_size=width * 16,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        eos_token_id=None,
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def write_weights(model: LlamaForCausalLM, folder):
    """One safetensors file a leaf. The leaves are different windows on one run of random numbers."""
    leaves = dict(model.named_parameters())
    torch.manual_seed(0)
    noise = torch.randn(max(p.numel() for p in leaves.values()) + len(leaves)).mul_(0.02).to(model.dtype)
    for number, (name, leaf) in enumerate(leaves.items()):
        values = noise[number : number + leaf.numel()].view(leaf.shape)
        save_file({name: values + 1 if leaf.ndim == 1 else values}, f"{folder}/{number}.safetensors")
        with open(f"{folder}/{number}.safetensors") as file:
            os.fsync(file.fileno())  # or the kernel would write it during the timings


def kernel_count(file, name):
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


def disk_speeds(folder, nbytes):
    """Bytes a second of sequential reads and writes past the page cache, by one thread or four."""
    offsets = range(0, nbytes, BLOCK)
    blocks = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(4)]
    for block in blocks:
        block.madvise(mmap.MADV_HUGEPAGE)
        block.write(os.urandom(BLOCK))
    fd = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)

    def speed(move, threads):
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            moved = sum(pool.map(lambda at: move(fd, [blocks[at // BLOCK % 4]], at), offsets))
        return moved / (time.perf_counter() - start)

    try:
        os.posix_fallocate(fd, 0, len(offsets) * BLOCK)
        speed(os.pwritev, 4)  # a first write also allocates
        return [max(speed(move, 1), speed(move, 4)) for move in (os.preadv, os.pwritev)]
    finally:
        os.close(fd)


def trainer(model, weights, disk, tokens):
    """Returns a function that makes one step, and gives its loss."""
    spec = fz.zero(3, offload_optimizer=disk, offload_params=disk) if disk else fz.zero(0)
    tx = fz.chain(fz.clip(1.0), fz.adamw(1e-5), fz.shard_optimizer(spec))
    params, apply = fz.from_module(model)
    state = fz.init(tx, params, weights=weights, device="cpu")
    step = fz.make_step(tx, lambda params, ids: apply(params, ids, labels=ids, use_cache=False).loss)

    def advance():
        nonlocal state
        state, metrics = step(state, tokens)
        return metrics.loss.item()

    return advance


def decoder(model, weights, disk, tokens, count=3):
    """Returns a function that decodes `count` tokens, and gives them."""
    params, apply = fz.from_module(model)
    tx = fz.shard_optimizer(fz.zero(3, offload_params=disk) if disk else fz.zero(0))
    state = fz.init(tx, params, weights=weights, device="cpu")

    def generate(params):
        return apply.bind(params).generate(tokens[:, :1], max_new_tokens=count, do_sample=False)

    return lambda: fz.evaluate(generate, state)[0, -count:].tolist()


def run(job, size, weights, disk, args):
    """One size in one placement. Times are for a step, or for a token."""
    imports = kernel_count("status", "VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    tokens = torch.randint(size[0], (1, args.tokens), generator=torch.Generator().manual_seed(0))
    advance = (trainer if job == "train" else decoder)(llama(*size), weights, disk, tokens)
    results, seconds = [advance()], []
    passes = 1 if job == "train" else len(results[0])
    before = [kernel_count("io", name) for name in ("read_bytes", "write_bytes")]
    for _ in range(args.rounds):
        start = time.perf_counter()
        results.append(advance())
        seconds.append((time.perf_counter() - start) / passes)
    after = [kernel_count("io", name) for name in ("read_bytes", "write_bytes")]
    return {
        "results": results,
        "seconds": seconds,
        "peak": (kernel_count("status", "VmHWM") - imports) * 1024,
        "moved": [(new - old) / args.rounds / passes for new, old in zip(after, before, strict=True)],
    }


def compare(job, size, folder, args):
    """The run on disk comes first, while the process is fresh."""
    torch.set_num_threads(args.threads)
    on_disk = run(job, size, folder, fz.Disk(folder), args)
    return on_disk, disk_speeds(folder, args.probe), run(job, size, folder, None, args)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(job, fraction, args, launch):
    width, layers, dtype = SIZES[job]
    size = (args.width or width, max(round(layers * fraction), 1), dtype)
    model = llama(*size)
    numel = model.num_parameters()
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        write_weights(model, folder)
        earlier = disk_speeds(folder, args.probe)
        on_disk, later, in_ram = launch(compare, job, size, folder, args)
    reads, writes = map(max, earlier, later)
    torch.testing.assert_close(on_disk["results"], in_ram["results"], rtol=1e-5, atol=0)
    # A decode could look its embeddings up, so they are no part of its floor.
    needed = numel - (job == "generate") * model.get_input_embeddings().weight.numel()
    floor = needed * (READ[job] / reads + WRITTEN[job] / writes)
    seconds, compute = (statistics.median(each["seconds"]) for each in (on_disk, in_ram))
    return {
        "job": job,
        "layers": size[1],
        "state GB": numel * STATE[job] / 1e9,
        "peak GB": on_disk["peak"] / 1e9,
        "moved GB": sum(on_disk["moved"]) / 1e9,
        "needed GB": needed * (READ[job] + WRITTEN[job]) / 1e9,
        "read GB/s": reads / 1e9,
        "write GB/s": writes / 1e9,
        "floor s": floor,
        "compute s": compute,
        "time s": seconds,
        "ratio": seconds / max(floor, compute),
    }


def main(argv=None, launch=in_new_process):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    parser.add_argument("--only", choices=list(SIZES))
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 0.5, 1.0], help="of the layers")
    parser.add_argument("--width", type=int, help="of both models")
    parser.add_argument("--tokens", type=int, default=8, help="in a training batch")
    # A virtual disk is served by one of the machine's own cores.
    parser.add_argument("--threads", type=int, default=max(torch.get_num_threads() - 1, 1), help="for torch")
    parser.add_argument("--probe", type=int, default=1 << 30, help="bytes that measure the disk's speed")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(argv)
    jobs = [args.only] if args.only else list(SIZES)
    rows = [measure(job, fraction, args, launch) for job in jobs for fraction in args.fractions]
    table = Table(*rows[0], caption="ratio: the time over the larger of the floor and the compute time")
    for row in rows:
        table.add_row(*(f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()))
    Console(width=120).print(table)
    if args.json:
        args.json.write_text(
            json.dumps({"threads": args.threads, "tokens": args.tokens, "rows": rows}, indent=1)
        )


if __name__ == "__main__":
    main()
