"""What a parameter carries is honoured or named: hooks, attributes, a subclass, shared memory, a format."""

import copy

import optree
import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, check_module, noise, sgd

MASK = (noise(0, 0, 13, 7) > 0).double()


def squares(forward, step, rank):
    return forward(noise(step, rank, 3, 7)).square().mean()


def clamp_in_place(weight):
    weight.grad.clamp_(-0.02, 0.02)


HOOKS = {
    "mask": lambda w: w.register_hook(lambda g: g * MASK),
    "clamp": lambda w: w.register_hook(lambda g: g.clamp(-0.02, 0.02)),
    "in order": lambda w: (w.register_hook(lambda g: g / g.norm()), w.register_hook(lambda g: g * MASK)),
    "reads its weight": lambda w: w.register_hook(lambda g: g + 0.1 * w.sign()),
    "post-accumulate": lambda w: w.register_post_accumulate_grad_hook(clamp_in_place),
    "removed": lambda w: w.register_hook(torch.zeros_like).remove(),
}


def train_reference(model, hook, loss_of=ref.mse):
    """The hook is registered on the reference's own copy of the model."""

    def optimizer(twin):
        hook(twin[0].weight)
        return sgd(twin)

    return ref.train_reference(
        model, optimizer, loss_of, [ref.rows(n, dtype=torch.float64) for n in range(3)]
    )


def check_hooks(stage):
    for hook in HOOKS.values():
        model = ref.mlp(dtype=torch.float64)
        trained, expected = train_reference(model, hook)
        hook(model[0].weight)
        tx = chain(stage, fz.accumulate(2), fz.sgd(0.1, momentum=0.9), **TIGHT)
        batches = [ref.mine(ref.rows(n, dtype=torch.float64)) for n in range(3)]
        state, history = ref.train(tx, model, ref.mse, batches)
        ref.assert_same_history(history, expected, 1e-9)
        ref.assert_same_weights(state, trained, 1e-9)


@pytest.mark.parametrize("stage", [0, 3])
def test_hooks_see_the_gradient_of_the_global_batch(ranks, stage):
    ranks(2, check_hooks, stage)


def check_hook_layouts(folder):
    model, disk = ref.mlp(dtype=torch.float64), fz.Disk(folder)
    trained, expected = train_reference(model, HOOKS["clamp"])
    HOOKS["clamp"](model[0].weight)
    batches = [ref.mine(ref.rows(n, dtype=torch.float64)) for n in range(3)]
    for sharding in (
        fz.shard_optimizer(fz.zero(3, offload_optimizer=disk, offload_params=disk), **TIGHT),
        fz.shard_optimizer(fz.zero(3, axis="gpu"), mesh={"node": 2, "gpu": 1}, predivide=2, **TIGHT),
    ):
        state, history = ref.train(fz.chain(fz.sgd(0.1, momentum=0.9), sharding), model, ref.mse, batches)
        ref.assert_same_history(history, expected, 1e-9)
        ref.assert_same_weights(state, trained, 1e-9)


def test_hooks_work_with_offload_and_on_a_mesh(ranks, tmp_path):
    ranks(2, check_hook_layouts, tmp_path)


def check_late_hook(route):
    model, tx = ref.mlp(dtype=torch.float64), chain(3, **TIGHT)
    trained, _ = train_reference(model, HOOKS["clamp"])
    params, apply = fz.from_module(model)
    weight = model[0].weight
    if route == "cloned":
        params = optree.tree_map(lambda x: x.detach().clone(), params)
    if route == "pytree":
        params = {str(name): x.detach().clone().requires_grad_() for name, x in params.items()}
        weight = params["0.weight"]
    state = fz.init(tx, params, device="cpu")
    if route != "one rank" or fz.rank() == 1:
        HOOKS["clamp"](weight)
    del model, params, weight
    gradient = fz.value_and_grad(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
    for number in range(3):
        _, grads = gradient(state, ref.mine(ref.rows(number, dtype=torch.float64)))
        state, _ = fz.apply_gradients(tx, state, grads)
    ref.assert_same_weights(state, trained, 1e-9)


@pytest.mark.parametrize("route", ["module", "cloned", "pytree", "one rank"])
def test_a_hook_that_is_registered_after_init_takes_effect(ranks, route):
    ranks(2, check_late_hook, route)


def check_scaled_hook():
    weight = torch.ones(4, requires_grad=True)
    weight.register_hook(lambda g: g.nan_to_num().clamp(max=1.5))
    tx = chain(3, fz.mixed_precision(torch.float16, loss_scale=1024), fz.sgd(1.0), **TIGHT)
    step = fz.make_step(tx, lambda p, x: fz.Loss((p["w"] * x).sum(), 1 + 2 * fz.rank()))
    state, _ = step(fz.init(tx, {"w": weight}, device="cpu"), torch.arange(4.0) * (1 + 2 * fz.rank()))
    state, metrics = step(state, torch.full([4], 1e4))
    assert metrics.skipped
    torch.testing.assert_close(fz.full_params(state)["w"], torch.tensor([1, 0, -0.5, -0.5]))


def test_a_hook_sees_no_loss_scale_and_hides_no_overflow(ranks):
    ranks(2, check_scaled_hook)


def check_bad_hooks():
    weight, tx = torch.ones(4, requires_grad=True), chain(3, **TIGHT)
    state, step = fz.init(tx, {"w": weight}, device="cpu"), fz.make_step(tx, lambda p, _: p["w"].sum())
    for register, hook, message in [
        (weight.register_hook, lambda g: g / int(1 / (1 - fz.rank())), "rank 1 raised ZeroDivisionError"),
        (weight.register_hook, lambda g: g[:2], r"gradient of 'w' a tensor of shape \(2,\)"),
        (weight.register_post_accumulate_grad_hook, lambda w: w.data.sub_(w.grad), "a hook wrote to 'w'"),
    ]:
        with register(hook), pytest.raises(fz.FzeroError, match=message):
            step(state, 0)
    torch.testing.assert_close(fz.full_params(step(state, 0)[0])["w"], torch.full([4], 0.9))


def test_a_hook_that_fails_raises_on_all_ranks_and_leaves_the_state(ranks):
    ranks(2, check_bad_hooks)


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.gain


class Reader(nn.Linear):
    def forward(self, x):
        weight = self.weight.scaled() if isinstance(self.weight, Scaled) else self.weight
        return x @ weight.T + self.bias * getattr(self.bias, "gain", 1) + self.shift * self.shift.gain


def reader():
    torch.manual_seed(0)
    model = Reader(7, 2).double()
    model.weight, model.shift = Scaled(model.weight.data), nn.Buffer(torch.ones(2).double())
    model.weight.gain, model.bias.gain, model.shift.gain = 0.5, 3.0, 2.0
    return model


def check_traits(stage, materialize):
    params, apply = fz.from_module(reader(), materialize=materialize)
    tx, twin = chain(stage, fz.sgd(0.1), **TIGHT), reader()
    step = fz.make_step(tx, lambda p, n: squares(lambda x: apply(p, x), n, fz.rank()))
    state = fz.init(tx, optree.tree_map(torch.clone, params), device="cpu")
    for number in range(2):
        state, _ = step(state, number)
        twin.zero_grad()
        ((squares(twin, number, 0) + squares(twin, number, 1)) / 2).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
    ref.assert_same_weights(state, twin, 1e-9)


@pytest.mark.parametrize(("stage", "materialize"), [(1, ()), (3, ()), (3, "")])
def test_the_forward_sees_attributes_and_subclasses(ranks, stage, materialize):
    ranks(2, check_traits, stage, materialize)


def test_a_subclass_with_its_own_operators_is_refused():
    class Doubling(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return 2 * result if func is nn.functional.linear else result

    model = nn.Linear(2, 2)
    model.weight = Doubling(model.weight.data)
    with pytest.raises(fz.FzeroError, match="'weight' is a Doubling"):
        fz.init(fz.sgd(0.1), fz.from_module(model)[0])


def test_an_attribute_whose_name_is_taken_is_named():
    weight = torch.ones(2)
    weight.meta = "mine"
    with pytest.warns(UserWarning, match="attribute 'meta' of 'w'"):
        state = fz.init(chain(3, **TIGHT), {"w": weight})
    assert fz.evaluate(lambda p: p["w"][1:].sum(), state) == 1


def check_shared_memory():
    for device, part in [("cpu", slice(None)), ("cpu", slice(1, 3)), ("meta", slice(None))]:
        model = nn.Sequential(nn.Linear(4, 4, device=device), nn.Linear(4, 4, device=device))
        model[1].weight.data = model[0].weight.data[part]
        params = fz.from_module(model)[0]
        plain = {name: weight.data for name, weight in model.named_parameters()}
        for tree in (params, optree.tree_map(torch.clone, params), plain):
            with pytest.raises(fz.FzeroError, match=r"'0.weight' and '1.weight' .* share memory"):
                fz.init(chain(3, **TIGHT), tree, device="cpu")


def test_trained_tensors_that_share_memory_are_refused(ranks):
    ranks(2, check_shared_memory)


def test_a_frozen_view_of_a_trained_tensor_is_named_and_inference_is_left_alone(recwarn):
    weight = torch.ones(4)
    state = fz.init(fz.shard_optimizer(fz.zero(3)), {"a": weight, "b": weight[:2]})
    assert state.params["b"].tolist() == [1, 1] and not recwarn
    with pytest.warns(UserWarning, match="'b' shares memory with 'a'"):
        fz.init(fz.sgd(0.1), {"a": weight, "b": fz.Frozen(weight[:2])})


@pytest.mark.parametrize("plain", [False, True])
def test_buffers_may_share_memory_until_one_is_written_to(plain):
    model = nn.Linear(1, 1)
    model.counts = nn.Buffer(torch.zeros(4))
    model.first = nn.Buffer(model.counts[:1])
    tree = {"bias": model.bias} | {name: fz.Buffer(x.data) for name, x in model.named_buffers()}
    state = fz.init(fz.sgd(0.1), tree if plain else fz.from_module(model)[0])
    state, _ = fz.make_step(fz.sgd(0.1), lambda p, _: p["bias"].sum() + p["first"].sum())(state, 0)
    with pytest.raises(fz.FzeroError, match=r"'counts' was written to, and 'first'"):
        fz.make_step(fz.sgd(0.1), lambda p, _: p["bias"].sum() + p["counts"].add_(1).sum())(state, 0)


def check_disjoint_views():
    model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)).double()
    model[0].weight.data, model[1].weight.data = (noise(0, 0, 7, 14) / 7).chunk(2, dim=1)
    for layer in model:
        nn.init.zeros_(layer.bias)
    check_module(model, squares)


def test_disjoint_views_of_one_storage_train(ranks):
    ranks(2, check_disjoint_views)


def check_channels_last():
    torch.manual_seed(0)
    twin = nn.Conv2d(3, 4, 2).double()
    model = copy.deepcopy(twin).to(memory_format=torch.channels_last)
    with pytest.warns(UserWarning, match="channels_last weights such as 'weight'"):
        check_module(model, lambda forward, *at: forward(noise(*at, 2, 3, 4, 4)).sin().mean(), twin=twin)


def test_channels_last_weights_train_and_are_named(ranks):
    ranks(2, check_channels_last)
