"""The monitor's log files, which a resumed run continues from its checkpoint."""

import csv
import functools
import io
import itertools
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from fzero.errors import FzeroError

PREFIX = "Train/Samples/"  # of DeepSpeed's tags
Row = tuple[str, float, int]  # tag, value, samples seen
_MOST_STEM_BYTES = 245  # A file's name may have 255.
_MOST_HEADER = 1 << 16


class Csv:
    """A file for each tag. Its header holds the tag; a file that is not named after that is the user's."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: dict[str, Path] = {}

    def write(self, rows: list[Row]) -> None:
        by_name = defaultdict(list)
        for tag, value, samples in rows:
            by_name[tag.removeprefix(PREFIX)].append((samples, value))
        for name, points in by_name.items():
            if name not in self._paths:
                self._paths[name] = self._place(name)
            with open(self._paths[name], "a", newline="", encoding="utf-8") as file:
                header = [] if file.tell() else [("step", name)]
                csv.writer(file).writerows([*header, *points])

    def _place(self, name: str) -> Path:
        """The file that holds `name`, or else the first free one of `stem.csv`, `stem~2.csv` and so on."""
        stem = _stem(name)
        # Some file systems ignore case, and the logs may be copied to one.
        similar = sorted(
            p for p in self._directory.iterdir() if p.name.casefold().startswith(stem.casefold())
        )
        for path in similar:
            if _header(path)[0] == name:
                return path
        taken = {p.name.casefold() for p in similar if p.is_dir() or (p.is_file() and p.stat().st_size)}
        names = itertools.chain([f"{stem}.csv"], (f"{stem}~{n}.csv" for n in itertools.count(2)))
        return self._directory / next(each for each in names if each.casefold() not in taken)

    def rewind(self, samples: int) -> None:
        """Moves aside the rows after `samples`, and a row that a crash tore. At 0 it moves whole files."""

        def stays(line: bytes) -> bool:
            row = re.fullmatch(rb"(\d+),.*\n", line)
            return row is not None and int(row[1]) <= samples

        aside = _aside(self._directory)
        self._paths.clear()
        for path in sorted(self._directory.glob("Train_Samples_*.csv")):
            name, height = _header(path)
            if name is None:
                continue
            if not samples:
                _move(path, aside)
                continue
            lines = path.read_bytes().splitlines(keepends=True)
            header = lines[:height]
            kept = [*header, *itertools.takewhile(stays, lines[height:])]
            if rest := lines[len(kept) :]:
                aside.mkdir(exist_ok=True)
                (aside / path.name).write_bytes(b"".join([*header, *itertools.filterfalse(stays, rest)]))
                os.truncate(path, sum(map(len, kept)))  # The rows before the cut are never rewritten.
                with open(path, "ab") as file:  # what the resumed run logged before its first step
                    file.writelines(line for line in rest if stays(line))

    def close(self) -> None:
        """No file stays open between writes."""


def _stem(name: str) -> str:
    """A file's name without its ending. Several tags may give the same."""
    return re.sub(r"[^\w.-]", "_", PREFIX + name).encode()[:_MOST_STEM_BYTES].decode(errors="ignore")


def _header(path: Path) -> tuple[str | None, int]:
    """The tag of a log and the number of lines that its header takes. The tag is None for any other file."""
    if path.suffix != ".csv" or not path.is_file():
        return None, 0
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        start = file.read(_MOST_HEADER)
    rows = csv.reader(io.StringIO(start, newline=""))
    match next(rows, None):
        case ["step", name] if "\n" in start and re.fullmatch(rf"{re.escape(_stem(name))}(~\d+)?", path.stem):
            return name, rows.line_num
    return None, 0


class TensorBoard:
    def __init__(self, directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise FzeroError("Monitor: tensorboard is missing; run `pip install tensorboard`") from error
        # The suffix tells these files from those of a writer of the user's own.
        self._open = functools.partial(SummaryWriter, str(directory), filename_suffix=".fzero")
        self._directory = directory
        self._writer: SummaryWriter | None = None

    def write(self, rows: list[Row]) -> None:
        self._writer = self._writer or self._open()
        for row in rows:
            self._writer.add_scalar(*row)
        self._writer.flush()

    def rewind(self, samples: int) -> None:
        """Hides the points after `samples`. At 0 it moves the files aside, where they show as another run."""
        self.close()
        aside = _aside(self._directory)
        for path in () if samples else sorted(self._directory.glob("events.out.tfevents.*.fzero")):
            _move(path, aside)
        # A new run purges too, because TensorBoard takes the first purge of a directory for its start.
        self._writer = self._open(purge_step=samples + 1)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None


def writable(path: str | os.PathLike[str]) -> Path:
    directory = Path(os.path.expanduser(path)).absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        raise FzeroError(f"Monitor: cannot write logs in {str(path)!r} ({error}); choose another") from error
    return directory


def _aside(directory: Path) -> Path:
    """An unused name for a folder of logs that no longer belong to the run."""
    return next(path for n in itertools.count(1) if not os.path.lexists(path := directory / f"earlier-{n}"))


def _move(path: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    path.rename(folder / path.name)
