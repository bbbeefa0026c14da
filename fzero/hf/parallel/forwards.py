"""Puts a function around a module's forward. A hook would not do: peft calls `forward` itself."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fzero._torch import compiled_inner
from fzero.errors import FzeroError


class Around:
    """Stands in for a method, and gives `handler` that method before the arguments."""

    def __init__(self, own: Callable[..., Any], handler: Callable[..., Any]) -> None:
        self.own, self.handler = own, handler
        self.__signature__ = inspect.signature(own)  # `generate` chooses its arguments by it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.own, *args, **kwargs)


def surround(module: nn.Module, handler: Callable[..., Any], method: str = "forward") -> None:
    vars(module)[method] = Around(getattr(module, method), handler)


def takes_keyword(module: nn.Module, name: str) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def positional_names(module: nn.Module) -> tuple[str, ...]:
    """Of the arguments of its forward. A wrapper that takes any has those of the module in it."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    children = list(module.children())
    return positional_names(children[0]) if not names and len(children) == 1 else names


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names[: len(args)], args, strict=True)) | kwargs


def wants_tuple(config: Any, named: dict[str, Any]) -> bool:
    """Whether the call, or else the config, turns `return_dict` off."""
    given = named.get("return_dict")
    return given is False or (given is None and not config.return_dict)


def outermost_model(module: nn.Module) -> Any:
    """The model of transformers within any wrappers, such as peft's."""
    return next(each for each in module.modules() if isinstance(each, PreTrainedModel))


def path_in(root: nn.Module, module: nn.Module) -> str:
    return next(path for path, each in root.named_modules() if each is module)


def decoder_layers(model: Any) -> list[nn.Module]:
    """The layers of the text model: the largest of its outermost lists."""
    decoder = model.get_decoder()
    if not hasattr(decoder, "config"):  # transformers has taken a head that is called `decoder` for it
        decoder = model
    stacks = {path: x for path, x in decoder.named_modules() if isinstance(x, nn.ModuleList) and len(x)}
    if not stacks:
        raise FzeroError(f"parallelize finds no list of layers in {type(model).__name__}")
    path = max(stacks, key=lambda path: (-path.count("."), len(list(stacks[path].modules()))))
    # torch.compile's wrapper is made anew in each copy of the model, and would lose a change.
    return list(dict.fromkeys(compiled_inner(layer) or layer for layer in stacks[path]))


def models_around(model: nn.Module, layer: nn.Module) -> list[Any]:
    """The models of transformers that hold `layer`, from the outermost to its decoder."""
    return [x for x in model.modules() if isinstance(x, PreTrainedModel) and layer in x.modules()]


def spare_patched_head(model: nn.Module) -> None:
    """A forward that a library has replaced, as TRL's fused head does, may read the head's weight itself."""
    outer = outermost_model(model)
    if "forward" in vars(outer) and (head := outer.get_output_embeddings()) is not None:
        outer.tp_plan.pop(path_in(outer, head), None)
