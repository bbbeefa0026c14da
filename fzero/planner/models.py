"""Stand-ins for a model: its shapes from a count or a config, and losses to run on them."""

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fzero.errors import FzeroError, check_count
from fzero.layout.tree import Tree
from fzero.nn.module import from_module
from fzero.planner import hugging_face
from fzero.planner.meter import META

_MOST = 10**15
_MOST_TOKENS = 10**10
_SEQUENCE = 4096
_OWN_LOSS = "give fz.plan the model's params with a loss_fn and a batch"
LossFn = Callable[[Any, Any], Any]


class Workload(NamedTuple):
    """What the model of a count or a config runs on, for one rank and step."""

    tokens: int
    sequence_length: int | None = None
    microbatches: int = 1
    recompute: bool = False

    def length(self, positions: int = _SEQUENCE) -> int:
        """Of a sequence. By default that is no longer than the model's `positions`."""
        tokens, length = check_count("plan", "tokens", self.tokens), self.sequence_length
        if tokens > _MOST_TOKENS:
            raise FzeroError(f"plan: tokens are those of one rank and step, so not {tokens:,}; give fewer")
        if length is None:  # a power of two, as some models count a few positions that hold no token
            length = min(_SEQUENCE, 2 ** (positions.bit_length() - 1), max(1, tokens // self.microbatches))
        return check_count("plan", "sequence_length", length)

    def batch(self, positions: int = _SEQUENCE) -> Tensor:
        """Token ids."""
        length, tokens = self.length(positions), int(self.tokens)
        if tokens % (least := length * self.microbatches):
            raise FzeroError(
                f"plan: {tokens:,} tokens do not make {self.microbatches} microbatch(es) of whole sequences "
                f"of {length:,}; use a multiple of {least:,}, or another sequence length"
            )
        return torch.empty(tokens // length, length, dtype=torch.int64, device=META)


class Model(NamedTuple):
    params: dict[str, Any]
    loss_fn: LossFn | None = None
    batch: Tensor | None = None


def read_model(source: float | str | os.PathLike[str], work: Workload | None) -> Model:
    """The model of a parameter count or of a config. With `work`, it has a loss and a batch."""
    if isinstance(source, str | os.PathLike):
        return _text_model(source, work) if work else Model(from_config(source))
    if work is None:
        return Model(from_count(source))
    return Model(from_count(source), partial(_transformer_loss, recompute=work.recompute), work.batch())


def from_count(count: float) -> dict[str, Tensor]:
    """The matrices of a transformer with exactly `count` parameters, about 128 times as wide as deep."""
    count = check_count("plan", "a parameter count", count)
    if count > _MOST:
        raise FzeroError(f"plan: a parameter count must be at most {_MOST:.0e}, not {count:.3g}")
    layers = max(1, round((count / 12 / 128**2) ** (1 / 3)))
    width = math.isqrt(count // (12 * layers))
    block = {
        "qkv": (3 * width, width),
        "out": (width, width),
        "up": (4 * width, width),
        "down": (width, 4 * width),
    }
    shapes: dict[str, tuple[int, ...]] = {"rest": (count - 12 * layers * width**2,)}
    shapes |= {f"blocks.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return {path: torch.empty(shape, device=META) for path, shape in shapes.items() if all(shape)}


def _transformer_loss(params: dict[str, Tensor], tokens: Tensor, recompute: bool) -> Tensor:
    """Runs the matrices of `from_count`. One wide head costs as much as many narrow ones."""
    loss = params["rest"].sum() if "rest" in params else 0
    blocks = [path.removesuffix("qkv") for path in params if path.endswith("qkv")]
    first = params[f"{blocks[0]}qkv"] if blocks else params["rest"]
    x = torch.empty(len(tokens), 1, tokens.shape[1], first.shape[-1], dtype=first.dtype, device=META)

    def run(block: str, x: Tensor) -> Tensor:
        query, key, value = F.linear(x, params[f"{block}qkv"]).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + F.linear(mixed, params[f"{block}out"])
        return x + F.linear(F.gelu(F.linear(x, params[f"{block}up"])), params[f"{block}down"])

    for block in blocks:
        x = checkpoint(run, block, x, use_reentrant=False) if recompute else run(block, x)
    return loss + x.sum()


def from_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The leaves of the model that a Hugging Face `config.json`, or a directory with one, describes."""
    return from_module(hugging_face.build(_config_file(path)))[0]


def _text_model(path: str | os.PathLike[str], work: Workload) -> Model:
    module, length = text_module(path, work)
    params, apply = from_module(module)
    return Model(params, text_loss(module, apply), work._replace(sequence_length=length).batch())


def text_module(path: str | os.PathLike[str], work: Workload) -> tuple[Any, int]:
    """The model of a config, ready to run on meta tensors, and the length of its sequences."""
    module: Any = hugging_face.build(_config_file(path))
    name = type(module).__name__
    if module.main_input_name != "input_ids":
        raise FzeroError(
            f"plan: {name} takes {module.main_input_name}, not tokens; plan without tokens, or {_OWN_LOSS}"
        )
    positions = hugging_face.positions(module)
    length = work.length(positions or _SEQUENCE)
    if positions and length > positions:
        warnings.warn(
            f"sequences of {length:,} are longer than the {positions:,} positions of this {name}",
            stacklevel=5,
        )
    hugging_face.fuse_attention(module)
    if work.recompute:
        hugging_face.recompute_layers(module)
    return module, length


def text_loss(module: Any, apply: Callable[..., Any]) -> LossFn:
    name, inputs = type(module).__name__, hugging_face.token_inputs(module)

    def loss_fn(params: Any, tokens: Tensor) -> Any:
        try:
            # The first output is the loss. Without labels it is the logits, or the last hidden state.
            return apply(params, **dict.fromkeys(inputs, tokens), use_cache=False)[0].mean()
        except FzeroError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise FzeroError(
                f"plan: {name} does not run on token ids on the meta device ({reason[:200]!r}); "
                f"plan without tokens, or {_OWN_LOSS}"
            ) from error

    return loss_fn


def _config_file(path: str | os.PathLike[str]) -> Path:
    file = Path(os.path.expanduser(path))
    file = file / "config.json" if os.path.isdir(file) else file
    if not os.path.isfile(file):
        raise FzeroError(
            f"there is no file {str(file)!r}; give a model's config.json, or a count such as 7e9"
        )
    return file


class _Use(torch.autograd.Function):
    """Reads a weight, and makes its gradient, as a layer does. `x` chains the layers together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rereads: bool, tied: bool) -> Tensor:
        # Backward reads a weight only to make the gradient of the layer's input.
        ctx.save_for_backward(*[weight] * (ctx.needs_input_grad[0] and rereads))
        ctx.shape, ctx.dtype, ctx.tied = weight.shape, weight.dtype, tied
        _read(weight)
        return torch.empty((), device=META)

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor) -> Any:  # type: ignore[override]
        for weight in ctx.saved_tensors:
            _read(weight)
        grad = torch.zeros(ctx.shape, dtype=ctx.dtype, device=META) if ctx.needs_input_grad[1] else None
        # Autograd adds a second gradient to the first in place, though not on the meta device.
        return x_grad, None if ctx.tied else grad, None, None


def _read(weight: Tensor) -> None:
    weight.new_zeros(())  # the cheapest operation that makes a lazy tensor gather


def layer_by_layer(tree: Tree, autocast: torch.dtype | None) -> LossFn:
    """A loss with no activations. It uses each weight in the tree's order, and tied ones again at the end."""
    weights = [leaf for leaf in tree.leaves if leaf.kind != "buffer"]
    matrices = {leaf.path.removesuffix("weight") for leaf in weights if len(leaf.shape) > 1}
    # A table is looked up, and a matrix's bias is added: backward needs neither again.
    once = {leaf.path for leaf in weights if leaf.origin.embedding} | {f"{layer}bias" for layer in matrices}
    uses = [(leaf, leaf.path not in once, bool(leaf.aliases)) for leaf in weights]
    uses += [(leaf, True, False) for leaf in weights if leaf.aliases]

    def loss_fn(params: Any, batch: Any) -> Tensor:
        tensors = tree.by_path(params)
        x = torch.empty((), device=META)
        for leaf, rereads, tied in uses:
            weight = tensors[leaf.path]
            if autocast and weight.ndim > 1 and weight.is_floating_point() and rereads:
                weight = weight.to(autocast)
            x = _Use.apply(x, weight, rereads, tied)
        return x

    return loss_fn
