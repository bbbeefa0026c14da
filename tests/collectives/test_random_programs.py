"""Random programs on real ranks, against one process that plays all of them.

Between collectives that all ranks share, each rank draws its own layers. Ranks have unequal rows, counts
that may be 0, and unequal numbers of microbatches, or none. They also update buffers.
"""

import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero import collectives
from tests.support import noise

K = 2


def wrapped(function, how, x):
    if how == "constant":
        with torch.no_grad():
            shift = function(x)
        return x + shift
    return function(x) if how == "plain" else checkpoint(function, x, use_reentrant=how == "reentrant")


def own_layers(weights, x, key):
    draw = random.Random(key)
    for name in draw.choices(sorted(weights), k=draw.randrange(5)):
        how = draw.choice(["plain", "plain", "recompute", "reentrant", "constant"])
        x = wrapped(lambda x, name=name: (x @ weights[name]).tanh(), how, x)
    return x


def mixed(weights, kind, x, total):
    """What a rank makes of the result of a collective."""
    return x + ((x @ total.T).softmax(1) @ total if kind == "all_gather" else total).tanh() @ weights["w0"]


def sent(kind, x):
    return x if kind == "all_gather" else x.sum(0)


class Program:
    def __init__(self, seed):
        self.seed, self.world, draw = seed, fz.world_size(), random.Random(seed)
        self.axes = [None, "a", "b"] if self.world == 4 else [None]
        self.spec = fz.zero(draw.choice([0, 1, 2, 3, 3, 3]), axis=draw.choice(self.axes))
        self.options = {
            "mesh": {"a": 2, "b": 2} if self.world == 4 else None,
            "bucket_size": draw.choice([1, 32, 48]),
            "prefetch_bytes": draw.choice([None, 0, 10**6]),
            "resident_bytes": draw.choice([None, 0]),
            "overlap": draw.random() < 0.7,
        }

    def meetings(self, step, index):
        draw = random.Random(f"{self.seed} {step // 2} {index}")
        kinds, hows = ["psum", "pmean", "all_gather"], ["plain", "recompute", "reentrant"]
        return [tuple(map(draw.choice, (kinds, self.axes, hows))) for _ in range(draw.randrange(4))]

    def batch(self, step, rank):
        """Each microbatch: its key, its place in the step, its rows and its count."""
        draw = random.Random(f"{self.seed} {step} {rank} batch")
        return [
            {
                "key": f"{self.seed} {step} {rank} {index}",
                "at": (step, index),
                "x": noise(step * K + index, rank, draw.randint(1, 3), 4),
                "count": draw.choice([0, 1, 7]) if rank else 2,
            }
            for index in range(draw.randint(rank == 0, K))
        ]

    def peers(self, rank, axis):
        shared = {None: lambda r: 0, "a": lambda r: r % 2, "b": lambda r: r // 2}[axis]
        return [other for other in range(self.world) if shared(other) == shared(rank)]

    def loss_fn(self, params, micro):
        weights, x = params["weights"], micro["x"].clone().requires_grad_()

        def meet(kind, axis, x):
            return mixed(weights, kind, x, getattr(collectives, kind)(sent(kind, x), axis))

        for number, (kind, axis, how) in enumerate(self.meetings(*micro["at"])):
            x = wrapped(partial(meet, kind, axis), how, own_layers(weights, x, f"{micro['key']} {number}"))
        x = own_layers(weights, x @ weights["w1"], micro["key"])
        params["rows"] += len(x) * (micro["count"] > 0)
        params["most"].clamp_(min=micro["count"] * len(x))
        return fz.Loss(x.square().sum(), micro["count"])

    def reference(self, weights, step):
        """The step's loss, and its microbatches that count."""
        total, counted = 0, []
        for index in range(K):
            micros = {r: m for r in range(self.world) for m in self.batch(step, r)[index : index + 1]}
            xs = {rank: micro["x"].clone().requires_grad_() for rank, micro in micros.items()}
            for number, (kind, axis, _) in enumerate(self.meetings(step, index)):
                xs = {r: own_layers(weights, x, f"{micros[r]['key']} {number}") for r, x in xs.items()}
                parts = {r: [sent(kind, xs[peer]) for peer in self.peers(r, axis) if peer in xs] for r in xs}
                join = {"psum": sum, "pmean": lambda each: sum(each) / len(each), "all_gather": torch.cat}[
                    kind
                ]
                xs = {rank: mixed(weights, kind, x, join(parts[rank])) for rank, x in xs.items()}
            for rank, micro in micros.items():
                if micro["count"]:
                    total = total + own_layers(weights, xs[rank] @ weights["w1"], micro["key"]).square().sum()
                    counted.append(micro)
        return total / sum(micro["count"] for micro in counted), counted


def check_program(seed):
    program, weights = Program(seed), {f"w{i}": noise(seed, i, 4, 4) / 2 for i in range(7)}
    buffers = {"rows": fz.Buffer(torch.tensor(0), merge="sum"), "most": fz.Buffer(torch.tensor(0))}
    layout = fz.shard_optimizer(program.spec, **program.options)
    tx = fz.chain(fz.accumulate(K), fz.sgd(0.05, momentum=0.9), layout)
    state, step = fz.init(tx, {"weights": weights} | buffers, device="cpu"), fz.make_step(tx, program.loss_fn)
    optimizer, counted = (
        torch.optim.SGD([w.requires_grad_() for w in weights.values()], 0.05, momentum=0.9),
        [],
    )
    for number in range(6):
        state, metrics = step(state, fz.Microbatches(program.batch(number, fz.rank())))
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        loss, micros = program.reference(weights, number)
        loss.backward()
        optimizer.step()
        counted += micros
        torch.testing.assert_close(metrics.loss, loss.detach(), rtol=1e-9, atol=1e-9)
    whole = fz.full_params(state)
    torch.testing.assert_close(
        whole["weights"], {n: w.detach() for n, w in weights.items()}, rtol=1e-9, atol=1e-9
    )
    assert whole["rows"] == sum(len(micro["x"]) for micro in counted)
    assert whole["most"] == max(micro["count"] * len(micro["x"]) for micro in counted)


@pytest.mark.parametrize(("world", "seed"), [(world, seed) for world in (2, 3, 4) for seed in range(5)])
def test_random_programs_match_one_process(ranks, world, seed):
    ranks(world, check_program, 10 * world + seed)


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4])
def test_many_more_random_programs_match_one_process(ranks, world):
    for seed in range(40):
        ranks(world, check_program, 1000 * world + seed)
