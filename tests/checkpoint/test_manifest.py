"""Manifests that were edited, with their checksums renewed."""

import copy
import json
import math
import random
import zlib

import pytest
import torch

import fzero as fz
from fzero.cli import main
from tests.checkpoint.runs import chain, failure

TX = chain(None, torch.float16)
DROP = object()
WILD = [
    DROP,
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**63,
    10**400,
    0.5,
    math.nan,
    math.inf,
    "",
    "x",
    "I32",
    "\ud800",
]
WILD += [[], [1], [[1]], [None], ["w"], {}, {"a": 1}, {"a": [[-1]]}]


def state(value):
    params = {"w": torch.arange(6.0).view(2, 3), "v": torch.ones(2, 3), "f": fz.Frozen(torch.ones(9))}
    params |= {"w": params["w"] * value, "n": fz.Buffer(torch.tensor(value))}
    return fz.init(TX, params)


@pytest.fixture
def saved(tmp_path):
    path = fz.save(tmp_path, state(1), frozen=False, extra={"epoch": 1}) / "manifest.json"
    body = json.loads(path.read_text())
    return path, {key: value for key, value in body.items() if key not in ("format", "version", "crc32")}


def renew(path, text):
    rest = text[1:].encode()
    path.write_bytes(b'{"format":"fzero","version":1,"crc32":%d,\n' % zlib.crc32(rest) + rest)


def edited(body, place, value):
    parent = body = copy.deepcopy(body)
    for key in place[:-1]:
        parent = parent[key]
    if value is DROP:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return json.dumps(body)


def places(node, place=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*place, key)
            yield from places(node[key], (*place, key))


def assert_holds(state, value):
    assert torch.equal(state.params["w"], torch.arange(6.0).view(2, 3) * value) and state.params["n"] == value


@pytest.mark.parametrize(
    ("place", "value", "reason"),
    [
        (("counters", "calls"), DROP, "counters lacks calls"),
        (("counters", "grace"), DROP, "counters lacks grace"),
        (("counters", "step"), -1, "step must be a whole number"),
        (("counters", "step"), 2**63, "step must be a whole number"),
        (("counters", "seed"), "1", "seed must be a whole number"),
        (("counters", "loss_scale"), math.nan, "loss_scale must be a finite number"),
        (("schedules",), [1], "schedules must be an object"),
        (("schedules",), {"a": [1]}, "each order in schedules must be a list"),
        (("schedules",), {"a": [["1"]]}, "each task in schedules"),
        (("optimizers",), None, "optimizers must be an object"),
        (("block_bytes",), 0, "block_bytes must be"),
        (("extra",), DROP, "it lacks 'extra'"),
        (("tensors", 0, "shape"), [-2, -3], "each size of"),
        (("tensors", 0, "aliases"), ["n"], "'n' is listed twice"),
        (("tensors", 0, "pieces", 0, "offset"), 2**40, "lies outside the files"),
        (("tensors", 0), DROP, "it accounts for"),
    ],
)
def test_a_bad_field_is_named_and_like_stays(saved, tmp_path, place, value, reason):
    path, body = saved
    renew(path, edited(body, place, value))
    like = state(2)
    message = failure(fz.load, tmp_path, like, donate=True, missing_ok=True)
    assert f"{path} is damaged" in message and reason in message
    assert_holds(like, 2)


@pytest.mark.parametrize(("key", "value"), [("dtype", "I32"), ("shape", [3, 2]), ("path", "other")])
def test_bytes_are_never_read_as_something_else(saved, tmp_path, key, value):
    path, body = saved
    renew(path, edited(body, ("tensors", 0, key), value))
    assert "disagree about" in failure(fz.aggregate(tmp_path).weights)


@pytest.mark.parametrize("start", ["[", '{"extra":', '{"origin":'])
def test_deep_nesting_is_damage(saved, tmp_path, start):
    renew(saved[0], start + "[" * 100_000 + "]" * 100_000 + "}")
    assert "is damaged" in failure(fz.load, tmp_path, state(2), missing_ok=True)


def test_any_edit_is_refused_while_like_is_whole_or_leaves_a_state_that_trains(saved, tmp_path, capsys):
    path, body = saved
    rng, choices, like = random.Random(0), list(places(body)), state(2)
    step, refused = fz.make_step(TX, lambda params, _: (params["w"] * params["v"]).sum()), 0
    for _ in range(400):
        renew(path, edited(body, rng.choice(choices), rng.choice(WILD)))
        try:
            new = fz.load(tmp_path, like, donate=True)
        except fz.FzeroError:
            assert_holds(like, 2)
            refused += 1
        else:
            assert_holds(new, 1)
            assert step(new, None)[0].calls > 0
            like = state(2)
        assert main(["inspect", str(tmp_path), "--verify"]) in (0, 1)
    assert 300 < refused < 400
