"""Today's interface is compatible with that of every release, and the comparison notices when it is not."""

import argparse
import dataclasses
import json
from pathlib import Path

import pytest

import fzero as fz
from tests.release import surface
from tests.release.compatibility import breaks


@pytest.fixture(scope="module")
def today():
    return surface.describe()


@pytest.mark.parametrize("snapshot", sorted(surface.SNAPSHOTS.glob("*.json")), ids=lambda path: path.stem)
def test_the_interface_is_compatible_with_the_release(snapshot, today):
    found = breaks(json.loads(snapshot.read_text(encoding="utf-8")), today)
    assert not found, "\n".join([f"these changes break programs written for {snapshot.stem}:", *found])


@pytest.mark.parametrize("name", ["FZERO_BACKEND", "FZERO_COLLECTIVES", "FZERO_TIMEOUT", "FZERO_WARN_AFTER"])
def test_released_environment_variables_keep_their_names(name):
    assert any(f'"{name}"' in path.read_text("utf-8") for path in Path(fz.__file__).parent.rglob("*.py"))


def changed_call(old, new):
    return breaks(surface.describe_export("f", old), surface.describe_export("f", new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0),
        (lambda a: 0, lambda a=1: 0),
        (lambda a, *, b=1, c=2: 0, lambda a, *, c=2, b=1: 0),
        (lambda a, *, b=1: 0, lambda a, b=1: 0),
        (lambda a, /, *args, **kwargs: 0, lambda b, /, *rest, c=1, **options: 0),
        (lambda a=object(): 0, lambda a=argparse.Namespace(): 0),  # noqa: B008
    ],
)
def test_a_wider_signature_passes(old, new):
    assert changed_call(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (lambda a, b=1: 0, lambda a: 0, "the keyword 'b' was removed or renamed"),
        (lambda *, a=1: 0, lambda *, b=1, **kwargs: 0, "the keyword 'a' was removed or renamed"),
        (lambda a: 0, lambda a, /: 0, "the keyword 'a' was removed or renamed"),
        (lambda a, b: 0, lambda b, a: 0, "'a' is no longer positional argument 1"),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, "'b' is no longer positional argument 2"),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, "'b' is no longer positional argument 2"),
        (lambda a, /: 0, lambda: 0, "'a' is no longer positional argument 1"),
        (lambda a=(1, 2): 0, lambda a=(1, 3): 0, "the default of 'a' changed from (1, 2) to (1, 3)"),
        (lambda *, a=1: 0, lambda *, a: 0, "the default of 'a' changed from 1 to none at all"),
        (lambda a: 0, lambda a, b: 0, "'b' is a new required argument"),
        (lambda a: 0, lambda a, *, b: 0, "'b' is a new required argument"),
        (lambda a, *args: 0, lambda a, b=1, *args: 0, "'b' takes an argument that went to *args"),
        (lambda *args: 0, lambda: 0, "no longer takes *args"),
        (lambda **kwargs: 0, lambda: 0, "no longer takes **kwargs"),
        (lambda: 0, 0, "can no longer be called"),
    ],
)
def test_a_narrower_signature_is_named(old, new, message):
    assert f"f: {message}" in changed_call(old, new)


def test_breaks_planted_in_the_package_are_named(today, monkeypatch):
    monkeypatch.setattr(fz, "__all__", [name for name in fz.__all__ if name != "lockstep"])
    monkeypatch.setattr(fz, "clip", lambda max_norm, *, eps=1e-5: None)
    monkeypatch.setattr(fz, "RankError", type("RankError", (Exception,), {"rank": 0}))
    monkeypatch.setattr(fz.Metrics, "_fields", fz.Metrics._fields[::-1])
    monkeypatch.delattr(fz.extras.Loader, "seek")
    monkeypatch.delattr(type(fz.plan(fz.sgd(), 8, world_size=1)), "fits")
    named = {line.partition(": ")[0] for line in breaks(today, surface.describe())}
    assert named == {
        "fz.lockstep",
        "fz.clip",
        "fz.RankError",
        "fz.Metrics",
        "fz.extras.Loader.seek",
        "Forecast.fits",
    }


def test_a_default_is_spelled_by_what_differs_from_its_class():
    assert surface.spell(fz.zero(1)) == "ShardSpec(optimizer=Sharded())"
    assert surface.spell(fz.zero(1)) != surface.spell(fz.zero(2))
    wider = dataclasses.make_dataclass("Host", [("node", int, 0)], bases=(fz.Host,), frozen=True)
    assert surface.spell(wider(pin=False)) == surface.spell(fz.Host(pin=False)) == "Host(pin=False)"


def command(name="run", changes=None):
    arguments = {"file": {}, "--stage": {"choices": [1, 2], "default": 1}, "--tag": {}} | (changes or {})
    parser = argparse.ArgumentParser()
    subparser = parser.add_subparsers().add_parser(name)
    for argument, options in arguments.items():
        if options is not None:
            subparser.add_argument(argument, **options)
    return surface.describe_command("tool", parser)


def test_new_commands_flags_and_choices_pass():
    wider = {"--stage": {"choices": [1, 2, 3], "default": 1}, "--new": {}, "out": {"nargs": "?"}}
    assert breaks(command(), command(changes=wider) | command("other")) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"--tag": None}, "--tag: removed or renamed"),
        ({"--tag": {"required": True}}, "--tag: is now required"),
        ({"--tag": {"choices": ["a"]}}, "--tag: now takes only ['a']"),
        ({"--tag": {"nargs": 2}}, "--tag: nargs changed from None to 2"),
        ({"--stage": {"choices": [1], "default": 1}}, "--stage: lost the choice 2"),
        ({"--stage": {"choices": [1, 2], "default": 2}}, "--stage: default changed from 1 to 2"),
        ({"--new": {"required": True}}, "--new: a new required argument"),
        ({"out": {}}, "<2: out>: a new required argument"),
    ],
)
def test_a_narrower_command_is_named(changes, message):
    assert breaks(command(), command(changes=changes)) == [f"tool run {message}"]


def test_a_renamed_command_is_named():
    assert "tool run: removed or renamed" in breaks(command(), command("start"))
