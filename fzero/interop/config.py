"""What a config turns into: first a list of calls that can be printed, then the objects themselves."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from fzero.comm import job
from fzero.errors import FzeroError, check_count
from fzero.extras import Eigenvalue, LayerDrop, Loader, Monitor, SparseAttention
from fzero.interop.code import Call, Named, Pending, build, render
from fzero.interop.reading import show
from fzero.interop.settings import Resolved, Settings
from fzero.layout.spec import Splits
from fzero.transforms.recipe import Transform
from fzero.transforms.sharding import with_split


@dataclass(frozen=True, repr=False)
class Config:
    """A chain, and ready objects for what lies outside it. Printing it gives the report of `fzero check`.

    Attributes:
        micro_batch_size: Samples in one microbatch on one rank, or None if the config does not say.
        notes: Every key that has no effect, and every object that the caller must wire in.
        values: Each key that the run uses, with its `.value` and `.source`.
        code: Python that builds the same objects without a config.
        axes: Keywords for `hf.parallelize`, which name axes of the chain's mesh.
        save_options: Keywords for `fz.save`.
        device: For `fz.init`; None is this rank's default.
        deterministic: For `torch.use_deterministic_algorithms`.
    """

    tx: Transform
    micro_batch_size: int | None
    accumulation_steps: int
    world_size: int
    notes: tuple[str, ...]
    values: Mapping[str, Resolved]
    code: str
    monitor: Monitor = field(default_factory=Monitor)
    save_options: Mapping[str, Any] = field(default_factory=dict)
    layer_drop: LayerDrop | None = None
    eigenvalue: Eigenvalue | None = None
    sparse_attention: SparseAttention | None = None
    device: torch.device | None = None
    deterministic: bool = False
    _make_loader: Callable[..., Loader] | None = None
    axes: Mapping[str, str] = field(default_factory=dict)

    def with_split(self, split: Splits) -> "Config":
        """The same config, whose chain cuts the leaves as the `split` from `hf.parallelize` says."""
        return replace(self, tx=with_split(self.tx, split))

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """This rank's batches of `dataset`, in the config's sizes. `options` go to `fz.extras.Loader`."""
        if self._make_loader is None and "batch_size" not in options:
            raise FzeroError("loader: the config gives no batch size; pass the global one as batch_size=")
        return (self._make_loader or Loader)(
            dataset, **{"accumulation_steps": self.accumulation_steps, **options}
        )

    def __repr__(self) -> str:
        return _report(self.values, self.notes, self.code)


@dataclass(frozen=True)
class Draft:
    """A config as calls. It can be shown while entries of `auto=` are still missing."""

    settings: Settings
    parts: Mapping[str, Any]  # Config's fields, and `make_loader`
    micro_batch_size: Any
    accumulation_steps: Any
    world_size: int

    @property
    def code(self) -> str:
        lines = [f"{name} = {render(part)}" for name, part in self.parts.items() if part is not None]
        imports = [f"import {name}" for name in ("dataclasses", "functools") if f"{name}." in "".join(lines)]
        return "\n".join([*imports, "import torch", "import fzero as fz", "", *lines, ""])

    def build(self) -> Config:
        s = self.settings
        if "optimizer" in s.missing:
            s.fail("scheduler has no optimizer to act on; add an optimizer block, or pass optimizer=")
        if s.missing:
            example = ", ".join(f'"{name}": ...' for name in s.missing)
            s.fail(
                f"values are missing; pass auto={{{example}}}",
                *(f"{name}, for {' and '.join(paths)}" for name, paths in s.missing.items()),
                *s.hints,
                *["A frozen model needs only dtype: pass inference=True"] * (list(s.missing) != ["dtype"]),
            )
        parts = {name: self._build(name) for name, part in self.parts.items() if part is not None}
        return Config(
            micro_batch_size=self.micro_batch_size,
            accumulation_steps=self.accumulation_steps,
            world_size=self.world_size,
            notes=tuple(s.notes),
            values=dict(s.values),
            code=self.code,
            _make_loader=parts.pop("make_loader", None),
            **parts,
        )

    def _build(self, name: str) -> Any:
        try:
            return build(self.parts[name])
        except FzeroError as error:
            self.settings.fail(str(error) if name == "tx" else f"{name}: {error}")

    def report(self) -> str:
        """The values, notes and code, after the checks of every call that is complete."""
        s = self.settings
        for name in self.parts:
            self._build(name)
        missing = f"\nStill to be supplied: {', '.join(s.missing)}\n" if s.missing else ""
        return _report(s.values, tuple(s.notes), self.code) + missing


def find_world(given: int | None, owner: str) -> tuple[int, str]:
    """The number of ranks, and words that say where it came from."""
    if given is not None:
        return check_count(owner, "world_size", given), "given as world_size"
    if dist.is_available() and dist.is_initialized():
        return job.world_size(), "from the running process group"
    if "WORLD_SIZE" in os.environ:
        return job.world_size(), "from the WORLD_SIZE environment variable"
    return 1, "one process, with no process group"


def loader(total: Any, steps: Any, **options: Any) -> Call:
    partial, function = Named("functools.partial", functools.partial), Named("fz.extras.Loader", Loader)
    return Call(partial, function, batch_size=total, accumulation_steps=steps, **options)


def deterministic(s: Settings, path: str) -> bool | None:
    if not s[path]:
        return None
    s.notes.append(
        f"{path}: fzero's own sums always repeat bit for bit; for the model's kernels,"
        " call torch.use_deterministic_algorithms(config.deterministic)"
    )
    return True


def _report(values: Mapping[str, Resolved], notes: tuple[str, ...], code: str) -> str:
    shown = (
        path
        for path, resolved in values.items()
        if resolved.value is not False or resolved.source != "default"
    )
    by_block = sorted(shown, key=lambda path: path.rpartition(".")[0])
    rows = [(path, _cell(values[path].value), values[path].source) for path in by_block]
    first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    lines = [
        "Values",
        *(f"  {path:{first}}  {value:{min(second, 16)}}  {source}" for path, value, source in rows),
    ]
    if notes:
        lines += ["", "Notes", *(f"  - {note}" for note in notes)]
    return "\n".join([*lines, "", "Equivalent code", "", code])


def _cell(value: Any) -> str:
    return "?" if isinstance(value, Pending) else "-" if value is None else show(value)
