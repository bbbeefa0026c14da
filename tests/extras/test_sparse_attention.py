import shutil
import time
import timeit
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fzero.errors import FzeroError
from fzero.extras import block_attention
from fzero.extras.block_attention import BlockAttention
from fzero.extras.sparse_attention import SparseAttention

PER_HEAD = {"block": 4, "different_layout_per_head": True}
PATTERNS = {
    "dense": SparseAttention("dense", block=4),
    "fixed": SparseAttention("fixed", num_different_global_patterns=2, **PER_HEAD),
    "variable": SparseAttention("variable", local_window_blocks=[1, 3], num_random_blocks=1, **PER_HEAD),
    "bigbird": SparseAttention("bigbird", num_random_blocks=2, **PER_HEAD),
    "bslongformer": SparseAttention("bslongformer", global_block_indices=[2], block=4),
}


def inputs(length, dtype=torch.float64, device="cpu", features=16, grad=True):
    values = torch.randn(3, 2, length, 3, features, generator=torch.manual_seed(0)).transpose(2, 3)
    return [x.to(device, dtype).requires_grad_(grad) for x in values]


def left_padding(length):
    return torch.arange(length) >= torch.tensor([[0], [9]])


def masked_dense(pattern, q, k, v, causal=False, key_mask=None):
    q, k, v = (x.double().cpu() for x in (q, k, v))
    blocks = torch.arange(q.shape[2]) // pattern.block
    mask = pattern.layout(q.shape[1], q.shape[2])[:, blocks][:, :, blocks]
    mask = mask.tril() if causal else mask
    if key_mask is not None:
        mask = mask & key_mask[:, None, None]
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp() * mask
    return weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-100)


def assert_matches_dense(pattern, qkv, tolerance, **options):
    def results(out):
        out = out.double().cpu()
        return out, torch.autograd.grad(out.sin().sum(), qkv) if out.requires_grad else ()

    out = pattern(*qkv, **options)
    options.pop("flex", None)
    assert out.dtype == qkv[0].dtype
    expected = results(masked_dense(pattern, *qkv, **options))
    torch.testing.assert_close(results(out), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("mode", PATTERNS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length, padded", [(48, False), (45, False), (45, True), (1, False)])
def test_values_and_gradients_match_masked_dense_attention(mode, causal, length, padded):
    key_mask = left_padding(length) if padded else None
    assert_matches_dense(PATTERNS[mode], inputs(length), 1e-12, causal=causal, key_mask=key_mask)


@pytest.mark.parametrize("mode", PATTERNS)
def test_work_cut_into_small_pieces_gives_the_same(mode, monkeypatch):
    monkeypatch.setattr(block_attention, "_SCORES", 500)
    assert_matches_dense(PATTERNS[mode], inputs(140), 1e-12, flex=False)


def test_a_unidirectional_layout_never_shows_the_future():
    pattern = SparseAttention("variable", block=4, attention="unidirectional", num_random_blocks=2)
    q, k, v = inputs(40)
    for grad in torch.autograd.grad(pattern(q, k, v)[:, :, :18].square().sum(), (k, v)):
        assert grad[:, :, :18].all() and not grad[:, :, 18:].any()


def test_second_derivatives_match():
    def second(attend):
        qkv = inputs(22)
        out = attend(*qkv, causal=True, key_mask=left_padding(22))
        grads = torch.autograd.grad(out.sin().sum(), qkv, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), qkv)

    pattern = PATTERNS["bigbird"]
    torch.testing.assert_close(second(pattern), second(lambda *a, **k: masked_dense(pattern, *a, **k)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_and_autocast(dtype):
    pattern = PATTERNS["fixed"]
    assert_matches_dense(pattern, inputs(40, dtype), 4 * torch.finfo(dtype).eps)
    with torch.autocast("cpu", dtype):
        out = pattern(*inputs(40, torch.float32))
    assert out.dtype == dtype and torch.equal(out, pattern(*inputs(40, dtype)))


def test_scale_and_a_narrower_value():
    pattern, (q, k, v) = PATTERNS["fixed"], inputs(40)
    torch.testing.assert_close(
        pattern(q, k, v[..., :5], scale=0.5), masked_dense(pattern, 2 * q, k, v)[..., :5]
    )


def test_training_follows_inference_at_the_same_length():
    with torch.inference_mode():
        PATTERNS["fixed"](*inputs(23, grad=False), causal=True)
    qkv = inputs(23)
    grads = torch.autograd.grad(PATTERNS["fixed"](*qkv, causal=True).sum(), qkv, create_graph=True)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("mode", PATTERNS)
def test_arithmetic_is_proportional_to_live_blocks_and_no_scores_are_stored(mode):
    pattern, qkv, saved = PATTERNS[mode], inputs(64), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with FlopCounterMode(display=False) as counter, hooks:
        pattern(*qkv, flex=False).sum().backward()
    one_product = 2 * 2 * pattern.block**2 * 16  # multiply and add, samples, scores, features
    assert counter.get_total_flops() == 7 * one_product * pattern.layout(3, 64).sum()
    assert sum(saved) <= 4 * qkv[0].numel() + 1


@pytest.mark.parametrize("block", [16, 48, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_flex_tiles_cover_exactly_the_live_scores(block, causal):
    length = 1000
    layout = SparseAttention("bslongformer", block=block, global_block_end_indices=[1]).layout(1, length)
    mask = BlockAttention(layout, block, length, causal, torch.device("cpu")).flex_mask
    token = torch.arange(length)
    expected = layout[0][token // block][:, token // block]
    expected = expected.tril() if causal else expected
    assert torch.equal(mask.mask_mod(0, 0, token[:, None], token), expected)
    size = mask.BLOCK_SIZE[0]
    for i, band in enumerate(expected.split(size)):
        full = mask.full_kv_indices[0, 0, i, : mask.full_kv_num_blocks[0, 0, i]].tolist()
        partial = mask.kv_indices[0, 0, i, : mask.kv_num_blocks[0, 0, i]].tolist()
        tiles = band.split(size, 1)
        assert sorted(full + partial) == [j for j, tile in enumerate(tiles) if tile.any()]
        assert all(tiles[j].all() for j in full)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="FlexAttention on the CPU needs a C++ compiler")
@pytest.mark.parametrize("causal", [False, True])
def test_compiled_flex_attention_matches_on_the_cpu(causal):
    pattern = SparseAttention("bslongformer", block=64, num_sliding_window_blocks=7)
    options = {"causal": causal, "key_mask": left_padding(700) if causal else None}
    assert_matches_dense(pattern, inputs(700, torch.float32, grad=False), 1e-5, flex=True, **options)


@pytest.mark.slow
def test_time_follows_the_live_blocks(request):
    # The CPU time of one thread does not depend on what else the machine does.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)

    def measure(name, pattern, length):
        qkv = [torch.randn(1, 4, length, 64, requires_grad=True) for _ in "qkv"]
        timer = timeit.Timer(lambda: torch.autograd.grad(pattern(*qkv).sum(), qkv), timer=time.process_time)
        best = min(timer.repeat(number=1, repeat=6))
        live = pattern.layout(4, length)
        print(f"| {name} | {length:,} | {live.sum():,} | {live.float().mean():.1%} | {best * 1e3:.0f} |")
        return best

    print("\n| Layout | Length | Live blocks | Share | ms |")
    dense = measure("dense", SparseAttention("dense"), 4096)
    measure("fixed", SparseAttention("fixed"), 4096)
    measure("fixed, unidirectional", SparseAttention("fixed", attention="unidirectional"), 4096)
    measure("variable", SparseAttention("variable"), 4096)
    measure("bigbird, 1 random block", SparseAttention("bigbird", num_random_blocks=1), 4096)
    short, long = (measure("bslongformer", SparseAttention("bslongformer"), n) for n in (4096, 16384))
    assert short < dense / 3 and long < 8 * short  # Dense attention would take 16 times as long.


@pytest.mark.gpu
@pytest.mark.parametrize("flex", [False, True])
@pytest.mark.parametrize("mode", PATTERNS)
def test_both_paths_match_on_cuda(mode, flex):
    qkv = inputs(300, torch.float32, "cuda")
    assert_matches_dense(PATTERNS[mode], qkv, 1e-4, causal=True, key_mask=left_padding(300), flex=flex)


def test_mismatched_inputs_are_refused():
    q, k, v = inputs(8)
    with pytest.raises(FzeroError, match="shape"):
        PATTERNS["dense"](q, k[:, :, :4], v)
    with pytest.raises(FzeroError, match="key_mask"):  # An additive mask would mean the opposite.
        PATTERNS["dense"](q, k, v, key_mask=torch.zeros(2, 8))
