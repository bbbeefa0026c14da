import json
import os
import subprocess
import sys

import pytest
import torch
from trainers import proportional_set

from tests.hf.trainer import runs

pytest.importorskip("trl")
SHARING = """
import mmap, sys
with open(sys.argv[1], "r+b") as file:
    memory = mmap.mmap(file.fileno(), 0)
memory.write(b"1" * len(memory))
print(flush=True)
input()
"""


def test_memory_that_two_ranks_share_counts_once():
    size, shared = 2**27, os.memfd_create("shared")
    os.ftruncate(shared, size)
    command = [sys.executable, "-c", SHARING, f"/proc/self/fd/{shared}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [shared]}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        first.stdout.readline(), second.stdout.readline()
        sizes = zip(proportional_set(first.pid), proportional_set(second.pid), strict=True)
        first.communicate(b"\n"), second.communicate(b"\n")
    os.close(shared)
    assert all(size <= a + b < 1.5 * size for a, b in sizes)


def losses_in_one_process(source, rows, folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    options = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
    options |= {"bf16": False, "use_cpu": True, "model_init_kwargs": {"dtype": torch.float32}}
    trainer = SFTTrainer(source, SFTConfig(folder, **options), train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.peer
def test_all_libraries_train_the_example_as_one_process_does(script, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    source, rows = runs.saved(tmp_path, "tied"), [{"text": runs.text(number)} for number in range(12)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (expected,) = ranks(1, runs.launched, losses_in_one_process, source, rows, tmp_path / "plain")
    printed, results = script("trainers.py", f"--model {source} --data data.jsonl --steps 3 --lr 0.01")
    assert list(results) == ["fzero", "fsdp2", "deepspeed"]
    for name, row in results.items():
        assert row["losses"] == pytest.approx(expected, abs=1e-4), name
        assert 0 < row["step"] < row["total"] - row["start"]
        assert 2**28 < row["peak_without_files"] < row["peak"]
        assert f"| {name} | {row['step']:.2f} s |" in printed
