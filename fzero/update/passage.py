"""One piece of a leaf on its way through its rules. Nothing is written here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.lowering.rule_state import StateField
from fzero.lowering.rules import BoundRule, Nesting
from fzero.state.store import Store
from fzero.transforms.hyperparams import Clock
from fzero.transforms.protocol import wrapped_by
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile, TileStart
from fzero.update.guard import Arrived, guarded
from fzero.update.pieces import Piece, slot_name, window_numel
from fzero.update.results import NewState, check_pair, check_state, check_updates


@dataclass(frozen=True)
class Findings:
    """What earlier passes of this update have found, by rule and path."""

    totals: dict[tuple[BoundRule, str], Sequence[Tensor]] = field(default_factory=dict)
    # This rank's flat share of what a rule on whole tensors has made.
    updates: dict[tuple[BoundRule, str], Tensor] = field(default_factory=dict)


def call_rule(store: Store, bound: BoundRule, method: Callable[..., Any], *args: Any, tile: Tile) -> Any:
    if bound.rule.pure:
        return method(*args, tile)
    history, size = store.history, window_numel(store)
    start = tile.start.block.position(tile.start.offset) // size * size
    window = range(start, min(start + size, math.prod(tile.shape)))
    key = (history.seed, history.calls, bound.index, bound.rule.seed, tile.path, start)
    return guarded(method, args, tile, window, key, sums=method == bound.rule.measure)


class Passage:
    """Collects in `new_state` what the rules that it has passed would store."""

    def __init__(self, store: Store, clock: Clock, findings: Findings, piece: Piece) -> None:
        self._store, self._clock, self._findings, self._piece = store, clock, findings, piece
        self._group, self._location = store.plan.group_of[piece.path], store.plan.locations[piece.path]
        self._params = piece.tensors["master"].to(self._location.unit.policy.work_dtype)
        self._goal: BoundRule | None = None
        self.new_state: NewState = {}

    def run(self, gradient: Tensor) -> Tensor:
        """What leaves the last rule."""
        return self._through(None, gradient, None)

    def run_until(self, goal: BoundRule, gradient: Tensor) -> tuple[Tensor, Any, Tile]:
        """The arguments that `goal` would get."""
        self._goal = goal
        try:
            self.run(gradient)
        except Arrived as arrived:
            return arrived.args
        raise FzeroError(f"the rule around {goal.rule.name!r} must call tile.apply on it in every update")

    def initial_state(self, bound: BoundRule) -> NewState:
        tile, form = self._tile(bound, None), self._store.plan.rule_forms[bound][self._piece.path]
        state = call_rule(self._store, bound, bound.rule.init, tile=tile)
        return check_state(bound.rule, form, state, self._store.device, len(self._params))

    def _through(self, nesting: Nesting | None, updates: Tensor, count: Tensor | None) -> Tensor:
        """`count` is as in `Tile.apply`."""
        for bound in self._group.chain(nesting):
            if bound.rule.scope == "element":
                updates = self._update(bound, updates, count)
                continue
            if count is not None:
                raise FzeroError(
                    f"{bound.rule.name!r} sees whole tensors, so the rule around it cannot reset it"
                )
            if bound is self._goal:
                raise Arrived(updates, None, None)
            start = self._piece.start - self._location.share.start
            updates = self._findings.updates[bound, self._piece.path][start : start + len(updates)]
        return updates

    def _update(self, bound: BoundRule, updates: Tensor, count: Tensor | None) -> Tensor:
        rule, path = bound.rule, self._piece.path
        form, tile = self._store.plan.rule_forms[bound][path], self._tile(bound, count)
        tensors = [self._read(each) for each in form.fields]
        if count is not None:
            fresh = self.initial_state(bound)
            tensors = [
                torch.where(count == 0, fresh[f], x) for f, x in zip(form.fields, tensors, strict=True)
            ]
        state = form.treespec.unflatten(tensors)
        if bound is self._goal:
            raise Arrived(updates, state, replace(tile, wrapped=None))
        new_updates, new_state = check_pair(
            rule, call_rule(self._store, bound, rule.update, updates, state, tile=tile)
        )
        if form.fields or new_state is not state:
            self.new_state |= check_state(rule, form, new_state, self._store.device, len(updates))
        return check_updates(rule, path, new_updates, updates)

    def _tile(self, bound: BoundRule, count: Tensor | None) -> Tile:
        path, clock = self._piece.path, self._clock
        return Tile(
            path,
            TileStart(self._location.segment.block, self._piece.start),
            self._params,
            clock.since(self._store.birth(bound, path)) if count is None else count,
            clock if count is None else Clock(count, clock.hyperparams, clock.loss),
            self._findings.totals.get((bound, path), ()),
            partial(self._wrapped, bound, count),
        )

    def _wrapped(
        self,
        wrapper: BoundRule,
        outer_count: Tensor | None,
        inner: Transform,
        updates: Tensor,
        count: Tensor | None,
    ) -> Tensor:
        if not any(inner is each for each in wrapped_by(wrapper.rule)):
            raise FzeroError(
                f"tile.apply takes a transform that is an attribute of the rule {wrapper.rule.name!r}"
            )
        updates = check_updates(wrapper.rule, self._piece.path, updates, self._params)
        result = self._through(Nesting(wrapper, id(inner)), updates, outer_count if count is None else count)
        return result if wrapper.rule.pure else result.clone()

    def _read(self, field: StateField) -> Tensor:
        if field.per_element:
            return self._piece.tensors[slot_name(field.slot)]
        return self._store.tensors[field.path, field.slot].share().view(field.shape)
