"""`fzero plan`: each stage's or mesh's memory, traffic and time for a model, and which fit a device."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from decimal import Decimal
from functools import partial

import torch

from fzero.cli import meshes
from fzero.errors import FzeroError
from fzero.layout.spec import Disk, Host, Memory, ShardSpec, zero
from fzero.planner.forecast import Forecast, milliseconds, size, table
from fzero.planner.models import Workload, read_model
from fzero.planner.rates import PRESETS, read_rates
from fzero.planner.rehearsal import plan
from fzero.planner.timing import Timing, write_traces
from fzero.transforms.optimizers import adamw, lamb, sgd
from fzero.transforms.precision import mixed_precision
from fzero.transforms.recipe import Transform, accumulate, chain
from fzero.transforms.sharding import shard_optimizer

HELP = "predict each stage's memory, traffic and time, say which fit a device, and rank meshes"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_STATE_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": torch.int8}
_OPTIMIZERS: dict[str, Callable[..., Transform]] = {
    "adamw": adamw,
    "lamb": lamb,
    "momentum": partial(sgd, momentum=0.9),
    "sgd": sgd,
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
    add("--shard-size", type=int, metavar="N", help="shard over N ranks, and replicate across such groups")
    add("--offload", nargs="+", choices=_OFFLOADS, default=(), help="also plan with offload to these")
    add("--dtype", choices=_DTYPES, default="bf16", help="of the weights (default: bf16)")
    add("--grad-dtype", choices=_DTYPES, default="fp32", help="of the gradients (default: fp32)")
    add("--optimizer", choices=_OPTIMIZERS, default="adamw", help="(default: adamw)")
    add("--moment-dtype", choices=_STATE_DTYPES, help="the optimizer's state_dtype (default: fp32)")
    add("--master-bits", type=int, choices=(24, 32), help="24 needs bf16 weights (default: 32)")
    add("--accumulate", type=int, default=1, metavar="K", help="microbatches a step (default: 1)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="(default: cuda)")
    for place in _PLACES:
        add(f"--{place}-memory", metavar="SIZE", help=f"what one rank may use of the {place}, such as 80GB")
    add("--tokens", type=int, metavar="N", help="run the model on N tokens a rank and step")
    add("--sequence-length", type=int, metavar="N", help="(default: 4096, or the model's limit)")
    add("--recompute", action="store_true", default=None, help="run each layer again in backward")
    rates = f"simulate a step at the rates of {', '.join(PRESETS)}, or at your own, such as network=25e9"
    add("--rates", nargs="+", metavar="RATE", help=rates)
    best = "rank the N fastest meshes that fit, with expert, sequence and tensor axes (default: 5)"
    add("--meshes", type=int, nargs="?", const=5, metavar="N", help=best)
    add("--tiled-loss", action="store_true", default=None, help="rank the meshes with tiled_loss=True")
    add("--trace", metavar="FILE", help="write the simulated steps as a trace for Perfetto")
    add("--details", action="store_true", help="list every collective and kernel")
    add("--json", action="store_true", help="print all the figures as JSON, in bytes")


def run(args: argparse.Namespace) -> int:
    try:
        _report(args)
    except FzeroError as error:  # the command's name is put before it anyway
        raise FzeroError(str(error).removeprefix("plan: ")) from error
    return 0


def _report(args: argparse.Namespace) -> None:
    limits = {place: _limit(place, getattr(args, f"{place}_memory")) for place in _PLACES}
    limited = any(limit is not None for limit in limits.values())
    precision = mixed_precision(
        _DTYPES[args.dtype], grad_dtype=_DTYPES[args.grad_dtype], master_bits=args.master_bits
    )
    optimizer = _OPTIMIZERS[args.optimizer](1e-3, state_dtype=_STATE_DTYPES.get(args.moment_dtype))
    tx: Transform = chain(precision, accumulate(args.accumulate), optimizer)
    _check_needs(args)
    count, mesh, rates = _amount(args.model, _COUNTS), _mesh(args), args.rates and _rates(args.rates)
    work = Workload(args.tokens, args.sequence_length, args.accumulate, bool(args.recompute))
    if args.meshes is not None:
        if count is not None:
            raise FzeroError("--meshes needs the heads and experts of a config.json, which a count lacks")
        with _notes():
            bare, specs = chain(precision, optimizer), dict(_specs(args, axis=None))
            meshes.report(args, _numerics(args), bare, specs, work, read_rates(rates or "h100"), limits)
        return
    with _notes():
        source = args.model if count is None else count
        params, loss_fn, batch = read_model(source, None if args.tokens is None else work)
    job = {"world_size": args.world_size, "device": args.device, "loss_fn": loss_fn, "batch": batch}
    forecasts = {
        name: plan(
            chain(tx, shard_optimizer(spec, mesh=mesh)), params, **job, tokens=args.tokens, rates=rates
        )
        for name, spec in _specs(args, axis="shard" if mesh else None)
    }
    timings = {name: each.timing for name, each in forecasts.items() if each.timing}
    fits = {name: each.fits(**limits) if limited else None for name, each in forecasts.items()}
    if args.json:
        rows = [{"spec": name, "fits": fits[name], **each.as_dict()} for name, each in forecasts.items()]
        print(json.dumps(rows, indent=2))
    else:
        _print_tables(args, batch, forecasts, fits)
        if timings:
            print(f"\nSimulated at the rates {' '.join(args.rates)}:\n\n{_times(timings)}")
    if args.trace:  # last, so that a wrong path does not cost the figures
        write_traces(args.trace, timings)


@contextmanager
def _notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(note.message) for note in notes):
        print(f"fzero plan: note: {message}", file=sys.stderr)


def _print_tables(
    args: argparse.Namespace,
    batch: torch.Tensor | None,
    forecasts: dict[str, Forecast],
    fits: dict[str, bool | None],
) -> None:
    if args.details:
        for name, forecast in forecasts.items():
            print(f"{name}: {forecast}\n")
    activations = "without activations"
    if batch is not None:
        rows, length = batch.shape
        microbatches = f"{args.accumulate:,} microbatches of " if args.accumulate > 1 else ""
        activations = f"with the activations of {microbatches}{rows // args.accumulate:,} x {length:,} tokens"
        activations += ", recomputed" if args.recompute else ""
    shards = f", sharded over {args.shard_size:,}" if args.shard_size else ""
    print(
        f"{next(iter(forecasts.values())).parameters:,} parameters, world size {args.world_size:,}{shards}, "
        f"{_numerics(args)}\n"
        f"For one rank and one step, {activations}:\n\n{_summary(forecasts, fits)}"
    )


def _numerics(args: argparse.Namespace) -> str:
    masters = f", {args.master_bits}-bit masters" if args.master_bits else ""
    moments = f" with {args.moment_dtype} moments" if args.moment_dtype and args.optimizer != "sgd" else ""
    return f"{args.dtype} weights{masters}, {args.grad_dtype} gradients, {args.optimizer}{moments}"


def _check_needs(args: argparse.Namespace) -> None:
    if args.meshes is not None:
        others = {
            "--shard-size": args.shard_size is not None,
            "--trace": args.trace,
            "--details": args.details,
        }
        for option, given in (others | {"--device cpu": args.device == "cpu"}).items():
            if given:
                raise FzeroError(f"--meshes does not take {option}; drop one of them")
    needs = dict.fromkeys(["rates", "sequence_length", "recompute", "meshes"], "tokens")
    needs |= {"trace": "rates", "tiled_loss": "meshes"}
    for option, needed in needs.items():
        if getattr(args, option) is not None and getattr(args, needed) is None:
            raise FzeroError(f"--{option.replace('_', '-')} needs --{needed}; give both")


def _mesh(args: argparse.Namespace) -> dict[str, int] | None:
    if args.shard_size is None:
        return None
    if args.shard_size < 1 or args.world_size % args.shard_size:
        raise FzeroError(
            f"--shard-size must divide the world size of {args.world_size}, not {args.shard_size}"
        )
    return {"replica": args.world_size // args.shard_size, "shard": args.shard_size}


def _rates(words: list[str]) -> dict[str, str | float]:
    rates: dict[str, str | float] = {}
    for word in words:
        name, equals, number = word.partition("=")
        if (key := name if equals else "preset") in rates:
            raise FzeroError(f"--rates takes one preset, and each rate once; drop {word!r}")
        try:
            rates[key] = float(number) if equals else word
        except ValueError:
            raise FzeroError(f"--rates takes plain numbers, as in network=25e9, not {word!r}") from None
    return rates


def _specs(args: argparse.Namespace, axis: str | None) -> Iterator[tuple[str, ShardSpec]]:
    for stage in sorted(set(args.stage)):
        spec = partial(zero, stage, axis=axis)
        yield f"zero({stage})", spec()
        if stage == 0:
            continue
        for place in args.offload:
            memory = _OFFLOADS[place]
            yield f"zero({stage}), optimizer on {place}", spec(offload_optimizer=memory)
            if stage == 3:
                yield f"zero(3), all on {place}", spec(offload_optimizer=memory, offload_params=memory)


def _summary(forecasts: dict[str, Forecast], fits: dict[str, bool | None]) -> str:
    rows: list[tuple[str | int, ...]] = [
        ("spec", "state", "peak: device", "host", "disk", "sent", "collectives", "fits")
    ]
    for name, each in forecasts.items():
        sizes = map(size, (each.state_bytes, *astuple(each.peak), each.sent_bytes))
        rows.append((name, *sizes, sum(c.calls for c in each.collectives), "yes" if fits[name] else "no"))
    return table([row[:-1] for row in rows] if None in fits.values() else rows)


def _times(timings: dict[str, Timing]) -> str:
    rows = [("spec", "step, ms", "compute", "stalled", "mostly on", "tokens a second")]
    for name, each in timings.items():
        step, compute, stalled = map(
            milliseconds, (each.step_seconds, each.compute_seconds, each.stall_seconds)
        )
        rows.append(
            (name, step, compute, stalled, next(iter(each.stalls), "-"), f"{each.tokens_per_second:,.0f}")
        )
    return table(rows)


def _amount(text: str, units: dict[str, int]) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d\d?)?) ?([a-z]*)", re.sub(r"_|,(?=\d{3})", "", text.lower()))
    return float(Decimal(found[1]) * units[found[2]]) if found and found[2] in units else None


def _limit(place: str, text: str | None) -> float | None:
    limit = None if text is None else _amount(text, _SIZES)
    if text is not None and limit is None:
        raise FzeroError(f"--{place}-memory takes a size with its unit, such as 80GB or 24GiB, not {text!r}")
    return limit
