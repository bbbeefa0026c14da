"""Traces the code between column-wise layers and their row-wise layer, which sees a block of the features.

The column-wise layers get a prime times their width, so that `locality` can follow the features as it follows
tokens. Each module runs by itself, and so is judged even if the model around it cannot run on text.
"""

import copy
import inspect
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from fzero import _transformers
from fzero._torch import Operator
from fzero.hf.parallel.locality import objection, token_dims
from fzero.hf.parallel.meta_run import MetaRun, scratch_copy, undisturbed
from fzero.hf.parallel.styles import COLUMNS, ROWS
from fzero.hf.parallel.tensor_plan import PlannedLayer, linear_in, owner_of

_PRIMES = (1009, 1013, 1019, 1021)
_BATCH = (2, 3)
_ATTENTION = "fzero_features"


class FeatureUse(NamedTuple):
    mixed: set[str]  # the paths of layers between which some operator needs all features, as a mean does
    dropouts: set[nn.Module]  # that get a block of features


def trace_features(model: nn.Module, entries: list[PlannedLayer]) -> FeatureUse:
    """`model` stays as it is."""
    scratch, use = scratch_copy(model), FeatureUse(set(), set())
    paths = {module: path for path, module in model.named_modules()}
    AttentionInterface.register(_ATTENTION, _attention)
    entries = [entry for entry in entries if entry.style in (COLUMNS, ROWS)]
    for owner in dict.fromkeys(owner_of(entry) for entry in entries if entry.style == ROWS):
        within = [entry for entry in entries if owner in entry.parents]
        trace = _Trace(scratch, paths[owner], within)
        trace.run()
        if trace.mixes:
            use.mixed.update(entry.path for entry in within)
        else:
            use.dropouts.update(model.get_submodule(path) for path, cut in trace.dropouts.items() if all(cut))
    return use


class _Trace(MetaRun):
    def __init__(self, scratch: nn.Module, path: str, entries: list[PlannedLayer]) -> None:
        super().__init__()
        self._scratch, self._path, self._entries = scratch, path, entries
        self._owner: Any = scratch.get_submodule(path)
        sizes = {size for x in self._owner.parameters() for size in x.shape if size}
        self._prime = next(prime for prime in _PRIMES if all(size % prime for size in sizes))
        self.mixes = False
        self.dropouts: dict[str, list[bool]] = defaultdict(list)  # for each call, whether it got a block

    def run(self) -> None:
        """Code that fails on these stand-ins is judged as far as it ran."""
        with suppress(Exception), undisturbed(), torch.no_grad():
            self._stand_in()
            inputs = self._inputs()
            with self:
                self._owner(**inputs)

    def __torch_dispatch__(self, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.mixes = self.mixes or objection(func, args, kwargs or {}, result, self._prime) is not None
        return result

    def _stand_in(self) -> None:
        for entry in self._entries:
            if isinstance(entry.target, nn.Module):
                width = linear_in(entry.target).out_features * (self._prime if entry.style == COLUMNS else 1)
                vars(self._scratch.get_submodule(entry.path))["forward"] = partial(_features, width)
        for path, module in self._owner.named_modules(prefix=self._path):
            if isinstance(module, nn.Dropout) and module.p:
                module.register_forward_pre_hook(partial(self._note_dropout, path))
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                vars(module)["config"] = config = copy.copy(config)
                _transformers.set_attention(config, _ATTENTION)

    def _inputs(self) -> dict[str, Any]:
        """The hidden states, rotary embeddings for attention, and None for whatever else is required."""
        first, *others = inspect.signature(self._owner.forward).parameters.values()
        required = [x for x in others if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
        inputs: dict[str, Any] = {each.name: None for each in required}
        inputs[first.name] = torch.empty(*_BATCH, linear_in(self._owner).in_features, device="meta")
        size = getattr(self._owner, "qk_rope_head_dim", None) or getattr(self._owner, "head_dim", None)
        if size and any(each.name == "position_embeddings" for each in others):
            inputs["position_embeddings"] = (torch.empty(*_BATCH, size, device="meta"),) * 2
        return inputs

    def _note_dropout(self, path: str, dropout: nn.Module, args: tuple[Tensor]) -> None:
        self.dropouts[path].append(token_dims(args[0], self._prime) == [args[0].ndim - 1])


def _features(width: int, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Every attention function treats each head by itself."""
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1]), None
