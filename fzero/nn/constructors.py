"""Reads the code of a module's `__init__` for signs that it initialises a weight.

A meta tensor counts the writes to it, but not those through `.data`, nor those before it was copied.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from types import CodeType, FunctionType

from torch import Tensor, nn

_REPLAYED = {"reset_parameters", "_reset_parameters", "_init_weights"}  # `initialize` runs these again
_LIBRARIES = ("torch", "transformers", "peft")  # they initialise in those methods
_IN_PLACE = {name for name in (*dir(Tensor), *dir(nn.init)) if name.endswith("_") and name[0] != "_"}
_WRITES = (_IN_PLACE | {"data"}) - {"requires_grad_", "detach_", "share_memory_"}


def may_initialize(path: Sequence[nn.Module], attribute: str, written: bool) -> bool:
    """Whether a constructor seems to set the tensor `attribute` of the last module in `path`."""
    *parents, layer = path
    # A tensor that nothing has written to may have been made with its values, to replace the layer's own.
    signs = _WRITES if written else _WRITES | {"Parameter"}
    suspects: list[tuple[type, set[str]]] = [(type(parent), signs) for parent in parents]
    if not _REPLAYED & vars(type(layer)).keys():
        suspects.append((type(layer), _WRITES))
    for kind, writes in suspects:
        names = _names_used(kind)
        if names & writes and names & {attribute, "parameters", "named_parameters"}:
            return True
    return False


@cache
def _names_used(kind: type) -> frozenset[str]:
    """The global and attribute names in its constructors, and in the methods and functions that they name."""
    names: set[str] = set()
    pending, seen = [vars(base).get("__init__") for base in kind.__mro__], set()
    while pending:
        function = inspect.unwrap(pending.pop())  # type: ignore[arg-type]
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).partition(".")[0] not in _LIBRARIES:
            used = _names_in(function.__code__) - _REPLAYED
            names |= used
            found = [inspect.getattr_static(kind, name, function.__globals__.get(name)) for name in used]
            pending += [each for each in found if isinstance(each, FunctionType | staticmethod)]
    return frozenset(names)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
