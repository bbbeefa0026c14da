"""Finds the sums that a rule's `measure` asks for."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.lowering.rule_state import choose_owners
from fzero.lowering.rules import BoundRule
from fzero.state.redistribute import SHARES, Distribution, redistribute
from fzero.state.store import Store
from fzero.storage.device import widest_dtype
from fzero.transforms.tile import Tile, TileStart
from fzero.update.passage import call_rule
from fzero.update.pieces import Piece, empty_piece, pieces, window_numel

Arguments = tuple[Tensor, Any, Tile]  # the updates, the state and the tile


def measure(
    store: Store, bound: BoundRule, paths: Collection[str], reach: Callable[[Piece], Arguments]
) -> dict[str, list[Tensor]]:
    """The rule's totals by path, in one all-reduce. `reach` takes a piece as far as the rule."""
    topology, dtype, ordered = store.topology, widest_dtype(store.device), store.plan.reproducible
    waves = _by_unit(store, bound, paths, reach) if ordered else [map(reach, _counted(store, paths))]
    keys = {path: "" if bound.rule.pools and not ordered else path for path in paths}
    totals: dict[str, list[Tensor]] = {key: [] for key in keys.values()}
    for calls in waves:
        with topology.control.together():
            for updates, state, tile in calls:
                parts = call_rule(store, bound, bound.rule.measure, updates, state, tile=tile)
                totals[keys[tile.path]] = _add(bound, totals[keys[tile.path]], parts, dtype)
    if flat := [total.reshape(-1) for each in totals.values() for total in each]:
        topology.world.all_reduce(joined := torch.cat(flat))()
        summed = iter((joined + 0).split([len(total) for total in flat]))  # -0 becomes 0 on one rank too
        totals = {key: [next(summed).view(total.shape) for total in each] for key, each in totals.items()}
    if bound.rule.pools and ordered:
        pooled: list[Tensor] = []
        for each in totals.values():
            pooled = _add(bound, pooled, each, dtype)
        return dict.fromkeys(paths, pooled)
    return {path: totals[key] for path, key in keys.items()}


def _counted(store: Store, paths: Iterable[str]) -> Iterator[Piece]:
    """Each element counts on one rank. The others learn the shapes of the sums from an empty piece."""
    primary = {path: store.topology.primary(store.plan.locations[path].unit) for path in paths}
    yield from pieces(store, {path: None for path in primary if primary[path]})
    yield from (empty_piece(store, path) for path in primary if not primary[path])


class _Whole(NamedTuple):
    """A rule's arguments for one leaf."""

    columns: list[Tensor]  # the updates, the weights and the state, by element; empty unless it is ours
    tile: Tile


def _by_unit(
    store: Store, bound: BoundRule, paths: Collection[str], reach: Callable[[Piece], Arguments]
) -> Iterator[Iterator[Arguments]]:
    """Where shards end would change the order of a sum, so one rank measures each leaf. All ranks walk it."""
    owners = Distribution(True, choose_owners(bound, store.plan.locations, store.plan.grid))
    for unit in store.plan.trained:
        if own := [segment.leaf.path for segment in unit.segments if segment.leaf.path in paths]:
            yield _whole_windows(store, bound, own, reach, owners)


def _whole_windows(
    store: Store,
    bound: BoundRule,
    paths: Collection[str],
    reach: Callable[[Piece], Arguments],
    target: Distribution,
) -> Iterator[Arguments]:
    plan, tiles = store.plan, {}
    rows: dict[str, list[list[Tensor]]] = defaultdict(list)
    with store.topology.control.together():
        for piece in pieces(store, paths):
            updates, state, tiles[piece.path] = reach(piece)
            fields: list[Any] = plan.rule_forms[bound][piece.path].treespec.flatten_up_to(state)
            rows[piece.path].append([x.clone() for x in (updates, tiles[piece.path].params, *fields)])
    wholes = []
    for path in paths:
        param, columns = store.tensors[path, "param"], []
        for column, by_element in zip(
            zip(*rows.pop(path), strict=True), _by_element(store, bound, path), strict=True
        ):
            if by_element:
                whole = redistribute(store.topology, {param: torch.cat(column)}, SHARES, target)[param]
                columns.append(whole.view(-1)[: None if param.primary else 0])
            else:
                columns.append(column[0])
        wholes.append(_Whole(columns, tiles[path]))
    return (arguments for whole in wholes for arguments in _windows(store, bound, whole))


def _by_element(store: Store, bound: BoundRule, path: str) -> list[bool]:
    return [True, True, *(field.per_element for field in store.plan.rule_forms[bound][path].fields)]


def _windows(store: Store, bound: BoundRule, whole: _Whole) -> Iterator[Arguments]:
    path, size = whole.tile.path, window_numel(store)
    for start in range(0, max(len(whole.columns[0]), 1), size):
        flagged = zip(whole.columns, _by_element(store, bound, path), strict=True)
        updates, params, *fields = (x[start : start + size] if by_element else x for x, by_element in flagged)
        tile = replace(whole.tile, params=params, start=TileStart(whole.tile.start.block, start))
        yield updates, store.plan.rule_forms[bound][path].treespec.unflatten(fields), tile


def _add(bound: BoundRule, totals: Sequence[Tensor], parts: object, dtype: torch.dtype) -> list[Tensor]:
    if not (
        isinstance(parts, list | tuple) and all(isinstance(x, Tensor) and not x.is_complex() for x in parts)
    ):
        raise FzeroError(f"`measure` of the rule {bound.rule.name!r} must return a list of real tensors")
    if totals and [x.shape for x in totals] != [x.shape for x in parts]:
        raise FzeroError(
            f"`measure` of the rule {bound.rule.name!r} must return sums, of the same shapes for all tiles"
        )
    return (
        [total + part for total, part in zip(totals, parts, strict=True)]
        if totals
        else [x.to(dtype) for x in parts]
    )
