"""Checks a config against its table, and remembers where each value came from and which were used."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from fzero.errors import FzeroError
from fzero.interop import kinds
from fzero.interop.code import Pending
from fzero.interop.kinds import BadValue, word
from fzero.interop.reading import join, show
from fzero.interop.table import Effect, Key, leaves

AUTO_KINDS = {
    "lr": kinds.NUMBER,
    "betas": kinds.list_of(kinds.BETA, 2),
    "eps": kinds.NUMBER,
    "weight_decay": kinds.NUMBER,
    "micro_batch_size": kinds.STEPS,
    "accumulation_steps": kinds.STEPS,
    "max_grad_norm": kinds.NUMBER,
    "dtype": kinds.DTYPE,
    "warmup_steps": kinds.SIZE,
    "total_steps": kinds.STEPS,
}
_AUTO = object()
_MAX_LISTED = 100  # Finding the nearest key is slow, and nobody reads more.


@dataclass(frozen=True)
class Resolved:
    """A value that the run uses, and where it came from."""

    value: Any
    source: str


def is_off(value: Any) -> bool:
    """Whether the value of a switch, or a block with such a switch, says off."""
    if isinstance(value, dict):
        return not value or ("enabled" in value and is_off(value["enabled"]))
    return value is None or word(value) == "none" or kinds.FLAG.convert(value) is False


class Settings:
    """The values of one config. A given key that nobody reads gets a note, so none is lost in silence."""

    def __init__(self, table: Key, config: dict[str, Any], label: str, auto: Any = None) -> None:
        self.label = label
        self.keys = dict(leaves(table))
        self.values: dict[str, Resolved] = {}
        self.notes: list[str] = []
        self.hints: list[str] = []  # for the error about what is missing
        self.missing: dict[str, list[str]] = {}
        self._given: dict[str, tuple[Any, str]] = {}  # path -> value, and the path as it was spelled
        self._blocks: set[str] = set()
        self._errors: list[str] = []
        self._unknown = 0
        self._paths = self.keys.keys() | {path.rpartition(".")[0] for path in self.keys} - {""}
        self._auto = self._check_auto({} if auto is None else auto)
        self._auto_used: set[str] = set()
        self._decided: dict[str, Resolved] = {}
        self._walk(table, config, "", "", on=True)
        if self._unknown > _MAX_LISTED:
            self.notes.append(f"{self._unknown - _MAX_LISTED} more unknown keys are ignored")
        if self._errors:
            self.fail(*self._errors[:_MAX_LISTED])

    def __getitem__(self, path: str) -> Any:
        return self.get(path)

    def get(self, path: str, default: Any = None, source: str = "default") -> Any:
        """The value of a key: from the config, else from `auto`, else `default`, else the table's."""
        key = self.keys[path]
        value, spelled = self._given.get(path, (None, path))
        if value is _AUTO and key.auto:
            return self.from_auto(path, key.auto)
        if value is not None and value is not _AUTO:
            return self.set(path, value, "config" if spelled == path else f"config, as {spelled}")
        default = key.default if default is None else default
        if value is _AUTO:
            source = '"auto": fzero picks' if default is None and key.picked else f'"auto": {source}'
        return None if default is None and value is None else self.set(path, default, source)

    def require(self, path: str, needed_by: str) -> Any:
        if (value := self[path]) is None:
            state = '"auto", which nothing fills' if self.is_auto(path) else "missing"
            self.fail(f"{path} is {state}, and {needed_by} needs it; write {self.keys[path].kind.name} there")
        return value

    def set(self, path: str, value: Any, source: str) -> Any:
        self.values[path] = Resolved(value, source)
        return value

    def from_auto(self, path: str, name: str) -> Any:
        """`auto[name]` as the value of `path`, or a stand-in if the caller has not supplied it."""
        if name not in self._auto:
            if path not in self.missing.setdefault(name, []):
                self.missing[name].append(path)
            return self.set(path, Pending(name), f'still to be supplied, as auto["{name}"]')
        self._auto_used.add(name)
        return self.set(path, self._auto[name], f'auto["{name}"]')

    def has(self, path: str) -> bool:
        """Whether the config gives a value other than "auto" for the key, or any key inside the block."""
        inside = any(given.startswith(path + ".") for given in self._given)
        return inside or (path in self._given and not self.is_auto(path))

    def is_auto(self, path: str) -> bool:
        return path in self._given and self._given[path][0] is _AUTO

    def is_on(self, block: str) -> bool:
        """Whether the config has this block, and it is enabled."""
        return block in self._blocks and bool(self[f"{block}.enabled"])

    def supplied(self, name: str) -> bool:
        return name in self._auto

    def fail(self, *problems: str) -> NoReturn:
        text = f" {problems[0]}" if len(problems) == 1 else "".join(f"\n  {p}" for p in problems)
        raise FzeroError(f"{self.label}:{text}")

    def close(self, *, train: bool = True) -> None:
        """Adds a note for everything that was given and never read, and for each "auto" left unfilled."""
        for path, (value, spelled) in self._given.items():
            key = self.keys[path]
            turned_off = is_off(value) and (is_off(key.default) or key.name == "enabled")
            switch = self.values.get(path.rpartition(".")[0] + ".enabled")
            in_disabled_block = switch is not None and switch.value is False
            if not (path in self.values or value is _AUTO or turned_off or in_disabled_block):
                reason = f"it applies only {key.when}" if key.when else "these settings do not use it"
                self.notes.append(f"{spelled} has no effect: {reason if train else 'the model is frozen'}")
            elif value is _AUTO and path in self.values and not (key.auto or key.picked):
                used = self.values[path].value
                self.notes.append(
                    f'{spelled} is "auto", which nothing fills, so it is'
                    f" {'left out' if used is None else show(used)}; write the value that you want"
                )
        for name, value in self._auto.items():
            decided = self._decided.get(name) or self._in_place_of(name)
            if name not in self._auto_used and decided.value != value:
                self.notes.append(f'auto["{name}"] is not used: {decided.source}')

    def decide(self, name: str, value: Any, reason: str) -> None:
        """Says what the run has in place of `auto[name]`, where no single key holds that."""
        self._decided[name] = Resolved(value, reason)

    def spelled(self, path: str) -> str:
        return self._given[path][1] if path in self._given else path

    def _in_place_of(self, name: str) -> Resolved:
        """What the run has in place of `auto[name]`, and why."""
        paths = [path for path in self.values if self.keys[path].auto == name]
        if not paths:
            return Resolved(None, "no key in use asks for it")
        path = max(paths, key=lambda path: (self.values[path].value == self._auto[name], self.has(path)))
        value = self.values[path].value
        if self.has(path):
            return Resolved(value, f"{self.spelled(path)} is {show(value)}")
        return Resolved(value, f'the config does not ask for it with "auto", so the run has {show(value)}')

    def _check_auto(self, auto: Any) -> dict[str, Any]:
        if not isinstance(auto, Mapping):
            self.fail(f"auto must be a dict, such as {{'lr': 1e-4}}, not {show(auto)}")
        checked = {}
        for name, raw in auto.items():
            if name not in AUTO_KINDS:
                self._errors.append(
                    f"auto has no entry {show(name)}; its entries are {', '.join(AUTO_KINDS)}"
                )
                continue
            try:
                raw = {"dtype": "fp32", "max_grad_norm": 0}.get(name) if raw is None else raw
                if raw is not None:
                    checked[name] = AUTO_KINDS[name](raw)
            except BadValue as error:
                self._errors.append(f'auto["{name}"] {error}')
        return checked

    def _walk(self, table: Key, config: dict[str, Any], path: str, spelled: str, *, on: bool) -> None:
        """Takes in one block. One that is off is searched only for unknown keys, such as `enable`."""
        names = {name: key for key in table.keys for name in (key.name, *key.aliases)}
        for name, raw in config.items():
            key, where = names.get(name), join(spelled, name)
            if key is None:
                self._note_unknown(where, name, raw, path)
            elif key.keys:
                self._enter(key, raw, join(path, key.name), where, on=on)
            elif raw is not None and (on or name == table.switch):
                try:
                    self._take(key, raw, join(path, key.name), where)
                except BadValue as error:
                    self._errors.append(f"{where} {error}")

    def _enter(self, key: Key, raw: Any, path: str, spelled: str, *, on: bool) -> None:
        if not isinstance(raw, dict):
            if not on or is_off(raw):
                return
            if key.shorthand is None or isinstance(raw, list):
                example = f', such as {{"{key.keys[0].name}": ...}}'
                self._errors.append(f"{spelled} must be a block of keys{example}, not {show(raw)}")
                return
            raw = {key.shorthand: 1 if word(raw) == "true" or raw is True else raw}
        if key.switch and raw.get(key.switch) is not None:
            on = on and not is_off(raw[key.switch])
        elif key.switch and is_off(self.keys[join(path, key.switch)].default):
            if on and raw:
                self.notes.append(f"{spelled} is off, because it has no {key.switch!r} key")
            on = False
        self._blocks.add(path)
        self._walk(key, raw, path, spelled, on=on)

    def _take(self, key: Key, raw: Any, path: str, spelled: str) -> None:
        value = _AUTO if word(raw) == "auto" else key.kind(raw)
        if key.effect is Effect.REFUSED:
            if value is not _AUTO and not is_off(value) and key.on(value):
                raise BadValue(f"is refused: {key.text}")
        elif key.effect is Effect.NONE:
            if not (isinstance(value, dict) and is_off(value)):
                self.notes.append(f"{spelled} has no effect on results: {key.text}")
        elif (earlier := self._given.setdefault(path, (value, spelled)))[0] != value:
            raise BadValue(f"and {earlier[1]} are two spellings of one key, and disagree; keep one")

    def _note_unknown(self, where: str, name: Any, raw: Any, block: str) -> None:
        self._unknown += 1
        if self._unknown > _MAX_LISTED:
            return
        nearest = self._nearest(str(name)[:80], block) if isinstance(name, str) else None
        hint = f"; did you mean {nearest}?" if nearest else ""
        self.notes.append(f"{where} is not a known key in this place, and is ignored{hint}")
        if not isinstance(raw, dict) or is_off(raw):
            return
        for inner in raw:
            if inner != "enabled" and any(path.rpartition(".")[2] == inner for path in self._paths):
                self._note_unknown(join(where, inner), inner, None, nearest or "")

    def _nearest(self, name: str, block: str) -> str | None:
        """The key with the most similar name. Of equals, the one nearest to where `name` was found."""
        matcher = difflib.SequenceMatcher(b=name.strip().lower().replace("-", "_"))

        def score(path: str) -> float:
            parent, _, leaf = path.rpartition(".")
            aliases = self.keys[path].aliases if path in self.keys else ()
            best = 0.0
            for spelling in (path,) if "." in name else (leaf, *aliases):
                matcher.set_seq1(spelling)
                best = max(best, matcher.ratio() if matcher.quick_ratio() > 0.6 else 0.0)
            return best + 0.05 * (parent == block) + 0.01 * parent.startswith(block) - 1e-4 * len(parent)

        top, path = max((score(path), path) for path in self._paths)
        return path if top > 0.72 else None
