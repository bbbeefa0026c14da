"""Ulysses: around each attention, ranks trade their part of the tokens for a part of the heads."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fzero import _transformers
from fzero.collectives import all_gather, all_to_all, axis_index, axis_size
from fzero.errors import FzeroError
from fzero.storage.device import seeded_torch

# The keyword under which a call's `Partition` travels from the decoder to each attention. Recomputation
# replays keywords, and so needs no state in the modules.
PARTITION = "fzero_partition"
# Keywords of attention functions that have a dimension of query heads, with that dimension.
BY_HEAD = {"s_aux": 0, "sinks": 0, "position_bias": -3}


@dataclass(frozen=True, eq=False)
class Partition:
    """How one call's tokens are divided. The parts differ by at most one token, and none is padded."""

    axis: str
    index: int
    lengths: tuple[int, ...]
    positions: Tensor | None = None  # the layer's `position_ids`, whole

    @classmethod
    def of(cls, axis: str, tokens: int) -> "Partition":
        size = axis_size(axis)
        return cls(axis, axis_index(axis), tuple(tokens // size + (n < tokens % size) for n in range(size)))

    @property
    def whole(self) -> int:
        return sum(self.lengths)

    @property
    def own(self) -> int:
        return self.lengths[self.index]

    def part(self, x: Tensor, dim: int) -> Tensor:
        return x.narrow(dim, sum(self.lengths[: self.index]), self.own)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        return all_gather(x, self.axis, dim).contiguous()

    def own_randomness(self, device: torch.device) -> AbstractContextManager[int]:
        """Ranks along the axis have one stream of random numbers, and would repeat each other's dropout."""
        return seeded_torch(device, (int(torch.randint(2**62, (), device="cpu")), self.index))

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """From `(batch, heads, own tokens, size)` to `(batch, own tokens, heads, size)`."""
        size, heads = len(self.lengths), query.shape[1]
        if heads % size:
            raise FzeroError(
                f"{type(module).__name__} has {heads} query heads on this rank, which the {size} ranks along "
                f"{self.axis!r} cannot share; use a smaller axis"
            )
        copies = math.lcm(key.shape[1], size) // key.shape[1]
        if copies > 1:  # so that each rank gets those key heads that its queries read
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        query, key, value = self._to_heads(query, key, value)

        def own_heads(x: Any, dim: int) -> Any:
            if not (isinstance(x, Tensor) and x.ndim > max(dim, -dim - 1) and x.shape[dim] == heads):
                return x
            return x.narrow(dim, self.index * (heads // size), heads // size)

        kwargs = {name: own_heads(x, BY_HEAD[name]) if name in BY_HEAD else x for name, x in kwargs.items()}
        if kwargs.get("position_ids") is not None:  # flash attention finds packed sequences by them
            kwargs["position_ids"] = self.positions
        changes = {"num_key_value_groups": query.shape[1] // key.shape[1]}
        if hasattr(module, "sinks"):
            changes["sinks"] = own_heads(module.sinks, 0)
        output, _ = _run(_Seen(module, **changes), query, key, value, own_heads(mask, -3), **kwargs)
        return self._to_tokens(output)

    def _to_heads(self, *tensors: Tensor) -> list[Tensor]:
        """One all-to-all for all three, whose numbers and sizes of heads may differ."""
        size = len(self.lengths)
        # Each becomes (rank, token, batch, head and size).
        parts = [x.unflatten(1, (size, -1)).permute(1, 3, 0, 2, 4).flatten(3) for x in tensors]
        rows = all_to_all(torch.cat(parts, -1).flatten(0, 1), self.axis, sizes=[self.own] * size)
        received = rows.split([part.shape[-1] for part in parts], -1)
        return [
            got.unflatten(-1, (-1, x.shape[-1])).permute(1, 2, 0, 3).to(x.dtype)
            for got, x in zip(received, tensors, strict=True)
        ]

    def _to_tokens(self, output: Tensor) -> Tensor:
        rows = all_to_all(output.transpose(0, 1), self.axis, sizes=list(self.lengths))
        return rows.unflatten(0, (-1, self.own)).permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()


class _Seen:
    """An attention layer as the attention function must see it: with its first config, and its own heads."""

    def __init__(self, module: Any, **changes: Any) -> None:
        vars(self).update(changes, layer=module, config=module.config.fzero_config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def route_attention(layers: list[nn.Module]) -> None:
    """Only the layers get another implementation. The decoder keeps its own, and makes whole masks for it."""
    routed: dict[int, PreTrainedConfig] = {}
    for module in {each for layer in layers for each in layer.modules()}:
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            if id(config) not in routed:
                routed[id(config)] = _routed(config)
            vars(module)["config"] = routed[id(config)]


def _routed(config: PreTrainedConfig) -> PreTrainedConfig:
    # Layers look for "flash" in the name, so it includes the first one.
    name = f"fzero_sequence_{_transformers.attention_of(config)}"
    AttentionInterface.register(name, _attention)
    routed = copy.copy(config)
    _transformers.set_attention(routed, name)
    vars(routed)["fzero_config"] = config
    return routed


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if (partition := kwargs.pop(PARTITION, None)) is None:
        return _run(_Seen(module), query, key, value, attention_mask, **kwargs)
    return partition.attend(module, query, key, value, attention_mask, kwargs), None


def _run(seen: _Seen, *args: Any, **kwargs: Any) -> Any:
    name = _transformers.attention_of(seen.config)
    function = eager_function(seen.layer) if name == "eager" else ALL_ATTENTION_FUNCTIONS[name]
    return function(seen, *args, **kwargs)


def eager_function(module: nn.Module) -> Callable[..., Any]:
    """Eager attention is in no registry: each file of models has its own."""
    function = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    return function or partial(_no_eager, type(module).__name__)


def _no_eager(name: str, *args: Any, **kwargs: Any) -> None:
    raise FzeroError(
        f"sequence parallelism finds no eager_attention_forward beside {name}; load the model with "
        'attn_implementation="sdpa"'
    )
