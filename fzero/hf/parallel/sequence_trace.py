"""Traces a decoder on a part of a sequence, to show that only its attention functions need the rest.

It looks at every operator between the first layer and the gather, so it needs no list of architectures.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fzero._torch import Operator
from fzero.errors import FzeroError
from fzero.hf.parallel.forwards import by_name, positional_names, surround
from fzero.hf.parallel.locality import objection, tensors_in, token_dims
from fzero.hf.parallel.meta_run import MetaRun, scratch_copy, undisturbed
from fzero.hf.parallel.ulysses import BY_HEAD, PARTITION, route_attention

_BATCH = 2
_NO_KEYWORDS = "does not get the keywords of the call, as the attention interface requires"
# Primes p for which 2p - 1 is one too: the numbers of tokens in a part and in the whole.
_PARTS = (1009, 499, 211, 97, 37, 31, 19)


@dataclass
class Findings:
    gathers_early: bool  # after the last layer, as what follows it in the decoder needs all tokens
    arguments: dict[str, int | None] = field(default_factory=dict)  # of the layers, with their dim of tokens
    outputs: dict[str, int | None] = field(default_factory=dict)  # likewise for the decoder's outputs
    heads: dict[str, int] = field(default_factory=dict)  # query heads, by the path of each attention


class _Refusal(FzeroError):
    pass


def trace(model: nn.Module, decoder: str, layers: list[str]) -> Findings:
    """`decoder` and `layers` are paths in `model`, which stays as it is."""
    long, short, *_ = _primes_for(model.get_submodule(decoder))

    def run(tokens: int, *, gathers_early: bool, padded: bool = True) -> _Trace:
        return _Trace(model, decoder, layers, tokens, Findings(gathers_early)).run(padded=padded)

    try:
        first = run(long, gathers_early=False)
    except _Refusal:
        # A layer that mixes tokens trips over the whole padding mask. Without one, it shows what it does.
        run(long, gathers_early=True, padded=False)
        first = run(long, gathers_early=True)
    first.check_same_numbers(run(short, gathers_early=first.findings.gathers_early))
    return first.findings


class _Trace(MetaRun):
    """It also stands in for the `Partition` of the call."""

    def __init__(
        self, model: nn.Module, decoder: str, layers: list[str], tokens: int, findings: Findings
    ) -> None:
        super().__init__()
        scratch = scratch_copy(model)
        self._paths = {module: path for path, module in scratch.named_modules()}
        self._decoder: Any = scratch.get_submodule(decoder)
        self._layers = [scratch.get_submodule(path) for path in layers]
        self.findings, self._unseen = findings, list(self._layers)
        self._running: list[nn.Module] = []
        self._watching = False
        self._numbers: list[tuple[nn.Module, list[Any]]] = []  # that went into arithmetic
        self._own = tokens
        self._whole = 2 * self._own - 1
        if hasattr(self._decoder, "layerdrop"):
            vars(self._decoder)["layerdrop"] = 0.0
        route_attention(self._layers)
        for module in self._decoder.modules():
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave)
        for layer in self._layers:
            surround(layer, partial(self._layer, layer, positional_names(layer)))

    def run(self, *, padded: bool) -> "_Trace":
        tokens = torch.zeros(_BATCH, self._whole, dtype=torch.int64, device="meta")
        options: dict[str, Any] = {
            PARTITION: self,
            "attention_mask": tokens if padded else None,
            "use_cache": False,
        }
        options |= {"return_dict": True, "output_attentions": False}
        options |= {"output_hidden_states": True, "output_router_logits": True}
        try:
            with undisturbed(), torch.no_grad(), self:
                outputs = self._decoder(input_ids=tokens, **options)
        except _Refusal:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise self._refusal(f"fails in a trace on a part of the tokens ({reason})") from error
        if self._unseen:
            raise self._refusal("does not run on text alone, so it cannot be traced", self._unseen[0])
        if "logits" in outputs and self._watching:
            raise self._refusal("has its head in the same forward, where a loss would see a part")
        for name, value in outputs.items():
            self.findings.outputs[name] = self._dim_of(name, value, self._own)
        return self

    def check_same_numbers(self, other: "_Trace") -> None:
        """A factor that Python computes from the length of a part shows in no shape."""
        for (module, numbers), (_, others) in zip(self._numbers, other._numbers, strict=False):
            if numbers != others:
                raise self._refusal("computes with the number of tokens, and would count only a part", module)

    def __torch_dispatch__(self, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._watching and (reason := objection(func, args, kwargs or {}, result, self._own)):
            raise self._refusal(reason)
        if self._watching and torch.Tag.pointwise in func.tags:
            self._numbers.append((self._running[-1], [x for x in args if isinstance(x, int | float)]))
        return result

    def _layer(
        self, layer: nn.Module, names: tuple[str, ...], own: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if PARTITION not in kwargs:
            raise self._refusal(_NO_KEYWORDS)
        if layer in self._unseen:
            self._unseen.remove(layer)
        self._watching = False
        named = {name: self._argument(name, x) for name, x in by_name(names, args, kwargs).items()}
        self._watching = True
        output = own(*[named.pop(name) for name in names[: len(args)]], **named)
        if self.findings.gathers_early and layer is self._layers[-1]:
            self._watching = False
            hidden = tensors_in(output)[0]
            whole = hidden.new_empty([self._whole if size == self._own else size for size in hidden.shape])
            return whole if isinstance(output, Tensor) else (whole, *output[1:])
        return output

    def _argument(self, name: str, value: Any) -> Any:
        known = self.findings.arguments
        # Masks and biases have the tokens twice. They stay whole, for the attention function.
        if "mask" in name or any(x.shape.count(self._whole) > 1 for x in tensors_in(value)):
            known[name] = None
            return value
        if (dim := self._dim_of(name, value, self._whole)) is None:
            if tensors_in(value):
                known.setdefault(name, None)
            return value
        if known.get(name) not in (None, dim):
            raise self._refusal(f"gets {name} in another shape than an earlier layer does")
        known[name] = dim

        def part(x: Any) -> Any:
            whole = isinstance(x, Tensor) and token_dims(x, self._whole)
            return x.narrow(dim, 0, self._own).contiguous() if whole else x

        return optree.tree_map(part, value)

    def _dim_of(self, name: str, value: Any, tokens: int) -> int | None:
        """Counted from the end. An output may have its rows of the batch in that dimension too."""
        found = {(dim - x.ndim, x.shape[dim]) for x in tensors_in(value) for dim in token_dims(x, tokens)}
        dims, sizes = {dim for dim, _ in found}, {size for _, size in found}
        if len(dims) > 1 or sizes - ({tokens, _BATCH * tokens} if tokens == self._own else {tokens}):
            raise self._refusal(f"has the tokens of {name} in a shape that cannot be cut")
        return next(iter(dims), None)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        for x in (query, key, value):
            if x.ndim != 4 or (x.shape[0], x.shape[2]) != (_BATCH, self._own):
                raise self._refusal("attends in blocks, or to other keys than one for each token")
        for name, x in (kwargs | {"attention_mask": mask}).items():
            of_part = any(token_dims(each, self._own) for each in tensors_in(x))
            unknown = tensors_in(x) and name not in (*BY_HEAD, "attention_mask", "position_ids")
            if unknown or (of_part and name != "position_ids"):
                raise self._refusal(f"gives the attention function its own {name}")
        self.findings.heads[self._paths[module]] = query.shape[1]
        return query.new_empty(_BATCH, self._own, query.shape[1], value.shape[-1])

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running.append(module)
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if self._watching and PARTITION not in kwargs and code and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            raise self._refusal(_NO_KEYWORDS)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()

    def _refusal(self, reason: str, module: nn.Module | None = None) -> _Refusal:
        if module is None:
            module = self._running[-1] if self._running else self._decoder
        return _Refusal(
            f"sequence parallelism cannot split {self._paths[module] or 'the model'!r}: this "
            f"{type(module).__name__} {reason}. Leave sequence= out; tiled_loss=True and activation "
            "checkpointing also save memory"
        )


def _primes_for(decoder: Any) -> list[int]:
    """Lengths of parts that are no factor of any of the model's sizes, and that its positions allow."""
    sizes = {size for x in decoder.parameters() for size in x.shape if size}
    free = [part for part in _PARTS if all(size % part and size % (2 * part - 1) for size in sizes)]
    longest = getattr(decoder.config, "max_position_embeddings", None) or 2 * _PARTS[0]
    return [part for part in free[:-2] if 2 * part - 1 <= longest] + free[-2:]
