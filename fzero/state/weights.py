"""Finds the safetensors files of a model, as they lie on the Hugging Face hub, and its leaves in them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fzero._torch import without_wrappers
from fzero.errors import FzeroError
from fzero.layout.tree import Leaf
from fzero.state.stored import Entry, deferred, entries_of

# The single file comes first, as in transformers: an export may have left an old index.
_PATTERNS = ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors")
_ADAPTER = "adapter_model.safetensors"
Source = str | os.PathLike[str] | list[str | os.PathLike[str]] | tuple[str | os.PathLike[str], ...]


class Weights:
    """`source` is a safetensors file, an index of several, a directory that holds either, or a list of those.

    `tensors` are deferred: none is read until it is needed. A later file's replace an earlier one's. Those of
    a file that peft saved are apart, in `adapter`.
    """

    def __init__(self, source: Source) -> None:
        sources = [
            Path(x).expanduser().absolute()
            for x in (source if isinstance(source, list | tuple) else [source])
        ]
        self.source = " with ".join(map(str, sources))
        self.entries: dict[str, Entry] = {}
        adapter: dict[str, Entry] = {}
        for file in (file for each in sources for file in _files(each)):
            (adapter if file.name == _ADAPTER else self.entries).update(entries_of(file))
        self.tensors, self.adapter = deferred(self.entries), deferred(adapter)
        self.adapter_folders = {entry.file.parent for entry in adapter.values()}

    def other_names(self, leaf: Leaf, name: str) -> list[str]:
        """The further names under which the files hold a tied leaf, if they hold it as `name`."""
        others = []
        for ours, tail in (cut for path in _spellings(leaf) for cut in _cuts(path)):
            if name == tail or name.endswith(f".{tail}"):
                others += [name.removesuffix(tail) + x.removeprefix(f"{ours}.") for x in _spellings(leaf)]
        return [
            x
            for x in dict.fromkeys(others)
            if x != name and x in self.entries and self.tensors[x].shape == leaf.shape
        ]

    def match(self, leaves: Sequence[Leaf]) -> dict[str, str]:
        """The name in the files of each leaf that they hold.

        A base model and the same model with a head differ by a prefix. It is one prefix for the whole model,
        so a new layer never takes the values of one that merely has the same last name.
        """
        tails = defaultdict(list)
        for name in self.entries:
            for prefix, tail in _cuts(name):
                tails[tail].append((prefix, name))
        readings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for leaf in leaves:
            for ours, tail in (cut for path in _spellings(leaf) for cut in _cuts(path)):
                for theirs, name in tails.get(tail, ()):
                    if not (ours and theirs):
                        readings[ours, theirs].setdefault(leaf.path, name)
        names = readings.pop(("", ""), {})
        best = sorted(readings, key=lambda prefixes: -len(readings[prefixes]))[:2]
        if best and len(readings[best[0]]) > len(names):
            first, second = readings[best[0]], readings[best[-1]]
            if first != second and first.keys() == second.keys():
                raise FzeroError(
                    f"{self.source} holds this model twice, under {best[0][1]!r} and {best[1][1]!r}; "
                    "choose one by nesting the params under that name"
                )
            names = first | names
        return names


def _files(source: Path) -> list[Path]:
    files = _model_files(source)
    return (
        [*files, source / _ADAPTER]
        if (source / _ADAPTER).is_file() and source / _ADAPTER not in files
        else files
    )


def _model_files(source: Path) -> list[Path]:
    matches = (sorted(source.glob(pattern)) for pattern in _PATTERNS)
    files = next(filter(None, matches), []) if source.is_dir() else [source]
    if not files:
        raise FzeroError(f"{source} holds no safetensors file; name a directory that does, or the file")
    if (index := files[0]).suffix != ".json":
        return files
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [index.parent / name for name in sorted(names)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FzeroError(f"{index} is not a safetensors index with a weight_map: {error!r}") from error


def _spellings(leaf: Leaf) -> Iterator[str]:
    for path in (leaf.path, *leaf.aliases):
        yield path
        # The wrappers of peft and torch.compile add a name, and early BERT files say gamma and beta.
        yield (path := without_wrappers(path))
        yield (path := re.sub(r"\b(base_layer|original_module)\.", "", path))
        yield path.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


def _cuts(name: str) -> list[tuple[str, str]]:
    """Each way to part a prefix from a name. A bare "weight" would match anything, so two steps remain."""
    steps = name.split(".")
    return [(".".join(steps[:cut]), ".".join(steps[cut:])) for cut in range(max(1, len(steps) - 1))]
