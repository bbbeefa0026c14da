"""`from_torch` against the class itself, for each of torch's and for the habits of other libraries."""

from functools import partial

import pytest
import torch

import fzero as fz
from tests.optim import cases, plain
from tests.support import chain

REFUSED = {"LBFGS": "closure", "SparseAdam": "dense", "Optimizer": "defaults"}
CLASSES = [name for name in torch.optim.__all__ if isinstance(getattr(torch.optim, name), type)]
OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adam": {"amsgrad": True, "fused": True},
    "AdamW": {"foreach": True, "maximize": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
}


class Counting(torch.optim.Optimizer):
    """Keeps Python numbers in its state, its param group and itself, and looks at whole rows."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.weight, self.first = 0, lr

    @torch.no_grad()
    def step(self):
        self.state["total"] = self.state.get("total", torch.zeros(())) + self.first
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            self.weight += 0.5 * (group["step"] > 2)
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, unused=None, history=[p.clone(), torch.zeros_like(p)])
                state["step"] += 1
                state["history"][1].add_(p.grad - p.grad.mean(-1, keepdim=True))
                p.copy_(
                    state["history"][0]
                    - group["lr"]
                    * state["history"][1]
                    * (self.weight + self.state["total"] + state["step"] / group["step"])
                )


class Sharing(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class Hiding(torch.optim.SGD):
    def step(self):
        self.seen = [*getattr(self, "seen", []), 1]
        for p in self.param_groups[0]["params"]:
            p.data -= p.grad / len(self.seen)


def compare(cls, stage, options, **own):
    keep = [path for path, shape in cases.SHAPES.items() if len(shape) == 2 or cls is not torch.optim.Muon]
    weights, *gradients = ({path: x[path] for path in keep} for x in (cases.weights(), *cases.gradients()))
    tx = chain(
        stage,
        fz.from_torch(cls, lr=lambda count: 0.05 * 0.5 ** count.double(), **options, **own),
        replicate_below=0,
    )
    state = fz.init(tx, weights, device="cpu")
    for grads in gradients:
        state, _ = fz.apply_gradients(tx, state, grads)

    def scheduled(params):
        optimizer = cls(params, lr=0.05, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    expected = plain.train(plain.of_torch(scheduled), weights, gradients)
    torch.testing.assert_close(fz.full_params(state), expected, rtol=1e-12, atol=1e-12)
    return {(path, slot): x.numel() for path, slots in state.opt_state.items() for slot, x in slots.items()}


def check_class(name):
    return compare(getattr(torch.optim, name), 3, OPTIONS.get(name, {}))


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in REFUSED])
def test_each_class_of_torch_gives_its_own_result_with_its_state_divided(ranks, name):
    held, whole = ranks(2, check_class, name), check_class(name)
    large = [key for key in whole if whole[key] > 1]
    assert all(held[0][key] + held[1][key] == whole[key] for key in large)
    assert all(any(each[key] for key in large) for each in held)


def check_counting():
    compare(Counting, 1, {}, initial_lr=0.05)


def test_numbers_outside_the_tensors_are_kept(ranks):
    ranks(2, check_counting)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *(
            (partial(fz.from_torch, getattr(torch.optim, x)), f"{x} cannot be .*raised.*{why}")
            for x, why in REFUSED.items()
        ),
        (partial(fz.from_torch, Sharing), "Sharing cannot be a rule, as its update of one tensor depends"),
        (partial(fz.from_torch, Sharing, lr=lambda count: 1e-9 * (count + 1)), "one tensor depends"),
        (partial(fz.from_torch, torch.optim.SGD, momentum=fz.Hyperparam("m", 0)), "start it above 0"),
        (partial(fz.from_torch, Counting, lr=fz.schedules.cosine(0.1, 9)), "pass that as initial_lr="),
        (partial(fz.from_torch, Hiding), "Hiding cannot be a rule, as it keeps something"),
        (partial(fz.from_torch, Counting, elementwise=True), "one element depends on the others"),
        (partial(fz.from_torch, torch.optim.Adam, rate=1), "unexpected keyword argument 'rate'"),
        (partial(fz.from_torch, torch.optim.Adam, lr=-1), "Invalid learning rate"),
        (lambda: fz.from_torch(torch.optim.SGD([torch.ones(1)])), "not an instance of SGD"),
    ],
)
def test_what_cannot_be_a_rule_is_refused_by_name(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        make()


class Late(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["dampening"] += 0.5 * float(self.param_groups[0]["params"][0].grad.min() > 1e3)
        super().step()


def test_a_number_that_first_changes_after_the_trial_is_not_lost_in_silence():
    tx = fz.from_torch(Late)
    with pytest.raises(fz.FzeroError, match="Late has changed 'dampening' in its group"):
        fz.apply_gradients(tx, fz.init(tx, {"w": torch.ones(2)}), {"w": torch.full((2,), 1e4)})


def configured(name, **params):
    config = {"train_batch_size": 1, "gradient_clipping": 0, "optimizer": {"type": name, "params": params}}
    return fz.from_deepspeed(config, auto={"weight_decay": 0.1} if "weight_decay" in params else {})


@pytest.mark.parametrize(
    ("name", "params", "reference"),
    [
        ("adagrad", {"lr_decay": 0.1}, plain.of_torch(partial(torch.optim.Adagrad, lr_decay=0.1))),
        (
            "RMSprop",
            {"lr": 0.1, "alpha": 0.5},
            plain.of_torch(partial(torch.optim.RMSprop, lr=0.1, alpha=0.5)),
        ),
        ("NAdam", {"weight_decay": "auto"}, plain.of_torch(partial(torch.optim.NAdam, weight_decay=0.1))),
        ("Adadelta", {}, plain.of_torch(torch.optim.Adadelta)),
        ("Lion", {"lr": 0.1, "betas": [0.9, 0.99], "weight_decay": "auto"}, plain.lion(0.1, 0.1)),
    ],
)
def test_a_deepspeed_config_may_name_lion_or_a_class_of_torch(name, params, reference):
    config = configured(name, **params)
    state = fz.init(config.tx, cases.weights())
    for grads in cases.gradients():
        state, _ = fz.apply_gradients(config.tx, state, grads)
    torch.testing.assert_close(state.params, plain.train(reference, cases.weights(), cases.gradients()))
    assert not config.notes


def test_a_key_that_the_class_does_not_take_gets_a_note():
    assert "betas has no effect" in configured("Adagrad", betas=[0.9, 0.99]).notes[0]
