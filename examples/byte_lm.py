"""A tiny language model of bytes, and text for it: the sample material of several examples."""

import pydoc_data.topics
from pathlib import Path

import torch
from torch import nn


class ByteLM(nn.Module):
    def __init__(self, context, width=64, layers=2):
        super().__init__()
        self.embed, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        x = (self.embed(tokens) + self.places.weight[:length]) / 8
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(x)

    def complete(self, prompt, length):
        """Samples `length` bytes after `prompt`, which is one row."""
        for _ in range(length):
            scores = self(prompt[None, -len(self.places.weight) :])[0, -1].float()
            prompt = torch.cat([prompt, (scores / 0.7).softmax(0).multinomial(1)])
        return bytes(prompt.tolist()).decode(errors="replace")


def rows_of(path, length, at_least=1):
    """A file's bytes in rows of `length`. Without a path, the text is Python's own help."""
    try:
        text = Path(path).expanduser().read_bytes() if path else None
    except OSError as error:
        raise SystemExit(f"cannot read the text {path}: {error.strerror}") from None
    if text is None:
        text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode()
    if len(text) < at_least * length:
        raise SystemExit(f"{path} has {len(text)} bytes, but training needs at least {at_least * length}")
    return torch.tensor(list(text)).unfold(0, length, length)
