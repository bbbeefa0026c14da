"""Gives rules their first state, at the start of a run or in the middle of one."""

from collections.abc import Container, Mapping

import torch

from fzero.lowering.rules import BoundRule
from fzero.state.store import Store
from fzero.transforms.hyperparams import Clock
from fzero.transforms.optimizers import Optimizer
from fzero.update.passage import Findings, Passage
from fzero.update.pieces import pieces, slot_name
from fzero.update.results import NewState
from fzero.update.whole import initial_whole_state

Held = Container[tuple[str, str]]  # paths and slots


def start_missing(store: Store, births: Mapping[tuple[str, str], int]) -> None:
    """Starts all state that `births` does not name, from the present weights and step. All ranks call it."""
    step = int(store.counters.step)
    store.set_births(
        {key: births.get(key, step) for key, x in store.tensors.items() if x.kind == "optimizer"}
    )
    initialize_rules(store, keep=births)


@torch.no_grad()
def initialize_rules(store: Store, keep: Held = ()) -> None:
    """All ranks call it."""
    clock = Clock(store.counters.step, store.hyperparams)
    for bound in store.plan.rules:
        forms = store.plan.rule_forms[bound].items()
        paths = {path: None for path, form in forms if any((f.path, f.slot) not in keep for f in form.fields)}
        if not paths or isinstance(bound.rule, Optimizer):  # whose state starts as zeros, as slabs do
            continue
        if bound.rule.scope == "element":
            with store.topology.control.together():
                _start_by_pieces(store, bound, paths, clock, keep)
        else:
            states = initial_whole_state(store, bound, clock)
            with store.topology.control.together():
                for state in states:
                    _write_whole(store, state, keep)


def _start_by_pieces(
    store: Store, bound: BoundRule, paths: Mapping[str, None], clock: Clock, keep: Held
) -> None:
    for piece in pieces(store, paths, write=True):
        state = Passage(store, clock, Findings(), piece).initial_state(bound)
        for field, value in state.items():
            if field.per_element and (field.path, field.slot) not in keep:
                piece.tensors[slot_name(field.slot)].copy_(value)
        _write_whole(store, state, keep)


def _write_whole(store: Store, state: NewState, keep: Held) -> None:
    for field, value in state.items():
        if not field.per_element and (field.path, field.slot) not in keep:
            store.tensors[field.path, field.slot].write(0, value)
