"""BatchNorm with the statistics of all ranks' rows."""

from typing import Any

import torch
from torch import Tensor, nn

from fzero._torch import untraced
from fzero.collectives.functions import axis_size, gather_rows
from fzero.comm.meetings import Label
from fzero.errors import FzeroError

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(nn.BatchNorm1d):
    """BatchNorm, for inputs of any shape (N, C, ...), over the rows of all ranks along `axis`.

    It takes the arguments of `nn.BatchNorm1d`. Ranks may have any number of rows, or no microbatch.

    >>> model = fz.collectives.SyncBatchNorm.convert(torch.nn.Sequential(torch.nn.BatchNorm2d(3)))
    >>> type(model[0]).__name__, model(torch.randn(2, 3, 4, 4)).shape
    ('SyncBatchNorm', torch.Size([2, 3, 4, 4]))
    """

    def __init__(self, num_features: int, *args: Any, axis: str | None = None, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self.axis = axis

    @classmethod
    def convert(cls, module: nn.Module, axis: str | None = None) -> nn.Module:
        """Turns each of torch's BatchNorm layers in `module` into this one, in place. Returns `module`."""
        layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _NORMS)}
        for name, layer in layers.items():
            if not isinstance(layer, cls) and type(layer).forward not in {norm.forward for norm in _NORMS}:
                raise FzeroError(
                    f"SyncBatchNorm.convert: {name!r} is a {type(layer).__name__}, whose forward would be "
                    "lost; build that layer on fz.collectives.SyncBatchNorm instead"
                )
        for layer in layers.values():
            layer.__class__, vars(layer)["axis"] = cls, axis  # it keeps its tensors, hooks and mode
        return module

    @untraced  # or the code around its collective would be compiled again for each layer's width
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise FzeroError(
                f"SyncBatchNorm takes a shape (N, {self.num_features}, ...), not {tuple(x.shape)}"
            )
        if not self.training or axis_size(self.axis) == 1:
            return super().forward(x if x.ndim == 2 else x.flatten(2)).view(x.shape)
        wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)]
        shape, rows = (-1, *[1] * (x.ndim - 2)), x.numel() // self.num_features
        own_mean = wide.sum(dims) / max(rows, 1)
        own_squares = (wide - own_mean.view(shape)).square().sum(dims)
        own = torch.stack([torch.full_like(own_mean, rows), own_mean, own_squares])
        # Joining deviations from each rank's own mean is exact, where sums of squares would cancel.
        counts, means, squares = gather_rows(own[None], self.axis, Label.of("SyncBatchNorm", x)).unbind(1)
        count = counts.detach().sum(0)
        mean = (counts * means).sum(0) / count.clamp(min=1)
        variance = (squares + counts * (means - mean).square()).sum(0) / count.clamp(min=1)
        self._track(mean.detach(), variance.detach(), count)
        y = (wide - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)
        y = y if self.weight is None else y * self.weight.view(shape)
        return (y if self.bias is None else y + self.bias.view(shape)).to(x.dtype)

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        rate = (
            self.num_batches_tracked.to(mean.dtype).reciprocal() if self.momentum is None else self.momentum
        )
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(torch.where(count > 1, running + rate * (value - running), running))
