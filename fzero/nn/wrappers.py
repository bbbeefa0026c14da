"""Takes the wrappers of torch.compile and of activation checkpointing out of a module tree."""

from collections.abc import Callable

from torch import nn

from fzero._torch import WRAPPED, own_modules


def unwrapped(module: nn.Module, inner: Callable[[nn.Module], nn.Module | None] | None = None) -> nn.Module:
    """Changes `module` in place, so pass a copy. `inner` says what a further kind of wrapper holds."""
    children = own_modules(module)
    held = next((children[name] for name in WRAPPED if name in children), inner(module) if inner else None)
    if held is not None:
        return unwrapped(held, inner)
    for name, child in children.items():
        if child is not None:
            children[name] = unwrapped(child, inner)
    return module
