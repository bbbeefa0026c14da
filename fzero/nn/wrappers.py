"""Takes wrappers out of a copy of a module tree, and keeps track of its tensors' names."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from fzero._torch import WRAPPED, own_buffers, own_modules, own_parameters
from fzero.nn.libraries import has_adapters


def unwrapped(module: nn.Module, inner: Callable[[nn.Module], nn.Module | None] | None = None) -> nn.Module:
    """Without the wrappers of torch.compile and activation checkpointing, and any that `inner` opens."""
    children = own_modules(module)
    held = next((children[name] for name in WRAPPED if name in children), inner(module) if inner else None)
    if held is not None:
        return unwrapped(held, inner)
    for name, child in children.items():
        if child is not None:
            children[name] = unwrapped(child, inner)
    return module


def bare(module: nn.Module) -> tuple[nn.Module, dict[str, str]]:
    """Without peft's wrappers either. It also gives the new name of each tensor that remains, by its old."""
    before = list(_places(module))
    if has_adapters(module):
        from fzero import _peft

        module = unwrapped(module, _peft.inner)
    else:
        module = unwrapped(module)
    # A submodule that stands in several places has its names in the same order before and after.
    after: dict[tuple[int, str], list[str]] = {}
    for name, layer, attribute in _places(module):
        after.setdefault((id(layer), attribute), []).append(name)
    names = {}
    for name, layer, attribute in before:
        if places := after.get((id(layer), attribute)):
            names[name] = places.pop(0)
    return module, names


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    return {name: table_of(layer, attribute)[attribute] for name, layer, attribute in _places(module)}


def put(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    table_of(module.get_submodule(path), attribute)[attribute] = tensor


def table_of(layer: nn.Module, attribute: str) -> dict[str, Tensor]:
    return own_buffers(layer) if attribute in own_buffers(layer) else own_parameters(layer)


def _places(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, layer in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (own_parameters(layer) | own_buffers(layer)).items():
            if tensor is not None:
                yield f"{path}.{attribute}".removeprefix("."), layer, attribute
