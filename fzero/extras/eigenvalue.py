"""The sharpest curvature of the loss in each block of a model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fzero.api.evaluate import evaluate
from fzero.comm import job
from fzero.comm.calls import Call, collective
from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError, RankError, check_count, check_number
from fzero.grads.batch import split_any, to_device
from fzero.grads.loss import read_loss
from fzero.layout.tree import Leaf, Tree, describe
from fzero.state.train_state import TrainState, store_of
from fzero.storage.device import seeded
from fzero.transforms.recipe import Accumulate


@dataclass(frozen=True)
class Eigenvalue:
    """Power iteration on the Hessian of each block under `layer_name`, or of the first `layer_num` of them.

    It stops after `max_iter` products, or when the estimate moves by less than the fraction `tol`.
    `stability` is added to the norm that the vector is divided by. `every` serves `due`.

    >>> params = {"layers": [torch.ones(2), torch.ones(2)]}
    >>> def loss_fn(params, x):
    ...     first, second = params["layers"]
    ...     return (first @ x) ** 2 - 4 * (second @ x) ** 2
    >>> values = fz.extras.Eigenvalue("layers")(loss_fn, params, torch.tensor([1.0, 0.0]))
    >>> {block: round(value, 3) for block, value in values.items()}
    {'layers.0': 2.0, 'layers.1': -8.0}
    """

    layer_name: str
    layer_num: int | None = None
    _: KW_ONLY
    max_iter: int = 100
    tol: float = 0.01
    stability: float = 1e-6
    every: int = 1
    verbose: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.layer_name, str):
            raise FzeroError(f"Eigenvalue: layer_name is a path such as 'layers', not {self.layer_name!r}")
        for name, low in (("layer_num", 1), ("max_iter", 1), ("every", 1), ("seed", 0)):
            if name != "layer_num" or self.layer_num is not None:
                object.__setattr__(self, name, check_count("Eigenvalue", name, getattr(self, name), low=low))
        check_number("Eigenvalue", "tol", self.tol)
        check_number("Eigenvalue", "stability", self.stability)

    @collective("Eigenvalue")
    def __call__(self, loss_fn: Callable[..., Any], params: Any, batch: Any, *args: Any) -> dict[str, float]:
        """Each block's eigenvalue of largest magnitude, with its sign, for the loss that a step would see.

        With a `TrainState` as `params`, all ranks call it, and the Hessian is that of the global batch.
        With a plain tree it is that of this rank's batch, and nothing communicates.
        """
        Call.current().solitary = not isinstance(params, TrainState)
        with torch.inference_mode(False):
            hessian = _Hessian(loss_fn, params, batch, args, self.seed)
            blocks = self._blocks(hessian.tree)
            return {name: self._iterate(hessian, name, leaves) for name, leaves in blocks.items()}

    def due(self, calls: int) -> bool:
        """Whether `calls`, the state's count of steps tried, is a multiple of `every`."""
        return calls % self.every == 0

    @staticmethod
    def relative(values: Mapping[str, float]) -> dict[str, float]:
        """What DeepSpeed reports: magnitudes over the largest one, and 1 for an eigenvalue of 0."""
        largest = max(map(abs, values.values()), default=0.0)
        return {name: abs(value) / largest if value else 1.0 for name, value in values.items()}

    def _blocks(self, tree: Tree) -> dict[str, list[Leaf]]:
        prefix, leaves = f"{self.layer_name}.".lstrip("."), {leaf.path: leaf for leaf in tree.leaves}
        # In a state for inference every weight is frozen, and there they all count.
        kind = "trained" if any(leaf.kind == "trained" for leaf in tree.leaves) else "frozen"
        blocks: dict[str, list[Leaf]] = {}
        for path in dict.fromkeys(path for _, path, _ in tree.positions if path and path.startswith(prefix)):
            block = blocks.setdefault(prefix + path.removeprefix(prefix).partition(".")[0], [])
            if leaves[path].kind == kind and leaves[path].dtype.is_floating_point:
                block.append(leaves[path])
        if len(blocks) < (self.layer_num or 1):
            raise FzeroError(
                f"Eigenvalue: wanted {self.layer_num or 'some'} blocks under {self.layer_name!r}, and found "
                f"{len(blocks)}; give the path of a list of layers; paths are like {list(leaves)[:5]}"
            )
        return dict(list(blocks.items())[: self.layer_num])

    def _iterate(self, hessian: "_Hessian", name: str, leaves: list[Leaf]) -> float:
        if not (size := sum(leaf.numel for leaf in leaves)):
            return 0.0
        dtype = torch.float64 if any(leaf.dtype == torch.float64 for leaf in leaves) else torch.float32
        with seeded(torch.device("cpu"), (self.seed, name)):  # The same vector on every rank.
            vector = torch.randn(size, dtype=dtype, device="cpu").to(hessian.device)
        vector /= vector.norm()
        value, products = math.inf, 0
        while products < self.max_iter:
            product, products = hessian.times(leaves, vector), products + 1
            previous, value = value, float(product @ vector)
            if value == 0 or abs(value - previous) < self.tol * abs(value):
                break
            vector = product / (product.norm() + self.stability)
        if self.verbose and job.rank() == 0:
            print(f"{name}: eigenvalue {value:.6g} after {products} products", flush=True)
        return value


class _Hessian:
    """The Hessian of Σtotal / Σcount. Only the block at hand is made whole; other leaves stay as they are."""

    def __init__(
        self, loss_fn: Callable[..., Any], params: Any, batch: Any, args: tuple[Any, ...], seed: int
    ) -> None:
        self._loss_fn, self._params, self._batch, self._args, self._seed = loss_fn, params, batch, args, seed
        if isinstance(params, TrainState):
            store = store_of(params)
            if store.plan.split_axes:
                raise FzeroError("Eigenvalue does not serve a state with fz.Split; use fz.rechain to drop it")
            self.tree, self.device = store.plan.tree, store.device
            self._control, self._data = store.topology.control, store.topology.world
            self._k, self._scale = store.plan.recipe.get(Accumulate).k, float(params.loss_scale)
        else:
            self.tree, self._tensors = describe(params)
            self.device = next(iter(self._tensors.values())).device
            self._control, self._data, self._k, self._scale = ControlGroup(alone=True), Group(), 1, 1.0

    def times(self, leaves: list[Leaf], vector: Tensor) -> Tensor:
        """The product with one diagonal block. Entries that no loss scale makes finite are zero."""
        while True:
            try:
                sums = self._own_sums(leaves, vector)
            except Exception as error:
                # With sharded parameters, `evaluate` has already told the other ranks.
                if not isinstance(error, RankError):
                    self._control.vote(error=error)
                raise
            self._control.vote()
            self._data.all_reduce(sums)()
            if self._scale <= 1 or sums.isfinite().all():
                return (sums[1:] / (sums[0] * self._scale)).nan_to_num(0.0, 0.0, 0.0)
            self._scale = max(self._scale / 4, 1.0)

    def _own_sums(self, leaves: list[Leaf], vector: Tensor) -> Tensor:
        """This rank's Σcount, followed by its Σ(count · product)."""
        sums = vector.new_zeros(1 + len(vector))

        def add_all(params: Any, microbatches: list[Any], *args: Any) -> None:
            lent = self.tree.by_path(params)
            block = {leaf.path: lent[leaf.path].clone().requires_grad_() for leaf in leaves}
            params = self.tree.build({**lent, **block})
            for index, microbatch in enumerate(microbatches):
                # Every product must see the same random draws. Fused attention has no second derivative.
                key = (self._seed, self._control.rank, index)
                with seeded(self.device, key), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
                    loss = read_loss(self._loss_fn(params, microbatch, *args), self.device)
                    if (count := float(loss.count)) > 0:
                        sums[0] += count
                        scaled = loss.total.to(vector.dtype) * (self._scale / count)
                        sums[1:] += count * _product(scaled, list(block.values()), vector)

        microbatches = split_any(self._batch, self._k)
        if isinstance(self._params, TrainState):
            evaluate(add_all, self._params, microbatches, *self._args)
        else:
            # The loss may write to buffers, so it gets copies.
            own = {leaf.path: self._tensors[leaf.path].detach() for leaf in self.tree.leaves}
            own |= {leaf.path: own[leaf.path].clone() for leaf in self.tree.leaves if leaf.kind == "buffer"}
            add_all(self.tree.build(own), to_device(microbatches, self.device), *self._args)
        return sums


def _product(loss: Tensor, block: list[Tensor], vector: Tensor) -> Tensor:
    def gradient(scalar: Tensor, create_graph: bool) -> Tensor:
        if not scalar.requires_grad:
            return torch.zeros_like(vector)
        grads = torch.autograd.grad(scalar, block, create_graph=create_graph, materialize_grads=True)
        return torch.cat([grad.flatten().to(vector.dtype) for grad in grads])

    with torch.autocast(vector.device.type, enabled=False):
        return gradient(gradient(loss, True) @ vector, False)
