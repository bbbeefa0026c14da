"""Keeps ranks with unequal amounts of data in step."""

from collections.abc import Iterable, Iterator
from typing import Any

from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.grads.batch import Microbatches


def lockstep(batches: Iterable[Any]) -> Iterator[Any]:
    """Yields this rank's batches, and then empty ones until every rank has run out. No data is dropped.

    >>> list(fz.lockstep(["a", "b"]))
    ['a', 'b']
    """
    own, nothing = _iterate(batches), Microbatches(())
    while found := _next(own, nothing):
        yield found[0]


def _iterate(batches: Iterable[Any]) -> Iterator[Any]:
    yield from batches  # so that an error in starting the loader, too, comes inside `_next`


@collective("lockstep", closes=False)
def _next(batches: Iterator[Any], nothing: Microbatches) -> list[Any]:
    """The next batch in a list, which is empty if no rank has one."""
    batch, error = nothing, None
    try:
        batch = next(batches, nothing)
    except Exception as raised:
        error = raised
    return [batch] if ControlGroup().vote(error=error, more=batch is not nothing)["more"].high else []
