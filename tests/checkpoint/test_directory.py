import pytest

from fzero.checkpoint import directory
from fzero.errors import FzeroError


def add(root, tag, keep=None):
    directory.commit(directory.begin(root), tag, {"files": {}})
    directory.prune(root, keep)
    return [old.tag for old in directory.saved(root)]


def test_the_order_is_that_of_saving(tmp_path):
    for tag in ("step200", "step9", "step10"):
        tags = add(tmp_path, tag)
    assert tags == ["step200", "step9", "step10"]


def test_keep_counts_the_new_checkpoint(tmp_path):
    assert [add(tmp_path, tag, keep=2) for tag in "abc"] == [["a"], ["a", "b"], ["b", "c"]]
    assert add(tmp_path, "d", keep=1) == ["d"]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_tag_that_is_saved_again_replaces_its_checkpoint(tmp_path):
    assert [add(tmp_path, tag, keep=3) for tag in "abca"][-1] == ["b", "c", "a"]


def test_an_unfinished_save_is_invisible_and_cleared_by_the_next(tmp_path):
    staging = directory.begin(tmp_path)
    (staging / "rank-00000.safetensors").write_bytes(b"half")
    assert directory.saved(tmp_path) == []
    add(tmp_path, "a")
    assert not staging.exists()


def test_pruning_leaves_other_files_alone(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "ckpt-1-notes.txt").write_text("mine")
    add(tmp_path, "a", keep=1)
    add(tmp_path, "b", keep=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ckpt-000002-b", "ckpt-1-notes.txt", "logs"]


@pytest.mark.parametrize("tag", ["", "a/b", "../up", "a b", 1.5, "x" * 300])
def test_a_tag_must_be_a_plain_name(tag):
    with pytest.raises(FzeroError, match="tag must be"):
        directory.check_tag(tag)


def test_a_save_that_another_job_has_begun_to_clear_cannot_commit(tmp_path, monkeypatch):
    staging = directory.begin(tmp_path)
    (staging / "rank-00000.safetensors").touch()
    monkeypatch.setattr(directory, "discard", lambda folder: (folder / "rank-00000.safetensors").unlink())
    directory.begin(tmp_path)
    with pytest.raises(FzeroError, match="cannot write"):
        directory.commit(staging, "a", {"files": {}})
