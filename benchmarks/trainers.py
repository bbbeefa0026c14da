"""Runs examples/sft.py on CPU ranks under fzero, FSDP2 and DeepSpeed stage 3, until the model is saved.

    python benchmarks/trainers.py

Each library runs twice, in fresh processes: once for time, and once while this process samples its memory,
which would slow it down. A peer has its fastest settings for the first, and its leanest for the second.
"""

import argparse
import importlib.util
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meters import hardware
from sft_rank import LIBRARIES

HERE, MIB = Path(__file__).parent, 2**20
WARM_UP = 2  # steps that are not timed; the memory runs take one more
SAMPLE_SECONDS = 0.02


def proportional_set(pid):
    """Bytes, with a shared page divided among its users: all of them, and those that no file backs."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return 0, 0
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"^(Pss\w*):\s*(\d+)", text, re.MULTILINE)}
    return sizes.get("Pss", 0), sizes.get("Pss_Anon", 0) + sizes.get("Pss_Shmem", 0)


def environment(rank, ranks, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    network = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": 1,
    }
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    # DeepSpeed looks for ninja on the PATH, which lacks it if the environment was never activated.
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    others = {"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "PATH": path}
    return os.environ | {name: str(value) for name, value in (place | network | others).items()}


def run(library, settings, script, ranks, *, sample):
    """What rank 0 reported, with the seconds until it had saved, and the peaks of the sum over ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        report = Path(folder, "report.json")
        command = [sys.executable, HERE / "sft_rank.py", library, json.dumps(settings), report, *script]
        command += ["--out", Path(folder, "model")]
        start, peaks = time.time(), (0, 0)
        children = [
            subprocess.Popen(command, env=environment(rank, ranks, port), stdout=log, stderr=log)
            for rank in range(ranks)
        ]
        try:
            while None in (codes := [child.poll() for child in children]) and not any(codes):
                if sample:
                    sums = map(sum, zip(*(proportional_set(child.pid) for child in children), strict=True))
                    peaks = tuple(map(max, peaks, sums))
                time.sleep(SAMPLE_SECONDS if sample else 0.2)
        finally:
            for child in children:
                child.kill()
                child.wait()
        if any(codes) or not list(Path(folder, "model").glob("*.safetensors")):
            log.seek(0)
            sys.exit(f"{log.read()[-6000:]}\n{library} failed or saved no model")
        result = json.loads(report.read_text())
    marks = [mark - start for mark in result["marks"]]
    return {"losses": result["losses"], "marks": marks, "peak": peaks[0], "peak_without_files": peaks[1]}


def timing(result):
    begin, *steps, saved = result["marks"]
    times = [after - before for before, after in zip([begin, *steps], steps, strict=False)]
    step = statistics.median(times[WARM_UP:])
    return {
        "start": begin,
        "step": step,
        "save": saved - steps[-1],
        "total": saved,
        "losses": result["losses"],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to sft.py."
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--measure", nargs="+", choices=["time", "memory"], default=["time", "memory"])
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, to change a peer's config")
    parser.add_argument("--json", type=Path)
    args, others = parser.parse_known_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be over {WARM_UP}, as those are not timed")
    if not Path(args.model).is_dir():
        from huggingface_hub import snapshot_download

        args.model = snapshot_download(
            args.model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"]
        )
    results = {}
    for name in args.only:
        library = LIBRARIES[name]
        if importlib.util.find_spec(library.needs) is None:
            print(f"{name} is left out, as {library.needs} is not installed", file=sys.stderr)
            continue
        script, row = ["--model", args.model, *others, "--steps"], results.setdefault(name, {})
        # This run comes first, and so it pays for cold caches and compiled kernels.
        if "memory" in args.measure:
            lean = run(
                name, library.lean | args.settings, [*script, str(WARM_UP + 1)], args.ranks, sample=True
            )
            row |= {key: lean[key] for key in ("peak", "peak_without_files")}
        if "time" in args.measure:
            fast = library.fast | args.settings
            row |= timing(run(name, fast, [*script, str(args.steps)], args.ranks, sample=False))
    if args.json:
        args.json.write_text(json.dumps(results))
    print(f"{args.ranks} ranks, {args.steps} steps, {hardware('cpu')}\n")
    print(table(results))


def table(results):
    columns = {
        "step": ("A step", lambda x: f"{x:.2f} s"),
        "start": ("Start-up", lambda x: f"{x:.1f} s"),
        "save": ("Saving", lambda x: f"{x:.1f} s"),
        "total": ("In all", lambda x: f"{x:.1f} s"),
        "peak": ("Peak of all ranks", lambda x: f"{x / MIB:,.0f} MiB"),
        "peak_without_files": ("Without mapped files", lambda x: f"{x / MIB:,.0f} MiB"),
        "losses": ("Last loss", lambda x: f"{x[-1]:.4f}"),
    }
    columns = {key: each for key, each in columns.items() if all(key in row for row in results.values())}
    rows = [["Library", *(title for title, _ in columns.values())], ["---"] * (len(columns) + 1)]
    rows += [[name, *(show(row[key]) for key, (_, show) in columns.items())] for name, row in results.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    main()
