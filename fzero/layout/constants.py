"""What may stand in the params besides tensors: anything that holds none."""

import gc
import warnings
from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType, ModuleType

from optree import PyTreeSpec
from torch import nn

from fzero.errors import FzeroError
from fzero.layout.nodes import Fields, statics_of

_PROGRAM = (type, ModuleType, CodeType, FrameType)  # from these, every object of the process can be reached


def _is_array(value: object) -> bool:
    """Of torch, NumPy, JAX or any other library."""
    return hasattr(type(value), "__dlpack__")


def holds_arrays(root: object) -> bool:
    """Whether it is an array, or has one among its items, its attributes or the variables of its closure."""
    seen, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if _is_array(value):
            return True
        if id(value) in seen or isinstance(value, _PROGRAM):
            continue
        seen[id(value)] = value  # kept alive, so that its id is not used again
        if isinstance(value, FunctionType):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            waiting += gc.get_referents(value)
    return False


def check_constant(path: str, value: object) -> None:
    """Refuses what holds tensors, which would be neither trained, nor moved to the device, nor saved."""
    if not holds_arrays(value):
        return
    what = f"leaf {path!r} is a {type(value).__name__}"
    if isinstance(value, nn.Module):
        raise FzeroError(f"{what}, not a tensor; convert it with fz.from_module(module)")
    if _is_array(value):
        raise FzeroError(f"{what}, not a tensor; convert it with torch.as_tensor")
    raise FzeroError(
        f"{what} that hides tensors or arrays; put them in a dict or a dataclass, register the type as a "
        "pytree node with optree or torch, or if they are constants, pass it as an argument of the step"
    )


def check_static_fields(treespec: PyTreeSpec) -> None:
    """Like `check_constant`, for what nodes keep besides their children."""
    for kind, data in statics_of(treespec):
        if isinstance(data, Fields):
            for name, value in data.static.items():
                if holds_arrays(value):
                    raise FzeroError(
                        f"{kind.__name__}.{name} holds tensors or arrays, but is static or no field; make it "
                        "a plain field, and wrap it in fz.Frozen or fz.Buffer if it is not to be trained"
                    )
        elif holds_arrays(data):
            raise FzeroError(
                f"a {kind.__name__} keeps tensors or arrays out of its children; have its flatten function "
                "return them, wrapped in fz.Frozen or fz.Buffer if they are not to be trained"
            )


def warn_of_floats(paths: Sequence[str], stacklevel: int) -> None:
    """JAX would train a Python float, so one that nothing marks as a constant may be a mistake."""
    if paths:
        warnings.warn(
            f"fzero: the params have Python floats at {list(paths)}, which are not trained. To train one, "
            "make it a tensor. To keep it, write fz.Frozen(0.1), or in a dataclass "
            'field(metadata={"static": True})',
            stacklevel=stacklevel + 1,
        )
