"""Gathered weights are freed, little is sent, and nothing keeps a state alive."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.comm.collectives import traffic
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.support import chain, noise, peak_allocated, without_collector

LAYERS, WIDTH = 48, 64
LAYER = 4 * WIDTH * WIDTH


class Deep(nn.Module):
    def __init__(self, reentrant=None, kind=nn.Linear):
        super().__init__()
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            options = {"use_reentrant": self.reentrant, "preserve_rng_state": False}
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, **options)
            x = (x[0] if isinstance(x, tuple) else x).tanh()
        return x


def measure(
    reentrant=None, precision=None, frozen=False, kind=nn.Linear, materialize=(), reuse=True, **sharding
):
    """Of a steady step, in layers: the peak gathered, the peak allocated, and what was sent."""
    model = Deep(reentrant, kind)
    model.layers[1:].requires_grad_(not frozen)
    params, apply = fz.from_module(model, materialize=materialize)
    rules = [] if precision is None else [fz.mixed_precision(torch.bfloat16, **precision)]
    tx = chain(3, *rules, fz.sgd(0.1), units="layers.*", **sharding)
    step = fz.make_step(tx, lambda p, x: apply(p, x.requires_grad_()).float().square().mean())
    state, x = fz.init(tx, params, device="cpu"), noise(0, fz.rank(), 1, WIDTH, dtype=torch.float32)
    state, _ = step(state, x)
    store, sent = store_of(state), traffic.sent_bytes
    store.gather_pool.clear(), store.grad_pool.clear()  # so that their buffers count too
    store.gather_pool.keeps = reuse
    allocated, _ = peak_allocated(lambda: step(state, x))
    assert store.gather_pool.lent_bytes == 0
    layer = sum(weight.nbytes for weight in model.layers[0].parameters())
    return store.gather_pool.peak_bytes / layer, allocated / layer, 2 * (traffic.sent_bytes - sent) / layer


CASES = {
    "plain": {},
    "fresh buffers, as on a GPU": {"reuse": False},
    "recomputed": {"reentrant": False},
    "reentrant": {"reentrant": True},
    "bf16": {"precision": {}},
    "autocast": {"precision": {"autocast": True}},
    "autocast, recomputed": {"precision": {"autocast": True}, "reentrant": False},
    "autocast, frozen": {"precision": {"autocast": True}, "frozen": True},
    "materialized": {"materialize": "layers.*"},
    "materialized, recomputed": {"materialize": "layers.*", "reentrant": False},
    "materialized, autocast": {
        "materialize": "layers.*",
        "precision": {"autocast": True},
        "reentrant": False,
    },
    "recurrent": {"kind": nn.GRU},
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_holds_a_few_layers_and_sends_the_model_three_times(ranks, name):
    for gathered, allocated, sent in ranks(2, measure, **CASES[name]):
        assert gathered <= 6  # three that stay, two ahead, and one that is starting
        assert allocated < LAYERS / 3
        assert sent <= 3 * LAYERS


def test_the_measure_notices_weights_that_are_kept(ranks):
    for gathered, allocated, sent in ranks(2, measure, resident_bytes=LAYERS * LAYER):
        assert gathered >= LAYERS and allocated > LAYERS
        assert sent == pytest.approx(2 * LAYERS, rel=0.01)


@pytest.mark.parametrize("ahead", [0, 1, 7])
def test_prefetch_fills_its_budget_and_no_more(ranks, ahead):
    for gathered, _, _ in ranks(2, measure, prefetch_bytes=ahead * LAYER, resident_bytes=0):
        assert gathered == 2 + ahead


def collectives_before_the_first_layers_backward(overlap):
    params, apply = fz.from_module(Deep())
    counts, tx = [], chain(3, overlap=overlap, units="layers.*", resident_bytes=LAYERS * LAYER)

    def loss_fn(p, x):
        x.requires_grad_().register_hook(lambda _: counts.append(traffic.collectives))
        loss = apply(p, x).sum()
        counts.append(traffic.collectives)
        return loss

    fz.make_step(tx, loss_fn)(fz.init(tx, params, device="cpu"), torch.ones(1, WIDTH))
    return counts[1] - counts[0]


def test_reductions_start_while_backward_runs(ranks):
    assert min(ranks(2, collectives_before_the_first_layers_backward, True)) >= LAYERS - 1


def whole_leaves(**sharding):
    params, _ = fz.from_module(ref.LM(width=256))
    state = fz.init(chain(3, **sharding), params, device="cpu")
    return fz.evaluate(lambda p: [name for name in p if "sharded" not in repr(p[name])], state)


def test_small_leaves_stay_replicated(ranks):
    names = ranks(2, whole_leaves)[0]
    assert "blocks.0.norm.weight" in names and "blocks.0.up.weight" not in names
    assert ranks(2, whole_leaves, replicate_below=0) == [[], []]


class Cyclic(nn.Linear):
    def __init__(self):
        super().__init__(7, 5)
        self.method = self.forward


def check_freed(stage, build, ending):
    tx, model = chain(stage, fz.adam(0.1), fz.ema(0.9)), build()
    params, apply = fz.from_module(model)

    def loss_fn(p, batch):
        loss = ref.mse(lambda x: apply(p, x), batch)
        return 1 / 0 if ending == "error" and fz.rank() == 1 else loss

    step = fz.make_step(tx, loss_fn)
    with without_collector():
        state = fz.init(tx, params, device="cpu")
        memory = [weakref.ref(slab.tensor.untyped_storage()) for slab in store_of(state).slabs.values()]
        memory += [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
        del model, params
        fz.evaluate(apply, state, torch.ones(7))
        try:
            state = step(state, ref.rows(0))[0]
        except ZeroDivisionError:
            assert ending == "error"
        del state
        ours = [each() for each in memory[:-4]]
        assert not any(each is not None for each in ours), "the state outlived its last reference"
    gc.collect()
    assert all(each() is None for each in memory), "apply holds the module's weights"


def cyclic():
    return nn.Sequential(Cyclic(), nn.Linear(5, 5))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(("build", "ending"), [(ref.mlp, "fine"), (cyclic, "fine"), (ref.mlp, "error")])
def test_a_dropped_state_is_freed_without_the_garbage_collector(ranks, stage, build, ending):
    ranks(2, check_freed, stage, build, ending)


def check_gather_once():
    model, tx = ref.LM(layers=6).double(), chain(3, fz.sgd(0.1), bucket_size=1, replicate_below=0)
    params, apply = fz.from_module(model)
    state = fz.init(tx, params, device="cpu")

    def decode(forward):
        tokens, before = torch.tensor([[fz.rank()]]), (traffic.collectives, traffic.votes)
        for _ in range(20 - fz.rank()):
            tokens = torch.cat([tokens, forward(tokens)[:, -1:].argmax(-1)], 1)
        assert (traffic.collectives, traffic.votes) == before
        return tokens

    tokens = fz.evaluate(lambda p: decode(apply.bind(p)), state, gather_once=True)
    assert torch.equal(tokens, decode(model))
    pool = store_of(state).gather_pool
    assert pool.lent_bytes == 0 and not pool._free
    step = fz.make_step(tx, lambda p, batch: ref.next_token_loss(lambda x: apply(p, x), batch))
    state, _ = step(state, ref.mine(ref.tokens(0)))
    sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
    ref.assert_same_weights(state, ref.train_reference(model, sgd, ref.next_token_loss, [ref.tokens(0)])[0])


def test_a_decode_that_gathers_once_needs_no_collectives_and_frees_its_memory(ranks):
    ranks(2, check_gather_once)
