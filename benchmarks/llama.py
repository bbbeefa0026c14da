"""A Llama in plain PyTorch, for the benchmarks that need its shape and not its weights."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import nn


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int


LLAMA_8B = Shape(layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocab=128256)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.q_proj = linear(shape.width, shape.width)
        self.k_proj = linear(shape.width, shape.kv_heads * self.head_width)
        self.v_proj = linear(shape.width, shape.kv_heads * self.head_width)
        self.o_proj = linear(shape.width, shape.width)

    def forward(self, x):
        projected = (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        heads = [each.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for each in projected]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate_proj = linear(shape.width, shape.hidden)
        self.up_proj = linear(shape.width, shape.hidden)
        self.down_proj = linear(shape.hidden, shape.width)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.self_attn, self.mlp = Attention(shape), MLP(shape)
        self.input_norm, self.mlp_norm = nn.RMSNorm(shape.width), nn.RMSNorm(shape.width)

    def forward(self, x):
        x = x + self.self_attn(self.input_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """It has no rotary positions, which hold no weights."""

    def __init__(self, shape):
        super().__init__()
        self.embed_tokens = nn.Embedding(shape.vocab, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm, self.lm_head = nn.RMSNorm(shape.width), linear(shape.width, shape.vocab)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))
