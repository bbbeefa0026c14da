"""Runs a chain's rules up to the point of writing, so that an error in one leaves the state as it was."""

from collections import defaultdict

import torch
from torch import Tensor

from fzero.grads.handle import GradHandle
from fzero.grads.norms import SumOfSquares, no_squares
from fzero.lowering.rules import ParamGroup
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.recipe import Clip
from fzero.transforms.rules import Tensors, UserRule
from fzero.update.fused import optimize
from fzero.update.operands import KernelCall
from fzero.update.user_rules import Writes, read_masters, run_user_rule


class PreparedUpdate:
    """One state's update, computed but not yet written.

    The kernels update fused groups in place later, so for those only `factors` on the gradient slabs are
    found here. All other leaves pass through their rules as copies, which `write` stores.
    """

    def __init__(self, grads: GradHandle, skip: Tensor) -> None:
        self.store = store = grads.store
        self._grads, self._skip = grads, skip
        self.factors = {group: grads.factor for group in store.plan.groups if group.fused}
        self._writes: Writes = {}
        self._updates: Tensors = {}  # flat shares, as the last rule left them
        self._unfused = paths = [p for group in store.plan.groups if not group.fused for p in group.paths]
        if paths:
            with store.topology.control.together():  # a rule never has to cope with NaN
                self._updates = {path: torch.where(skip, 0.0, grads.share(path)) for path in paths}
        for bound in store.plan.rules:
            groups = [group for group in store.plan.groups if bound in group.rules]
            match bound.rule:
                case Clip():
                    self._clip(bound.rule, groups)
                case Optimizer():
                    self._optimize(bound.rule, [group for group in groups if not group.fused])
                case UserRule():
                    self._updates |= run_user_rule(store, bound, self._updates, self._writes)
                case _:
                    raise NotImplementedError(f"the update has no case for the rule {bound.rule!r}")
        if paths:
            for path, master in read_masters(store, paths).items():
                self._writes[store.tensors[path, "param"]] = master.add_(self._updates.pop(path))

    def write(self) -> None:
        """Stores the buffers, and all that the rules made on copies, unless the step is skipped."""
        store, skip = self.store, self._skip
        for unit, new in self._grads.outcome.buffers.items():
            if unit in store.plan.units:  # gradients may be applied to a state of another `init`
                old = store.weights(unit).get(range(unit.numel))
                old.copy_(torch.where(skip, old, new))
        if self._writes:
            with store.topology.control.together():
                for tensor, new in self._writes.items():
                    tensor.write(tensor.start, torch.where(skip, tensor.share().to(new), new))
                store.cast_weights({store.plan.locations[path].unit for path in self._unfused})

    def _clip(self, rule: Clip, groups: list[ParamGroup]) -> None:
        topology, total = self.store.topology, torch.zeros_like(self._grads.factor)
        updates = {path: self._updates[path] for group in groups if not group.fused for path in group.paths}
        if updates:
            total += SumOfSquares(topology, updates).into(no_squares(topology)).sum()
            topology.world.all_reduce(total)()
        fused = [group for group in groups if group.fused]
        for group in fused:
            total += self._grads.squares_of(group.paths) * self.factors[group].square()
        factor = (rule.max_norm / (total.sqrt() + rule.eps)).clamp(max=1.0)
        self.factors |= {group: self.factors[group] * factor for group in fused}
        self._updates |= {path: update * factor for path, update in updates.items()}

    def _optimize(self, rule: Optimizer, groups: list[ParamGroup]) -> None:
        """Runs the kernels on copies, for a built-in optimizer that has user rules before or after it."""
        if not groups:
            return
        store, paths = self.store, [path for group in groups for path in group.paths]
        masters, by_policy, calls = read_masters(store, paths), defaultdict(list), []
        for path in paths:
            by_policy[store.plan.locations[path].unit.policy].append(path)
        with store.topology.control.together():
            keywords = rule.hyper(store.counters.step) | {"grad_scale": -1.0 if rule.maximize else 1.0}
            for alike in by_policy.values():
                operands = {"master": [masters[p] for p in alike], "grad": [self._updates[p] for p in alike]}
                for slot in rule.slots:
                    tensors = [store.tensors[path, slot] for path in alike]
                    operands[slot] = [tensor.share().to(store.device, copy=True) for tensor in tensors]
                    self._writes.update(zip(tensors, operands[slot], strict=True))
                leaf_index = store.topology.leaf_indices(alike, store.device)
                calls.append(KernelCall(groups[0], rule, operands, leaf_index))
        optimize(store, lambda measuring: calls, {groups[0]: keywords})
        with store.disk_errors():
            for path, new in masters.items():
                self._updates[path] = new.sub_(store.tensors[path, "param"].share().to(new))
