"""The step, and its two halves for custom loops."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fzero.api.call import control_of, open_call
from fzero.api.uncompiled import uncompiled
from fzero.comm.calls import collective
from fzero.errors import FzeroError
from fzero.grads.backward import Backward
from fzero.grads.batch import arguments_to_device, split
from fzero.grads.handle import GradHandle, Outcome, write_gradients
from fzero.grads.norms import rounded
from fzero.grads.numbering import Numbering, check_fixed
from fzero.grads.partners import align
from fzero.layout.nodes import register_node
from fzero.params.context import CallContext, stores_in
from fzero.state.store import Store
from fzero.state.train_state import TrainState, consume, store_of
from fzero.transforms.precision import Precision
from fzero.transforms.recipe import Accumulate, Recipe, Reproducible, Transform, recipe_of
from fzero.update.commit import Metrics, report, update
from fzero.update.skips import judge

Chains = Transform | Sequence[Transform]
LossFn = Callable[..., Any]


class _Chains:
    """One chain or several, and the states or results that go with them."""

    def __init__(self, tx: Chains) -> None:
        self.several = isinstance(tx, tuple | list)
        self.recipes = [recipe_of(each) for each in self.unpack(tx)]
        counts = {recipe.get(Accumulate).k for recipe in self.recipes}
        if len(counts) != 1:
            raise FzeroError(
                f"chains that share a loss must have one accumulate(k), but they have {sorted(counts)}"
            )
        if len({p.dtype for recipe in self.recipes if (p := recipe.get(Precision)).autocast}) > 1:
            raise FzeroError("chains that share a loss must autocast to one dtype; give them the same")
        if len({Reproducible in recipe.settings for recipe in self.recipes}) > 1:
            raise FzeroError("chains that share a loss must all have fz.reproducible(), or none of them")
        (self.k,) = counts

    def unpack(self, value: Any) -> list[Any]:
        return list(value) if self.several and isinstance(value, tuple | list) else [value]

    def pack(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self.several else values[0]

    def stores(self, states: list[Any]) -> list[Store]:
        if len(states) != len(self.recipes) or len({id(state) for state in states}) < len(states):
            raise FzeroError(f"{len(self.recipes)} chains need a tuple of as many different states")
        stores = [_trainable(recipe, state) for recipe, state in zip(self.recipes, states, strict=True)]
        if len({store.device for store in stores}) > 1:
            raise FzeroError(
                f"states that share a loss must be on one device, not {[s.device for s in stores]}"
            )
        return stores

    def backward(
        self, loss_fn: LossFn, state: Any, batch: Any, args: tuple[Any, ...], copy: bool
    ) -> list[GradHandle]:
        control = control_of(states := self.unpack(state))
        stores, others, microbatches, error = [], [], [], None
        try:
            stores, others, microbatches = self.stores(states), stores_in(args), split(batch, self.k)
            args = arguments_to_device(args, stores[0].device)
            if stores[0].plan.reproducible:
                check_fixed(batch)
            stores = [store.copy() for store in stores] if copy else stores
        except Exception as raised:
            error = raised
        most = open_call(control, stores + others, len(microbatches), error)
        real, topology, numbering = len(microbatches), stores[0].topology, None
        if topology.plan.reproducible:
            numbering = Numbering([count for (count,) in control.gather([real])], control.rank)
        if topology.plan.split_axes:
            # Reading a batch that lies on the device is a wait, which only the first step takes.
            microbatches, real, _ = align(topology, microbatches, read_devices=topology.first_step)
        with torch.inference_mode(False), CallContext(stores, args, training=True) as context:
            backward = Backward(
                context, lambda params, *rest: loss_fn(self.pack(params), *rest), most, numbering
            )
            return backward.run(microbatches, real)

    def commit(self, state: Any, handles: list[GradHandle], donate: bool) -> tuple[Any, Any]:
        olds = self.unpack(state)

        def retire() -> None:
            if donate:
                for old in olds:
                    consume(old)

        metrics = update(handles, retire)
        states = [TrainState(grads.store, old.extra) for grads, old in zip(handles, olds, strict=True)]
        return self.pack(states), self.pack(metrics)


def _trainable(recipe: Recipe, state: TrainState) -> Store:
    """The store of a state that this chain made and can train."""
    store = store_of(state)
    if store.plan.recipe != recipe:
        made, given = store.plan.recipe.lines(), recipe.lines()
        lost, new = [line for line in made if line not in given], [line for line in given if line not in made]
        detail = f"only its own has {lost}, and only this one has {new}"
        if not lost and not new:
            detail = "they differ in the order of rules, or hold different function objects"
        raise FzeroError(
            f"this state was made by another chain: {detail}. Use one chain for fz.init and for the step; "
            "to change it in mid-run, use fz.rechain, or a fz.Hyperparam for a number"
        )
    if not store.plan.trained:
        raise FzeroError(
            "this chain has no optimizer, so its state serves inference only; add one, such as fz.adamw"
        )
    return store


def _check_callable(loss_fn: object) -> None:
    if not callable(loss_fn):
        raise FzeroError(f"loss_fn must be a function of (params, batch), not a {type(loss_fn).__name__}")


@overload
def make_step(
    tx: Transform, loss_fn: LossFn, *, donate: bool = True
) -> Callable[..., tuple[TrainState, Metrics]]: ...
@overload
def make_step(
    tx: Sequence[Transform], loss_fn: LossFn, *, donate: bool = True
) -> Callable[..., tuple[tuple[TrainState, ...], tuple[Metrics, ...]]]: ...
def make_step(tx: Chains, loss_fn: LossFn, *, donate: bool = True) -> Callable[..., tuple[Any, Any]]:
    """Returns `step(state, batch, *args) -> (state, metrics)`, which makes one optimizer update.

    It calls `loss_fn(params, microbatch, *args)`, which returns a scalar or a `Loss`. A `TrainState` among
    `args` arrives as its read-only params. Tensors in the batch and in `args` are moved to the state's
    device. The old state is consumed, unless `donate` is false.

    With a tuple of chains, the step takes a tuple of states, `loss_fn` gets a tuple of params, and a tuple of
    metrics comes back. One backward serves them all, and they skip together.

    >>> tx = fz.sgd(0.25)
    >>> step = fz.make_step(tx, lambda params, target: (params["w"] - target) ** 2)
    >>> state, metrics = step(fz.init(tx, {"w": torch.zeros(())}), torch.tensor(4.0))
    >>> float(metrics.loss), float(state.params["w"])
    (16.0, 2.0)
    """
    chains = _Chains(tx)
    _check_callable(loss_fn)

    @uncompiled
    @collective("step")
    def step(state: Any, batch: Any, *args: Any) -> tuple[Any, Any]:
        handles = chains.backward(loss_fn, state, batch, args, copy=not donate)
        return chains.commit(state, handles, donate)

    return step


@dataclass(frozen=True)
class _Structure:
    paths: tuple[str, ...]
    outcome: Outcome | None = field(compare=False, repr=False)  # so two steps' gradients map together


class Gradients(dict[str, Tensor]):
    """A dict by path that also carries the loss and the buffer updates to `apply_gradients`."""

    def __init__(self, items: Iterable[tuple[str, Tensor]] = (), outcome: Outcome | None = None) -> None:
        super().__init__(items)
        self.outcome = outcome


register_node(
    Gradients,
    lambda grads: (tuple(grads.values()), _Structure(tuple(grads), grads.outcome), tuple(grads)),
    lambda structure, values: Gradients(zip(structure.paths, values, strict=True), structure.outcome),
)


# What came of each state's latest `value_and_grad`, for gradients that come back in a plain dict.
_latest: WeakKeyDictionary[TrainState, Outcome] = WeakKeyDictionary()


def value_and_grad(tx: Chains, loss_fn: LossFn) -> Callable[..., tuple[Any, Any]]:
    """Returns `fn(state, batch, *args) -> (metrics, grads)`: half a step. The state stays usable.

    `grads` holds this rank's share of the unscaled mean gradient, by path. Changed in place or with
    `optree.tree_map`, it carries the loss and the updates of buffers to `apply_gradients`. With a plain dict,
    the buffers get the updates of the latest such call on that state.

    >>> tx = fz.sgd(0.1)
    >>> state = fz.init(tx, {"w": torch.ones(())})
    >>> metrics, grads = fz.value_and_grad(tx, lambda params, x: params["w"] * x)(state, 3.0)
    >>> grads
    {'w': tensor(3.)}
    """
    chains = _Chains(tx)
    _check_callable(loss_fn)

    @uncompiled
    @collective("value_and_grad")
    def run(state: Any, batch: Any, *args: Any) -> tuple[Any, Any]:
        handles = chains.backward(loss_fn, state, batch, args, copy=False)
        _latest.update(zip(chains.unpack(state), (x.outcome for x in handles), strict=True))
        grads, verdict = [_read_gradients(handle) for handle in handles], judge(handles)
        return chains.pack([report(handle, verdict) for handle in handles]), chains.pack(grads)

    return run


def _read_gradients(handle: GradHandle) -> Gradients:
    store = handle.store
    with store.disk_errors():
        shapes = {path: store.tensors[path, "param"].local_shape for path in store.plan.leaf_index}
        return Gradients(((path, handle.share(path).view(shapes[path])) for path in shapes), handle.outcome)


@uncompiled
@collective("apply_gradients")
def apply_gradients(tx: Chains, state: Any, grads: Any, *, donate: bool = True) -> tuple[Any, Metrics | Any]:
    """The second half of a step. `grads` has, for each trained leaf, this rank's share or the whole tensor.

    It is a dict by path, or has the structure of the params; what it has for other leaves is ignored. The
    gradients are taken as the mean over all ranks, and are not reduced again.

    >>> tx = fz.sgd(0.5)
    >>> state, metrics = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.ones(1)})
    >>> state.params
    {'w': tensor([-0.5000])}
    """
    chains = _Chains(tx)
    states, stores, handles, error = chains.unpack(state), [], [], None
    control = control_of(states)
    try:
        stores = [store if donate else store.copy() for store in chains.stores(states)]
        if len(chains.unpack(grads)) != len(stores):
            raise FzeroError(f"{len(stores)} states need a tuple of as many gradients")
        for old, store, each in zip(states, stores, chains.unpack(grads), strict=True):
            handles.append(write_gradients(store, each, getattr(each, "outcome", None), _latest.get(old)))
    except Exception as raised:
        error = raised
    open_call(control, stores, error=error)
    for handle in handles:
        handle.store.topology.world.all_reduce(handle.squares)()
    handles = [replace(x, squares=rounded(x.store.plan, x.squares)) for x in handles]
    return chains.commit(state, handles, donate)
