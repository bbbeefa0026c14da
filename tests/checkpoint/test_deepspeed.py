"""The files under data/deepspeed come from DeepSpeed itself; see deepspeed_run.py."""

import datetime
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import fzero as fz
from fzero.cli import main
from fzero.state.train_state import store_of
from tests.checkpoint.deepspeed_run import ADAM, DECAY, SAVED, STEPS, Net, batch
from tests.checkpoint.runs import failure, flip, fresh
from tests.reference import assert_same_bits

DATA = Path(__file__).parent / "data/deepspeed"
CASES = ["1-fp32", "2-scaled", "3-bf16"]
MODEL, SHARD = "mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"


def expected(folder, slot):
    tensors = load_file(folder / "expected.safetensors")
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{slot}/")}


def chain(*more):
    groups = {"*.bias": fz.adamw(**ADAM, weight_decay=0), "*": fz.adamw(**ADAM, weight_decay=DECAY)}
    return fz.chain(fz.partition(groups), *more)


def assert_reads(folder):
    with mock.patch.dict(sys.modules, deepspeed=None):  # It cannot be imported.
        whole = fz.aggregate(folder)
    weights, moments, masters = whole.weights(), whole.moments(), expected(folder, "param")
    assert weights.keys() == Net().state_dict().keys()
    assert_same_bits({path: weights[path] for path in masters}, masters)
    assert torch.equal(weights["head.weight"], masters["embed.weight"])
    for slot in ("mu", "nu"):
        assert_same_bits({path: slots[slot] for path, slots in moments.items()}, expected(folder, slot))
    frozen = Net().up.bias.to(torch.bfloat16 if "bf16" in folder.name else torch.float32)
    assert torch.equal(weights["up.bias"], frozen.float()) and weights["shift"] == Net().shift
    assert (whole.step, whole.extra["epoch"]) == (SAVED, 2)


@pytest.mark.parametrize("case", CASES)
def test_masters_and_moments_are_those_that_deepspeed_reports(case):
    assert_reads(DATA / case)


def go_on(folder, stage):
    precision = [fz.mixed_precision(torch.bfloat16)] if "bf16" in folder.name else []
    tx = chain(fz.shard_optimizer(fz.zero(stage)), *precision)
    state, step = fz.load(folder, fresh(tx, Net(seed=1))), fz.make_step(tx, fz.from_module(Net())[1])
    for number in range(SAVED, STEPS):
        state, _ = step(state, batch(number, fz.rank(), fz.world_size()))
    return fz.full_params(state)


def assert_follows(folder, weights):
    final = expected(folder, "final")
    # Three steps move a weight by about 0.03. In bf16, other ranks round other sums.
    tolerance = 1e-3 if "bf16" in folder.name else 1e-6
    torch.testing.assert_close({path: weights[path] for path in final}, final, rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_a_run_follows_deepspeeds_own_next_steps_at_other_world_sizes(ranks, case):
    for weights in [go_on(DATA / case, 0), *ranks(3, go_on, DATA / case, 3)]:
        assert_follows(DATA / case, weights)


@pytest.mark.peer
@pytest.mark.parametrize("world", [2, 3])
def test_the_installed_deepspeed_writes_what_is_read(ranks, tmp_path, world):
    pytest.importorskip("deepspeed")
    cases = ["1-fp32", "2-fp32", "3-fp32", "1-bf16", "2-bf16", "3-bf16", "1-bf16wrap"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launch += ["--nproc-per-node", str(world), "-m", "tests.checkpoint.deepspeed_run", tmp_path, *cases]
    subprocess.run(launch, check=True, env=os.environ | {"DS_ACCELERATOR": "cpu"}, cwd=DATA.parents[3])
    for case in cases:
        assert_reads(tmp_path / case)
        assert_follows(tmp_path / case, ranks(5 - world, go_on, tmp_path / case, 2)[0])


def test_the_dynamic_loss_scale_carries_over():
    state = fz.load(DATA / "2-scaled", fresh(chain(fz.mixed_precision(torch.float16)), Net()))
    assert [getattr(store_of(state).counters, name).item() for name in ("loss_scale", "grace", "clean")] == [
        256,
        1,
        2,
    ]


@pytest.mark.parametrize("case", CASES)
def test_inspect_and_export_read_it(tmp_path, capsys, case):
    assert main(["inspect", str(DATA / case), "--verify"]) == 0
    assert f"DeepSpeed 0.20.3, stage {case[0]}" in capsys.readouterr().out
    assert main(["export", str(DATA / case / "global_step3"), str(tmp_path)]) == 0
    model = Net(seed=1)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    assert torch.equal(model.head.weight, expected(DATA / case, "param")["embed.weight"])


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DATA / "1-fp32", tmp_path / "run")


def flip_a_master(path):
    value = expected(DATA / "1-fp32", "param")["down.weight"][0].numpy().tobytes()
    flip(path, path.read_bytes().index(value))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 3000), flip_a_master])
def test_a_damaged_file_is_named(copy, damage):
    damage(copy / "global_step3" / SHARD)
    assert SHARD in failure(fz.load, copy, fresh(chain(), Net()))
    assert SHARD in failure(fz.aggregate, copy)


def test_objects_outside_the_allow_list_are_refused_until_allowed(copy):
    path = copy / "global_step3" / MODEL
    torch.save(torch.load(path) | {"started": datetime.date(2020, 1, 1)}, path)
    assert f"{MODEL} holds pickled datetime.date" in failure(fz.aggregate, copy)
    with torch.serialization.safe_globals([datetime.date]):
        assert "started" not in fz.aggregate(copy).extra


def test_latest_must_name_a_folder_inside(copy):
    (copy / "latest").write_text("../elsewhere")
    assert "is not inside" in failure(fz.aggregate, copy)
    (copy / "latest").unlink()
    assert "from global_step3" in failure(fz.load, copy, fresh(chain(), Net()), missing_ok=True)
    assert fz.aggregate(copy, tag="global_step3").step == SAVED


def test_layouts_that_cannot_be_read_are_refused(copy):
    (copy / "global_step3/mp_rank_01_model_states.pt").touch()
    assert "tensor or pipeline parallelism" in failure(fz.aggregate, copy)


def test_another_optimizer_is_refused(copy):
    assert "it has adam where the state has lamb" in failure(fz.load, copy, fresh(fz.lamb(), Net()))


def test_saves_beside_deepspeeds_files_take_precedence_and_leave_them(copy):
    state = fz.load(copy, fresh(chain(), Net()))
    fz.save(copy, state.replace(step=4), extra=state.extra, keep=1)
    assert (fz.aggregate(copy).step, fz.aggregate(copy, tag="global_step3").step) == (4, SAVED)
