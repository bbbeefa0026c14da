"""What the files of `init(weights=)` hold of a tree, and what is left over on either side."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fzero.comm import job
from fzero.errors import FzeroError
from fzero.layout.tree import Leaf
from fzero.state.weights import Weights

_SAMPLE = 4096  # elements by which two names of a tied leaf are compared


def note(message: str) -> None:
    """For what is most often meant, such as a new head. It would be too much as a warning."""
    if job.rank() == 0:
        logging.getLogger("fzero").warning("fzero: %s", message)


@dataclass
class Found:
    files: Weights
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by path
    used: set[str] = field(default_factory=set)  # names in the files
    optional: set[str] = field(default_factory=set)  # paths that a model does not expect in its files
    adapter_unused: list[str] | None = None  # of a saved adapter's names; None if no model has taken it

    def take(self, leaf: Leaf, name: str) -> None:
        """Gives a leaf the stored tensor `name`, as it is."""
        stored = self.files.tensors
        if stored[name].shape != leaf.shape:
            raise FzeroError(
                f"{leaf.path!r} has shape {leaf.shape}, but {name!r} in {self.files.entries[name].file} has "
                f"{tuple(stored[name].shape)}"
            )
        self.tensors[leaf.path] = stored[name]
        self.used.add(name)
        for other in self.files.other_names(leaf, name):
            self.used.add(other)
            first, second = (self.files.entries[x].read(0, min(leaf.numel, _SAMPLE)) for x in (name, other))
            if not first.to(leaf.dtype).equal(second.to(leaf.dtype)):
                warnings.warn(
                    f"fzero: {name!r} and {other!r} differ in the files, but are one tied leaf, which gets "
                    "the first; untie them in the model",
                    stacklevel=2,
                )

    def check(self, leaves: Sequence[Leaf], strict: bool) -> None:
        """Leaves without values beside tensors without a use are most often one thing under two names."""
        expected = (leaf.path for leaf in leaves if leaf.persistent and leaf.path not in self.optional)
        missing = [path for path in expected if path not in self.tensors]
        unused = [name for name in self.files.tensors if name not in self.used]
        unused += self.files.adapter if self.adapter_unused is None else self.adapter_unused
        lacks = f"{self.files.source} lacks {len(missing)} of the leaves, such as {missing[:3]}"
        spare = f"has {len(unused)} tensors that no leaf takes, such as {unused[:3]}"
        if missing and (strict or not self.tensors):
            if unused:
                raise FzeroError(f"{lacks}, and {spare}; check that the model fits the file, or rename them")
            raise FzeroError(
                f"{lacks}; check that the model fits the file, or pass strict=False if only some are new"
            )
        if missing and unused:
            warnings.warn(f"fzero: {lacks}, which start afresh, and {spare}", stacklevel=2)
        elif self.files.adapter and self.adapter_unused != []:
            warnings.warn(f"fzero: {self.files.source} holds an adapter, and {spare}", stacklevel=2)
        elif missing or unused:
            note(f"{lacks}, which start afresh" if missing else f"{self.files.source} {spare}")
