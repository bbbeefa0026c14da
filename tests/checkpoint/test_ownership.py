"""fzero deletes only what it wrote, and finds its own checkpoints among other things."""

import fcntl
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import fzero as fz
from fzero.cli import main
from tests.checkpoint.runs import failure

SAMPLES = Path(__file__).parent / "data/v1"
OLD = ["ckpt-000001-step12", "ckpt-000002-rules"]


def state(step):
    return fz.init(fz.sgd(0.1), {"w": torch.full((3,), float(step))}).replace(step=step)


def loaded(root, **options):
    return fz.load(root, state(99), **options).params["w"][0].item()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["ckpt-5000-final", "ckpt-005000-final", "ckpt-000002-step1"])
@pytest.mark.parametrize("files", [[], ["weights.bin"], ["manifest.json"]])
def test_another_tools_folder_stays_and_is_passed_over(tmp_path, name, files):
    fz.save(tmp_path, state(0))
    (tmp_path / name).mkdir()
    for file in files:
        (tmp_path / name / file).write_text("{}")
    assert loaded(tmp_path) == 0
    new = fz.save(tmp_path, state(1), keep=1)
    assert names(tmp_path) == sorted([name, new.name]) and names(tmp_path / name) == files
    assert loaded(tmp_path) == 1


def test_a_run_starts_afresh_beside_another_tools_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text('{"audio": "a.wav"}')
    assert loaded(tmp_path, missing_ok=True) == 99


@pytest.mark.parametrize("name", ["ckpt-000001-step0.bak", "ckpt-000001-best", "ckpt-000000-step1", "mine"])
def test_a_copy_outlives_its_original_and_does_not_count(tmp_path, name):
    copy = shutil.copytree(fz.save(tmp_path, state(0)), tmp_path / name)
    before = contents(copy)
    paths = [fz.save(tmp_path, state(step), keep=2) for step in (1, 2, 3)]
    assert names(tmp_path) == sorted([name, paths[1].name, paths[2].name]) and contents(copy) == before
    assert (loaded(tmp_path), loaded(copy)) == (3, 0)


def test_a_renamed_checkpoint_is_read_only_when_asked_for(tmp_path):
    fz.save(tmp_path, state(0))
    renamed = fz.save(tmp_path, state(1)).rename(tmp_path / "ckpt-000002-best")
    with pytest.warns(UserWarning, match="ckpt-000002-best is passed over"):
        assert loaded(tmp_path) == 0
    assert loaded(tmp_path, tag="best") == 1
    fz.save(tmp_path, state(2), tag="best", keep=1)
    assert (loaded(tmp_path, tag="best"), loaded(renamed)) == (2, 1)


@pytest.mark.parametrize("options", [{"keep": 1}, {"tag": "step0"}])
@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "rank-00007.safetensors", "eval/a.json"])
def test_files_put_into_a_checkpoint_stay_where_they_are(tmp_path, name, options):
    folder = fz.save(tmp_path, state(0))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    for step in (1, 2):
        fz.save(tmp_path, state(step), **options)
    assert names(folder) == [name.split("/")[0]] and (folder / name).read_text() == "mine"
    assert len(names(tmp_path)) == 2 and loaded(tmp_path) == 2


def test_a_removal_that_was_cut_short_is_finished_by_the_next_save(tmp_path):
    folder = fz.save(tmp_path, state(0))
    (folder / "notes.txt").touch()
    (folder / "rank-00000.safetensors").unlink()
    fz.save(tmp_path, state(1), keep=1)
    assert names(folder) == ["notes.txt"]


def test_links_and_what_they_lead_to_stay(tmp_path):
    folder = fz.save(tmp_path / "run", state(0))
    folder.symlink_to(folder.rename(tmp_path / "archived").parent / "archived")
    with pytest.warns(UserWarning, match="passed over"):
        (tmp_path / "run/ckpt-000005-best").symlink_to(folder)
        assert loaded(tmp_path / "run") == 0
    (tmp_path / f"run/.fzero-partial-{'0' * 32}").symlink_to(folder)
    fz.save(tmp_path / "run", state(1), keep=1)
    assert loaded(folder) == loaded(tmp_path / "run/ckpt-000005-best") == 0
    assert len(names(tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("name", "file"), [("mine", "manifest.json"), ("0" * 32 + ".bak", "manifest.json"), ("0" * 32, "notes")]
)
def test_a_folder_that_only_looks_unfinished_stays(tmp_path, name, file):
    (folder := tmp_path / f".fzero-partial-{name}").mkdir()
    (folder / file).touch()
    fz.save(tmp_path, state(0))
    assert names(folder) == [file]


def test_checkpoints_of_the_first_release_are_pruned(tmp_path):
    root = shutil.copytree(SAMPLES, tmp_path / "run")
    fz.save(root, state(1), keep=2)
    assert names(root) == [OLD[1], "ckpt-000003-step1"]
    fz.save(root, state(2), keep=2)
    assert names(root) == ["ckpt-000003-step1", "ckpt-000004-step2"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (OLD[0], "ckpt-000001-step12.bak"),
        (OLD[0], "ckpt-000001-best"),
        (OLD[0], "ckpt-1-step12"),
        (OLD[0], "ckpt-000000-step12_old"),
        (OLD[1], "ckpt-000002-rules-good"),
        (OLD[1], "ckpt-000002-rules (1)"),
    ],
)
def test_a_copy_of_a_checkpoint_of_the_first_release_outlives_it(tmp_path, source, name):
    root = shutil.copytree(SAMPLES, tmp_path / "run")
    shutil.copytree(root / source, root / name)
    assert fz.aggregate(root).location == str(root / OLD[1])
    for step in (1, 2, 3):
        new = fz.save(root, state(step), keep=1)
    assert names(root) == sorted([name, new.name]) and contents(root / name) == contents(SAMPLES / source)


def test_both_stay_where_nothing_tells_an_old_checkpoint_from_its_copy(tmp_path):
    for name in ("ckpt-000002-best", OLD[1]):
        shutil.copytree(SAMPLES / OLD[1], tmp_path / name)
    for step in (1, 2):
        fz.save(tmp_path, state(step), keep=1)
    assert names(tmp_path) == ["ckpt-000002-best", OLD[1], "ckpt-000004-step2"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert fz.save("~/run", state(4)).parent == tmp_path / "home/run"
    assert loaded(Path("~/run")) == fz.aggregate("~/run").step == 4
    assert main(["inspect", "~/run"]) == main(["export", "~/run", "~/out"]) == 0
    assert load_file("home/out/model.safetensors")["w"].tolist() == [4] * 3 and names(tmp_path) == ["home"]


@pytest.mark.parametrize(
    ("link", "root"), [("run", "run"), ("run", "run/a/b"), ("latest", "."), ("ckpt-000003-step9", ".")]
)
def test_a_dangling_link_is_no_reason_to_start_afresh(tmp_path, link, root):
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    assert f"is a link to {tmp_path}/unmounted" in failure(loaded, tmp_path / root, missing_ok=True)


def test_other_paths_that_lead_nowhere_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("unmounted")
    assert "symbolic links" in failure(loaded, tmp_path / "loop", missing_ok=True)
    assert "Not a directory" in failure(loaded, tmp_path / "file/run", missing_ok=True)
    assert "is a link to unmounted" in failure(fz.save, tmp_path / "link/run", state(0))
    assert "path in the file system" in failure(fz.save, "a\0b", state(0))


@pytest.mark.parametrize("locked", [".", "ckpt-000002-step1"])
def test_an_unreadable_folder_is_no_reason_to_start_afresh_or_go_back(tmp_path, locked):
    for step in (0, 1):
        fz.save(tmp_path, state(step))

    def listdir(path, real=os.listdir):  # Permissions do not bind root.
        if Path(path) == tmp_path / locked:
            raise PermissionError(13, "Permission denied")
        return real(path)

    with mock.patch("os.listdir", listdir):
        assert "Permission denied" in failure(loaded, tmp_path, missing_ok=True)


def test_an_export_clears_what_killed_ones_left_and_nothing_else(tmp_path):
    fz.save(tmp_path / "run", state(1))
    (out := tmp_path / "out").mkdir()
    with mock.patch.object(Path, "replace"), mock.patch.object(Path, "unlink"), pytest.raises(OSError):
        main(["export", str(tmp_path / "run"), str(out / "killed.safetensors")])
    assert len(names(out)) == 1
    running, others = f".model.safetensors.fzero-{'0' * 12}.partial", [".a.7.partial", "model.partial"]
    for name in (".model.safetensors.4242.partial", *others):
        (out / name).touch()
    with open(out / running, "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert main(["export", str(tmp_path / "run"), str(out)]) == 0
    assert names(out) == sorted([running, *others, "model.safetensors"])


def test_an_export_replaces_no_file_of_any_checkpoint(tmp_path):
    older, newer = (fz.save(tmp_path, state(step)) for step in (0, 1))
    assert main(["export", str(newer), str(older / "rank-00000.safetensors")]) == 1
    assert loaded(older) == 0
