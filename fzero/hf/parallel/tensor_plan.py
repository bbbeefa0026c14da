"""Finds what a model's `tp_plan` names, among the wrappers of torch and peft."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from fzero import _peft
from fzero._torch import WRAPPED, own_modules, own_parameters
from fzero.errors import FzeroError
from fzero.hf.parallel.styles import COLUMNS, ROWS, STYLES, LayerSplit
from fzero.nn.libraries import is_pretrained, outermost

OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "proj")  # names of attention's last projection


class PlannedLayer(NamedTuple):
    """A layer, or a bare parameter such as attention sinks, that the plan cuts."""

    path: str  # in the module that `from_module` took
    name: str  # as its parent knows it
    target: Any  # with any adapter around it
    style: LayerSplit
    parents: tuple[Any, ...]  # from the model inwards

    def closed(self) -> "PlannedLayer":
        """The same, with a whole input and a whole output."""
        return self._replace(style=self.style._replace(closed=True))


def planned(module: nn.Module) -> list[PlannedLayer]:
    models: dict[str, Any] = dict(outermost(module, is_pretrained))
    if not any(model.tp_plan for model in models.values()):
        names = " and ".join(type(model).__name__ for model in models.values())
        raise FzeroError(
            f"parallelize: {names} has no tp_plan; leave tensor= out, or set model.tp_plan before from_module"
        )
    entries: dict[Any, PlannedLayer] = {}  # a layer that stands in several places counts once
    for prefix, model in models.items():
        for path, key, target, parents in _walk(model, prefix, "", ()):
            name = model.tp_plan.get(key) or model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", key))
            if name is not None and name not in STYLES:
                raise FzeroError(
                    f"parallelize: the tp_plan of {type(model).__name__} gives {path!r} the style {name!r}, "
                    f"which is none of {list(STYLES)}; take it out of model.tp_plan before from_module"
                )
            if name is not None and (style := STYLES[name]):
                entries.setdefault(target, PlannedLayer(path, key.rpartition(".")[2], target, style, parents))
    # A plan for attention may also name the last projection of another kind of layer, whose input is whole.
    fed = {parent for entry in entries.values() if entry.style == COLUMNS for parent in entry.parents}
    return [x.closed() if x.style == ROWS and owner_of(x) not in fed else x for x in entries.values()]


def owner_of(entry: PlannedLayer) -> nn.Module:
    """The innermost module around it that is more than a wrapper."""
    return next((x for x in reversed(entry.parents) if len(own_modules(x)) > 1), entry.parents[0])


def _walk(
    module: nn.Module, prefix: str, key: str, parents: tuple[nn.Module, ...]
) -> Iterator[tuple[str, str, Any, tuple[nn.Module, ...]]]:
    """All that lies within `module`: its path, the name that it had before any wrapping, and its parents."""
    parents = (*parents, module)
    for name, weight in own_parameters(module).items():
        if weight is not None:
            yield prefix + name, key + name, weight, parents
    for name, child in own_modules(module).items():
        for path, each in _stand_ins(prefix + name, child):
            yield path, key + name, each, parents
            yield from _walk(each, f"{path}.", f"{key}{name}.", parents)


def _stand_ins(path: str, module: nn.Module | None) -> Iterator[tuple[str, nn.Module]]:
    """The module, or what its wrapper runs in its place: peft's `modules_to_save` has several copies."""
    if module is None:
        return
    inner = {name: x for name, x in own_modules(module).items() if name in WRAPPED} or _peft.copies(module)
    for name, each in inner.items():
        yield from _stand_ins(f"{path}.{name}", each)
    if not inner:
        yield path, module


def heads_of(entry: PlannedLayer) -> int | None:
    """If the entry is a part of an attention layer, the number of heads in its features."""
    if entry.style.closed:
        return None
    for parent in reversed(entry.parents[1:]):
        sizes = (getattr(parent, name, None) for name in ("v_head_dim", "head_dim", "head_size"))
        size = next((size for size in sizes if isinstance(size, int)), None)
        layers = {name.rpartition(".")[2]: x for name, x in parent.named_modules()}
        output = next((layers[name] for name in OUTPUT_PROJECTIONS if name in layers), None)
        if size and output is not None and "Attention" in type(parent).__name__:
            heads = linear_in(output).in_features // size
            keys = {"k_proj", "v_proj"} & set(entry.path.split("."))
            return linear_in(layers["v_proj"]).out_features // size if keys and "v_proj" in layers else heads
    return None


def linear_in(layer: nn.Module) -> Any:
    return next(each for each in layer.modules() if hasattr(each, "in_features"))


def reader_of(entry: PlannedLayer) -> str | None:
    """The class of a module that reads the layer's weight, and so would take a block for the whole."""
    kinds: list[Any] = [type(parent) for parent in entry.parents]
    return next((kind.__name__ for kind in kinds if entry.name in _weights_read(kind)), None)


@cache
def _weights_read(kind: type) -> set[str]:
    """Each `name` for which `name.weight` occurs in the forward, or in a getter that it may call."""
    names = set()
    for attribute in dir(kind):
        method = inspect.getattr_static(kind, attribute)
        if attribute.startswith(("forward", "get_")) and inspect.isfunction(method):
            steps = [(x.opname, x.argval) for x in dis.get_instructions(inspect.unwrap(method))]
            for (_, name), step, (_, use) in zip(steps, steps[1:], steps[2:], strict=False):
                if step == ("LOAD_ATTR", "weight") and use not in ("dtype", "device"):
                    names.add(str(name))
    return names
