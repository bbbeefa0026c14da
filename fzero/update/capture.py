"""Replays a function of a few small tensors from a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fzero.state.store import Store
from fzero.transforms.recipe import CaptureUpdate


def captures(store: Store) -> bool:
    return (
        CaptureUpdate in store.plan.recipe.settings
        and store.device.type == "cuda"
        and not store.plan.offloads
    )


class Replay:
    """The first call compiles the kernels, the second is recorded, and later ones replay it."""

    def __init__(self, store: Store) -> None:
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []

    def __call__(self, fn: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        if not self._warm:
            self._warm = True
            return fn(*inputs)
        if self._graph is None:
            self._inputs, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog and a loader's pinning, go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                fn(*self._inputs)
            self._graph = graph
        for recorded, tensor in zip(self._inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self._graph.replay()
