"""benchmarks/compare.py, at sizes where the timings mean nothing."""

import dataclasses
import json
import math
import socket
import sys

import compare
import contenders
import pytest
import report
import torch

TINY = "--width 64 --layers 2 --heads 2 --tokens 8 --rounds 2 --device cpu"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def single_process_losses(results):
    """Plain PyTorch on the batches of all ranks together."""
    work, cpu = contenders.Workload(**results["workload"]), torch.device("cpu")
    model = work.model(cpu)
    optimizer, losses = torch.optim.AdamW(model.parameters(), **contenders.ADAMW), []
    for number in range(compare.WARM_UP + 2):
        tokens = torch.cat([work.batch(number, rank, cpu) for rank in range(results["ranks"])])
        with torch.autocast("cpu", torch.bfloat16, enabled=work.dtype == "bf16"):
            logits = model(tokens[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.float().mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_losses(results, tolerance=1e-5):
    expected = single_process_losses(results)
    for row in results["time"]:
        assert row["name"] == "compute" or row["losses"] == pytest.approx(expected, rel=tolerance), row[
            "name"
        ]


@pytest.mark.slow
@linux
def test_two_ranks_train_as_one_process_does_and_their_traffic_is_counted(script):
    only = "compute fzero-0 ddp fzero-3:replicate_below=0 fsdp2-3"
    printed, results = script("compare.py", f"{TINY} --accumulate 2 --measure time --only {only}")
    check_losses(results)
    rows, size = {row["name"]: row for row in results["time"]}, 4 * results["params"]
    assert rows["compute"]["sent_bytes"] == 0
    for name in ("ddp", "fzero-0"):  # one all-reduce a step, however many microbatches
        assert rows[name]["sent_bytes"] == pytest.approx(size, rel=0.02)
    for name in ("ddp", "fzero-0", "fzero-3:replicate_below=0"):
        assert rows[name]["socket_bytes"] == pytest.approx(rows[name]["sent_bytes"], rel=0.05)
    first, second = (a / b for a, b in zip(rows["ddp"]["steps_ms"], rows["fzero-0"]["steps_ms"], strict=True))
    assert results["ratios"][0]["ratio"] == pytest.approx((first + second) / 2)
    assert "Losses agree" in printed


@linux
@pytest.mark.slow
def test_peak_memory_is_near_the_formula(script):
    arguments = "--width 384 --layers 8 --tokens 8 --device cpu --measure memory --only compute ddp fzero-1"
    _, results = script("compare.py", arguments)
    for row, formula in zip(results["memory"], (8, 16, 12), strict=True):
        assert formula - 0.2 < row["bytes_per_param"] < formula + 2, row["name"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_it_runs_under_torchrun(script, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    )
    printed, results = script("compare.py", f"{TINY} --measure time --only fzero-[12] zero-* ddp", torchrun)
    assert results["ranks"] == ranks
    assert printed.count("Losses agree") == 1
    check_losses(results)


@pytest.mark.peer
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3)])
def test_every_contender_trains_as_one_process_does(script, dtype, tolerance):
    pytest.importorskip("deepspeed")
    _, results = script("compare.py", f"{TINY} --accumulate 2 --dtype {dtype} --measure time")
    assert {row["name"] for row in results["time"]} == set(contenders.CONTENDERS)
    check_losses(results, tolerance)


class Canned:
    """Stands in for the ranks. Peers take twice as long as fzero, and rank 1 is the slower."""

    rank, ranks, loss = 0, 2, 5.0

    def __init__(self, *args):
        pass

    def run(self, function, work, heat, rounds=None):
        if function is compare.weigh:
            return [{"losses": [5.0], "peak_bytes": peak} for peak in (800e6, 900e6)]
        return [{each.name: self.times(each, rank) for each in heat} for rank in range(2)]

    def times(self, contender, rank):
        unit, loss = (1, self.loss) if contender.build is contenders.fzero else (2, 5.0)
        seconds = [unit * (1 + rank) * value for value in (0.1, 0.4, 0.2)]
        return {"seconds": seconds, "losses": [5.0, loss], "written": [], "collectives": 1, "sent_bytes": 8}


@pytest.fixture
def canned(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "Launcher", Canned)
    for stage, needs in enumerate(["torch", "a_missing_peer", "torch", "torch"]):
        peer = dataclasses.replace(contenders.CONTENDERS[f"deepspeed-{stage}"], needs=needs)
        monkeypatch.setitem(contenders.CONTENDERS, peer.name, peer)

    def run(*arguments):
        status = compare.main(["--device=cpu", f"--json={tmp_path}/out", *arguments])
        return status, json.loads((tmp_path / "out").read_text())

    return run


def test_the_report_judges_the_standard_workload_and_lists_a_missing_peer(canned, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    status, results = canned(f"--plot={tmp_path}/plot.svg")
    printed = capsys.readouterr().out
    assert status == 0
    assert results["params"] == pytest.approx(85e6, rel=0.01)
    assert results["time"][1]["ms"] == pytest.approx([200, 400, 800])
    assert results["memory"][0]["peak_bytes"] == 900e6
    for line in ("2.00x (2.00-2.00)", "1.8x: met, 2.2x: MISSED", "11.4: met", "9.5: MISSED"):
        assert line in printed
    assert "deepspeed-1: skipped, a_missing_peer is not installed" in printed
    pairs = {(row["ours"], row["peer"]) for row in results["ratios"]}
    assert set(report.SPEED_TARGETS) - pairs == {("fzero-1", "deepspeed-1")}
    assert "fsdp2-3" in (tmp_path / "plot.svg").read_text()


def test_on_another_workload_the_target_is_to_lead_the_same_stage(canned):
    _, results = canned("--tokens=512", "--only", "*-2", "ddp")
    targets = {row["peer"]: row["targets"] for row in results["ratios"]}
    assert targets == {"fsdp2-2": [1.0], "deepspeed-2": [1.0]}
    assert not any(row["target"] for row in results["memory"])


@pytest.mark.parametrize("loss", [5.01, math.nan])
def test_a_different_loss_fails_the_run(canned, monkeypatch, capsys, loss):
    monkeypatch.setattr(Canned, "loss", loss)
    assert canned("--only", "fzero-0", "ddp")[0] == 1
    assert "DISAGREE: the furthest from ddp is fzero-0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only fsdp", "no contender matches 'fsdp'"),
        ("--only ddp:bucket_mb", "settings are KEY=VALUE"),
        ("--tokens 600", "must be a multiple of --context"),
        ("--rounds 0", "--rounds must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, message, capsys):
    with pytest.raises(SystemExit):
        compare.parse(arguments.split())
    assert message in capsys.readouterr().err
