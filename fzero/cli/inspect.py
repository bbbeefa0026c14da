"""`fzero inspect`: what a checkpoint holds, and whether it is whole."""

import argparse
import json

from fzero.checkpoint import digests, directory
from fzero.checkpoint.contents import Checkpoint, Stored
from fzero.checkpoint.formats import as_path, open_checkpoint, verify
from fzero.errors import FzeroError

HELP = "show what a checkpoint holds, and check it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", help="a checkpoint of fzero, DeepSpeed or ORTTrainer")
    parser.add_argument("--verify", action="store_true", help="read every tensor against its checksums")
    parser.add_argument("--tag", help="which checkpoint in the directory (default: the newest)")


def run(args: argparse.Namespace) -> int:
    root = as_path("dir", args.dir)
    checkpoint = open_checkpoint(root, args.tag)
    tags = [old.tag for old in directory.saved(root)] if root.is_dir() else []
    _print_columns([row for row in [*_summary(checkpoint), ("tags", ", ".join(tags))] if row[1]])
    print()
    rows = [_row(path, slots) for path, slots in checkpoint.partitions().items()]
    _print_columns([("leaf", "kind", "shape", "dtype", "state", "rank[flat range]"), *rows])
    if args.verify:
        verify(checkpoint)
        print(f"\nVerified: all {len(checkpoint.tensors)} tensors were read without an error.")
    return 0


def _summary(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    saved = [tensor for tensor in checkpoint.tensors if tensor.sample is None]
    counts = {
        kind: sum(t.numel for t in saved if t.kind == kind) for kind in dict.fromkeys(t.kind for t in saved)
    }
    return [
        ("checkpoint", checkpoint.location),
        ("format", checkpoint.format),
        ("ranks", str(checkpoint.world_size)),
        ("optimizer", ", ".join(sorted(set(checkpoint.optimizers.values())))),
        ("counters", ", ".join(f"{name} {value}" for name, value in checkpoint.counters.items())),
        ("digest", _digest(checkpoint)),
        ("elements", ", ".join(f"{count:,} {kind}" for kind, count in counts.items())),
        ("bytes", f"{sum(tensor.numel * tensor.dtype.itemsize for tensor in saved):,}"),
        ("extra", "" if checkpoint.extra is None else json.dumps(checkpoint.extra)),
    ]


def _digest(checkpoint: Checkpoint) -> str:
    try:
        return digests.of_checkpoint(checkpoint)
    except FzeroError as error:
        return f"none: {error}"


def _row(path: str, slots: dict[str, Stored]) -> tuple[str, ...]:
    leaf = slots.get("param") or next(iter(slots.values()))
    finest = max(slots.values(), key=lambda tensor: len(tensor.pieces))
    ranges = [f"{piece.rank}[{piece.start}:{piece.stop}]" for piece in finest.pieces]
    if len(ranges) > 4:
        ranges[2:-1] = ["..."]
    return (
        " = ".join((path, *leaf.aliases)),
        leaf.kind,
        str(list(leaf.shape)),
        str(leaf.dtype).removeprefix("torch."),
        " ".join(slot for slot in slots if slot != "param"),
        " ".join(ranges) if leaf.sample is None else "not saved",
    )


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    """Plain columns that never wrap, so that the output can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
