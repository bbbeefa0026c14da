"""An exception at any line of fzero on one rank ends the call on all, with the state whole or refused."""

import os
import random
import sys
import time
import traceback
import weakref
from functools import partial

import optree
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fzero as fz
from tests import reference as ref

SOURCE = os.path.dirname(fz.__file__)
CALLS = ["step", "evaluate", "full_params", "save", "load"]
SAMPLE = 12  # lines of each call, in the quick test


class Injected(Exception):
    pass


def is_finalizer(code):
    return code.co_name == "__del__" or code is weakref.finalize.__call__.__code__


class Tracer:
    """Lists the lines of fzero that this thread passes, or raises when it first gets to `target`."""

    def __init__(self, target=None):
        self.target, self.lines, self.fired, self.in_finalizer = target, {}, False, False

    def __call__(self, frame, event, arg):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        line = (os.path.relpath(frame.f_code.co_filename, SOURCE), frame.f_lineno)
        if event == "line" and line == self.target:
            self.fired = True
            self.in_finalizer = any(is_finalizer(caller.f_code) for caller, _ in traceback.walk_stack(frame))
            raise Injected("planted")
        if event == "line":
            self.lines[line] = None
        return self

    def run(self, call):
        sys.settrace(self)
        try:
            return call()
        finally:
            sys.settrace(None)


class Job:
    """Sharded and replicated units, buffers, a collective in the loss, and fused and unfused rules."""

    def __init__(self, folder):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 6), nn.BatchNorm1d(6), nn.Linear(6, 5))
        self.params, self.apply = fz.from_module(model)
        rules = fz.partition({"2.*": fz.chain(fz.adam(0.1), fz.ema(0.9)), "*": fz.lamb(0.1)})
        layout = fz.shard_optimizer(
            fz.zero(3, overrides={"1.*": fz.zero(1)}), bucket_size=50, replicate_below=0
        )
        self.tx, self.folder = fz.chain(fz.accumulate(2), fz.clip(1.0), rules, layout), folder
        self.step = fz.make_step(
            self.tx, lambda p, b: ref.mse(lambda x: fz.collectives.pmean(self.apply(p, x)), b)
        )
        self.first = self.call("step", fz.init(self.tx, self.params, device="cpu"))
        self.second = self.call("step", self.first.replace())
        self.call("evaluate", self.first)
        fz.save(folder / "old", self.second)

    def call(self, name, state):
        batch = ref.mine(ref.rows(state.calls))
        # Some names of fzero are looked up lazily, which belongs to the caller's line and not to the call.
        call = {
            "step": partial(self.step, state, batch),
            "evaluate": partial(fz.evaluate, self.apply, state, batch["x"]),
            "full_params": partial(fz.full_params, state),
            "save": partial(fz.save, self.folder / "new", state, keep=1),
            "load": partial(fz.load, self.folder / "old", state, donate=True),
        }[name]
        result = self.tracer.run(call) if self.tracer else call()
        return result[0] if name == "step" else result

    tracer = None


def assert_same(state, expected):
    assert all(map(torch.equal, optree.tree_leaves(state), optree.tree_leaves(expected)))


def agree(value):
    values = [None] * fz.world_size()
    dist.all_gather_object(values, value)
    return values


def attempt(job, name, victim, line):
    """How the call ended: with the error on all ranks, or after its last vote on the victim alone.

    No exception leaves a finalizer. After one in there, the call must end well on all ranks.
    """
    state, started, error = job.first.replace(), time.monotonic(), None
    job.tracer = tracer = Tracer(line if fz.rank() == victim else None)
    try:
        result = job.call(name, state)
    except Exception as raised:
        error = raised
    job.tracer = None
    assert time.monotonic() - started < 10, line
    assert error is None or "planted" in str(error), (line, error)
    try:
        assert_same(state, job.first)
    except fz.FzeroError as refusal:
        assert name in ("step", "load") and ("consumed" in str(refusal) or "cannot be used" in str(refusal))
    raised = agree(error is not None)
    # The job goes on, and gets the numbers that it would have got.
    assert_same(job.call("step", job.first.replace()), job.second)
    if name == "save":
        assert_same(fz.load(job.folder / "new", job.second), job.first)
    if not any(agree(tracer.fired)):
        return "not reached"
    if any(agree(tracer.in_finalizer)):
        assert not any(raised), line
        if name != "save":  # whose files were compared above
            assert_same(result, job.call(name, job.first.replace()))
        return "in a finalizer"
    assert raised[victim], line
    return "all ranks" if all(raised) else "after the last vote"


def inject(folder, name, victim, sample):
    job = Job(folder)
    job.call("save", job.first)
    job.tracer = tracer = Tracer()
    job.call(name, job.first.replace())
    lines = agree(list(tracer.lines))[victim]
    # Up to the `try` that guards a call, an exception is the same as one in the caller's line before it.
    guard = [file for file, _ in lines].index("comm/calls.py")
    lines = [line for line in lines[guard + 2 :] if line[0] != "api/uncompiled.py"]
    # The first line is a case of its own, as nothing has marked the call as running yet.
    chosen = [lines[0], *random.Random(name).sample(lines[1:], sample)] if sample else lines
    return {line: attempt(job, name, victim, line) for line in chosen}


def check(outcomes):
    late = {file for (file, _), outcome in outcomes.items() if outcome == "after the last vote"}
    assert late <= {"comm/calls.py", "comm/channel.py", "comm/job.py"}, outcomes
    assert list(outcomes.values()).count("all ranks") > 0.7 * len(outcomes), outcomes


@pytest.mark.parametrize("name", ["step", "save", "load"])
def test_an_exception_at_a_sample_of_lines_ends_the_call_on_all_ranks(ranks, transport, tmp_path, name):
    check(ranks(2, inject, tmp_path, name, CALLS.index(name) % 2, SAMPLE)[0])


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "victim"), [*((name, 1) for name in CALLS), ("save", 0), ("load", 0)])
def test_an_exception_at_every_line_ends_the_call_on_all_ranks(ranks, transport, tmp_path, name, victim):
    outcomes = ranks(2, inject, tmp_path, name, victim, None, timeout=1400)[0]
    kinds = list(outcomes.values())
    print(name, "on rank", victim, {kind: kinds.count(kind) for kind in set(kinds)})
    check(outcomes)
