"""Reads a config file as people write it, and quotes its text safely."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from fzero.errors import FzeroError

MAX_BYTES = 2**20
MAX_DEPTH = 32

Source = str | os.PathLike[str] | Mapping[str, Any]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


class _Pairs(list[tuple[str, Any]]):
    """An object as the file has it, duplicate keys included."""


def show(value: Any) -> str:
    """A short form of `value` on one line, with control characters escaped."""
    try:
        return _SHORT.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def join(path: str, key: Any) -> str:
    """The dotted path of `key` under `path`. A key that is not a plain word is quoted."""
    name = key if isinstance(key, str) and re.fullmatch(r"[\w-]{1,80}", key, re.ASCII) else show(key)
    return f"{path}.{name}" if path else name


def read(source: Source, label: str) -> tuple[dict[str, Any], str]:
    """The settings in a file or a mapping, as a fresh dict, and the name that errors call them by."""
    raw: Any = source
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        label = name if name.isprintable() and 0 < len(name) < 300 else show(name)
        raw = _parse(_text(name, label), label)
    if not isinstance(raw, Mapping | _Pairs):
        raise FzeroError(f"{label}: expected keys and values in braces, in a file or a dict, not {show(raw)}")
    return _copy(raw, "", 1, label), label


def _text(path: str, label: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "not a valid path"
        fix = "; to pass the settings themselves, pass a dict" if path.lstrip().startswith("{") else ""
        raise FzeroError(f"{label}: cannot read the file ({reason}){fix}") from None
    if len(data) > MAX_BYTES:
        raise FzeroError(f"{label}: the file is over 1 MB, too large for a config; check the path")
    # As `json.loads` decodes. A stray byte does no harm in a comment; in a value it is refused later.
    return data.decode(json.detect_encoding(data), "replace")


def _parse(text: str, label: str) -> Any:
    import hjson

    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")
    # Web pages indent with no-break spaces, which Hjson would take for a part of the key.
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: " " * len(indent[0]), text)
    try:
        parsed = hjson.loads(text, object_pairs_hook=_Pairs)
    except hjson.HjsonDecodeError as error:
        if error.pos >= len(text.rstrip()) or "eof" in error.msg:
            problem = "the file ends before its braces close; add the missing brace, or quote bare text"
        else:
            line = text.split("\n")[error.lineno - 1][max(0, error.colno - 60) : error.colno + 60].strip()
            reason = show(error.msg)[1:-1].replace("Extra data", "text outside the braces; remove it")
            reason = "an unfilled placeholder" if re.search(r"\{\{|\$\{", line) else reason
            problem = f"line {error.lineno}, column {error.colno}, near {show(line)}: {reason}"
    except RecursionError:
        problem = f"nested over {MAX_DEPTH} deep; check the path"
    except IndexError:
        problem = "a comment or a multi-line string never ends; close it"
    except (OverflowError, ValueError):
        problem = "a number is too large to read; make it smaller"
    else:
        if isinstance(parsed, _Pairs) or parsed != {}:
            return parsed
        problem = "the file is empty; check the path"
    raise FzeroError(f"{label}: {problem}")


def _copy(value: Any, path: str, depth: int, label: str) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise FzeroError(f"{label}: {path} is nested over {MAX_DEPTH} deep; no setting needs that")
    if not isinstance(value, Mapping | _Pairs):
        return [_copy(item, f"{path}[{i}]", depth + 1, label) for i, item in enumerate(value)]
    copy = {}
    for key, item in value.items() if isinstance(value, Mapping) else value:
        if key in copy:
            raise FzeroError(f"{label}: {join(path, key)} is a duplicate key; keep one of the two")
        if isinstance(value, _Pairs) and key.startswith(("\u201c", "\u201d", "\u2018", "\u201e")):
            raise FzeroError(f"{label}: {join(path, key)} has curly quotes; replace them with straight ones")
        copy[key] = _copy(item, join(path, key), depth + 1, label)
    return copy
