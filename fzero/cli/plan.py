"""`fzero plan`: each stage's memory and traffic for a model, and which of them fit a device."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import astuple
from decimal import Decimal

import torch

from fzero.errors import FzeroError
from fzero.layout.spec import Disk, Host, Memory, ShardSpec, zero
from fzero.planner.forecast import Forecast, size, table
from fzero.planner.models import from_config, from_count
from fzero.planner.rehearsal import plan
from fzero.transforms.optimizers import adamw, lamb, sgd
from fzero.transforms.precision import mixed_precision
from fzero.transforms.recipe import Transform, accumulate, chain
from fzero.transforms.sharding import shard_optimizer

HELP = "predict each stage's memory and traffic, and say which fit a device"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_OPTIMIZERS = {
    "adamw": adamw(1e-3),
    "lamb": lamb(1e-3),
    "momentum": sgd(1e-3, momentum=0.9),
    "sgd": sgd(1e-3),
}
_OFFLOADS: dict[str, Memory] = {"host": Host(), "disk": Disk("swap")}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SIZES = {f"{prefix}b": 1000**power for power, prefix in enumerate(["", *"kmgt"])}
_SIZES |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_PLACES = ("device", "host", "disk")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a parameter count such as 7.5B, or a Hugging Face config.json or its directory")
    add("--world-size", type=int, required=True, metavar="W", help="the number of ranks")
    add("--stage", type=int, nargs="+", choices=range(4), default=range(4), help="(default: all)")
    add("--offload", nargs="+", choices=_OFFLOADS, default=(), help="also plan with offload to these")
    add("--dtype", choices=_DTYPES, default="bf16", help="of the weights (default: bf16)")
    add("--grad-dtype", choices=_DTYPES, default="fp32", help="of the gradients (default: fp32)")
    add("--optimizer", choices=_OPTIMIZERS, default="adamw", help="(default: adamw)")
    add("--accumulate", type=int, default=1, metavar="K", help="microbatches a step (default: 1)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="(default: cuda)")
    for place in _PLACES:
        add(f"--{place}-memory", metavar="SIZE", help=f"what one rank may use of the {place}, such as 80GB")
    add("--details", action="store_true", help="list every collective and kernel")
    add("--json", action="store_true", help="print all the figures as JSON, in bytes")


def run(args: argparse.Namespace) -> int:
    limits = {place: _limit(place, getattr(args, f"{place}_memory")) for place in _PLACES}
    limited = any(limit is not None for limit in limits.values())
    precision = mixed_precision(_DTYPES[args.dtype], grad_dtype=_DTYPES[args.grad_dtype])
    tx: Transform = chain(precision, accumulate(args.accumulate), _OPTIMIZERS[args.optimizer])
    count = _amount(args.model, _COUNTS)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        params = from_config(args.model) if count is None else from_count(count)
    for note in notes:
        print(f"fzero plan: note: {note.message}", file=sys.stderr)
    forecasts = {
        name: plan(chain(tx, shard_optimizer(spec)), params, world_size=args.world_size, device=args.device)
        for name, spec in _specs(args)
    }
    fits = {name: each.fits(**limits) if limited else None for name, each in forecasts.items()}
    if args.json:
        rows = [{"spec": name, "fits": fits[name], **each.as_dict()} for name, each in forecasts.items()]
        print(json.dumps(rows, indent=2))
        return 0
    if args.details:
        for name, forecast in forecasts.items():
            print(f"{name}: {forecast}\n")
    print(
        f"{next(iter(forecasts.values())).parameters:,} parameters, world size {args.world_size:,}, "
        f"{args.dtype} weights, {args.grad_dtype} gradients, {args.optimizer}\n"
        f"For one rank and one step, without activations:\n\n{_summary(forecasts, fits)}"
    )
    return 0


def _specs(args: argparse.Namespace) -> Iterator[tuple[str, ShardSpec]]:
    for stage in sorted(set(args.stage)):
        yield f"zero({stage})", zero(stage)
        if stage == 0:
            continue
        for place in args.offload:
            memory = _OFFLOADS[place]
            yield f"zero({stage}), optimizer on {place}", zero(stage, offload_optimizer=memory)
            if stage == 3:
                yield f"zero(3), all on {place}", zero(3, offload_optimizer=memory, offload_params=memory)


def _summary(forecasts: dict[str, Forecast], fits: dict[str, bool | None]) -> str:
    rows: list[tuple[str | int, ...]] = [
        ("spec", "state", "peak: device", "host", "disk", "sent", "collectives", "fits")
    ]
    for name, each in forecasts.items():
        sizes = map(size, (each.state_bytes, *astuple(each.peak), each.sent_bytes))
        rows.append((name, *sizes, sum(c.calls for c in each.collectives), "yes" if fits[name] else "no"))
    return table([row[:-1] for row in rows] if None in fits.values() else rows)


def _amount(text: str, units: dict[str, int]) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d\d?)?) ?([a-z]*)", re.sub(r"_|,(?=\d{3})", "", text.lower()))
    return float(Decimal(found[1]) * units[found[2]]) if found and found[2] in units else None


def _limit(place: str, text: str | None) -> float | None:
    limit = None if text is None else _amount(text, _SIZES)
    if text is not None and limit is None:
        raise FzeroError(f"--{place}-memory takes a size with its unit, such as 80GB or 24GiB, not {text!r}")
    return limit
