"""What a reproducible run computes, how its data is dealt, and what it refuses."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, noise


def against_torch():
    adamw = lambda model: torch.optim.AdamW(model.parameters(), 0.01)  # noqa: E731
    model, batches = ref.LM(tied=True, width=40).double(), [ref.tokens(step) for step in range(3)]
    trained, expected = ref.train_reference(model, adamw, ref.next_token_loss, batches, max_norm=0.5)
    for stage in range(4):
        tx = chain(stage, fz.reproducible(), fz.accumulate(2), fz.clip(0.5), fz.adamw(0.01), **TIGHT)
        state, history = ref.train(tx, model, ref.next_token_loss, map(ref.mine, batches))
        ref.assert_same_history(history, expected, 1e-9)
        ref.assert_same_weights(state, trained, 1e-9)


def test_it_follows_plain_torch(ranks):
    ranks(3, against_torch)


def test_each_microbatch_starts_from_the_buffers_of_the_state():
    params, apply = fz.from_module(nn.BatchNorm1d(1, momentum=0.5))
    tx, rows = fz.chain(fz.reproducible(), fz.accumulate(2), fz.sgd(0.1)), torch.tensor([1.0, 3, 5, 11])
    state, _ = fz.make_step(tx, lambda p, x: apply(p, x).sum())(fz.init(tx, params), rows[:, None])
    assert state.params["running_mean"] == (0.5 * 2 + 0.5 * 8) / 2
    assert state.params["num_batches_tracked"] == 1
    assert not torch.are_deterministic_algorithms_enabled()


class Stateful(nn.Module):
    """It uses a materialised weight twice, and changes buffers in any mode."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.wide = nn.GRU(9, 11), nn.Linear(11, 30_000)  # wider than a window
        self.register_buffer("peak", torch.ones(()))
        self.register_buffer("uses", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.peak.add_(x.abs().max())
        self.uses.data = self.uses + 1
        return self.wide(self.rnn(x)[0]).float().square().mean() * self.peak * self.uses


def with_state_in_modules(stage):
    threads, (params, apply) = torch.get_num_threads(), fz.from_module(Stateful())
    torch.set_num_threads(3)
    try:
        rules = fz.mixed_precision(torch.bfloat16, autocast=True), fz.optim.lars(0.1)
        tx = chain(stage, fz.reproducible(), fz.accumulate(3), *rules, replicate_below=0)
        state, other = (fz.init(tx, params, device="cpu") for _ in range(2))
        batch = fz.Microbatches([noise(0, n, 4, 9).float() for n in range(3)][fz.rank() :: fz.world_size()])
        state, _ = fz.make_step(tx, lambda p, x, q: apply(p, x) * apply(q, x))(state, batch, other)
        return fz.digest(state), fz.mean_loss(apply, state, [batch])[0].item()
    finally:
        torch.set_num_threads(threads)


def test_buffers_of_read_only_states_threads_and_autocast_change_no_bit(ranks):
    assert ranks(2, with_state_in_modules, 3) == ranks(1, with_state_in_modules, 0) * 2


class Augmented:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def dealt(world, **options):
    loaders = [
        fz.extras.Loader(Augmented(), 10, micro_batch_size=2, rank=rank, world_size=world, **options)
        for rank in range(world)
    ]
    steps = [[list(batch) for batch in batches] for batches in zip(*loaders, strict=True)]
    return [
        [by_rank[n % world][n // world].tolist() for n in range(sum(map(len, by_rank)))] for by_rank in steps
    ]


def test_the_loader_deals_the_same_microbatches_at_every_world_size():
    expected = dealt(1)
    assert [[len(part) for part in step] for step in expected] == [[2] * 5, [2] * 5, [2, 1]]
    rows = [row for step in expected for part in step for row in part]
    assert sorted(row[0] for row in rows) == list(range(23))
    assert len({value for row in rows for value in row[1:]}) == 3 * 23
    assert dealt(3) == dealt(7) == dealt(2, num_workers=1) == expected
    assert dealt(1, seed=1) != expected


def test_a_dataset_with_its_own_generator_is_warned_of():
    data = Augmented()
    data.generator = torch.Generator()
    with pytest.warns(UserWarning, match="Augmented has a random generator of its own"):
        list(fz.extras.Loader(data, 10, micro_batch_size=2))


def with_loader():
    tx, (params, apply) = chain(2, fz.reproducible(), fz.adamw(0.01)), fz.from_module(ref.LM(dropout=0.3))
    step = fz.make_step(tx, lambda p, batch: ref.next_token_loss(lambda x: apply(p, x), batch))
    state = fz.init(tx, params, device="cpu")
    for batch in fz.extras.Loader(ref.tokens(0, count=23), 10, micro_batch_size=2):
        state, metrics = step(state, batch)
    return fz.digest(state), metrics.loss.item()


def test_one_chain_and_loader_serve_every_world_size(ranks):
    assert ranks(3, with_loader) == ranks(1, with_loader) * 3


def test_a_trainer_is_refused():
    from transformers import Trainer

    from fzero import hf

    with pytest.raises(fz.FzeroError, match="cannot keep the promise"):
        hf.sharded(Trainer, fz.chain(fz.reproducible(), fz.shard_optimizer()))


def refusals():
    tx, ones = chain(2, fz.reproducible(), fz.sgd(0.1)), {"w": torch.ones(2)}
    state = fz.init(tx, ones, device="cpu")

    def foreign(params, x):
        dist.all_reduce(x)
        return params["w"] @ x

    for loss_fn, message in [
        (lambda params, x: fz.collectives.psum(params["w"] @ x), "a loss that uses fz.collectives"),
        (foreign, "a loss that calls torch.distributed"),
        (
            lambda params, x: x.put(torch.tensor([0]), x[:1]) @ params["w"],
            "put_ does not have a deterministic",
        ),
    ]:
        with pytest.raises(Exception, match=message):
            fz.make_step(tx, loss_fn)(state, torch.ones(2))
    with pytest.raises(fz.FzeroError, match="give the Loader a micro_batch_size"):
        fz.make_step(tx, lambda params, x: params["w"].sum())(
            state, next(iter(fz.extras.Loader(range(8), 4)))
        )
    with pytest.raises(fz.FzeroError, match="give the Loader a micro_batch_size"):
        fz.mean_loss(lambda params, x: params["w"].sum(), state, fz.extras.Loader(range(8), 4))
    model = ref.LM(reentrant=True)
    model.blocks[1] = model.blocks[0]
    with pytest.raises(fz.FzeroError, match="use_reentrant=False"):
        ref.train(tx, model, ref.next_token_loss, [ref.tokens(0)])
    with pytest.raises(fz.FzeroError, match="cannot keep the buffer 'own' apart"):
        fz.init(tx, ones | {"own": fz.Buffer(torch.ones(1), merge="none")})
    layout = fz.shard_optimizer(fz.zero(1, split={"w": fz.Split("tensor", 0)}), mesh={"tensor": 2})
    with pytest.raises(fz.FzeroError, match="cannot serve the split of 'w'"):
        fz.init(fz.chain(fz.reproducible(), fz.sgd(0.1), layout), ones)
    with pytest.raises(fz.FzeroError, match="must all have"):
        fz.make_step((tx, fz.sgd(0.1)), foreign)
    return fz.make_step(tx, lambda params, x: params["w"] @ x)(state, torch.ones(2))[1].loss.item()


def test_what_cannot_keep_the_promise_is_refused(ranks):
    assert ranks(2, refusals) == [2.0, 2.0]
