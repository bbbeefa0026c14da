"""Reads parts of tensors from safetensors files, as they lie on the Hugging Face hub."""

import json
import math
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.tree import Leaf


class Weights:
    """`source` is a safetensors file, an index of several, or a directory that holds either."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = Path(source)
        self._found: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in self._files():
            try:
                with safe_open(file, "pt") as opened:
                    names = opened.keys()
                    self._found |= {name: (file, tuple(opened.get_slice(name).get_shape())) for name in names}
            except (OSError, SafetensorError) as error:
                raise FzeroError(f"cannot read the weights in {file}: {error}") from error
        # A base model and the same model with a head differ by one leading name.
        self._tails = {name.partition(".")[2]: name for name in self._found}

    def _files(self) -> list[Path]:
        path = self.source
        if path.is_dir():
            patterns = (
                "model.safetensors.index.json",
                "model.safetensors",
                "*.safetensors.index.json",
                "*.safetensors",
            )
            files = next((found for pattern in patterns if (found := sorted(path.glob(pattern)))), [])
            if not files:
                raise FzeroError(f"{path} holds no safetensors file; name a directory that does, or the file")
            if files[0].suffix != ".json":
                return files
            path = files[0]
        if path.suffix != ".json":
            return [path]
        try:
            return [
                path.parent / name
                for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            ]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FzeroError(f"{path} is not a safetensors index with a weight_map: {error!r}") from error

    def name_of(self, leaf: Leaf) -> str | None:
        own = (leaf.path, *leaf.aliases)
        # Early BERT files call a norm's weight and bias gamma and beta.
        own += tuple(
            path.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for path in own
        )
        shorter = [path.partition(".")[2] for path in own if "." in path.partition(".")[2]]
        longer = [self._tails.get(path) for path in own if "." in path]
        name = next((name for name in (*own, *shorter, *longer) if name in self._found), None)
        if name is not None and self._found[name][1] != leaf.shape:
            file, shape = self._found[name]
            raise FzeroError(f"{leaf.path!r} has shape {leaf.shape}, but {name!r} in {file} has {shape}")
        return name

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Flat elements. The file is mapped anew each time, so pages that were read do not stay resident."""
        file, shape = self._found[name]
        with safe_open(file, "pt") as opened:
            if not shape:
                return opened.get_tensor(name).reshape(1)
            row = math.prod(shape[1:])
            first = start // row
            rows = opened.get_slice(name)[first : -(-stop // row)]
        return rows.reshape(-1)[start - first * row : stop - first * row]
