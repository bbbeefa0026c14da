"""Turns what compare.py measured into ratios, verdicts, tables and a plot."""

import importlib.metadata
import importlib.util
import math
import statistics

from rich.console import Console
from rich.table import Table

# On the standard workload. On any other, fzero only has to be ahead of the peers of its stage.
SPEED_TARGETS = {
    ("fzero-1", "ddp"): [1.15],
    ("fzero-2", "ddp"): [1.15],
    ("fzero-3", "ddp"): [1.15],
    ("fzero-1", "deepspeed-1"): [2.2],
    ("fzero-2", "deepspeed-2"): [1.8, 2.2],
    ("fzero-3", "deepspeed-3"): [2.2],
    ("fzero-3", "fsdp2-3"): [3.0],
}
MEMORY_TARGETS = {"fzero-1": 12.7, "fzero-2": 11.4, "fzero-3": 9.5}
LOSS_TOLERANCE = {"fp32": 2e-5, "bf16": 5e-3}  # relative, at every step
CAVEATS = {
    "cpu": "Much of a CPU ratio comes from avoiding gloo's collectives. It says nothing of NCCL.",
    "cuda": "No contender has been tuned on a GPU. Try other settings with --only NAME:KEY=VALUE.",
}


def versions():
    names = [name for name in ("torch", "deepspeed") if importlib.util.find_spec(name)]
    return {name: importlib.metadata.version(name) for name in names}


def _base(row):
    return row["name"].partition(":")[0]


def _ours(row):
    return row["name"].startswith("fzero")


def _over_ranks(join, by_rank, key):
    return [join(values) for values in zip(*(found[key] for found in by_rank), strict=True)]


def join_times(by_rank):
    """A step takes as long as its slowest rank. Traffic is the mean over the ranks."""
    steps = [1e3 * seconds for seconds in _over_ranks(max, by_rank, "seconds")]
    written = _over_ranks(statistics.fmean, by_rank, "written")
    return {
        "ms": [min(steps), statistics.median(steps), max(steps)],
        "steps_ms": steps,
        "losses": _over_ranks(statistics.fmean, by_rank, "losses"),
        "collectives": by_rank[0]["collectives"],
        "sent_bytes": statistics.fmean(found["sent_bytes"] for found in by_rank),
        "socket_bytes": statistics.median(written) if written else None,
    }


def join_memory(by_rank, params):
    """The peak is that of the fullest rank."""
    peak = max(found["peak_bytes"] for found in by_rank)
    losses = _over_ranks(statistics.fmean, by_rank, "losses")
    return {"peak_bytes": peak, "bytes_per_param": peak / params, "losses": losses}


def _ratios(rows, standard):
    """Each fzero beside each peer of its heat. Ratios are taken round by round, so that drift cancels."""
    for ours in filter(_ours, rows):
        for peer in rows:
            if peer["stage"] != ours["stage"] or _ours(peer) or _base(peer) == "compute":
                continue
            same_stage = _base(peer) != "ddp" or ours["stage"] == 0
            targets = SPEED_TARGETS.get((_base(ours), _base(peer))) if standard else None
            rounds = [theirs / own for theirs, own in zip(peer["steps_ms"], ours["steps_ms"], strict=True)]
            yield {
                "ours": ours["name"],
                "peer": peer["name"],
                "ratio": statistics.median(rounds),
                "range": [min(rounds), max(rounds)],
                "targets": targets or [1.0] * same_stage,
            }


def _agreement(rows, tolerance):
    """How far each loss curve strays from that of the first peer."""
    trained = sorted((row for row in rows if _base(row) != "compute"), key=_ours)
    gaps = {}
    for row in trained:
        for loss, expected in zip(row["losses"], trained[0]["losses"], strict=False):
            gap = abs(loss / expected - 1)
            gaps[row["name"]] = max(gaps.get(row["name"], 0.0), math.inf if math.isnan(gap) else gap)
    return {
        "reference": trained[0]["name"] if trained else None,
        "gaps": gaps,
        "tolerance": tolerance,
        "same": all(gap <= tolerance for gap in gaps.values()),
    }


def judge(results, standard):
    """Adds the ratios, the targets that apply, and the check of the losses."""
    targets = MEMORY_TARGETS if standard else {}
    return results | {
        "ratios": list(_ratios(results["time"], standard)),
        "memory": [row | {"target": targets.get(_base(row))} for row in results["memory"]],
        "loss": _agreement(results["time"] + results["memory"], LOSS_TOLERANCE[results["workload"]["dtype"]]),
    }


def verdict(target, met):
    return f"{target}: {'met' if met else 'MISSED'}"


def milliseconds(ms):
    low, median, high = ms
    digits = 0 if median >= 100 else 2
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def print_table(columns, rows, title=None):
    if rows:
        table = Table(*columns, title=title)
        for row in rows:
            table.add_row(*map(str, row))
        Console(width=120).print(table)


def _title(results):
    work = results["workload"]
    return (
        f"GPT of {results['params'] / 1e6:.3g}M parameters, {work['dtype']}, "
        f"{work['accumulate']} x {work['tokens']} tokens a rank; "
        f"{results['ranks']} ranks on {results['hardware']} ({results['device']})"
    )


def _time_cells(row):
    socket = "" if row["socket_bytes"] is None else f"{row['socket_bytes'] / 1e6:.1f}"
    sent, loss = f"{row['sent_bytes'] / 1e6:.1f}", f"{row['losses'][-1]:.5f}"
    return row["stage"], row["name"], milliseconds(row["ms"]), row["collectives"], sent, socket, loss


def _ratio_cells(row):
    (low, high), ratio = row["range"], row["ratio"]
    verdicts = ", ".join(verdict(f"{target}x", ratio >= target) for target in row["targets"])
    return row["ours"], row["peer"], f"{ratio:.2f}x ({low:.2f}-{high:.2f})", verdicts


def _memory_cells(row):
    size, target = row["bytes_per_param"], row["target"]
    met = verdict(target, size <= target) if target else ""
    return row["stage"], row["name"], f"{row['peak_bytes'] / 1e6:.0f}", f"{size:.2f}", met


def show(results):
    print(_title(results))
    columns = ("Stage", "Contender", "ms: median (range)", "Collectives", "MB sent", "MB on sockets", "Loss")
    print_table(columns, [*map(_time_cells, results["time"])], "One step of one rank")
    print_table(("fzero", "Peer", "Speed-up (range)", "Target"), [*map(_ratio_cells, results["ratios"])])
    columns = ("Stage", "Contender", "Peak MB", "Bytes a parameter", "Target")
    rows = sorted(results["memory"], key=lambda row: row["stage"])
    print_table(columns, [*map(_memory_cells, rows)], "Peak memory of the fullest rank")
    for name, reason in results["skipped"].items():
        print(f"{name}: skipped, {reason}")
    loss = results["loss"]
    if len(loss["gaps"]) > 1:
        worst = max(loss["gaps"], key=loss["gaps"].get)
        print(
            f"Losses {'agree' if loss['same'] else 'DISAGREE'}: the furthest from {loss['reference']} is "
            f"{worst}, by {loss['gaps'][worst]:.1e} (allowed: {loss['tolerance']:.0e})."
        )
    if results["ratios"]:
        print(CAVEATS[results["device"]])


def plot(results, path):
    from matplotlib.figure import Figure

    panels = [
        (sorted(results[key], key=lambda row: row["stage"]), label, value)
        for key, label, value in (
            ("time", "ms a step: median and range", lambda row: row["ms"]),
            ("memory", "peak bytes a parameter", lambda row: [row["bytes_per_param"]] * 3),
        )
        if results[key]
    ]
    figure = Figure(figsize=(11, 1.5 + 0.3 * len(results["time"] or results["memory"])), layout="constrained")
    figure.suptitle(_title(results), fontsize=10)
    for number, (rows, label, value) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), number, xlabel=label)
        places = [index + 0.7 * row["stage"] for index, row in enumerate(rows)]
        for place, row in zip(places, rows, strict=True):
            low, middle, high = value(row)
            error = [[middle - low], [high - middle]] if high > low else None
            bar = axes.barh(place, middle, xerr=error, color="#0b6bcb" if _ours(row) else "#b4bac2")
            axes.bar_label(bar, fmt="%.0f" if middle >= 100 else "%.1f", padding=3)
        axes.set_yticks(places, [row["name"] for row in rows])
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
