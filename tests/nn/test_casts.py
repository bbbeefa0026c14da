"""Float buffers and exact inputs in 16-bit runs."""

import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, check_module, noise


class Positional(nn.Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.pe, self.layer = nn.Buffer(noise(9, 9, 3, 4, dtype=torch.float32)), make()

    def forward(self, x):
        x = x + self.pe
        output = (
            self.layer(x, key=x, value=x) if isinstance(self.layer, nn.MultiheadAttention) else self.layer(x)
        )
        return output[0] if isinstance(output, tuple) else output


class Bare(nn.Linear):
    def forward(self, x):
        return x @ self.weight


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(3, 2, 2),
    lambda: nn.MultiheadAttention(4, 2),
    lambda: nn.GRU(4, 2),
    lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, norm_first=True),
]


def loss_of(forward, step, rank):
    return forward(noise(step, rank, 2, 3, 4, dtype=torch.float32)).float().sin().mean()


def in_16_bits(dtype=torch.bfloat16, **options):
    return chain(3, fz.mixed_precision(dtype, loss_scale=64, **options), fz.sgd(0.1, momentum=0.9), **TIGHT)


def check_float_buffer(dtype):
    for make in LAYERS:
        model = Positional(make)
        state, _, _ = check_module(model, loss_of, in_16_bits(dtype), tolerance=4 * torch.finfo(dtype).eps)
        ref.assert_same_bits(state.params["pe"], model.pe)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float_buffer_may_flow_into_16_bit_layers_and_stays_exact(ranks, dtype):
    ranks(2, check_float_buffer, dtype)


def check_bare_product():
    model = Positional(lambda: Bare(4, 4))
    with pytest.raises(RuntimeError, match=r"buffers such as \['pe'\].*autocast=True"):
        check_module(model, loss_of, in_16_bits())
    check_module(model, loss_of, in_16_bits(autocast=True), tolerance=4 * torch.finfo(torch.bfloat16).eps)


def test_an_operation_outside_torchs_layers_names_the_buffer_and_a_fix_that_works(ranks):
    ranks(2, check_bare_product)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.time = nn.Linear(4, 4), nn.Linear(2, 4)

    def forward(self, x, t):
        return self.image(x) + self.time(torch.stack([t.sin(), t.cos()], -1))


def check_timestep():
    def timed(forward, step, rank):
        return loss_of(lambda x: forward(x, torch.tensor(997.3)), step, rank)

    tolerance = 4 * torch.finfo(torch.bfloat16).eps
    check_module(Denoiser(), timed, in_16_bits(), tolerance=tolerance, cast_inputs=False)
    with pytest.raises(AssertionError, match="not close"):
        check_module(Denoiser(), timed, in_16_bits(), tolerance=tolerance)


def test_a_timestep_stays_exact_without_cast_inputs(ranks):
    ranks(2, check_timestep)


def test_a_compiled_model_with_a_float_buffer_compiles_once():
    graphs = []
    model = torch.compile(Positional(LAYERS[0]), backend=lambda graph, _: graphs.append(graph) or graph)
    _, history = ref.train(in_16_bits(), model, lambda forward, n: loss_of(forward, n, 0), range(3))
    assert len(graphs) == 1 and len(history) == 3
