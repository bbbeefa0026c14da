"""How a key is declared. One table of keys drives both the reader and the reference page."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fzero.interop.kinds import ANY, FLAG, Kind


class Effect(enum.Enum):
    HONOURED = "honoured"
    NONE = "no effect"
    REFUSED = "refused"


@dataclass(frozen=True)
class Key:
    """One key, or with `keys` a block of them.

    Attributes:
        text: What the key does, or why it has no effect, or why it is refused.
        auto: The entry of `auto=` that stands in for "auto". Without one, "auto" means the default.
        picked: Whether that default is what "auto" asks for. If not, "auto" gets a note.
        when: The settings under which an honoured key applies. Under others it gets a note.
        on: Says whether a value of a refused key turns its feature on.
        switch: The key of a block that turns all of it off when it is missing, false or "none".
        shorthand: The key of a block that a bare value stands for.
    """

    name: str
    kind: Kind
    text: str
    effect: Effect = Effect.HONOURED
    default: Any = None
    auto: str | None = None
    picked: bool = False
    aliases: tuple[str, ...] = ()
    when: str = ""
    on: Callable[[Any], Any] = bool
    keys: tuple["Key", ...] = ()
    switch: str | None = None
    shorthand: str | None = None


def honoured(name: str, kind: Kind, default: Any, text: str, **more: Any) -> Key:
    return Key(name, kind, text, default=default, **more)


def tuning(name: str, kind: Kind, text: str, **more: Any) -> Key:
    """A size that only affects speed and memory, so that fzero can pick it."""
    return Key(name, kind, text, picked=True, **more)


def inert(names: str, kind: Kind, text: str, *, prefix: str = "") -> tuple[Key, ...]:
    """Keys, separated by spaces, that have no effect on results for one reason. `prefix` is optional."""
    return tuple(
        Key(prefix + name, kind, text, Effect.NONE, aliases=(name,) if prefix else ())
        for name in names.split()
    )


def refused(names: str, kind: Kind, text: str, on: Callable[[Any], Any] = bool) -> tuple[Key, ...]:
    """Keys, separated by spaces, that would change the maths when they are `on`."""
    return tuple(Key(name, kind, text, Effect.REFUSED, on=on) for name in names.split())


def block(name: str, *keys: Key | tuple[Key, ...], **more: Any) -> Key:
    flat = tuple(key for item in keys for key in (item if isinstance(item, tuple) else (item,)))
    return Key(name, ANY, "", keys=flat, **more)


def feature(name: str, text: str, *keys: Key | tuple[Key, ...], auto: str | None = None, **more: Any) -> Key:
    """A block that counts only if its `enabled` is true."""
    return block(name, honoured("enabled", FLAG, False, text, auto=auto), *keys, switch="enabled", **more)


def leaves(table: Key, path: str = "") -> Iterator[tuple[str, Key]]:
    """Every key that is not a block, with its dotted path."""
    for key in table.keys:
        if key.keys:
            yield from leaves(key, f"{path}{key.name}.")
        else:
            yield path + key.name, key


def markdown(table: Key, level: int = 3, path: str = "") -> str:
    """The table as Markdown: one section for each block."""
    rows = [_row(key) for key in table.keys if not key.keys]
    title = f"`{path[:-1]}`" if path else "Top level"
    lines = [f"{'#' * level} {title}", ""] if rows else []
    if table.aliases:
        lines += [f"Also spelled {', '.join(f'`{alias}`' for alias in table.aliases)}.", ""]
    if rows:
        lines += ["| Key | Value | Default | Status | In fzero |", "|---|---|---|---|---|", *rows, ""]
    blocks = (markdown(key, level, f"{path}{key.name}.") for key in table.keys if key.keys)
    return "\n".join([*lines, *blocks])


def _row(key: Key) -> str:
    names = ", ".join(f"`{name}`" for name in (key.name, *key.aliases))
    default = "" if key.default is None else f"`{_as_in_a_file(key.default)}`"
    named = key.text.startswith(("fz", "fp", "bf", "torch", "metrics"))
    text = (key.text if named else key.text[0].upper() + key.text[1:]) + "."
    text += f" Only {key.when}." if key.when else ""
    text += f' `"auto"` is `auto["{key.auto}"]`.' if key.auto else ""
    return f"| {names} | {key.kind.name} | {default} | {key.effect.value} | {text} |"


def _as_in_a_file(value: Any) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    return str(value).lower() if isinstance(value, bool) else str(value)
