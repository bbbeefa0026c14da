"""Times fzero's tensor parallelism beside torch's DTensor, on one Llama of transformers.

    python benchmarks/tensor.py [--width 512] [--layers 4] [--tokens 256] [--rounds 9] [--json FILE]

Both cut the same layers, get the same batches, and run AdamW. They live in the same processes and take turns,
so a change in the machine's speed meets both. `--transport pairwise` keeps fzero off shared memory.
"""

import argparse
import copy
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from launch import Launcher
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fzero as fz
from fzero import hf

LR, DECAY, HEAD_WIDTH = 1e-3, 0.01, 32
STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def build(args):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=args.vocab,
        hidden_size=args.width,
        intermediate_size=args.width * 7 // 2,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // HEAD_WIDTH,
        num_key_value_heads=args.width // HEAD_WIDTH // 2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def dtensor_step(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    parallelize_module(model.to(device), mesh, {name: STYLES[x]() for name, x in model.tp_plan.items()})
    # The fused optimizer takes no list that mixes the two kinds.
    kinds = [[x for x in model.parameters() if isinstance(x, DTensor) == cut] for cut in (True, False)]
    optimizer = torch.optim.AdamW([{"params": each} for each in kinds], LR, weight_decay=DECAY, fused=True)

    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def fzero_step(model, device):
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, tensor="tensor")
    layout = fz.shard_optimizer(fz.zero(0, split=split), mesh={"tensor": dist.get_world_size()})
    tx = fz.chain(fz.adamw(LR, weight_decay=DECAY), layout)
    state, update = (
        fz.init(tx, params, device=device),
        fz.make_step(tx, lambda p, x: apply(p, x, labels=x).loss),
    )

    def step(tokens):
        nonlocal state
        state, metrics = update(state, tokens)
        return metrics.loss.item()

    return step


def measure(device, args):
    os.environ["FZERO_COLLECTIVES"] = args.transport
    model = build(args)
    steps = {"DTensor": dtensor_step(copy.deepcopy(model), device), "fzero": fzero_step(model, device)}
    results = {name: {"seconds": [], "cpu_seconds": [], "losses": []} for name in steps}
    for number in range(-2, args.rounds):  # the first two warm up
        batch = torch.randint(args.vocab, (1, args.tokens), generator=torch.Generator().manual_seed(number))
        for name in sorted(steps, reverse=number % 2):
            dist.barrier()
            began, cpu_began = time.perf_counter(), time.process_time()
            results[name]["losses"].append(steps[name](batch.to(device)))
            if number >= 0:
                results[name]["seconds"].append(time.perf_counter() - began)
                results[name]["cpu_seconds"].append(time.process_time() - cpu_began)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes = {"width": 512, "layers": 4, "vocab": 8192, "tokens": 256, "rounds": 9, "ranks": 2, "threads": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--transport", choices=["pairwise", "native"], default="")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    launcher = Launcher(args.device, args.ranks, args.threads, preload=["fzero.hf"])
    results = launcher.run(measure, args)[0]
    if launcher.rank:
        return
    for name, result in results.items():
        times, cpu = [1e3 * x for x in result["seconds"]], 1e3 * statistics.median(result["cpu_seconds"])
        print(
            f"{name:8} {statistics.median(times):.0f} ms a step ({min(times):.0f} to {max(times):.0f}), "
            f"{cpu:.0f} ms of CPU time on rank 0, last loss {result['losses'][-1]:.5f}"
        )
    ours, theirs = results["fzero"], results["DTensor"]
    speed = statistics.median(a / b for a, b in zip(theirs["seconds"], ours["seconds"], strict=True))
    print(f"fzero runs at {speed:.2f} times DTensor's speed; the target is 1")
    if args.json:
        args.json.write_text(json.dumps(results | {"speed": speed}))
    if not torch.allclose(torch.tensor(ours["losses"]), torch.tensor(theirs["losses"]), rtol=1e-4):
        sys.exit(f"the losses differ: {ours['losses']} and {theirs['losses']}")


if __name__ == "__main__":
    main()
