"""At stages 1 and 2 a forward begins while the new weights are still being gathered."""

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.accelerator import support
from tests.accelerator.support import assert_same_run, cases

NAMES = ("first", "second", "third")


def in_flight(state):
    store = store_of(state)
    return [name for name in NAMES if store.weights(store.plan.locations[name].unit).arrival]


def hidden(x, weight):
    """An operation that Python cannot see, like one of a C++ extension."""
    with torch._C.DisableTorchFunctionSubclass():
        return x * weight


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Weights(list):
    pass


def hidden_then_logged(x, weight):
    y = hidden(x, weight)
    with torch.no_grad():
        weight.norm()
    return y


USES = {
    "an operation": torch.mul,
    "its data": lambda x, weight: x * weight.data + weight,
    "a list": lambda x, weight: x * torch.stack([weight, weight]).mean(0),
    "a subclass of list": lambda x, weight: x * torch.cat(Weights([weight])),
    "a keyword": lambda x, weight: torch.mul(x, other=weight),
    "hidden in a copy": lambda x, weight: x * torch.asarray(weight, copy=True, requires_grad=False) + weight,
    "perhaps hidden in a custom function": Scale.apply,
    "hidden, then in a custom function": lambda x, weight: Scale.apply(hidden(x, weight), weight),
    "hidden, then without gradients": hidden_then_logged,
    "hidden": hidden,
    "hidden, then visible": lambda x, weight: hidden(x, weight) + weight,
}


def weights():
    return {name: torch.linspace(0.5, 1.5, 7) + index for index, name in enumerate(NAMES)}


def loss_of(params, batch, use, note=lambda: None):
    assert params["third"].shape == (7,) and params["third"].dtype == torch.float32
    x = batch["x"] * params["first"]
    note()
    return (use(x.tanh(), params["second"]).tanh() * params["third"]).square().mean()


def start(stage=2, **options):
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage), bucket_size=1, **options))
    return tx, fz.init(tx, weights())


def reference(uses):
    def loss(model, number):
        return loss_of(model, ref.rows(number), uses[number])

    model = nn.ParameterDict(weights())
    return ref.train_reference(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), loss, range(len(uses)))


def check_use(use, expected, stage=2, **options):
    (tx, state), seen, history = start(stage, **options), [], []
    step = fz.make_step(tx, lambda p, batch: loss_of(p, batch, use, lambda: seen.append(in_flight(state))))
    for number in range(4):
        state, metrics = step(state, ref.mine(ref.rows(number)))
        history.append(metrics)
    history = [(metrics.loss.item(), metrics.grad_norm.item()) for metrics in history]
    assert_same_run((state, history), reference([USES["an operation"] if expected is None else use] * 4))
    assert seen == [[]] + [expected or []] * 3, seen


def check_uses(stage):
    for name, use in USES.items():
        check_use(use, ["third"] if "hidden" in name else ["second", "third"], stage)
    check_use(torch.mul, [], stage, overlap=False)


@pytest.mark.parametrize("stage", cases([2], [1, 2]))
def test_a_unit_is_awaited_at_its_first_use_unless_that_is_hidden(sim, stage):
    sim(2, check_uses, stage)


def check_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    check_use(torch.compile(lambda x, weight: x * weight, backend=backend, fullgraph=True), None)
    assert len(graphs) == 1


@pytest.mark.slow
def test_compiled_code_sees_plain_weights_and_is_compiled_once(sim):
    sim(2, check_compiled)


def check_changed_use():
    (tx, state), uses = start(), [torch.mul, torch.mul, hidden, hidden]
    step, history = fz.make_step(tx, lambda p, batch, number: loss_of(p, batch, uses[number])), []
    for number in range(4):
        batch = ref.mine(ref.rows(number))
        if number == 2:
            with pytest.raises(fz.FzeroError, match="read 'second' while it was being gathered"):
                step(state, batch, number)
        state, metrics = step(state, batch, number)
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    assert_same_run((state, history), reference(uses))


def test_a_use_that_becomes_hidden_is_an_error_and_the_step_can_be_repeated(sim):
    sim(2, check_changed_use)


def check_other_calls():
    tx, state = start()
    step = fz.make_step(tx, lambda p, batch: loss_of(p, batch, torch.mul))
    readers = [
        lambda state: fz.evaluate(lambda params: hidden(1, params["third"]), state),
        lambda state: fz.evaluate(lambda params: params["third"], state.replace()),
        lambda state: fz.full_params(state)["third"],
    ]
    for number, read in enumerate(readers):
        state, _ = step(state, ref.mine(ref.rows(number)))
        assert in_flight(state) == list(NAMES)
        expected = reference([torch.mul] * (number + 1))[0]["third"].detach()
        torch.testing.assert_close(read(state).cpu(), expected, rtol=support.TOLERANCE, atol=0)


def test_other_calls_see_the_new_weights(sim):
    sim(2, check_other_calls)
