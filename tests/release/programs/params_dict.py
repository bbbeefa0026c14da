"""The params from `from_module` are a plain dict, and what the module knew survives rebuilding it."""

import copy
import io
import itertools

import optree
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fzero as fz


class Model(nn.Module):
    """It has a tied weight, a frozen one, and BatchNorm's buffers."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(7, 6), nn.Linear(6, 6)
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.mix.bias.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.norm(self.mix(self.embed(tokens))))


def unwrap(params):
    return {name: leaf if isinstance(leaf, torch.Tensor) else leaf.value for name, leaf in params.items()}


def round_trip(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def loss_fn(params, tokens):
    return F.cross_entropy(apply(params, tokens).float(), tokens.roll(1))


def descend(model, frozen=()):
    """The state dict after one step of SGD in plain PyTorch."""
    model = copy.deepcopy(model)
    F.cross_entropy(model(tokens), tokens.roll(1)).backward()
    torch.optim.SGD([w for name, w in model.named_parameters() if name not in frozen], lr=0.1).step()
    return dict(model.state_dict())


torch.manual_seed(0)
model, tokens = Model(), torch.randint(7, (16,))  # every rank has the same rows, for BatchNorm's sake
params, apply = fz.from_module(model)
with torch.device("meta"):
    meta_params, _ = fz.from_module(Model())
tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3)))
bf16 = fz.chain(fz.mixed_precision(torch.bfloat16), tx)

assert type(params) is dict and type(meta_params) is dict
assert list(params) == [name for name in model.state_dict() if name != "head.weight"]
assert params["embed.weight"] is model.embed.weight
assert type(params["mix.bias"]) is fz.Frozen and type(params["norm.running_mean"]) is fz.Buffer

made = fz.full_params(fz.init(tx, meta_params))
assert type(made) is dict and list(made) == list(params)
assert_close((made["norm.weight"], made["norm.running_var"]), (torch.ones(6), torch.ones(6)))
assert 0 < made["mix.weight"].abs().max() <= 6**-0.5


def same(params):
    return params


def freeze(params):
    return {name: fz.Frozen(leaf) if name in FROZEN else leaf for name, leaf in params.items()}


def add_prefix(params):
    return {f"model.{name}": leaf for name, leaf in params.items()}


def drop_prefix(params):
    return {name.removeprefix("model."): leaf for name, leaf in params.items()}


FROZEN = ("embed.weight", "norm.bias")
# How to rebuild the dict, how to get the module's back, the prefix that paths gain, and what is frozen.
for rebuild, restore, prefix, frozen in [
    (same, same, "", ()),
    (lambda params: {**params}, same, "", ()),
    (lambda params: optree.tree_map(same, params), same, "", ()),
    (freeze, same, "", FROZEN),
    (lambda params: {"model": params}, lambda params: params["model"], "model.", ()),
    (add_prefix, drop_prefix, "model.", ()),
    (lambda params: add_prefix(freeze(params)), drop_prefix, "model.", FROZEN),
]:

    def rebuilt_loss(params, tokens, restore=restore):
        return loss_fn(restore(params), tokens)

    # The tie: a state dict has the weight under both names.
    expected = {prefix + name: weight for name, weight in descend(model, frozen).items()}
    state, _ = fz.make_step(tx, rebuilt_loss)(fz.init(tx, rebuild(params)), tokens)
    assert_close(fz.aggregate(state).weights(), expected)

    # BatchNorm keeps its weights in fp32 in a 16-bit model.
    state, _ = fz.make_step(bf16, rebuilt_loss)(fz.init(bf16, rebuild(params)), tokens)
    assert_close(fz.aggregate(state).weights(), expected, atol=0.02, rtol=0.01)
    dtypes = restore(fz.evaluate(lambda params: optree.tree_map(lambda w: w.dtype, params), state))
    assert dtypes["mix.weight"] == torch.bfloat16
    assert dtypes["norm.weight"] == dtypes["norm.bias"] == dtypes["norm.running_var"] == torch.float32

    # The module's own initialisers fill meta tensors. Random values depend on the path.
    weights = fz.aggregate(fz.init(tx, rebuild(meta_params))).weights()
    assert_close(weights[f"{prefix}head.weight"], weights[f"{prefix}embed.weight"])
    assert_close(weights[f"{prefix}norm.weight"], torch.ones(6))
    assert 0 < weights[f"{prefix}mix.weight"].abs().max() <= 6**-0.5 < weights[f"{prefix}embed.weight"].std()

# A glob may name a tied weight by its other name.
groups = fz.partition({"model.head.*": fz.sgd(0.1, momentum=0.9), "*": fz.adam()})
assert list(fz.init(groups, add_prefix(params)).opt_state["model.embed.weight"]) == ["momentum"]

# `full_params` has no markers, so it maps together with a dict that has none either.
state, _ = fz.make_step(tx, loss_fn)(fz.init(tx, params), tokens)
trained, expected = fz.full_params(state), descend(model)
moved = optree.tree_map(torch.sub, trained, unwrap(params))
assert_close(moved, {name: expected[name] - model.state_dict()[name] for name in params})
assert_close(round_trip(trained), trained)
with torch.serialization.safe_globals([fz.Frozen, fz.Buffer]):
    loaded = round_trip(params)
assert type(loaded) is dict and list(map(type, loaded.values())) == list(map(type, params.values()))
assert_close(unwrap(loaded), unwrap(params))
assert_close(fz.full_params(fz.init(tx, loaded)), unwrap(params))

# Without frozen weights and buffers, the dict serves as it is wherever a dict of tensors does.
model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(8, 4)
params, apply = fz.from_module(model)
model(x).square().mean().backward()
grads = torch.func.grad(lambda params: apply(params, x).square().mean())(params)
assert_close(grads, {name: weight.grad for name, weight in model.named_parameters()})
state, _ = fz.make_step(tx, lambda params, x: apply(params, x).square().mean())(fz.init(tx, params), x)
moved = optree.tree_map(lambda old, new: (old - new) / 0.1, params, fz.full_params(state))
assert_close(moved, grads)
assert_close(optree.tree_map(lambda new, old: (old - new) / 0.1, fz.full_params(state), params), grads)
loaded = round_trip(params)
assert type(loaded) is dict
assert_close(apply(loaded, x), model(x))
copy.deepcopy(model).load_state_dict(round_trip(fz.full_params(state)))

expected = model(x).detach()
state = fz.init(tx, {**params}, donate=True)
assert all(weight.numel() == 0 for weight in itertools.chain(model.parameters(), params.values()))
assert_close(fz.evaluate(apply, state, x), expected)
