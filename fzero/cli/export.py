"""`fzero export`: a checkpoint's weights as one safetensors file."""

import argparse

import torch

from fzero.checkpoint.export import export
from fzero.checkpoint.formats import as_path, open_checkpoint

HELP = "write the weights of a checkpoint to one safetensors file"
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
_BY_NAME = {name: getattr(torch, long) for long, short in _DTYPES.items() for name in (long, short)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", help="a checkpoint of fzero, DeepSpeed or ORTTrainer")
    parser.add_argument("out", help="a .safetensors file, or a directory for model.safetensors")
    parser.add_argument(
        "--dtype", choices=_BY_NAME, help="of the weights (default: fp32); buffers keep theirs"
    )
    parser.add_argument("--tag", help="which checkpoint in the directory (default: the newest)")
    parser.add_argument(
        "--ties-once", action="store_true", help="write a tied weight under its first name only"
    )


def run(args: argparse.Namespace) -> int:
    checkpoint = open_checkpoint(as_path("dir", args.dir), args.tag)
    target = export(checkpoint, as_path("out", args.out), _BY_NAME.get(args.dtype), ties_once=args.ties_once)
    print(f"Wrote the weights of step {checkpoint.step} to {target} ({target.stat().st_size:,} bytes).")
    if absent := sum(tensor.sample is not None for tensor in checkpoint.tensors):
        print(
            f"{absent} frozen leaves were not saved: load this file over the base model, with strict=False."
        )
    return 0
