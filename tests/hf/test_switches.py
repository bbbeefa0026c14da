"""peft's `disable_adapter`, `set_adapter` and `merge_adapter`, inside a loss."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch.nn.functional import logsigmoid

import fzero as fz
from tests import reference as ref
from tests.hf.models import build, start, text_loss
from tests.hf.test_peft import LINEAR, METHODS
from tests.support import TIGHT, chain


def with_two_adapters():
    config = peft.LoraConfig(**LINEAR, init_lora_weights=False, modules_to_save=["lm_head"])
    model = peft.get_peft_model(build("llama"), config)
    model.add_adapter("other", copy.deepcopy(config))
    model.set_adapter("default")
    return model


def disabled(model, forward, step, rank):
    policy = text_loss(forward, step, rank)
    with torch.no_grad(), model.disable_adapter():
        reference = text_loss(forward, step, rank)
    return -logsigmoid(50 * (reference - policy))


def other_adapter(model, forward, step, rank, back=True):
    policy = text_loss(forward, step, rank)
    model.set_adapter("other")
    with torch.no_grad():
        reference = text_loss(forward, step, rank)
    if back:
        model.set_adapter("default")
    return -logsigmoid(50 * (reference - policy))


def merged(model, forward, step, rank):
    model.merge_adapter()
    with torch.no_grad():
        reference = text_loss(forward, step + 1, rank)
    model.unmerge_adapter()
    return text_loss(forward, step, rank) * reference


def check_switch(loss_of, on):
    model, twin = with_two_adapters(), with_two_adapters()
    params, apply = fz.from_module(model)

    def loss_fn(p, step):
        if on == "original":
            return loss_of(model, partial(apply, p), step, fz.rank())
        bound = apply.bind(p)
        return loss_of(bound, bound, step, fz.rank(), **({"back": False} if on == "left" else {}))

    tx = chain(3, fz.accumulate(2), fz.sgd(0.1), **TIGHT)
    state = fz.init(tx, params, device="cpu")
    metrics, grads = fz.value_and_grad(tx, loss_fn)(state, fz.Microbatches([0, 1]))
    expected = 0.0
    for step, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        part = loss_of(twin, twin, step, rank) / 4
        part.backward()
        expected += part.item()
    assert abs(expected - 0.693) > 0.01
    assert metrics.loss.item() == pytest.approx(expected, rel=1e-4)
    theirs = {name: x.grad for name, x in twin.named_parameters() if x.requires_grad}
    torch.testing.assert_close(
        fz.unshard(state, {name: grads[name] for name in theirs}), theirs, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    ("loss_of", "on"),
    [
        *((each, on) for each in (disabled, other_adapter) for on in ("original", "bound")),
        (other_adapter, "left"),
        (merged, "bound"),
    ],
)
def test_a_switch_inside_a_loss_gives_what_peft_gives(ranks, loss_of, on):
    ranks(2, check_switch, loss_of, on)


def test_an_apply_that_was_made_in_another_position_keeps_it():
    model, tokens = with_two_adapters().eval(), ref.tokens(0)
    with model.disable_adapter():
        (params, apply), expected = fz.from_module(model), model(tokens).logits
    with pytest.warns(UserWarning, match="changed after from_module"):
        torch.testing.assert_close(apply(params, tokens).logits, expected)
    (params, apply), expected = fz.from_module(model), model(tokens).logits
    model.set_adapter("other")
    fz.from_module(model)
    torch.testing.assert_close(apply(params, tokens).logits, expected)


def test_a_prompt_is_disabled_on_the_bound_module_alone():
    model, tokens = peft.get_peft_model(build("llama"), copy.deepcopy(METHODS["prompt"])), ref.tokens(0)
    params, apply = fz.from_module(model)

    def base_logits(p):
        with (bound := apply.bind(p)).disable_adapter():
            return bound(tokens).logits

    torch.testing.assert_close(
        fz.evaluate(base_logits, start(params)), build("llama")(tokens).logits.detach()
    )
    with model.disable_adapter(), pytest.raises(fz.FzeroError, match=r"for prompts.*apply\.bind"):
        apply(params, tokens)
