"""What a trainer does with axes for tensor, expert and sequence parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fzero.comm import job
from fzero.errors import FzeroError
from fzero.hf.parallel import parallelize
from fzero.layout.spec import Split, Splits
from fzero.nn.module import Apply
from fzero.transforms.recipe import Transform, recipe_of
from fzero.transforms.sharding import Sharding, with_split

# The others generate, or divide their data by the number of processes themselves.
_OF_TRL = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer")


@dataclass(frozen=True)
class Parallelism:
    """The keywords for `parallelize`."""

    axes: Mapping[str, str] = field(default_factory=dict)
    tiled_loss: bool = False

    def __bool__(self) -> bool:
        return bool(self.axes or self.tiled_loss)

    @property
    def declared(self) -> Splits:
        """Says which ranks share a batch, and cuts nothing."""
        shared = tuple(Split(axis, None) for kind, axis in self.axes.items() if kind != "experts")
        return {"*": shared} if shared else {}

    def applied(self, apply: Apply) -> tuple[Apply, Splits]:
        return parallelize(apply, **self.axes, tiled_loss=self.tiled_loss) if self else (apply, {})

    def leaders(self, layout: Transform) -> list[int]:
        """For each rank, the first of those that share its batch."""
        sharding = recipe_of(with_split(layout, self.declared)).get(Sharding)
        assert sharding.mesh is not None
        sharding.mesh.check(job.world_size())
        groups = sharding.mesh.grid(sharding.data_axes, job.rank()).ranks[:, :, 0].T.tolist()
        first = {rank: min(group) for group in groups for rank in group}
        return [first[rank] for rank in range(job.world_size())]

    def check_layout(self, layout: Transform) -> None:
        sharding = recipe_of(layout).get(Sharding)
        names = sharding.mesh.names if sharding.mesh else ()
        for kind, axis in self.axes.items():
            if axis not in names:
                raise FzeroError(
                    f"hf.sharded got {kind}={axis!r}, but the layout's mesh has the axes {list(names)}; pass "
                    f"a layout such as fz.shard_optimizer(fz.zero(3), mesh={{'data': 4, {kind!r}: 2}}), and "
                    f"{kind}={kind!r}"
                )
        if sharding.spec.split:
            raise FzeroError(
                "hf.sharded: the layout has a split, but the trainer's model would not follow it; take it "
                "out, and name the axes with tensor=, experts= or sequence="
            )

    def check_trainer(self, trainer_class: type) -> None:
        of_trl = [each.__name__ for each in trainer_class.__mro__ if each.__module__.startswith("trl.")]
        if self.axes and of_trl and of_trl[0] not in _OF_TRL:
            raise FzeroError(
                f"hf.sharded cannot run {of_trl[0]} with {self._named}, as it generates or divides its data "
                f"by itself; of TRL's trainers, {', '.join(_OF_TRL)} can"
            )

    def check_arguments(self, args: Any) -> None:
        if self.declared and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
            raise FzeroError(
                f"hf.sharded cannot honour train_sampling_strategy='batch_rebalance' with {self._named}: it "
                "gives every rank another batch; use 'group_by_length'"
            )

    @property
    def _named(self) -> str:
        return " and ".join(f"{kind}={axis!r}" for kind, axis in self.axes.items())
