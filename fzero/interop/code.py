"""Calls that can be both made and printed, so that the printed code is the code that runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pending:
    """Stands for an entry of `auto=` that is still to be supplied, and prints as a variable."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Named:
    """An object that prints as `name`: one that the caller passed, or a function."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return self.name


class Call:
    """A call of one of fzero's public functions. Keywords that are None keep their defaults."""

    def __init__(self, function: Callable[..., Any] | Named, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(function, Named):
            spaces = [
                part for part in function.__module__.split(".") if part in ("schedules", "extras", "optim")
            ]
            function = Named(".".join(["fz", *spaces, function.__name__]), function)
        self.function = function
        self.args = args
        self.kwargs = {name: value for name, value in kwargs.items() if value is not None}


def build(node: Any) -> Any:
    """Makes the calls in `node`. Whatever holds a pending value is pending itself."""
    if isinstance(node, Call):
        built = build((node.function, node.args, node.kwargs))
        return built if isinstance(built, Pending) else built[0](*built[1], **built[2])
    if type(node) is dict:
        built = build(tuple(node.values()))
        return built if isinstance(built, Pending) else dict(zip(node, built, strict=True))
    if type(node) is tuple:
        built = tuple(map(build, node))
        return next((item for item in built if isinstance(item, Pending)), built)
    return node.value if isinstance(node, Named) else node


def render(node: Any, indent: int = 0, width: float = 90) -> str:
    """Python source for `node`. Text goes through `repr`, so that it can never become code."""
    inner = indent + 4
    if isinstance(node, Call):
        start, end = f"{node.function.name}(", ")"
        items = [render(value, inner, width) for value in node.args]
        items += [f"{name}={render(value, inner, width)}" for name, value in node.kwargs.items()]
    elif type(node) is tuple:
        start, end, items = "(", ")", [render(value, inner, width) for value in node]
    elif type(node) is dict:
        start, end, items = (
            "{",
            "}",
            [f"{name!r}: {render(value, inner, width)}" for name, value in node.items()],
        )
    else:
        return f'float("{node}")' if isinstance(node, float) and not math.isfinite(node) else repr(node)
    line = start + ", ".join(items) + ("," if start == "(" and len(items) == 1 else "") + end
    if "\n" not in line and indent + len(line) <= width:
        return line
    return "".join([start, *(f"\n{' ' * inner}{item}," for item in items), f"\n{' ' * indent}{end}"])
