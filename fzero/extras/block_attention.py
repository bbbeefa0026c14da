"""Attention over the live blocks of any layout: FlexAttention on a GPU, batched products elsewhere."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fzero.storage.device import compiles_attention

_FLEX_TILE = 128  # FlexAttention's backward kernels need mask tiles that are a multiple of theirs.
_SCORES = 1 << 18  # Scores computed at a time for each sample: few enough to stay in cache.


@dataclass(frozen=True)
class _Tiles:
    """Dense attention problems of one shape. Blocks are numbered through all heads."""

    rows: Tensor  # (problems, query blocks)
    columns: Tensor  # (problems, key blocks), ascending
    future: Tensor | None  # (problems, queries, block): the keys of the last block that causality hides


class BlockAttention:
    """One layout, prepared for one length and device."""

    def __init__(self, layout: Tensor, block: int, length: int, causal: bool, device: torch.device) -> None:
        self.layout = layout.tril() if causal else layout
        self.block, self.length, self.causal, self.device = block, length, causal, device

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, flex: bool | None
    ) -> Tensor:
        kind = self.device.type
        if torch.is_autocast_enabled(kind) and q.dtype != torch.float64:
            q, k, v = (x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
        if flex is None:
            flex = compiles_attention(q.device) and q.dtype != torch.float64
            flex = flex and min(q.shape[-1], v.shape[-1]) >= 16
        if flex:

            def hide_padding(score: Tensor, sample: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return score if key_mask is None else torch.where(key_mask[sample, j], score, -math.inf)

            return _compiled_flex()(q, k, v, hide_padding, self.flex_mask, scale=scale)

        batch, heads, length, _ = q.shape
        blocks, padding = self.layout.shape[-1], -length % self.block
        dtype, hidden = q.dtype, None
        if padding:
            q, k, v = (F.pad(x, (0, 0, 0, padding)) for x in (q, k, v))
        if padding or key_mask is not None:
            seen = q.new_ones(batch, length, dtype=torch.bool) if key_mask is None else key_mask
            hidden = ~F.pad(seen, (0, padding)).view(batch, blocks, self.block, 1).repeat(1, heads, 1, 1)
        wide = torch.promote_types(dtype, torch.float32)
        q, k, v = (x.to(wide).reshape(batch, heads * blocks, self.block, x.shape[-1]) for x in (q, k, v))
        out = _Attend.apply(q * scale, k, v, hidden, self.tiles)
        return out.view(batch, heads, length + padding, v.shape[-1])[:, :, :length].to(dtype)

    @functools.cached_property
    @torch.inference_mode(False)  # What evaluation caches must serve training too.
    def tiles(self) -> list[_Tiles]:
        """Rows that see the same keys form one problem, and problems of one shape form one batch."""
        heads, blocks, _ = self.layout.shape
        sharing = defaultdict(list)
        for row, live in enumerate(self.layout.reshape(heads * blocks, blocks).numpy()):
            sharing[tuple((live.nonzero()[0] + row // blocks * blocks).tolist())].append(row)
        budget, by_shape = _SCORES // self.block**2, defaultdict(list)
        for columns, rows in sharing.items():
            for part in _chunks(rows, max(budget // len(columns), 128 // self.block)):
                by_shape[len(part), len(columns)].append((part, columns))
        return [
            self._batch(problems)
            for (height, width), alike in by_shape.items()
            for problems in _chunks(alike, budget // (height * width))
        ]

    def _batch(self, problems: list[tuple[list[int], tuple[int, ...]]]) -> _Tiles:
        rows, columns = (torch.tensor(side, device=self.device) for side in zip(*problems, strict=True))
        within = torch.arange(self.block, device=self.device)
        queries = (rows[..., None] * self.block + within).flatten(1)
        last_keys = columns[:, -1:] * self.block + within
        return _Tiles(rows, columns, last_keys[:, None] > queries[..., None] if self.causal else None)

    @functools.cached_property
    @torch.inference_mode(False)
    def flex_mask(self) -> Any:
        """Empty tiles are skipped, full ones run unmasked, and the rest look their blocks up."""
        from torch.nn.attention.flex_attention import BlockMask

        block, causal, tile = self.block, self.causal, math.lcm(self.block, _FLEX_TILE)
        side, padding = tile // block, -self.layout.shape[-1] % (tile // block)
        layout = F.pad(self.layout, (0, padding, 0, padding)).to(self.device)
        live = layout.unflatten(2, (-1, side)).unflatten(1, (-1, side)).sum((2, 4))[None]
        full = (live == side**2).tril(-1) if causal else live == side**2

        def sees(sample: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            inside = layout[head, i // block, j // block]
            return inside & (j <= i) if causal else inside

        def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
            return tiles.sum(-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()

        return BlockMask.from_kv_blocks(
            *listed((live > 0) & ~full), *listed(full), tile, sees, (self.length, self.length)
        )


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)  # Uncompiled, it computes every score.


class _Attend(torch.autograd.Function):
    """Works on (batch, blocks, block, features). Backward recomputes the weights, so none are stored."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, plan: Any) -> Tensor:
        out = torch.empty_like(v, memory_format=torch.contiguous_format)
        with torch.autocast(q.device.type, enabled=False):
            for tiles in plan:
                weights = _weights(_take(q, tiles.rows), _take(k, tiles.columns), hidden, tiles)
                out.index_copy_(1, *_as_blocks(tiles.rows, weights @ _take(v, tiles.columns)))
        ctx.save_for_backward(q, k, v, out, hidden)
        ctx.plan = plan
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, hidden = ctx.saved_tensors
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        grad = grad.contiguous()
        mean = (grad * out).sum(-1, keepdim=True)
        with torch.autocast(q.device.type, enabled=False):
            for tiles in ctx.plan:
                rows, columns = tiles.rows, tiles.columns
                queries, keys, dout = _take(q, rows), _take(k, columns), _take(grad, rows)
                weights = _weights(queries, keys, hidden, tiles)
                dscores = (dout @ _take(v, columns).mT).sub_(_take(mean, rows)).mul_(weights)
                dq.index_add_(1, *_as_blocks(rows, dscores @ keys))
                dk.index_add_(1, *_as_blocks(columns, dscores.mT @ queries))
                dv.index_add_(1, *_as_blocks(columns, weights.mT @ dout))
        return dq, dk, dv, None, None


def _weights(queries: Tensor, keys: Tensor, hidden: Tensor | None, tiles: _Tiles) -> Tensor:
    scores = queries @ keys.mT
    if tiles.future is not None:
        scores[..., -tiles.future.shape[-1] :].masked_fill_(tiles.future, -math.inf)
    if hidden is None:
        return scores.softmax(-1)
    scores.masked_fill_(_take(hidden, tiles.columns).mT, -math.inf)
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return scores.masked_fill_(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)


def _take(x: Tensor, blocks: Tensor) -> Tensor:
    """(batch, problems, tokens, features)"""
    return x.index_select(1, blocks.flatten()).unflatten(1, blocks.shape).flatten(2, 3)


def _as_blocks(blocks: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The index and the values that put back what `_take` took."""
    return blocks.flatten(), x.unflatten(2, (blocks.shape[1], x.shape[2] // blocks.shape[1])).flatten(1, 2)


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    size = max(size, 1)
    return [items[start : start + size] for start in range(0, len(items), size)]
