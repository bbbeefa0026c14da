"""Warns of changes to a module after `from_module`, which `apply` does not follow."""

import dis
import inspect
import warnings
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from torch import Tensor, nn

from fzero._torch import BUFFERS, IDLE_TABLES, MODULES, PARAMETERS, own_parameters

# A call looks at a few submodules in turn, so its cost does not grow with the model. The first calls,
# before which most changes are made, look at all of them until they have used up the allowance.
_PER_CALL, _ALLOWANCE = 8, 2048
_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, set, tuple)
# A model of transformers adds these hooks to itself when it needs them, and so does each bound copy.
_SELF_INSTALLED = "transformers.utils.output_capturing"


class _TensorMark(NamedTuple):
    identity: int
    form: object  # its device and dtype
    trains: bool


class _Snapshot(NamedTuple):
    """One submodule's settings. It holds no objects of the module, so it keeps no weights alive."""

    fingerprint: list[object]  # quick to compare; it also differs after harmless changes
    settings: dict[str, object]


# Shared by all watches: a second `from_module` shows that the changes before it were meant for that one.
_snapshots: weakref.WeakKeyDictionary[nn.Module, _Snapshot] = weakref.WeakKeyDictionary()


class Watch:
    """Compares the caller's module, for as long as that lives, with what it was."""

    def __init__(self, module: nn.Module, ignored: tuple[str, ...] = ()) -> None:
        self._ignored = ignored  # the attributes that `apply` follows
        self._modules = [(path, weakref.ref(each)) for path, each in module.named_modules()]
        self._root, self._next, self._credit = weakref.ref(module), 0, max(_ALLOWANCE, len(self._modules))
        self._pinned = {path for path, each in module.named_modules() if module.training > each.training}
        for each in module.modules():
            _snapshots[each] = _Snapshot(_fingerprint(each), _settings(each))

    def check(self) -> None:
        count = min(len(self._modules), self._credit + _PER_CALL)
        self._credit = min(self._credit, self._credit + _PER_CALL - count)
        changes: list[str] = []
        for _ in range(count):
            path, reference = self._modules[self._next]
            self._next = (self._next + 1) % len(self._modules)
            if (module := reference()) is not None:
                changes += [f"{path}.{name}".removeprefix(".") for name in self._changes(path, module)]
        if changes:
            more = f" and {len(changes) - 5} more" if len(changes) > 5 else ""
            warnings.warn(
                f"fzero: {', '.join(changes[:5])}{more} changed after from_module, and apply does not "
                "follow; change the module first, or call from_module again (and init, for parameters)",
                stacklevel=2,
            )

    def has_changes(self) -> bool:
        """Looks at all submodules, and does not warn."""
        modules = ((path, reference()) for path, reference in self._modules)
        return any(any(self._changes(path, module)) for path, module in modules if module is not None)

    def _changes(self, path: str, module: nn.Module) -> Iterator[str]:
        # The mode of the whole model is for each call to choose. A part that differs from it is a setting.
        root = self._root()
        if root is not None and root.training and module.training == (path in self._pinned):
            self._pinned ^= {path}
            yield "training"
        old, fingerprint = _snapshots[module], _fingerprint(module)
        if fingerprint != old.fingerprint:
            _snapshots[module] = new = _Snapshot(fingerprint, _settings(module))
            for name in old.settings | new.settings:
                if name not in self._ignored:
                    yield from _difference(module, name, old.settings, new.settings)


def _fingerprint(module: nn.Module) -> list[object]:
    values = vars(module).values()
    contents = [x.values() if isinstance(x, dict) else x for x in values if isinstance(x, _CONTAINERS) and x]
    # A number is kept as it is, because the next one may get its id.
    marks = [x if type(x) in _PLAIN else id(x) for x in chain(values, *contents)]
    return marks + [x is not None and x.requires_grad for x in own_parameters(module).values()]


def _settings(module: nn.Module) -> dict[str, object]:
    settings: dict[str, object] = {}
    for name, value in vars(module).items():
        if name in (PARAMETERS, BUFFERS, MODULES):
            settings |= {key: _mark(each) for key, each in value.items()}
        elif name != "training" and name not in IDLE_TABLES:
            settings[name] = _mark(value)
    return settings


def _mark(value: object, nested: bool = False) -> object:
    if isinstance(value, Tensor):
        trains = isinstance(value, nn.Parameter) and value.requires_grad
        # One that has a history is made anew by each forward, as the weight under weight_norm is.
        return _TensorMark(id(value), None if value.grad_fn else (value.device, value.dtype), trains)
    if isinstance(value, _CONTAINERS) and not nested:
        items = value.values() if isinstance(value, dict) else value
        return [_mark(x, nested=True) for x in items if getattr(x, "__module__", None) != _SELF_INSTALLED]
    return repr(value) if type(value) in _PLAIN else id(value)


def _difference(module: nn.Module, name: str, old: dict[str, object], new: dict[str, object]) -> list[str]:
    """The name of what changed, unless the forward cannot tell."""
    before, after = old.get(name), new.get(name)
    if isinstance(before, _TensorMark) and isinstance(after, _TensorMark):
        if before.trains != after.trains:
            return [f"{name}.requires_grad"]
        # `module.to(...)` replaces tensors too, but the state decides on devices and dtypes.
        replaced = before.identity != after.identity and before.form and before.form == after.form
        return [name] if replaced else []
    if before == after:
        return []
    if name not in old and name in vars(module):
        # A new attribute matters if it hides one of the class, or if the forward asks for it with getattr.
        return [name] if hasattr(type(module), name) or _forward_has(module, "LOAD_CONST", name) else []
    # What the forward itself sets is a cache, which changed because the caller ran the original.
    return [] if _forward_has(module, "STORE_ATTR", name) else [name]


def _forward_has(module: nn.Module, operation: str, name: str) -> bool:
    forward = inspect.unwrap(type(module).forward)
    steps = dis.get_instructions(forward) if inspect.isfunction(forward) else ()
    return any(step.opname == operation and step.argval == name for step in steps)
