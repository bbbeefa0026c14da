"""What a module gains or has beyond its tensors is kept or named."""

import copy
import gc
import re
import warnings
import weakref

import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, check_module, noise

X = torch.ones(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.drop, self.norm, self.b = (
            nn.Linear(4, 4),
            nn.Dropout(),
            nn.BatchNorm1d(4),
            nn.Linear(4, 4),
        )
        self.scales, self.mask = [1.0], nn.Buffer(torch.ones(4))

    def forward(self, x):
        return self.b(self.norm(self.drop(self.a(x)))) * self.scales[0] * self.mask * getattr(self, "gain", 1)


CHANGES = {
    "drop.p": lambda m: setattr(m.drop, "p", 0),
    "a.weight.requires_grad": lambda m: m.a.requires_grad_(False),
    "a._forward_hooks": lambda m: m.a.register_forward_hook(print),
    "b._backward_hooks": lambda m: m.b.register_full_backward_hook(print),
    "drop": lambda m: setattr(m, "drop", nn.Identity()),
    "extra": lambda m: setattr(m, "extra", nn.Linear(1, 1)),
    "b.weight": lambda m: setattr(m.b, "weight", m.a.weight),
    "b.bias": lambda m: setattr(m.b, "bias", None),
    "mask": lambda m: setattr(m, "mask", torch.zeros(4)),
    "norm.training": lambda m: m.norm.eval(),
    "scales": lambda m: m.scales.insert(0, 2.0),
    "gain": lambda m: setattr(m, "gain", 2),
    "a.forward": lambda m: setattr(m.a, "forward", torch.sin),
    "a.parametrizations": lambda m: nn.utils.parametrizations.weight_norm(m.a),
}


def check_changes():
    tx = chain(3, **TIGHT)
    for name, change in CHANGES.items():
        params, apply = fz.from_module(model := Net())
        step = fz.make_step(tx, lambda p, x, apply=apply: apply(p, x).sum())
        state, _ = step(fz.init(tx, params, device="cpu"), X)
        change(model)
        with pytest.warns(UserWarning, match=rf" {re.escape(name)}[, ].*after from_module"):
            state, _ = step(state, X)
        step(state, X)  # a second warning would be an error


def test_a_change_after_from_module_is_named_once(ranks):
    ranks(2, check_changes)


HARMLESS = {
    "eval": lambda m: m.eval(),
    "run": lambda m: m(X).sum().backward(),
    "load": lambda m: m.load_state_dict(Net().state_dict()),
    "free": lambda m: m.to("meta"),
    "cast": lambda m: m.double(),
    "label": lambda m: setattr(m, "name", "mine"),
    "same value": lambda m: setattr(m.drop, "p", float("0.5")),
    "teacher": lambda m: fz.from_module(m.requires_grad_(False)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_changes_give_no_warning(name):
    params, apply = fz.from_module(model := Net())
    state, expected = fz.init(fz.sgd(0.1), params), copy.deepcopy(model).eval()(X)
    HARMLESS[name](model)
    torch.testing.assert_close(fz.evaluate(apply, state, X), expected)


def test_a_late_change_in_a_large_model_is_named_within_a_few_calls():
    model = nn.ModuleList(nn.Dropout() for _ in range(200))
    params, apply = fz.from_module(model)
    for _ in range(20):
        apply.bind(params)
    model[77].p = 0.0
    with pytest.warns(UserWarning, match=r"77\.p changed"):
        for _ in range(26):
            apply.bind(params)


def test_apply_keeps_neither_the_module_nor_its_weights_alive():
    model = Net()
    model.a.register_forward_hook(lambda *_, model=model: None)
    _, apply = fz.from_module(model)
    references = [weakref.ref(model), weakref.ref(model.a.weight)]
    del model, _
    gc.collect()
    assert apply and [each() for each in references] == [None, None]


class Changing(nn.Linear):
    def __init__(self, change):
        torch.manual_seed(0)
        super().__init__(4, 4, dtype=torch.float64)
        self.change = change
        self.register_buffer("empty", None)

    def forward(self, x):
        self.change(self)
        return super().forward(x)


def sines(forward, step, rank):
    return forward(noise(step, rank, 2, 4)).sin().mean()


def check_new_state():
    for name, change in {
        "parameter '0.bias'": lambda m: setattr(m, "bias", nn.Parameter(m.bias.detach() + 1)),
        "parameter '0.gain'": lambda m: fz.rank() and setattr(m, "gain", nn.Parameter(torch.ones(1))),
        "parameter '0.head.weight'": lambda m: setattr(m, "head", nn.Linear(1, 1)),
    }.items():
        with pytest.raises(fz.FzeroError, match=f"the forward made a new {name}"):
            check_module(nn.Sequential(Changing(change)), sines)
    for name, change in {
        "buffer '0.seen'": lambda m: m.register_buffer("seen", torch.ones(1)),
        "buffer '0.empty'": lambda m: setattr(m, "empty", torch.ones(1)),
    }.items():
        with pytest.warns(UserWarning, match=f"the forward made a new {name}"):
            check_module(nn.Sequential(Changing(change)), sines)
    for change in (
        lambda m: m.register_buffer("cache", torch.ones(1), persistent=False),
        lambda m: setattr(m, "act", nn.Tanh()),
        lambda m: setattr(m, "again", m.weight),
    ):
        check_module(Changing(change), sines, steps=2)


def test_a_forward_may_make_caches_but_no_new_state(ranks):
    ranks(2, check_new_state)


class Extra(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}


def check_extra_state():
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=r"get_extra_state of '0' \(Extra\)"):
        check_module(nn.Sequential(Extra(4, 4)).double(), sines)


def test_a_module_with_extra_state_trains_and_is_named(ranks):
    ranks(2, check_extra_state)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot make TorchScript modules")
@pytest.mark.parametrize("make", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, X)])
def test_a_torchscript_submodule_is_refused(make):
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(nn.Tanh(), make(nn.Linear(4, 4)))
    with pytest.raises(fz.FzeroError, match=r"'1' .* is a TorchScript module"):
        fz.from_module(model)


class Parent(nn.Module):
    def __init__(self, customize):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        customize(self)


class ThroughData(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)
        self.apply(self.start)

    @staticmethod
    def start(module):
        if isinstance(module, nn.Linear):
            module.weight.data.zero_()


class Replacing(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)
        self.head.weight = nn.Parameter(torch.eye(4))


class Resetting(Parent):
    def __init__(self):
        super().__init__(Resetting.reset_parameters)

    def reset_parameters(self):
        nn.init.zeros_(self.head.weight)


def start(build, **options):
    with torch.device("meta"):
        params = fz.from_module(build())[0]
    return fz.full_params(fz.init(fz.sgd(0.1), params, **options))


@pytest.mark.parametrize(
    "build", [lambda: Parent(lambda m: nn.init.zeros_(m.head.weight)), ThroughData, Replacing]
)
def test_a_constructors_initialisation_that_the_meta_device_loses_is_named(build):
    with pytest.warns(UserWarning, match=r"initialise \['head.weight'\]"):
        start(build)


@pytest.mark.filterwarnings("error")
def test_the_fixes_for_a_lost_initialisation_work_and_plain_models_give_no_warning():
    assert not start(Resetting)["head.weight"].any()
    assert not start(ThroughData, initializer=lambda path, tensor: tensor.zero_())["head.weight"].any()
    assert start(lambda: ref.LM(tied=True))["embed.weight"].any()
    assert start(lambda: nn.Transformer(4, 2, 2, 2, 4, batch_first=True))["encoder.norm.weight"].eq(1).all()


def test_a_meta_model_starts_under_inference_mode():
    with torch.inference_mode():
        assert start(lambda: nn.LayerNorm(2))["weight"].tolist() == [1, 1]
