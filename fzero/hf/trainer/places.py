"""Puts other tensors in the places of a module's own. A quantised weight is made again around other parts."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from fzero._torch import own_buffers, own_parameters, share_gradient_hooks
from fzero.nn.quantised import is_quantised, with_parts


class Attribute(NamedTuple):
    layer: nn.Module
    table: dict[str, Any]  # its parameters or its buffers
    name: str
    tensor: Tensor


def places(module: nn.Module) -> Iterator[Attribute]:
    for layer in module.modules():
        for table in (own_parameters(layer), own_buffers(layer)):
            yield from [Attribute(layer, table, name, x) for name, x in table.items() if x is not None]


def replace_all(
    module: nn.Module, change: Callable[[Tensor, str, Tensor], Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Replaces each part with `change(tensor, suffix, part)`, and returns the old tensors with the new.

    A plain tensor is its own only part, with no suffix. Ties, hooks and attributes are kept.
    """
    made: dict[tuple[int, str], Tensor] = {}
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for layer, _, name, old in list(places(module)):

        def once(suffix: str, part: Tensor, old: Tensor = old) -> Tensor:
            if (id(old), suffix) not in made:
                made[id(old), suffix] = change(old, suffix, part)
            return made[id(old), suffix]

        new = with_parts(layer, name, once) if is_quantised(old) else once("", old)
        if new is not old and not is_quantised(old):
            share_gradient_hooks(old, new)
            vars(new).update(vars(old))
        if new is not old:
            setattr(layer, name, pairs.setdefault(id(old), (old, new))[1])
    return list(pairs.values())


@contextmanager
def swapped(module: nn.Module, held: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> Iterator[None]:
    """In this block the module has `params` in place of `held`, and as the parts of quantised weights."""
    paths, everywhere = {id(tensor): path for path, tensor in held.items()}, list(places(module))
    plain = [place for place in everywhere if id(place.tensor) in paths and not is_quantised(place.tensor)]

    def of_this_call(suffix: str, part: Any) -> Tensor:
        return params[part.path] if hasattr(part, "path") else part

    with ExitStack() as stack:
        for _, table, name, tensor in plain:
            stack.callback(table.__setitem__, name, tensor)
            table[name] = params[paths[id(tensor)]]
        for layer, _, name, _ in (place for place in everywhere if is_quantised(place.tensor)):
            # Such a layer keeps parts in its attributes too, so it gets copies of them all.
            stack.callback(object.__setattr__, layer, "__dict__", vars(layer))
            copies = {key: copy.copy(x) if isinstance(x, dict) else x for key, x in vars(layer).items()}
            object.__setattr__(layer, "__dict__", copies)
            own_parameters(layer)[name] = with_parts(layer, name, of_this_call)
        yield
