"""torch.compile around a step changes no result, and says what to compile instead."""

import warnings

import torch

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, sgd


def check_compiled():
    def no_graph(graph, inputs):
        raise AssertionError(f"something was compiled: {graph}")

    model, tx, batches = ref.mlp(), chain(3, **TIGHT), [ref.rows(n, 2 * n + 2) for n in range(12)]
    params, apply = fz.from_module(model)

    def loss_fn(p, batch):
        return ref.mse(lambda x: apply(p, x), batch)

    step = torch.compile(fz.make_step(tx, loss_fn), backend=no_graph)
    half = torch.compile(fz.value_and_grad(tx, loss_fn), backend=no_graph)
    state = fz.init(tx, params, device="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in batches[:10]:
            state, _ = step(state, batch=ref.mine(batch))
        for batch in batches[10:]:
            state, _ = fz.apply_gradients(tx, state, half(state, ref.mine(batch))[1])
    assert ["block.compile()" in str(each.message) for each in caught] == [True, True], caught
    ref.assert_same_weights(state, ref.train_reference(model, sgd, ref.mse, batches)[0], 1e-5)


def test_a_compiled_step_is_right_and_warns_once(ranks):
    ranks(2, check_compiled)
