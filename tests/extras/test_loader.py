import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fzero as fz
from fzero.extras import Loader
from tests.extras.models import loss_fn, make_params, make_rows, sgd_step, sharded


def loaders(world, size, batch_size, **options):
    return [Loader(range(size), batch_size, rank=r, world_size=world, **options) for r in range(world)]


def global_batches(team):
    for shares in zip(*team, strict=True):
        yield [int(sample) for share in shares for micro in share for sample in micro]


@settings(max_examples=50)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_an_epoch_holds_each_sample_once_in_the_same_batches_at_any_world_size(size, batch, world, k, drop):
    drop = drop and size >= batch
    team = loaders(world, size, batch, accumulation_steps=k, drop_last=drop)
    batches = list(global_batches(team))
    assert batches == list(global_batches(loaders(1, size, batch, drop_last=drop)))
    assert [len(each) for each in batches] == [batch] * (size // batch) + [size % batch] * (
        size % batch and not drop
    )
    samples = list(itertools.chain(*batches))
    assert len(set(samples)) == len(samples) and len(batches) == len(team[0])
    for share in itertools.chain(*team):
        assert len(share) <= k and all(0 < len(micro) < batch / (world * k) + 1 for micro in share)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("taken", range(7))
def test_resuming_at_another_world_size_continues_the_same_batches(taken, drop_last):
    def endless(team):
        return itertools.chain.from_iterable(global_batches(team) for _ in itertools.count())

    first, second, unbroken = (loaders(world, 14, 6, drop_last=drop_last) for world in (2, 3, 1))
    seen = list(itertools.islice(endless(first), taken))
    assert first[0].position == first[1].position
    for loader in second:
        loader.seek(json.loads(json.dumps(first[0].position)))
    seen += itertools.islice(endless(second), 8 - taken)
    assert seen == list(itertools.islice(endless(unbroken), 8))


def test_another_batch_size_finishes_the_epoch_without_loss():
    first, second = loaders(1, 11, 4), loaders(1, 11, 3)
    seen = next(global_batches(first))
    second[0].seek(first[0].position)
    assert sorted(itertools.chain(seen, *global_batches(second))) == list(range(11))
    assert second[0].epoch == 1


def test_the_order_follows_seed_and_epoch_and_spares_the_global_generator():
    before, team = torch.get_rng_state(), loaders(1, 20, 20)
    orders = [next(global_batches(each)) for each in (team, team, loaders(1, 20, 20, seed=1))]
    assert len({*map(tuple, orders), tuple(range(20))}) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_read_ahead_do_not_move_the_position(persistent):
    team, plain = loaders(1, 20, 3, num_workers=1, persistent_workers=persistent), loaders(1, 20, 3)
    seen = [next(global_batches(team))]
    assert team[0].position["sample"] == 3
    seen += [*global_batches(team), *global_batches(team)]
    assert seen == [*global_batches(plain), *global_batches(plain)]


def train(stage):
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.02), sharded(stage))
    state, step = fz.init(tx, make_params(), device="cpu"), fz.make_step(tx, loss_fn)
    for batch in Loader(make_rows(22), 10, accumulation_steps=2, shuffle=False):
        state, _ = step(state, batch)
    return len(batch), fz.full_params(state)


@pytest.mark.parametrize("stage", [1, 3])
def test_training_through_a_last_batch_that_leaves_a_rank_empty_matches_one_process(ranks, stage):
    expected = make_params()
    for rows in make_rows(22).split(10):
        expected = sgd_step(expected, 0.02, lambda params, rows=rows: loss_fn(params, rows).total / len(rows))
    torch.testing.assert_close(
        ranks(3, train, stage), [(1, expected), (1, expected), (0, expected)], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize(
    "why, call",
    [
        ("length", lambda: Loader(iter([1]), 1)),
        ("add samples", lambda: Loader([], 1)),
        ("drop_last off", lambda: Loader([1], 2, drop_last=True)),
        ("sampler", lambda: Loader([1], 1, sampler=[0])),
        ("rank", lambda: Loader([1], 1, rank=2, world_size=2)),
        ("position", lambda: Loader([1], 1).seek(None)),
        ("size=2", lambda: Loader([1], 1).seek(Loader([1, 2], 1).position)),
        ("seed=3", lambda: Loader([1], 1).seek(Loader([1], 1, seed=3).position)),
    ],
)
def test_bad_input_is_explained(why, call):
    with pytest.raises(fz.FzeroError, match=why):
        call()


def test_a_loop_that_was_overtaken_raises():
    loader = Loader(range(9), 2)
    older = iter(loader)
    next(older), next(iter(loader))
    with pytest.raises(fz.FzeroError, match="newer loop"):
        next(older)
