"""Names what a module has, or gains in its forward, that a dict of tensors cannot hold."""

import warnings
from collections.abc import Sequence
from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn

from fzero._torch import own_buffers, own_modules, own_parameters, state_dict_hooks, unsaved_buffers
from fzero.errors import FzeroError
from fzero.params.views import ParamView


def check_module(module: nn.Module) -> None:
    extras = []
    for path, each in module.named_modules():
        name = f"{path!r} ({type(each).__name__})" if path else type(each).__name__
        if isinstance(each, torch.jit.ScriptModule):
            raise FzeroError(
                f"{name} is a TorchScript module, which cannot be bound to other weights; pass the module as "
                "it was before torch.jit.script or trace, or use torch.compile"
            )
        places = set(vars(each).get("hf_device_map", {}).values())
        if len(places) > 1 or getattr(vars(each).get("_hf_hook"), "offload", False):
            raise FzeroError(
                f"accelerate has spread {name} over devices or offloaded it, and it would move the weights "
                "by itself; load the model without a device_map, as the layout places them"
            )
        if type(each).get_extra_state is not nn.Module.get_extra_state:
            extras.append(f"get_extra_state of {name}")
        elif state_dict_hooks(each):
            extras.append(f"the state_dict hook of {name}")
    if extras:
        warnings.warn(
            f"fzero: checkpoints and exports hold parameters and buffers alone, and leave out {extras[0]}; "
            "keep such state in a buffer, or pass it to fz.save as extra=",
            stacklevel=3,
        )


class NewState:
    """Finds the parameters and persistent buffers that a bound module has gained, which a step would lose."""

    def __init__(self, bound: nn.Module, modules: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        self._bound, self._tensors = bound, tensors
        self._buffers = {id(table): set(_filled(table)) for table in filter(None, map(own_buffers, modules))}
        self._tables = [*map(own_parameters, modules), *map(own_buffers, modules), *map(own_modules, modules)]
        self._held = self._contents()

    def check(self) -> None:
        held = self._contents()
        if len(held) == len(self._held) and all(map(is_, held, self._held)):
            return
        known = set(map(id, self._tensors))
        for path, module in self._bound.named_modules():
            for name, x in own_parameters(module).items():
                # A plain tensor here was computed from the weights, and passes its gradient on to them.
                if isinstance(x, nn.Parameter) and not isinstance(x, ParamView) and id(x) not in known:
                    raise FzeroError(_lost("parameter", path, name, "create it before from_module"))
            buffers = own_buffers(module)
            old = self._buffers.get(id(buffers), set()) | unsaved_buffers(module)
            for name in _filled(buffers):
                if name not in old and id(buffers[name]) not in known:
                    fix = "register it before from_module, or as a cache with persistent=False"
                    # Made anew in each step, a cache still gives the right values.
                    warnings.warn(f"fzero: {_lost('buffer', path, name, fix)}", stacklevel=2)
        self._held = held

    def _contents(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._tables))))


def _filled(table: dict[str, Tensor | None]) -> list[str]:
    return [name for name, tensor in table.items() if tensor is not None]


def _lost(kind: str, path: str, name: str, fix: str) -> str:
    where = f"{path}.{name}".removeprefix(".")
    return f"the forward made a new {kind} {where!r}, which the state cannot keep; {fix}"
