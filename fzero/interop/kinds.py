"""The kinds of value that a key can hold, each read from the spellings that people use."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fzero.interop.reading import show

# What a template leaves behind: ${NAME}, $NAME, {{ name }} or <name>, and, in place of a number, NAME.
_TEMPLATE = re.compile(r"\$\{\w[^{}]{0,80}\}|\{\{ *\w[^{}]{0,80}\}\}|^\$[A-Z_]{2}|^<[\w -]+>,?$")
_CAPITALS = re.compile(r"(?!NAN|INF|TRUE|FALSE|YES|NO\b|NONE|ON\b|OFF\b)[A-Z_][A-Z0-9_]+,?|\$\w+,?|%[sdf],?")


class BadValue(Exception):
    """The rest of a sentence that starts with a key's path."""


@dataclass(frozen=True)
class Kind:
    """`convert` returns the value in its one right form, or None if it is not of this kind."""

    name: str
    convert: Callable[[Any], Any]
    words: bool = False

    def __call__(self, raw: Any) -> Any:
        text = raw.strip() if isinstance(raw, str) else ""
        value = None if _TEMPLATE.search(text) else self.convert(raw)
        if value is not None:
            return value
        if _TEMPLATE.search(text) or (not self.words and _CAPITALS.fullmatch(text)):
            raise BadValue(f"is the unfilled placeholder {show(text.rstrip(','))}; write {self.name} there")
        if isinstance(raw, list) and len(raw) > 1 and all(self.convert(item) is not None for item in raw):
            raise BadValue(f"is the list {show(raw)}, as for autotuning; choose one value")
        raise BadValue(f"must be {self.name}, not {show(raw)}")


def word(raw: Any) -> str | None:
    """Text in lower case. Hjson leaves the comma on a value that has no quotes."""
    return raw.strip().removesuffix(",").strip().lower() if isinstance(raw, str) else None


def _real(raw: Any) -> float | None:
    if isinstance(raw, bool) or not isinstance(raw, str | numbers.Real):
        return None
    try:
        value = float(word(raw) or raw)
    except (ValueError, OverflowError):
        return None
    return None if math.isnan(value) else value


def number(low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False) -> Kind:
    """A finite number from `low` to `high`; `above` and `below` leave out the ends."""

    def convert(raw: Any) -> float | None:
        value = _real(raw)
        if value is None or not (math.isfinite(value) and low <= value <= high):
            return None
        return None if (above and value == low) or (below and value == high) else value

    top = f" and {'below' if below else 'at most'} {high:g}" if high < math.inf else ""
    return Kind(f"a number {'above' if above else 'of at least'} {low:g}{top}", convert)


def count(low: int = 0, high: int = 2**63) -> Kind:
    """A whole number, which may be written as 5e8."""

    def convert(raw: Any) -> int | None:
        value = _real(raw)
        return int(value) if value is not None and low <= value <= high and value.is_integer() else None

    bounds = f"of at least {low}" if high == 2**63 else f"from {low} to {high}"
    return Kind(f"a whole number {bounds}", convert)


def amount(low: int = 0, high: int = 2**63) -> Kind:
    """A size that results do not depend on. A formula such as 0.9 * hidden ** 2 may give it a fraction."""
    real = number(low, high)

    def convert(raw: Any) -> int | None:
        value = real.convert(raw)
        return None if value is None else int(value)

    bounds = f"of at least {low}" if high == 2**63 else f"from {low} to {high}"
    return Kind(f"a number {bounds}", convert)


def choice(*names: str, refused: Mapping[str, str] | None = None) -> Kind:
    """One of `names`, in any letter case. `refused` gives the reason against each other known name."""
    known = {name.lower(): name for name in names}

    def convert(raw: Any) -> str | None:
        for name, reason in (refused or {}).items():
            if word(raw) == name.lower():
                raise BadValue(f"{name} is refused: {reason}")
        return known.get(word(raw) or "")

    return Kind(f"{', '.join(names[:-1])} or {names[-1]}", convert, words=True)


def list_of(item: Kind, length: int | None = None) -> Kind:
    def convert(raw: Any) -> tuple[Any, ...] | None:
        if not isinstance(raw, list | tuple) or length not in (None, len(raw)):
            return None
        values = tuple(item.convert(x) for x in raw)
        return None if None in values else values

    return Kind(f"a list{f' of {length}' if length else ''}, each {item.name}", convert)


def _flag(raw: Any) -> bool | None:
    return {"true": True, "false": False, 1: True, 0: False}.get(
        raw if isinstance(raw, bool) else word(raw) if _real(raw) is None else _real(raw)
    )


def _dtype(raw: Any) -> torch.dtype | None:
    name = (word(str(raw) if isinstance(raw, torch.dtype) else raw) or "").removeprefix("torch.")
    for dtype, names in _DTYPE_NAMES.items():
        if name in names:
            return dtype
    return None


def _text(raw: Any) -> str | None:
    if isinstance(raw, int) and not isinstance(raw, bool) and abs(raw) < 2**63:
        return str(raw)
    text = raw.__fspath__() if hasattr(raw, "__fspath__") else raw
    if isinstance(text, str) and re.search("[\0\ud800-\udfff\ufffd]", text):
        raise BadValue(f"holds a character that is not text, in {show(text)}; save the file as UTF-8")
    return text if isinstance(text, str) else None


_DTYPE_NAMES = {
    torch.float16: ("fp16", "float16", "half"),
    torch.bfloat16: ("bf16", "bfloat16", "bfp16"),
    torch.float32: ("fp32", "float32", "float"),
}

FLAG = Kind("true or false", _flag)
DTYPE = Kind("fp16, bf16 or fp32", _dtype, words=True)
TEXT = Kind("text", _text, words=True)
ANY = Kind("anything", lambda raw: raw)
NUMBER = number()
EXTENDED = Kind("a number or an infinity", _real)
BETA = number(0, 1, below=True)
SIZE = count()
AMOUNT = amount()
STEPS = count(1)
