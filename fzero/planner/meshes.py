"""Searches the meshes of a cluster for those on which a transformers model fits and is fastest.

Every mesh takes the same tokens a step, in microbatches of the same size. Where ranks share a batch there are
fewer batches, so each has more microbatches.
"""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from fzero.errors import FzeroError
from fzero.layout.spec import ShardSpec, Splits
from fzero.layout.tree import describe
from fzero.lowering.budgets import replicate_below, unit_capacity
from fzero.lowering.plan import Plan
from fzero.nn.module import Apply, from_module
from fzero.planner.depth import shallow_copies
from fzero.planner.forecast import Bytes, within
from fzero.planner.models import Workload, text_loss
from fzero.planner.rates import Rates
from fzero.planner.rehearsal import rehearse, state_of
from fzero.transforms.recipe import Transform, accumulate, chain, recipe_of
from fzero.transforms.sharding import shard_optimizer

# Named as the keywords of `hf.parallelize` are. The last is innermost, and so gets the fastest links.
AXES = ("experts", "sequence", "tensor")
Parallelize = Callable[..., tuple[Apply, Splits]]


class Candidate(NamedTuple):
    experts: int = 1
    sequence: int = 1
    tensor: int = 1
    spec: int = 0  # its place among the job's

    @property
    def axes(self) -> dict[str, str]:
        """The keywords for `hf.parallelize`."""
        return {axis: axis for axis in AXES if getattr(self, axis) > 1}

    @property
    def ranks(self) -> int:
        """For each place on the data axis."""
        return self.experts * self.sequence * self.tensor

    def mesh(self, world_size: int) -> dict[str, int]:
        return {"data": world_size // self.ranks} | {axis: getattr(self, axis) for axis in self.axes}


@dataclass(frozen=True)
class Prediction:
    """For one rank and step."""

    candidate: Candidate
    microbatches: int
    sequences: int  # in all of them
    state_bytes: int
    peak: Bytes
    fits: bool
    sent_bytes: int
    step_seconds: float
    stall_seconds: float


class Job(NamedTuple):
    tx: Transform  # without a layout or accumulation
    specs: list[ShardSpec]  # in the order of the memory that they save
    world_size: int
    work: Workload  # of a rank with a batch of its own, and with a sequence length
    rates: Rates
    limits: Mapping[str, float | None]
    tiled_loss: bool = False


class _Model:
    """A module, as each choice of axes changes it."""

    def __init__(self, module: Any, parallelize: Parallelize, tiled_loss: bool = False) -> None:
        self.module = module
        params, apply = from_module(module)
        self.tree = describe(params)[0]
        self._parallelize = partial(parallelize, apply, tiled_loss=tiled_loss)
        self._changed: dict[tuple[str, ...], tuple[Apply, Splits]] = {
            (): self._parallelize() if tiled_loss else (apply, {})
        }

    def parallel(self, axes: dict[str, str]) -> tuple[Apply, Splits]:
        if tuple(axes) not in self._changed:
            self._changed[tuple(axes)] = self._parallelize(**axes)
        return self._changed[tuple(axes)]


class Search:
    """Starts from the smallest axes, and tries the neighbours of the best meshes until none is left."""

    def __init__(self, module: Any, job: Job, parallelize: Parallelize) -> None:
        self._job, self._whole = job, _Model(module, parallelize)
        self._copies = [
            (_Model(each, parallelize, job.tiled_loss), factor) for each, factor in shallow_copies(module)
        ]
        self._sizes = {axis: self._sizes_of(axis) for axis in AXES}
        self.tried: dict[
            Candidate, Prediction | None
        ] = {}  # None if it cannot run, or its state is too large

    def candidates(self) -> list[Candidate]:
        """All that divide the cluster and the tokens."""
        every = itertools.product(*self._sizes.values(), range(len(self._job.specs)))
        return [each for each in itertools.starmap(Candidate, every) if self._work(each)]

    def best(self, count: int) -> list[Prediction]:
        """Those that fit, the fastest first. If they are too few, the smallest of the others follow."""
        possible = self.candidates()
        if not possible:
            raise FzeroError(
                f"plan: no mesh makes whole sequences of {self._job.work.sequence_length:,} from "
                f"{self._job.work.tokens:,} tokens a rank; give more tokens, or another sequence length"
            )
        for start in sorted(possible, key=lambda each: (-each.spec, each.ranks)):
            if self.predict(start):
                break
        explored: set[Candidate] = set()
        while True:
            leaders = sorted(filter(None, self.tried.values()), key=_merit)[:count]
            fresh = [each.candidate for each in leaders if each.candidate not in explored]
            if not fresh:
                return leaders
            explored.add(fresh[0])
            for neighbour in self._neighbours(fresh[0]):
                if neighbour in possible:
                    self.predict(neighbour)

    def predict(self, candidate: Candidate) -> Prediction | None:
        if candidate not in self.tried:
            self.tried[candidate] = self._predict(candidate)
        return self.tried[candidate]

    def _sizes_of(self, axis: str) -> list[int]:
        """The sizes that the model allows for an axis by itself."""
        model, world_size = self._copies[0][0], self._job.world_size
        try:
            model.parallel({axis: axis})
        except FzeroError as error:
            if axis != "experts" or getattr(model.module, "ep_plan", None):
                warnings.warn(f"no mesh has the {axis} axis: {error}", stacklevel=2)
            return [1]
        divisors = [size for size in range(2, world_size + 1) if world_size % size == 0]
        return [1, *(size for size in divisors if self._lower(model, Candidate(**{axis: size})))]

    def _neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """One step along an axis or among the specs, or a trade between the two axes that share a batch."""
        choices: dict[str, Any] = self._sizes | {"spec": range(len(self._job.specs))}
        for step in (1, -1):
            for move in [*({name: step} for name in choices), {"tensor": step, "sequence": -step}]:
                places = {
                    name: choices[name].index(getattr(candidate, name)) + by for name, by in move.items()
                }
                if all(0 <= at < len(choices[name]) for name, at in places.items()):
                    yield candidate._replace(**{name: choices[name][at] for name, at in places.items()})

    def _work(self, candidate: Candidate) -> Workload | None:
        """The batch of a rank, if the mesh divides the cluster and gives it whole microbatches."""
        work = self._job.work
        tokens = work.tokens * candidate.sequence * candidate.tensor
        microbatch = max(work.tokens // work.microbatches, work.length())
        if self._job.world_size % candidate.ranks or tokens % microbatch:
            return None
        return work._replace(tokens=tokens, microbatches=tokens // microbatch)

    def _plan(self, model: _Model, candidate: Candidate, k: int = 1, **sizes: Any) -> Plan:
        spec = replace(self._job.specs[candidate.spec], split=model.parallel(candidate.axes)[1])
        layout = shard_optimizer(spec, mesh=candidate.mesh(self._job.world_size), **sizes)
        recipe = recipe_of(chain(self._job.tx, accumulate(k), layout))
        return Plan(recipe, model.tree, 0, self._job.world_size, "cuda")

    def _lower(self, model: _Model, candidate: Candidate) -> Plan | None:
        """None if the sizes do not divide what they cut."""
        try:
            return self._plan(model, candidate)
        except FzeroError:
            return None

    def _predict(self, candidate: Candidate) -> Prediction | None:
        job, work, lowered = self._job, self._work(candidate), self._lower(self._whole, candidate)
        if work is None or lowered is None:
            return None
        state = sum(state_of(lowered).values(), Counter[str]())
        if not within(Bytes(**state), job.limits):
            return None
        totals: Counter[str] = Counter()
        for model, factor in self._copies:
            shallow = self._plan(model, candidate, work.microbatches, **_sizes(lowered))
            loss_fn = text_loss(model.module, model.parallel(candidate.axes)[0])
            forecast, activations = rehearse(shallow, loss_fn, work.batch(), job.rates, None)
            assert forecast.timing is not None
            figures = {"activations": activations, "sent": forecast.sent_bytes}
            times = {"step": forecast.timing.step_seconds, "stalled": forecast.timing.stall_seconds}
            totals.update({name: factor * each for name, each in (figures | times).items()})
        # Besides the state only the activations grow with the depth, so the rest is that of the deeper copy.
        peak = state + Counter(asdict(forecast.peak)) - sum(state_of(shallow).values(), Counter())
        peak["device"] += totals["activations"] - activations
        return Prediction(
            candidate,
            work.microbatches,
            len(work.batch()),
            state.total(),
            Bytes(**peak),
            within(Bytes(**peak), job.limits),
            totals["sent"],
            totals["step"],
            max(totals["stalled"], 0.0),
        )


def _sizes(lowered: Plan) -> dict[str, int]:
    """The sizes that a chain leaves open, as the whole model has them, for its shallow copies."""
    numel = sum(place.segment.block.numel for place in lowered.locations.values())
    return {
        "bucket_size": max(unit_capacity(unit.policy, numel) for unit in lowered.trained),
        "prefetch_bytes": lowered.budgets.prefetch_bytes,
        "resident_bytes": lowered.budgets.resident_bytes,
        "replicate_below": replicate_below(lowered.tree.leaves),
    }


def _merit(prediction: Prediction) -> tuple[bool, float]:
    return not prediction.fits, prediction.step_seconds if prediction.fits else prediction.peak.device
