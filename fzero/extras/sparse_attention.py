"""Block-sparse attention: which blocks are live, and the function that attends over them."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fzero.errors import FzeroError, check_count
from fzero.extras.block_attention import BlockAttention

_CHOICES = {
    "mode": ("dense", "fixed", "variable", "bigbird", "bslongformer"),
    "attention": ("bidirectional", "unidirectional"),
    "different_layout_per_head": (False, True),
    "horizontal_global_attention": (False, True),
}
_LOWEST = {
    "block": 1,
    "num_local_blocks": 1,
    "num_global_blocks": 0,
    "num_different_global_patterns": 1,
    "num_random_blocks": 0,
    "num_sliding_window_blocks": 1,
    "seed": 0,
}
_LOWEST_IN_LIST = {"local_window_blocks": 1, "global_block_indices": 0, "global_block_end_indices": 1}


@dataclass(frozen=True)
class SparseAttention:
    """Attention over the live blocks of a layout. The options are those of DeepSpeed's `sparse_attention`.

    Random blocks come from `seed`, so every rank and every run has the same layout.

    >>> attend = fz.extras.SparseAttention("bslongformer", block=2)
    >>> attend.layout(heads=1, length=10)[0].int()
    tensor([[1, 1, 1, 1, 1],
            [1, 1, 1, 0, 0],
            [1, 1, 1, 1, 0],
            [1, 0, 1, 1, 1],
            [1, 0, 0, 1, 1]], dtype=torch.int32)
    >>> q = k = v = torch.randn(3, 4, 10, 8)
    >>> attend(q, k, v).shape
    torch.Size([3, 4, 10, 8])
    """

    mode: str = "fixed"
    _: KW_ONLY
    block: int = 16
    different_layout_per_head: bool = False
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False
    num_local_blocks: int = 4
    num_global_blocks: int = 1
    num_different_global_patterns: int = 1
    local_window_blocks: Sequence[int] = (4,)
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    num_random_blocks: int = 0
    num_sliding_window_blocks: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            _require(getattr(self, name) in choices, f"{name} must be in {choices}", getattr(self, name))
        for name, low in _LOWEST.items():
            object.__setattr__(self, name, check_count("SparseAttention", name, getattr(self, name), low=low))
        for name, low in _LOWEST_IN_LIST.items():
            values = getattr(self, name)
            if values is not None or name != "global_block_end_indices":
                _require(isinstance(values, list | tuple | range), f"{name} must be a list", values)
                counts = tuple(check_count("SparseAttention", name, value, low=low) for value in values)
                object.__setattr__(self, name, counts)
        self._check_together()

    def _check_together(self) -> None:
        _require(bool(self.local_window_blocks), "local_window_blocks must hold a size", [])
        if self.horizontal_global_attention and self._one_way:
            _require(False, "horizontal_global_attention needs bidirectional attention", self.attention)
        starts, ends = self.global_block_indices, self.global_block_end_indices
        if ends is not None:
            paired = len(starts) == len(ends) and all(a < b for a, b in zip(starts, ends, strict=True))
            _require(paired, f"global_block_end_indices must give an end after each of {starts}", ends)
        if self.mode == "fixed":
            local, wide = self.num_local_blocks, self.num_global_blocks
            rule = f"num_global_blocks must divide num_local_blocks ({local})"
            _require(wide > 0 and local % wide == 0, rule, wide)
            most = local // wide if self.different_layout_per_head else 1
            rule = (
                f"num_different_global_patterns must be at most {most} (num_local_blocks / "
                "num_global_blocks with different_layout_per_head, and 1 without)"
            )
            _require(self.num_different_global_patterns <= most, rule, self.num_different_global_patterns)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        causal: bool | None = None,
        key_mask: Tensor | None = None,
        scale: float | None = None,
        flex: bool | None = None,
    ) -> Tensor:
        """Self-attention on tensors of shape (batch, heads, length, features).

        `causal` hides later tokens, and is on by default for a unidirectional layout. `key_mask`, of shape
        (batch, length), is False or 0 at padding; a query that sees no key gives zeros. `scale` defaults to
        1/sqrt(features). `flex` chooses FlexAttention, which is the default on a GPU.
        """
        shapes = [tuple(x.shape) for x in (query, key, value)]
        alike = query.dim() == 4 and query.shape == key.shape and query.shape[:-1] == value.shape[:-1]
        _require(alike, "query, key and value must share one (batch, heads, length, features) shape", shapes)
        batch, heads, length, features = query.shape
        if key_mask is not None:
            rule = f"key_mask must be boolean or integer, of shape {(batch, length)}"
            fits = key_mask.shape == (batch, length) and not key_mask.is_floating_point()
            _require(fits, rule, (key_mask.dtype, tuple(key_mask.shape)))
            key_mask = key_mask.to(query.device, torch.bool)
        causal = self._one_way if causal is None else causal
        if self.mode == "dense" and key_mask is None and flex is None:
            return F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale)
        attend = _prepare(self, heads, length, causal, query.device)
        return attend(query, key, value, key_mask, features**-0.5 if scale is None else scale, flex)

    def layout(self, heads: int, length: int) -> Tensor:
        """Booleans of shape (heads, query blocks, key blocks). The last block may be partial."""
        heads = check_count("SparseAttention", "heads", heads)
        blocks = -(-check_count("SparseAttention", "length", length) // self.block)
        rng = random.Random(self.seed)
        distinct = heads if self.different_layout_per_head else 1
        return torch.stack([self._head(head, blocks, rng) for head in range(distinct)]).repeat(
            heads // distinct, 1, 1
        )

    @property
    def _one_way(self) -> bool:
        return self.attention == "unidirectional"

    def _head(self, head: int, n: int, rng: random.Random) -> Tensor:
        live = torch.full((n, n), self.mode == "dense", device="cpu")
        if self.mode == "dense":
            return live
        banded = self.mode in ("bigbird", "bslongformer")
        if banded:
            reach = self.num_sliding_window_blocks // 2
            live.fill_(True).triu_(-reach).tril_(reach)
        else:
            sizes = [self.num_local_blocks] if self.mode == "fixed" else self.local_window_blocks
            edges = itertools.accumulate(
                itertools.chain(sizes, [sizes[-1]] * (n // sizes[-1] + 1)), initial=0
            )
            for start, stop in itertools.pairwise(edges):
                live[start:stop, start:stop] = True
        if self._one_way:
            live.tril_()
        for start, stop in self._global_ranges(head, n):
            live[start if self._one_way else 0 :, start:stop] = True
            if banded or self.horizontal_global_attention:
                live[start:stop] = True
        if self.mode in ("variable", "bigbird") and self.num_random_blocks:
            for row in range(n):
                among = row + 1 if banded and self._one_way else n
                live[row, rng.sample(range(among), min(self.num_random_blocks, among))] = True
        return live.tril_() if banded and self._one_way else live

    def _global_ranges(self, head: int, n: int) -> list[tuple[int, int]]:
        wide, local = self.num_global_blocks, self.num_local_blocks
        if self.mode == "bigbird":
            return [(0, wide)]
        if self.mode == "fixed":
            first = local - (1 + head % self.num_different_global_patterns) * wide
            starts = [max(0, min(window + first, n - wide)) for window in range(0, n, local)]
            return [(start, start + wide) for start in starts]
        ends = self.global_block_end_indices or [start + 1 for start in self.global_block_indices]
        return list(zip(self.global_block_indices, ends, strict=True))


@functools.lru_cache(maxsize=16)
def _prepare(
    pattern: SparseAttention, heads: int, length: int, causal: bool, device: torch.device
) -> BlockAttention:
    return BlockAttention(pattern.layout(heads, length), pattern.block, length, causal, device)


def _require(holds: bool, rule: str, value: object) -> None:
    if not holds:
        raise FzeroError(f"SparseAttention: {rule}, not {value!r}")
