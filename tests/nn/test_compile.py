"""Compiled code trains on sharded weights, and is compiled once."""

import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, check_function, check_module, noise


class Counter:
    """A backend that counts the graphs that it compiles, and their runs."""

    def __init__(self, backend):
        torch._dynamo.reset()
        self.inner, self.graphs, self.runs = torch._dynamo.lookup_backend(backend), 0, 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = self.inner(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def compiled(spelling, reentrant, **options):
    model = ref.LM(reentrant=reentrant).double()
    if spelling == "model":
        return torch.compile(model, **options)

    class Decorated(ref.Block):
        @torch.compile(**options)
        def forward(self, x):
            return ref.Block.forward(self, x)

    for index, block in enumerate(model.blocks):
        if spelling == "wrapper":
            model.blocks[index] = torch.compile(block, **options)
        elif spelling == "method":
            block.compile(**options)
        elif spelling == "forward":
            block.forward = torch.compile(block.forward, **options)
        else:
            block.__class__ = Decorated
    return model


def check_spelling(spelling, stage, reentrant=None, backend="aot_eager"):
    def loss_of(forward, step, rank):
        return ref.next_token_loss(forward, ref.tokens(3 * step + rank))

    counter, twin = Counter(backend), ref.LM().double()
    model = compiled(spelling, reentrant, backend=counter, fullgraph=True)
    check_module(model, loss_of, chain(stage, **TIGHT), twin=twin, steps=4)
    assert counter.graphs == 1
    assert counter.runs == 4 * (1 if spelling == "model" else 2 if reentrant is None else 4)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("spelling", ["wrapper", "method", "forward", "decorator", "model"])
def test_compiled_blocks_match_and_compile_once(ranks, spelling, stage):
    ranks(2, check_spelling, spelling, stage, backend="aot_eager" if spelling == "wrapper" else "eager")


def test_compiled_blocks_may_be_recomputed(ranks):
    ranks(2, check_spelling, "method", 3, reentrant=False)


@pytest.mark.slow
def test_inductor_takes_sharded_blocks(ranks):
    ranks(2, check_spelling, "wrapper", 3, backend="inductor", timeout=280)


def layer(p, x):
    return (x @ p["w"] + p["b"]).tanh().sum()


def check_plain_function(stage, materialize):
    counter = Counter("aot_eager")
    fast = torch.compile(layer, backend=counter)

    def loss_of(p, step, rank):
        x = noise(step, rank, 3, 4)
        if type(p["w"]) is nn.Parameter:  # the reference
            return layer(p, x)
        return fast(fz.materialize(p) if materialize else p, x)

    check_function({"w": noise(0, 0, 4, 4), "b": noise(0, 1, 4)}, loss_of, chain(stage, **TIGHT), steps=4)
    return counter.graphs, counter.runs


@pytest.mark.parametrize(("stage", "materialize"), [(2, False), (3, True)])
def test_a_compiled_function_compiles_once(ranks, stage, materialize):
    assert ranks(2, check_plain_function, stage, materialize) == [(1, 4)] * 2


def test_a_compiled_function_without_materialize_still_gets_the_right_numbers(ranks):
    ranks(2, check_plain_function, 3, False)


def check_compiled_loss(stage):
    counter, model = Counter("eager"), ref.mlp(dtype=torch.float64)
    params, apply = fz.from_module(model)
    tx = chain(stage, fz.sgd(0.1), **TIGHT)
    step = fz.make_step(tx, torch.compile(lambda p, b: ref.mse(lambda x: apply(p, x), b), backend=counter))
    state, graphs = fz.init(tx, params, device="cpu"), []
    batches = [ref.rows(number, dtype=torch.float64) for number in range(4)]
    for batch in batches:
        state, _ = step(state, ref.mine(batch))
        graphs.append(counter.graphs)
    trained, _ = ref.train_reference(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), ref.mse, batches)
    ref.assert_same_weights(state, trained, 1e-9)
    assert len(set(graphs)) == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_a_compiled_loss_may_call_apply(ranks, stage):
    ranks(2, check_compiled_loss, stage)
