"""Runs a chain's rules on the leaves that kernels do not update.

Rules work on one small piece at a time. Where one needs a sum over its leaves, or whole tensors, an earlier
pass takes all pieces as far as that rule, and keeps only what it needs. The last pass starts from the
gradient again, and writes.
"""

from functools import cached_property

import torch
from torch import Tensor

from fzero._torch import shares_memory
from fzero.grads.handle import GradHandle
from fzero.lowering.rules import BoundRule
from fzero.params.buffers import choose
from fzero.transforms.hyperparams import Clock
from fzero.transforms.protocol import NormRule, measures
from fzero.update.measuring import measure
from fzero.update.passage import Findings, Passage
from fzero.update.pieces import Piece, first_piece, pieces, slot_name
from fzero.update.results import NewState
from fzero.update.whole import run_whole

Paths = dict[str, None]  # a set that keeps its order


class PreparedUpdate:
    """One state's update, up to the point of writing: an error so far leaves the state as it was.

    `factors` turn each group's gradient slabs into what reaches its first rule that is not folded.
    """

    def __init__(self, grads: GradHandle, skip: Tensor) -> None:
        self.store = store = grads.store
        self._grads, self._skip, self._findings = grads, skip, Findings()
        self.clock = Clock(store.counters.step, store.hyperparams, grads.loss)
        self.factors = dict.fromkeys(store.plan.groups, grads.factor)
        self._groups = [group for group in store.plan.groups if not group.fused]
        self._whole_state: NewState = {}  # all new state but what has a value for each element
        for bound in store.plan.rules:
            paths = dict.fromkeys(
                path for group in self._groups if bound in group.rules for path in group.paths
            )
            if not paths:
                self._fold(bound)
            elif bound.rule.scope != "element":
                self._run_whole(bound, paths)
            elif measures(bound.rule):
                self._measure(bound, paths)

    def rehearse(self) -> None:
        """Takes one piece of each group through its rules, so that most errors come before any write."""
        for group in self._groups:
            path = next(
                (path for path in group.paths if self.store.plan.locations[path].share), group.paths[0]
            )
            piece = first_piece(self.store, path)
            self._passage(piece).run(self._gradient(piece))

    def write(self) -> None:
        """Stores the buffers, and updates the leaves, unless the step is skipped."""
        store = self.store
        for unit, new in self._grads.outcome.buffers.items():
            if unit in store.plan.units:  # gradients may be applied to a state of another `init`
                old = store.weights(unit).get(range(unit.numel))
                old.copy_(choose(self._skip, old, new))
        if not self._groups:
            return
        with store.topology.control.together():
            if self._skipped is True:
                return
            paths = dict.fromkeys(path for group in self._groups for path in group.paths)
            for piece in pieces(store, paths, write=True):
                self._write_piece(piece)
            for field, new in self._whole_state.items():
                tensor = store.tensors[field.path, field.slot]
                tensor.write(
                    0, new if self._skipped is False else self._unless_skipped(tensor.share(), new.flatten())
                )

    @cached_property
    def _skipped(self) -> bool | Tensor:
        """The host reads the verdict where that costs no wait, or where it has to wait anyway."""
        plan = self.store.plan
        return bool(self._skip.item()) if plan.device_type == "cpu" or plan.offloads else self._skip

    def _unless_skipped(self, kept: Tensor | float, new: Tensor) -> Tensor:
        return new if self._skipped is False else torch.where(self._skip, kept, new)

    def _gradient(self, piece: Piece) -> Tensor:
        """Zeros in a skipped step, so that a rule never has to cope with NaN."""
        plan = self.store.plan
        gradient = piece.tensors["grad"].to(plan.locations[piece.path].unit.policy.work_dtype)
        return self._unless_skipped(0.0, gradient * self.factors[plan.group_of[piece.path]])

    def _passage(self, piece: Piece) -> Passage:
        return Passage(self.store, self.clock, self._findings, piece)

    def _fold(self, bound: BoundRule) -> None:
        groups = [group for group in self.store.plan.groups if bound in group.folded]
        if groups and isinstance(bound.rule, NormRule):
            squares = [self._grads.squares_of(group.paths) * self.factors[group].square() for group in groups]
            gain = bound.rule.gain(sum(squares[1:], squares[0]).sqrt(), self.clock)
            self.factors |= {group: self.factors[group] * gain for group in groups}

    def _run_whole(self, bound: BoundRule, paths: Paths) -> None:
        store, shares = self.store, {}
        with store.topology.control.together():
            for piece in pieces(store, paths):
                updates, _, _ = self._passage(piece).run_until(bound, self._gradient(piece))
                share = store.plan.locations[piece.path].share
                if piece.path not in shares:
                    shares[piece.path] = updates.new_empty(len(share))
                shares[piece.path][piece.start - share.start :][: len(updates)] = updates
        shares, state = run_whole(store, bound, self.clock, {path: shares.pop(path) for path in paths})
        self._findings.updates.update({(bound, path): share for path, share in shares.items()})
        self._whole_state |= state

    def _measure(self, bound: BoundRule, paths: Paths) -> None:
        totals = measure(
            self.store, bound, paths, lambda x: self._passage(x).run_until(bound, self._gradient(x))
        )
        self._findings.totals.update({(bound, path): each for path, each in totals.items()})

    def _write_piece(self, piece: Piece) -> None:
        passage, live = self._passage(piece), piece.tensors.values()

        def own(tensor: Tensor) -> Tensor:
            """A rule may return one of its arguments, which the writes below would change."""
            return tensor.clone() if any(shares_memory(tensor, each) for each in live) else tensor

        updates = own(passage.run(self._gradient(piece)))
        state = {
            field: own(new) if field.per_element else new.clone() for field, new in passage.new_state.items()
        }
        for field, new in state.items():
            if field.per_element:
                old = piece.tensors[slot_name(field.slot)]
                old.copy_(self._unless_skipped(old, new))
            else:
                self._whole_state[field] = new  # the leaf's later pieces must still read the old value
        piece.tensors["master"].add_(self._unless_skipped(0.0, updates))
