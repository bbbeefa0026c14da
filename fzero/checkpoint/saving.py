"""`save`: the ranks' part in making a checkpoint complete or invisible.

With a sharded state, all ranks meet, write a file each into a hidden folder, and rank 0 commits it. A state
that is not sharded is rank 0's to write, and it cannot know whether the others call `save` too. So it waits
for nobody, and posts what it does; a rank that does call follows those posts.
"""

import json
import uuid
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

from fzero.checkpoint import background as saves
from fzero.checkpoint import directory, formats, visibility
from fzero.checkpoint.share import Share
from fzero.checkpoint.visibility import shows, soon
from fzero.comm import job
from fzero.comm.board import board, posts, publish
from fzero.comm.calls import Call, collective, on_all_ranks
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError, check_count, check_number
from fzero.state.store import Store
from fzero.state.train_state import TrainState, store_of, topology_of

_PATIENCE = 5.0  # Seconds for rank 0's next post, and the least for a name to show on another node.
_SECOND_SAVE = 300.0  # The most seconds that rank 0 gets between a save of its own and a common one.
_followed: set[str] = set()


@dataclass(frozen=True)
class _Request:
    root: Path
    tag: str
    keep: int | None
    tag_check: str
    timeout: float

    @property
    def lag(self) -> float:
        """The seconds that a name which rank 0 has made gets to show here."""
        return max(_PATIENCE, min(visibility.CACHED_SECONDS, self.timeout))


class _Options(TypedDict, total=False):
    extra: Any
    keep: int | None
    tag: str | int | None
    tag_check: Literal["fail", "warn", "ignore"]
    frozen: bool
    timeout: float | None


@overload
def save(
    dir: formats.PathLike, state: TrainState, *, background: Literal[False] = ..., **options: Unpack[_Options]
) -> Path: ...
@overload
def save(
    dir: formats.PathLike, state: TrainState, *, background: Literal[True], **options: Unpack[_Options]
) -> saves.PendingSave: ...
@overload
def save(
    dir: formats.PathLike, state: TrainState, *, background: bool, **options: Unpack[_Options]
) -> Path | saves.PendingSave: ...
@collective("save")
def save(
    dir: formats.PathLike,
    state: TrainState,
    *,
    extra: Any = None,
    keep: int | None = None,
    tag: str | int | None = None,
    tag_check: Literal["fail", "warn", "ignore"] = "fail",
    frozen: bool = True,
    background: bool = False,
    timeout: float | None = None,
) -> Path | saves.PendingSave:
    """Adds a checkpoint to `dir`, and returns its path once it is complete and on disk.

    All ranks call it, on storage that they share. If nothing is sharded, rank 0 may call it alone.

    Args:
        extra: JSON data, such as the position in the data set. Rank 0's comes back as `state.extra`.
        keep: How many checkpoints `dir` keeps. Older ones are removed after the new one is complete.
        tag: Its name, by default "step" and the step. It replaces an older checkpoint of the same name.
        tag_check: What to do if ranks pass different tags. Unless that fails, rank 0's is used.
        frozen: False leaves out the frozen leaves, as for an adapter. `load` then takes them from `like`.
        background: Blocks only for a copy to host memory, and returns a handle with `done()` and `result()`.
            An error is raised by `result()`, or else by the next `save` or `load`.
        timeout: Seconds to wait for the other ranks to call `save`; by default half of FZERO_TIMEOUT.

    >>> state = fz.init(fz.adam(0.1), {"w": torch.ones(2)})
    >>> fz.save("run", state, extra={"epoch": 3}, keep=2).name
    'ckpt-000001-step0'
    >>> fz.save("run", state, tag="best", background=True).result().name
    'ckpt-000002-best'
    """
    # Half, so that the reason comes before the other ranks give up on this one.
    given = job.timeout().total_seconds() / 2 if timeout is None else timeout
    patience = check_number("save", "timeout", given, open_low=True)
    store = _usable_store(state, patience)

    def prepare() -> tuple[_Request, Share]:
        saves.wait()
        if tag_check not in ("fail", "warn", "ignore"):
            raise FzeroError(f"save: tag_check must be 'fail', 'warn' or 'ignore', not {tag_check!r}")
        name = directory.check_tag(f"step{int(store.counters.step)}" if tag is None else tag)
        count = None if keep is None else check_count("save", "keep", keep)
        request = _Request(formats.as_path("save", dir), name, count, tag_check, patience)
        return request, Share(store, _as_json(extra), frozen=frozen, snapshot=background)

    if any(held.divided for held in store.tensors.values()):
        write = _start_together(store, prepare, patience)
        if not background:
            return write(store.topology.control)
        # The thread runs beside the votes of steps, so it has a channel of its own.
        writers, on_own_channel = ControlGroup("saves"), collective("save", channel="saves")
        writers.connect(beside=store.topology.control)
        return on_own_channel(saves.PendingSave)(partial(on_own_channel(write), writers))
    Call.current().solitary = True
    if store.plan.rank == 0:
        return _save_alone(store, prepare, background)
    finish = partial(_follow, store.topology.control, _topic(store), prepare()[0])
    return saves.PendingSave(finish) if background else finish()


def _usable_store(state: TrainState, timeout: float) -> Store:
    """Ctrl-C can leave one rank's state consumed. The others may still be in the step, so it waits."""
    try:
        return store_of(state)
    except FzeroError as error:
        if isinstance(state, TrainState) and topology_of(state).plan.scattered:
            topology_of(state).control.vote(error=error, timeout=timeout)
        raise


def _as_json(extra: Any) -> Any:
    try:
        return json.loads(json.dumps(extra))
    except (TypeError, ValueError) as error:
        raise FzeroError(f"save: extra must be JSON data ({error}); convert tensors with .tolist()") from None


def _start_together(
    store: Store, prepare: Callable[[], tuple[_Request, Share]], timeout: float
) -> Callable[[ControlGroup], Path]:
    control = store.topology.control
    try:
        control.vote(timeout=timeout)
    except FzeroError as error:
        error.args = (f"{error}. The state is sharded, so no rank can save it alone",)
        raise
    with control.together():
        request, share = prepare()
    tags, calls = zip(*control.exchange((request.tag, store.history.calls)), strict=True)
    if len(set(calls)) > 1:
        problem = f"save: the ranks passed different states, after {list(calls)} steps"
        raise on_all_ranks(FzeroError(f"{problem}; pass the same one"))
    _compare_tags(dict(enumerate(tags)), request.tag_check)
    with control.together():
        made = directory.begin(request.root).name if control.rank == 0 else ""
    staging = request.root / control.first(made)
    seen = control.exchange(soon(partial(shows, staging), request.lag))
    if unseen := [rank for rank in range(control.size) if not seen[rank]]:
        directory.discard(staging)
        raise on_all_ranks(_not_shared(unseen, request.root))
    share.join_ahead()
    return partial(_write, share, staging, tags[0], request.keep)


def _write(share: Share, staging: Path, tag: str, keep: int | None, control: ControlGroup) -> Path:
    try:
        # A rank that fails between collectives cannot reach a vote, so its error ends the call instead.
        with nullcontext() if share.communicates else control.together():
            report = share.write(staging)
        reports, name = control.collect(report), ""
        with control.together():
            if control.rank == 0:
                name = directory.commit(staging, tag, share.manifest(reports)).name
                directory.prune(staging.parent, keep)
    except BaseException:
        if control.rank == 0:
            directory.discard(staging)
        raise
    return staging.parent / control.first(name)


def _topic(store: Store) -> str:
    return f"save/{store.plan.digest}/{store.history.calls}"


def _save_alone(
    store: Store, prepare: Callable[[], tuple[_Request, Share]], background: bool
) -> Path | saves.PendingSave:
    topic, ticket = _topic(store), uuid.uuid4().hex

    def tell(**news: object) -> None:
        if store.topology.control.connected:
            publish(board(), topic, {"id": ticket, **news})

    def reporting(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except BaseException as error:
            tell(error=f"rank 0 raised {type(error).__name__}: {error}")
            raise

    def start() -> Path | saves.PendingSave:
        request, share = prepare()
        tell(root=str(request.root), tag=request.tag)

        def finish() -> Path:
            staging = directory.begin(request.root)
            path = _write(share, staging, request.tag, request.keep, ControlGroup(alone=True))
            tell(name=path.name, number=directory.saved(request.root)[-1].number)
            return path

        return saves.PendingSave(partial(reporting, finish)) if background else finish()

    return reporting(start)


def _follow(control: ControlGroup, topic: str, request: _Request) -> Path:
    root = request.root
    try:
        post = _outcome(control, topic, request)
    except RuntimeError:  # Without a launcher the posts live in rank 0, which may have saved and ended.
        if found := formats.find(root, request.tag):
            return found
        raise
    if "error" in post:
        raise FzeroError(post["error"])
    _compare_tags({0: post["tag"], control.rank: request.tag}, request.tag_check)

    def arrived() -> bool:
        return (
            shows(root) and root.is_dir() and any(x.number >= post["number"] for x in directory.saved(root))
        )

    if not soon(arrived, request.lag):
        raise _not_shared([control.rank], root)
    return root / post["name"]


def _outcome(control: ControlGroup, topic: str, request: _Request) -> dict[str, Any]:
    """Waits for rank 0's save of this state. Of several, it takes the one with the same directory and tag."""

    def news() -> list[dict[str, Any]]:
        merged: dict[str, dict[str, Any]] = {}
        for post in posts(board(), topic):
            merged.setdefault(post["id"], {}).update(post)
        return [post for ticket, post in merged.items() if ticket not in _followed]

    def here(post: dict[str, Any]) -> bool:  # Nodes may mount one directory at different paths.
        root = request.root
        return post.get("root") == str(root) or ("name" in post and shows(root / post["name"]))

    def mine() -> list[dict[str, Any]]:
        return [post for post in news() if here(post) and post["tag"] == request.tag]

    def acceptable() -> list[dict[str, Any]]:
        lenient = request.tag_check != "fail"
        return mine() or [post for post in news() if "root" not in post or (lenient and here(post))]

    def ended(post: dict[str, Any]) -> bool:
        return "name" in post or "error" in post

    if not soon(news, request.timeout):
        return {"error": f"rank 0 must call save too, but had not after {request.timeout:g} s"}
    writing = job.timeout().total_seconds()
    soon(lambda: mine() or all(map(ended, news())), writing)
    # What rank 0 has saved so far may have been its own business, so a mismatch is one only after a while.
    soon(acceptable, min(request.timeout, _SECOND_SAVE))
    ticket = (soon(mine, min(_PATIENCE, request.timeout)) or (acceptable() or news())[::-1])[0]["id"]
    outcome = soon(lambda: [post for post in news() if post["id"] == ticket and ended(post)], writing)
    _followed.add(ticket)
    return outcome[0] if outcome else {"error": "rank 0 did not finish saving within FZERO_TIMEOUT"}


def _compare_tags(tags: dict[int, str], tag_check: str) -> None:
    if tag_check == "ignore" or not (others := [rank for rank, tag in tags.items() if tag != tags[0]]):
        return
    message = f"save: rank 0 has the tag {tags[0]!r}, but rank {others[0]} has {tags[others[0]]!r}"
    if tag_check == "fail":
        fix = "pass the same tag, or tag_check='ignore' to use rank 0's"
        raise on_all_ranks(FzeroError(f"{message}; {fix}"))
    warnings.warn(f"{message}; rank 0's is used", stacklevel=6)


def _not_shared(ranks: list[int], root: Path) -> FzeroError:
    return FzeroError(
        f"save needs shared storage, but what rank 0 writes does not show on the ranks {ranks} (here the "
        f"directory is {root}); pass all ranks one directory on a file system that every node mounts"
    )
