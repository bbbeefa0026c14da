"""`fzero plan --meshes`: the fastest meshes that fit, each with the code that asks for it."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rich.console import Console

from fzero.errors import FzeroError, check_count
from fzero.layout.spec import Disk, ShardSpec, memory_of, sharded_parts
from fzero.planner.forecast import milliseconds, size, table
from fzero.planner.meshes import AXES, Job, Prediction, Search
from fzero.planner.models import Workload, text_module
from fzero.planner.rates import Rates
from fzero.transforms.recipe import Transform


def report(
    args: argparse.Namespace,
    numerics: str,
    tx: Transform,
    specs: Mapping[str, ShardSpec],
    work: Workload,
    rates: Rates,
    limits: Mapping[str, float | None],
) -> None:
    count = check_count("plan", "--meshes", args.meshes)
    world_size = check_count("plan", "world_size", args.world_size)
    module, length = text_module(args.model, work)
    work = work._replace(sequence_length=length)
    if work.tokens >= length * work.microbatches:
        work.batch()  # it refuses microbatches that are not whole sequences
    try:
        from fzero.hf import parallelize
    except ImportError as error:
        raise FzeroError(f"--meshes cannot run: {error}") from error
    job = Job(tx, list(specs.values()), world_size, work, rates, limits, bool(args.tiled_loss))
    search = Search(module, job, parallelize)
    note = f"Trying layouts for {work.tokens:,} tokens a rank and step; this can take a minute"
    with Console(stderr=True).status(note):
        best = search.best(count)
    fitting = [_row(each, job, list(specs)) for each in best if each.fits]
    if not fitting:
        if not best:
            raise FzeroError("no mesh fits, as the state alone is too large; try more ranks, or --offload")
        raise FzeroError(
            f"no mesh fits; the least peak that was found is {size(best[0].peak.device)}. Try more ranks, "
            "--recompute, --tiled-loss, --accumulate or --offload"
        )
    if args.json:
        print(json.dumps(fitting, indent=2))
        return
    print(
        f"{sum(x.numel() for x in module.parameters()):,} parameters, world size {world_size:,}, "
        f"{numerics}\n"
        f"{work.tokens * world_size:,} tokens a step, in sequences of {length:,}"
        f"{', recomputed' if work.recompute else ''}{', with the tiled loss' if job.tiled_loss else ''}\n"
        f"The fastest that fit, of {len(search.tried):,} tried among {len(search.candidates()):,} layouts. "
        f"Times are predictions, from the rates {' '.join(args.rates or ['h100'])}:\n\n{_table(fitting)}"
    )
    print("\n# Chain a layout with fz.mixed_precision and the optimizer, set as in the first line.")
    if work.recompute:
        print("# Load the model with prepare=lambda model: model.activation_checkpointing_enable().")
    for number, row in enumerate(fitting, 1):
        print(f"\n# {number}: sequences in a rank's batch: {row['sequences']:,}\n{row['code']}")


def _row(prediction: Prediction, job: Job, names: list[str]) -> dict[str, Any]:
    candidate = prediction.candidate
    figures = {name: x for name, x in asdict(prediction).items() if name not in ("candidate", "fits")}
    return {
        "spec": names[candidate.spec],
        "mesh": candidate.mesh(job.world_size),
        **figures,
        "tokens_per_second": job.work.tokens * job.world_size / prediction.step_seconds,
        "code": _code(prediction, job),
    }


def _code(prediction: Prediction, job: Job) -> str:
    candidate, lines = prediction.candidate, []
    spec = job.specs[candidate.spec]
    arguments = [str(len(sharded_parts(spec)))]
    for part in ("optimizer", "params"):
        if memory := memory_of(getattr(spec, part)):
            place = f'fz.Disk("{memory.path}")' if isinstance(memory, Disk) else "fz.Host()"
            arguments.append(f"offload_{part}={place}")
    mesh = ""
    keywords = [f'{kind}="{axis}"' for kind, axis in candidate.axes.items()]
    if job.tiled_loss:
        keywords.append("tiled_loss=True")
    if keywords:
        lines.append(f"apply, split = hf.parallelize(apply, {', '.join(keywords)})")
    if candidate.axes:
        arguments.append("split=split")
        mesh = f", mesh={json.dumps(candidate.mesh(job.world_size))}"
    layout = f"fz.shard_optimizer(fz.zero({', '.join(arguments)}){mesh})"
    if prediction.microbatches > 1:
        layout = f"fz.chain(fz.accumulate({prediction.microbatches}), {layout})"
    return "\n".join([*lines, f"layout = {layout}"])


def _table(rows: list[dict[str, Any]]) -> str:
    axes = ["data", *AXES]
    tiers = ["device", *(x for x in ("host", "disk") if any(x in row["spec"] for row in rows))]
    heads = [f"peak: {tiers[0]}", *tiers[1:]]
    lines: list[list[Any]] = [["   spec", *axes, *heads, "sent", "step, ms", "stalled", "tokens a second"]]
    for number, row in enumerate(rows, 1):
        lines.append(
            [
                f"{number:<2} {row['spec']}",
                *(row["mesh"].get(axis, 1) for axis in axes),
                *(size(row["peak"][tier]) for tier in tiers),
                size(row["sent_bytes"]),
                milliseconds(row["step_seconds"]),
                milliseconds(row["stall_seconds"]),
                round(row["tokens_per_second"]),
            ]
        )
    return table(lines)
