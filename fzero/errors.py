"""The errors that fzero raises, and the checks of plain arguments."""

import math
import numbers
import sys
from contextlib import suppress
from typing import Any, NamedTuple


class FzeroError(Exception):
    """Base of every error that fzero raises for bad input.

    >>> try:
    ...     fz.accumulate(0)
    ... except fz.FzeroError as error:
    ...     print(error)
    accumulate: k must be a whole number of at least 1, not 0
    """


class RankError(FzeroError):
    """One rank failed, and every rank raises this. `rank` says which one.

    It is also an instance of the original error's type, so one `except` clause serves all ranks.

    >>> issubclass(fz.RankError, fz.FzeroError)
    True
    """

    rank: int

    def __str__(self) -> str:
        return str(self.args[0])


class ErrorReport(NamedTuple):
    """An error as plain data, which can travel to other ranks even if the error cannot be pickled."""

    rank: int
    text: str
    types: list[tuple[str, str]]  # the module and the name of its type, and of each base of that

    @staticmethod
    def of(rank: int, error: BaseException) -> "ErrorReport":
        text = "\n".join([f"{type(error).__qualname__}: {error}", *getattr(error, "__notes__", ())])
        return ErrorReport(rank, text, [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__])

    def rebuild(self) -> RankError:
        """A RankError that is also of the nearest of those types that this process knows."""
        error = RankError()
        for module, name in self.types:
            if name == "SystemExit":  # which would end this rank without a word
                continue
            with suppress(KeyError, AttributeError, TypeError):
                bases = (RankError, getattr(sys.modules[module], name))
                kind: Any = type("RankError", bases, {"__module__": "fzero"})
                error = kind.__new__(kind)  # its own constructor may want other arguments
                break
        error.args, error.rank = (f"rank {self.rank} raised {self.text}",), self.rank
        return error


def check_number(
    owner: str, name: str, value: Any, *, low: float = 0.0, high: float = math.inf, open_low: bool = False
) -> float:
    """Returns `value` as a float if it lies in [low, high), or in (low, high) with `open_low`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if real and low <= value < high and not (open_low and value == low):
        return float(value)
    bounds = []
    if low > -math.inf:
        bounds.append(f" above {low:g}" if open_low else f" of at least {low:g}")
    if high < math.inf:
        bounds.append(f" below {high:g}")
    raise FzeroError(f"{owner}: {name} must be a finite number{' and'.join(bounds)}, not {value!r}")


def check_count(owner: str, name: str, value: Any, *, low: int = 1) -> int:
    """Returns `value` as an int if it is a whole number of at least `low`. 5e8 counts as whole."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if real and low <= value < math.inf and value == int(value):
        return int(value)
    raise FzeroError(f"{owner}: {name} must be a whole number of at least {low}, not {value!r}")
