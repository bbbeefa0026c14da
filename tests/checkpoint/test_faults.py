"""Damaged files, states that do not fit, full disks and ranks that disagree."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.checkpoint import directory, files, manifest, saving, visibility
from fzero.comm.collectives import traffic
from tests import reference
from tests.checkpoint.runs import advance, barrier, chain, failure, flip, fresh, trained, views
from tests.reference import assert_same_bits, snapshot

SHARD, MANIFEST = "rank-00001.safetensors", "manifest.json"


def rewrite(path, old, new):
    """Changes a manifest, and keeps its checksum right."""
    body = json.loads(path.read_text().replace(old, new))
    manifest.write(path.parent, {k: v for k, v in body.items() if k not in ("format", "version", "crc32")})


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "truncated": (SHARD, lambda path: os.truncate(path, path.stat().st_size - 1), "bytes, but"),
    "flipped value": (SHARD, lambda path: flip(path, -3), "does not match its checksum"),
    "flipped header": (SHARD, lambda path: flip(path, 20), "header does not match"),
    "missing": (SHARD, lambda path: path.unlink(), "No such file"),
    "missing manifest": (MANIFEST, lambda path: path.unlink(), "No such file"),
    "truncated manifest": (MANIFEST, lambda path: os.truncate(path, 100), "is not a manifest"),
    "altered manifest": (MANIFEST, lambda path: edit(path, '"step":2', '"step":3'), "does not match"),
    "newer": (MANIFEST, lambda path: edit(path, '"version":1', '"version":2'), "upgrade fzero"),
    "newer dtype": (MANIFEST, lambda path: rewrite(path, '"F32"', '"F4"'), "upgrade fzero"),
    "parent path": (MANIFEST, lambda path: rewrite(path, SHARD, f"../{SHARD}"), "is not inside"),
    "absolute path": (MANIFEST, lambda path: rewrite(path, SHARD, str(path.parent / SHARD)), "is not inside"),
}


def load_damaged(root, kind):
    name, damage, _ = DAMAGE[kind]
    folder = fz.save(root, trained(chain(3)))
    if fz.rank() == 0:
        damage(folder / name)
    barrier()
    like = fresh(chain(3))
    messages = [failure(fz.load, root, like, missing_ok=True, donate=donate) for donate in (False, True)]
    assert_same_bits(snapshot(advance(chain(3), like, [0])), snapshot(trained(chain(3), reference.mlp(9), 1)))
    return messages


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_on_all_ranks_and_like_is_unchanged(ranks, tmp_path, kind):
    name, _, reason = DAMAGE[kind]
    for messages in ranks(2, load_damaged, tmp_path, kind):
        assert all(f"{tmp_path}/ckpt-000001-step2/{name}" in text and reason in text for text in messages)


def test_keys_and_counters_of_a_later_release_are_ignored(tmp_path):
    state = trained(chain())
    path = fz.save(tmp_path, state) / MANIFEST
    for known in ('"world_size":', '"seed":', '"aliases":', '"offset":', '"header_bytes":'):
        rewrite(path, known, f'"later":1,{known}')
    assert path.read_text().count('"later"') > 5
    assert_same_bits(snapshot(fz.load(tmp_path, fresh(chain()))), snapshot(state))


def save_alone_by_default(root):
    state = fresh(chain(3))
    if fz.rank() == 0:
        with mock.patch.dict(os.environ, FZERO_TIMEOUT="0.4"):
            message = failure(fz.save, root, state)
    barrier()
    return message if fz.rank() == 0 else None


def test_a_lone_save_says_why_before_the_job_times_out(ranks, tmp_path):
    message = ranks(2, save_alone_by_default, tmp_path)[0]
    assert "had not after 0.2 s: rank 1 has not reached save" in message and "The state is sharded" in message


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    state = fz.init(fz.sgd(0.1), {"w": torch.ones(3)})
    for path in fz.save(tmp_path, state).iterdir():
        for position in range(path.stat().st_size):
            flip(path, position)
            assert path.name in failure(fz.load, tmp_path, state)
            flip(path, position)


def load_misfits(root):
    fz.save(root, trained(chain(2)))
    params = fz.from_module(reference.mlp())[0]
    misfits = [
        (chain(3), params | {"0.bias": torch.ones(14)}, {"strict": False}),
        (chain(3), params | {"more": torch.ones(1)}, {}),
        (chain(3), {path: w for path, w in params.items() if path != "2.bias"}, {}),
        (chain(3), {f"model.{path}": w for path, w in params.items()}, {"strict": False}),
        (chain(3), params | {"2.bias": fz.Buffer(torch.ones(5).long())}, {}),
        (chain(3, None, "lamb"), params, {}),
        (chain(3, None, "sgd"), params, {}),
    ]
    return [failure(fz.load, root, fz.init(tx, p, device="cpu"), **options) for tx, p, options in misfits]


def test_a_state_that_does_not_fit_is_refused_by_leaf(ranks, tmp_path):
    reasons = [
        "'0.bias' was saved with shape (13,), not (14,)",
        "it lacks 'more'",
        "the state lacks '2.bias'",
        "none of the state's leaves: it has '0.weight'",
        "'2.bias' was saved as torch.float32, not torch.int64",
        "it has adam where the state has lamb, for '0.weight'",
        "the state lacks mu of '0.weight'",
    ]
    for messages in ranks(2, load_misfits, tmp_path):
        for reason, message in zip(reasons, messages, strict=True):
            assert reason in message


@pytest.mark.parametrize("frozen", [False, True])
def test_separate_weights_do_not_silently_load_into_a_tied_one(tmp_path, frozen):
    model = reference.LM()
    model.head.weight.requires_grad_(not frozen)
    fz.save(tmp_path, fresh(chain(), model))
    assert "separate weights for the tied 'embed.weight'" in failure(
        fz.load, tmp_path, fresh(chain(), reference.LM(tied=True))
    )


def full_disk(after=0):
    """The disk reports that it is full at the sync that follows `after` others."""
    return mock.patch("os.fsync", side_effect=[None] * after + [OSError(errno.ENOSPC, "No space left")] * 9)


def fill_the_disk(root, stage, culprit, after, background):
    state = trained(chain(stage))
    fz.save(root, state)
    with full_disk(after) if fz.rank() == culprit else nullcontext():
        if background:
            message = failure(fz.save(root, state.replace(step=3), keep=1, background=True).result)
        else:
            message = failure(fz.save, root, state.replace(step=3), keep=1)
    assert_same_bits(views(fz.load(root, fresh(chain(stage)))), views(state))
    return message


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("stage", "culprit", "after"), [(3, 1, 0), (3, 0, 1), (3, 0, 2), (0, 0, 0)])
def test_a_full_disk_leaves_the_previous_checkpoint(ranks, tmp_path, stage, culprit, after, background):
    for message in ranks(2, fill_the_disk, tmp_path, stage, culprit, after, background):
        assert str(tmp_path) in message and "No space left" in message
    assert [path.name for path in tmp_path.iterdir()] == ["ckpt-000001-step2"]


def test_everything_is_synced_before_the_commit_and_pruned_after_it(tmp_path):
    state, events = fresh(chain()), []
    fz.save(tmp_path, state, tag="old")

    def record(descriptor):
        events.append((os.fstat(descriptor).st_ino, [old.tag for old in directory.saved(tmp_path)]))

    with mock.patch("os.fsync", record):
        folder = fz.save(tmp_path, state, tag="new", keep=1)
    before = [
        (path.stat().st_ino, ["old"])
        for path in (folder / "rank-00000.safetensors", folder / MANIFEST, folder)
    ]
    assert events == [*before, (tmp_path.stat().st_ino, ["old", "new"]), (tmp_path.stat().st_ino, ["new"])]


def save_beside_steps(root, stage):
    tx, gate, write = chain(stage), threading.Event(), files.write
    state = trained(tx)
    expected = views(state)
    with mock.patch.object(files, "write", lambda *args: gate.wait(30) and write(*args)):
        pending = fz.save(root, state, background=True)
        state = advance(tx, state, [2, 3])
        assert not pending.done() and not (root.exists() and directory.saved(root))
        barrier()
        gate.set()
        state = advance(tx, state, [4, 5])
        assert_same_bits(views(fz.load(root, state)), expected)  # This waits for the save.
    return pending.done()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_background_save_holds_the_state_of_its_call_while_steps_go_on(ranks, tmp_path, stage):
    assert ranks(2, save_beside_steps, tmp_path, stage) == [True, True]


def test_an_unseen_background_error_is_raised_once_by_the_next_call(tmp_path):
    state = fresh(chain())
    with full_disk():
        pending = fz.save(tmp_path, state, background=True)
        while not pending.done():
            time.sleep(0.001)
    assert "No space left" in failure(fz.save, tmp_path, state)
    assert fz.save(tmp_path, state).name == "ckpt-000001-step0"


@pytest.mark.slow
def test_python_waits_for_a_background_save_and_prints_its_error(tmp_path):
    (tmp_path / "file").touch()
    script = "import fzero as fz, torch; s = fz.init(fz.sgd(), {'w': torch.ones(1 << 24)});"
    run = [sys.executable, "-c", script + "import sys; fz.save(sys.argv[1], s, background=True)"]
    subprocess.run([*run, tmp_path / "run"], check=True)
    assert fz.aggregate(tmp_path / "run").weights()["w"].sum() == 1 << 24
    assert (
        "cannot write to" in subprocess.run([*run, tmp_path / "file"], capture_output=True, text=True).stderr
    )


@contextmanager
def short_patience():
    with mock.patch.object(saving, "_PATIENCE", 0.2), mock.patch.object(visibility, "CACHED_SECONDS", 0.2):
        yield


def save_with_own_tags(root, stage, tag_check):
    with short_patience(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            state = fresh(chain(stage))
            result = fz.save(root, state, tag=f"r{fz.rank()}", tag_check=tag_check, timeout=2).name
        except fz.FzeroError as error:
            result = str(error)
    return result, len(caught)


def test_tags_are_checked_across_ranks(ranks, tmp_path):
    def run(stage, tag_check):
        return ranks(2, save_with_own_tags, tmp_path / f"{stage}{tag_check}", stage, tag_check)

    refusal, name = "rank 0 has the tag 'r0', but rank 1 has 'r1'", "ckpt-000001-r0"
    assert all(refusal in result for result, _ in run(1, "fail"))
    assert not (tmp_path / "1fail").exists()
    assert run(1, "warn") == [(name, 1), (name, 1)]
    assert run(1, "ignore") == run(0, "ignore") == [(name, 0), (name, 0)]
    assert run(0, "warn") == [(name, 0), (name, 1)]
    assert refusal in run(0, "fail")[1][0]


def save_to_own_disk(root, stage):
    with short_patience():
        try:
            return fz.save(root / str(fz.rank()), fresh(chain(stage)), tag="local", timeout=2).name
        except fz.FzeroError as error:
            return str(error)


def test_save_says_that_it_needs_shared_storage(ranks, tmp_path):
    assert all("needs shared storage" in text for text in ranks(2, save_to_own_disk, tmp_path, 2))
    assert list((tmp_path / "0").iterdir()) == []
    assert "needs shared storage" in ranks(2, save_to_own_disk, tmp_path, 0)[1]


def save_alone_and_together(root):
    state = trained(chain(0))
    if fz.rank() == 0:
        fz.save(root / "alone", state)
    paths = [fz.save(root / "all", state, tag=tag, keep=1) for tag in "aab"]
    assert_same_bits(views(root / "alone"), views(state))
    return [path.name for path in paths]


def test_rank_0_may_save_alone_when_nothing_is_sharded(ranks, tmp_path):
    names = ["ckpt-000001-a", "ckpt-000002-a", "ckpt-000003-b"]
    assert ranks(2, save_alone_and_together, tmp_path) == [names, names]


def save_alone_and_come_late(root, first, tag):
    state = trained(chain(0))
    with short_patience():
        if fz.rank() == 0:
            fz.save(root / first, state, tag=tag)
            time.sleep(0.6)
        return fz.save(root / "run", state)


@pytest.mark.parametrize(("first", "tag", "number"), [("run", "best", 2), ("best", None, 1)])
def test_a_lone_save_is_not_mistaken_for_the_common_one_after_it(ranks, tmp_path, first, tag, number):
    paths = ranks(2, save_alone_and_come_late, tmp_path, first, tag)
    assert paths == [tmp_path / f"run/ckpt-{number:06d}-step2"] * 2


def save_through_own_mount(root):
    return fz.save(root / ("run", "mount")[fz.rank()], trained(chain(0))).resolve()


def test_ranks_may_reach_one_directory_by_different_paths(ranks, tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path / "run")
    paths = ranks(2, save_through_own_mount, tmp_path, timeout=60)
    assert paths == [tmp_path.resolve() / "run/ckpt-000001-step2"] * 2


def save_sharded_alone(root):
    state, message = trained(chain(3)), None
    votes = traffic.votes
    if fz.rank() == 0:
        assert "TrainState" in repr(state) and traffic.votes == votes
        message = failure(fz.save, root, state, timeout=0.2)
    barrier()
    return message


def test_a_lone_save_of_a_sharded_state_fails_in_bounded_time(ranks, tmp_path):
    message = ranks(2, save_sharded_alone, tmp_path / "run", timeout=20)[0]
    assert "all ranks must call save" in message and "sharded" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"extra": {"t": torch.ones(1)}}, "extra must be JSON"),
        ({"keep": 0}, "keep must be"),
        ({"tag": "a/b"}, "tag must be"),
        ({"tag_check": "Fail"}, "tag_check must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, reason):
    assert reason in failure(fz.save, tmp_path, fresh(chain()), **options)
    assert list(tmp_path.iterdir()) == []


def test_paths_that_are_no_directories_are_refused(tmp_path):
    state = fresh(chain())
    (tmp_path / "file").touch()
    assert "cannot write to" in failure(fz.save, tmp_path / "file", state)
    assert "is a file" in failure(fz.load, tmp_path / "file", state, missing_ok=True)
    assert "path in the file system" in failure(fz.save, "s3://bucket/run", state)


def test_a_donated_state_survives_a_lack_of_memory_for_its_successor(tmp_path):
    like = fz.init(chain(), {"w": torch.ones(2), "f": fz.Frozen(torch.ones(2))})
    fz.save(tmp_path, like)
    with mock.patch("fzero.state.store.create", side_effect=fz.FzeroError("no room")):
        assert "no room" in failure(fz.load, tmp_path, like, donate=True)
    assert like.params["w"].tolist() == [1, 1]


def test_two_tensors_never_share_a_name_in_a_file(tmp_path):
    streams = [files.Stream("a/b/c", (1,), torch.float32, [torch.tensor([x])]) for x in (1.0, 2.0)]
    assert "'a/b/c' would be in one file twice" in failure(files.write, tmp_path / "file", streams)
