"""Peak activation memory of a Llama on one long sequence: with sequence parallelism, the tiled loss, or both.

    python benchmarks/sequence.py
    python benchmarks/sequence.py --checkpointing
    torchrun --nproc-per-node 8 benchmarks/sequence.py --device cuda --tokens 131072 --checkpointing

In every run all ranks get the same sequence, so the losses must agree. Activation memory is the peak of a
step above what the rank held before it, so it includes gradients on their way and buffers of collectives.
"""

import argparse
import json
from pathlib import Path

import meters
import torch
import transformers
from launch import Launcher

import fzero as fz
from fzero import hf

RUNS = {
    "neither": {},
    "sequence": {"sequence": "sequence"},
    "tiled loss": {"tiled_loss": True},
    "both": {"sequence": "sequence", "tiled_loss": True},
}


def measure(device, options, keywords):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=4 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        num_key_value_heads=max(options.heads // 2, 1),
        max_position_embeddings=options.tokens,
        use_cache=False,
    )
    model, tokens = (
        transformers.LlamaForCausalLM(config),
        torch.randint(options.vocabulary, (1, options.tokens)),
    )
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, **keywords) if keywords else (apply, {})
    layout = fz.shard_optimizer(fz.zero(3, split=split), mesh={"sequence": fz.world_size()})
    tx = fz.chain(fz.adamw(1e-3), layout)
    state = fz.init(tx, params, device=device)
    step = fz.make_step(tx, lambda p, x: apply(p, x, labels=x).loss)
    if device.type == "cpu":
        meters.return_freed_memory()
    state, _ = step(state, tokens[:, :64])  # it allocates what stays, and leaves no large block in a pool
    before = meters.reset_peak(device)
    (state, metrics), seconds = meters.timed(device, step, state, tokens)
    peak = meters.peak(device) - before
    return {"bytes": peak, "seconds": seconds, "loss": float(metrics.loss), "norm": float(metrics.grad_norm)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes = {
        "tokens": 8192,
        "vocabulary": 8192,
        "width": 128,
        "layers": 4,
        "heads": 8,
        "ranks": 2,
        "threads": 1,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    launcher = Launcher(options.device, options.ranks, options.threads, preload=["fzero.hf"])
    results = {name: launcher.run(measure, options, keywords) for name, keywords in RUNS.items()}
    if launcher.rank:
        return
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    peaks = {name: max(each["bytes"] for each in ranks) for name, ranks in results.items()}
    print(f"{options.tokens:,} tokens, {launcher.ranks} ranks, {meters.hardware(options.device)}\n")
    print("| Run | Peak, MB | Of neither | Step, s | Loss | Gradient norm |\n|---|--:|--:|--:|--:|--:|")
    for name, (first, *_) in results.items():
        memory = f"{peaks[name] / 1e6:.0f} | {peaks[name] / peaks['neither']:.2f}"
        print(f"| {name} | {memory} | {first['seconds']:.1f} | {first['loss']:.5f} | {first['norm']:.5f} |")


if __name__ == "__main__":
    main()
