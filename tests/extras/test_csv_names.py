"""Each scalar has a CSV file of its own, and other files are left alone."""

import csv

import pytest
import torch

import fzero as fz
from fzero.extras import Monitor

TX = fz.sgd(0.1)
STEP = fz.make_step(TX, lambda params, _: params["w"].sum())


def run(directory, start, stop, scalars):
    state = fz.init(TX, {"w": torch.ones(1)})
    for _ in range(start):
        state, _ = STEP(state, None)
    with Monitor(csv=directory) as monitor:
        for _ in range(start, stop):
            state, _ = monitor.watch(STEP)(state, None)
            monitor.log(state, scalars)


def tables(directory):
    found = {}
    for path in directory.glob("*.csv"):
        with open(path, newline="", encoding="utf-8") as file:
            (_, name), *rows = csv.reader(file)
        assert name not in found
        found[name] = [(int(step), float(value)) for step, value in rows]
    return found


@pytest.mark.parametrize(
    "names",
    [
        ["val/acc", "val_acc", "val acc", "val_acc~2"],
        ["Acc", "acc", "LR"],
        ["a,b", 'a"b', "a\nb"],
        ["é" * 300 + "1", "é" * 300 + "2"],
    ],
)
def test_similar_names_keep_their_own_files_across_a_resume_in_another_order(tmp_path, names):
    run(tmp_path, 0, 2, {name: index for index, name in enumerate(names)})
    run(tmp_path, 1, 2, {name: index + 10 for index, name in reversed(list(enumerate(names)))})
    found = tables(tmp_path)
    assert [found[name] for name in names] == [[(1, i), (2, i + 10)] for i in range(len(names))]
    assert len({path.name.lower() for path in tmp_path.glob("*.csv")}) == len(found)


def test_a_log_of_the_first_release_is_continued(tmp_path):
    path = tmp_path / "Train_Samples_val_acc.csv"
    path.write_bytes(b"step,val/acc\r\n1,0.5\r\n2,0.6\r\n")
    run(tmp_path, 1, 2, {"val_acc": 1, "val/acc": 0.75})
    assert path.read_bytes() == b"step,val/acc\r\n1,0.5\r\n2,0.75\r\n"


@pytest.mark.parametrize("start", [0, 1])
def test_copies_and_other_files_with_the_prefix_are_left_alone(tmp_path, start):
    mine = {"lr.bak": b"step,lr\r\n9,1\r\n", "notes": b"caf\xe9\n", "score": b"epoch,score\n9,1\n"}
    for name, data in mine.items():
        (tmp_path / f"Train_Samples_{name}.csv").write_bytes(data)
    run(tmp_path, start, start + 1, {"score": 2})
    assert {name: (tmp_path / f"Train_Samples_{name}.csv").read_bytes() for name in mine} == mine
    assert (tmp_path / "Train_Samples_score~2.csv").read_text() == f"step,score\n{start + 1},2.0\n"
