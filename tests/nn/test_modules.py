"""Unmodified modules train at stage 3."""

import copy
import ctypes
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.support import TIGHT, chain, check_function, check_module, noise, sgd


def squares(forward, step, rank):
    output = forward(noise(step, rank, 2, 3, 4))
    return (output[0] if isinstance(output, tuple) else output).sin().mean()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.attend(x, x, x)[0] + self.attend(x, x.cos(), x.sin(), need_weights=False)[0]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 3, num_layers=2, bidirectional=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


class Indirect(nn.Module):
    """Reaches its weights by every road but the usual one."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.gain = gain = nn.Parameter(torch.ones(4))
        self.listed, self.method = [self.layers[0]], self.layers[1].forward
        self.closure = lambda x: self.layers[2](x) * gain
        self.default = lambda x, layer=self.layers[3]: layer(x)
        self.holder = types.SimpleNamespace(inner={"layer": self.layers[4]})
        self.layers[5].register_forward_hook(lambda module, args, output: output + self.layers[0].bias)

    def forward(self, x):
        for call in (self.listed[0], self.method, self.closure, self.default, self.holder.inner["layer"]):
            x = call(x).tanh()
        return self.layers[5](x) @ self.layers[0].weight


def hooked_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        layer = nn.utils.weight_norm(nn.Linear(4, 5))
    layer.weight = layer.weight.detach()  # or it cannot be copied for the reference
    return layer


MODULES = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": Attention,
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 5)),
    "hooked weight norm": hooked_weight_norm,
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.PReLU(), nn.RMSNorm(3)),
    "shared layer": lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 4),
}


def check_kind(name, stage, dtype):
    torch.manual_seed(0)
    model, tolerance = MODULES[name]().to(dtype), 1e-9 if dtype == torch.float64 else 1e-5

    def loss_of(forward, step, rank):
        return squares(lambda x: forward(x.to(dtype)), step, rank)

    state, apply, trained = check_module(model, loss_of, chain(stage, **TIGHT), tolerance=tolerance)
    x = noise(7, fz.rank(), 2, 3, 4).to(dtype)
    expected = trained.eval()(x).detach()
    torch.testing.assert_close(fz.evaluate(apply, state, x), expected, rtol=tolerance, atol=tolerance)
    with torch.inference_mode():
        torch.testing.assert_close(fz.evaluate(apply, state, x), expected, rtol=tolerance, atol=tolerance)
    inside = fz.evaluate(torch.inference_mode()(lambda p, x: apply(p, x)), state, x)
    torch.testing.assert_close(inside, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODULES)
def test_torchs_layers_train_and_evaluate(ranks, name):
    for stage, dtype in ((2, torch.float64), (3, torch.float64), (3, torch.float32)):
        ranks(2, check_kind, name, stage, dtype)


def check_indirect(stage):
    class Direct(Indirect):
        def forward(self, x):
            for index in range(5):
                x = (self.layers[index](x) * (self.gain if index == 2 else 1)).tanh()
            return (self.layers[5].forward(x) + self.layers[0].bias) @ self.layers[0].weight

    torch.manual_seed(0)
    model, twin = Indirect().double(), Direct().double()
    twin.load_state_dict(model.state_dict())
    check_module(model, squares, chain(stage, **TIGHT), twin=twin)


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_reached_through_closures_hooks_and_holders_are_trained(ranks, stage):
    ranks(2, check_indirect, stage)


def test_bound_modules_share_no_hooks_or_containers():
    model, calls = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), []
    model.log = model[0].log = []
    params, apply = fz.from_module(model)
    first, second = apply.bind(params), apply.bind(params)
    first[0].log.append(1)
    assert first.log == [1] and second.log == model.log == []
    second[1].register_forward_hook(lambda *_: calls.append(1))
    first(torch.ones(1)), second(torch.ones(1))
    del first, second
    apply(params, torch.ones(1)), model(torch.ones(1))
    assert calls == [1]


def test_a_hook_records_into_the_callers_own_object():
    class Recorder:
        def __init__(self, model):
            self.model = model
            model.register_forward_hook(self.record)

        def record(self, module, args, output):
            self.output = output

    recorder = Recorder(nn.Linear(1, 1))
    params, apply = fz.from_module(recorder.model)
    assert apply(params, torch.ones(1)) is recorder.output


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, choices):
        gates, output = self.gate(x).softmax(-1), torch.zeros_like(x)
        for index in choices.unique().tolist():
            rows = choices == index
            output[rows] = self.experts[index](x[rows]) * gates[rows, index, None]
        return output


def check_experts(stage):
    def loss_of(forward, step, rank):
        return forward(noise(step, rank, 6, 4), torch.arange(6) % 2 + rank).sin().mean()

    model, tx = Experts().double(), chain(stage, **TIGHT)
    state, apply, _ = check_module(model, loss_of, tx)
    gradient = fz.value_and_grad(tx, lambda p, n: loss_of(lambda *a: apply(p, *a), n, fz.rank()))
    grads = fz.unshard(state, gradient(state, 0)[1])
    assert [bool(grads[f"experts.{index}.weight"].any()) for index in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_ranks_may_use_different_experts_and_an_idle_one_gets_zeros(ranks, stage):
    ranks(2, check_experts, stage)


class Skipping(ref.LM):
    def forward(self, tokens, mask=(1, 1, 1, 1), heads=1):
        x = self.embed(tokens)
        for block, kept in zip(self.blocks, mask, strict=True):
            x = block(x) if kept else x
        return sum(self.head(x * (1 + n)) for n in range(heads))


def decode(forward, length):
    tokens = torch.tensor([[1, 2]])
    for _ in range(length):
        tokens = torch.cat([tokens, forward(tokens)[:, -1:].argmax(-1)], 1)
    return tokens


def check_divergence(masked, heads):
    def loss_of(forward, step, rank):
        mask = (noise(step, rank, 4) > 0).tolist() if masked else [1] * 4
        return ref.next_token_loss(lambda x: forward(x, mask, 1 + heads * rank), ref.tokens(3 * step + rank))

    state, apply, trained = check_module(Skipping(layers=4).double(), loss_of, steps=5)
    for length in (3 + 4 * fz.rank(), 5 * (fz.rank() == 0)):
        tokens = fz.evaluate(lambda p, n: decode(lambda x: apply(p, x), n), state, length)
        assert torch.equal(tokens, decode(trained, length))


def test_ranks_may_call_the_head_different_numbers_of_times(ranks):
    ranks(2, check_divergence, False, 2)


def test_ranks_may_drop_different_blocks_and_decode_different_lengths(ranks):
    ranks(2, check_divergence, True, 0)


def check_tied():
    def loss_of(forward, step, rank):
        return ref.next_token_loss(forward, ref.tokens(3 * step + rank))

    state, _, _ = check_module(ref.LM(tied=True).double(), loss_of, chain(3, units=["embed", "blocks.*"]))
    assert "head.weight" not in state.params | state.opt_state
    assert list(state.opt_state["embed.weight"]) == ["momentum"]
    places = store_of(state).plan.locations
    assert len(places["embed.weight"][0].segments) == 1
    assert places["blocks.0.up.weight"][0] is places["blocks.0.down.weight"][0]
    assert places["blocks.0.up.weight"][0] is not places["blocks.1.up.weight"][0]


def test_a_tied_weight_is_one_leaf_that_gets_both_gradients(ranks):
    ranks(2, check_tied)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def gradients_and_saved_bytes(reentrant):
    model, saved = ref.LM(dropout=0.3, reentrant=reentrant), []
    for block in model.blocks:
        block.up, _ = Adapted(block.up), block.norm.requires_grad_(False)
    params, apply = fz.from_module(model)

    def loss_fn(p, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
            return ref.next_token_loss(lambda x: apply(p, x), batch)

    tx = chain(3, **TIGHT)
    state = fz.init(tx, params, device="cpu")
    return fz.value_and_grad(tx, loss_fn)(state, ref.mine(ref.tokens(0)))[1], sum(saved)


def check_recomputation(reentrant):
    (plain, all_bytes), (grads, fewer) = map(gradients_and_saved_bytes, (None, reentrant))
    torch.testing.assert_close(dict(grads), dict(plain), rtol=1e-6, atol=1e-7)
    assert grads["blocks.0.up.a.weight"].any() and "blocks.0.norm.weight" not in grads
    assert fewer < all_bytes / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_blocks_with_adapters_and_dropout_give_the_same_gradients(ranks, reentrant):
    ranks(2, check_recomputation, reentrant)


def through_pointer(tensor):
    """What a hand-written kernel does."""
    memory = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    return torch.tensor(list(memory), dtype=torch.float64).view(tensor.shape)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ through_pointer(weight)

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ through_pointer(weight).T, x.flatten(0, -2).T @ grad.flatten(0, -2)


class Fused(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.weight = nn.Parameter(noise(seed, 0, 4, 4))

    def forward(self, x):
        return Kernel.apply(x, self.weight).tanh()


class Recomputed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def check_kernels():
    for container in (nn.Sequential, Recomputed):
        model = container(*map(Fused, range(4)))
        check_module(model, squares, materialize="?")
    check_function(
        {"w": noise(0, 0, 4, 4)},
        lambda p, *at: squares(lambda x: Kernel.apply(x, fz.materialize(p["w"])), *at),
    )
    with pytest.raises(fz.FzeroError, match=r"'0.weight' is sharded.*fz.materialize"):
        check_module(model, squares)


def test_kernels_that_need_a_pointer_work_by_one_call(ranks):
    ranks(2, check_kernels)


def check_buffers(reentrant):
    def build():
        model = ref.LM(reentrant=reentrant)
        model.blocks[0].norm = nn.BatchNorm1d(5)
        return model

    with torch.device("meta"):
        params, apply = fz.from_module(build())
    tx = chain(3, **TIGHT)
    state, model, batch = fz.init(tx, params, device="cpu"), build(), ref.tokens(0)
    model.load_state_dict(fz.full_params(state))
    model.reentrant = None
    torch.testing.assert_close(fz.evaluate(apply, state, batch[:, 1:]), model.eval()(batch[:, 1:]))
    step = fz.make_step(tx, lambda p, x: ref.next_token_loss(lambda x: apply(p, x), x))
    state, _ = step(state, ref.mine(batch))
    norms = []
    for rows in batch.chunk(2):
        (own := copy.deepcopy(model).train())(rows[:, :-1])
        norms.append(own.blocks[0].norm)
    for name in ("running_mean", "running_var"):
        expected = (getattr(norms[0], name) + getattr(norms[1], name)) / 2
        torch.testing.assert_close(state.params[f"blocks.0.norm.{name}"], expected)
    assert state.params["blocks.0.norm.num_batches_tracked"] == 1
    return state, step


def check_buffers_resume(reentrant, folder):
    state, step = check_buffers(reentrant)
    fz.save(folder, state)
    loaded, batch = fz.load(folder, state), ref.mine(ref.tokens(1))
    ref.assert_same_bits(step(loaded, batch)[0].params, step(state, batch)[0].params)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_running_statistics_start_from_meta_average_over_ranks_and_resume(ranks, reentrant, tmp_path):
    ranks(2, check_buffers_resume, reentrant, tmp_path)


def check_precision(dtype, options):
    """Stage 0 is compared with plain PyTorch elsewhere; here the rounding must be the very same."""
    results = []
    for stage in (0, 3):
        scale = 256.0 if dtype == torch.float16 else 1.0
        tx = chain(stage, fz.mixed_precision(dtype, loss_scale=scale, **options), fz.sgd(0.1), **TIGHT)
        batches = [ref.mine(ref.tokens(step)) for step in range(3)]
        state, history = ref.train(tx, ref.LM(tied=True, reentrant=False), ref.next_token_loss, batches)
        results.append((fz.full_params(state), history))
    ref.assert_same_bits(results[0][0], results[1][0])
    batches = [ref.tokens(step) for step in range(3)]
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
    _, expected = ref.train_reference(ref.LM(tied=True), optimizer, ref.next_token_loss, batches)
    ref.assert_same_history(history, expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"keep_fp32": "*.norm.*"}], ids=str)
def test_every_precision_rounds_as_it_does_unsharded(ranks, dtype, options):
    ranks(2, check_precision, dtype, options)


def check_batch_norm(dtype):
    def build():
        return nn.Sequential(*ref.mlp(), nn.BatchNorm1d(5))

    tx, batches = chain(3, fz.mixed_precision(dtype, loss_scale=64), fz.sgd(0.1, 0.9)), [ref.rows(0)] * 3
    state, history = ref.train(tx, build(), ref.mse, batches)
    trained, expected = ref.train_reference(build(), sgd, ref.mse, batches)
    ref.assert_same_history(history, expected, 4 * torch.finfo(dtype).eps)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(fz.full_params(state), trained.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_batch_norm_trains_in_a_16_bit_model(ranks, dtype):
    ranks(2, check_batch_norm, dtype)


def check_stateless_call():
    torch.manual_seed(0)
    model = nn.Linear(4, 4).double()
    params = {name: weight.detach() for name, weight in model.named_parameters()}
    _, apply = fz.from_module(model)

    def loss_of(p, step, rank):
        x = noise(step, rank, 3, 4)
        grads = torch.func.vmap(torch.func.grad(lambda p, row: apply(p, row).sin().sum()), (None, 0))(p, x)
        return F.softplus(torch.func.functional_call(model, p, x)).mean() + grads["weight"].square().mean()

    check_function(params, loss_of)


def test_apply_and_functional_call_work_under_torch_func(ranks):
    ranks(2, check_stateless_call)
