import pytest
import torch

from fzero.errors import FzeroError
from fzero.extras.sparse_attention import SparseAttention

ONE_WAY = {"attention": "unidirectional"}
PICTURES = [
    ("dense", {}, "### ### ###"),
    ("fixed", {"num_local_blocks": 2}, "##.## ##.## .#### .#### .#.##"),
    ("fixed", {"num_local_blocks": 2, **ONE_WAY}, "#.... ##... .##.. .###. .#.##"),
    ("fixed", {"num_local_blocks": 3, "horizontal_global_attention": True}, "###.# ###.# ##### ..### #####"),
    ("fixed", {"num_global_blocks": 2, **ONE_WAY}, "#.... ##... ####. ##### ..###"),
    ("variable", {"local_window_blocks": [1, 2]}, "#..... ###... ###... #..##. #..##. #....#"),
    (
        "variable",
        {
            "local_window_blocks": [1],
            "global_block_indices": [1, 9],
            "global_block_end_indices": [3, 10],
            **ONE_WAY,
        },
        "#.... .##.. .##.. .###. .##.#",
    ),
    ("bigbird", {"num_global_blocks": 2, "num_sliding_window_blocks": 1}, "##### ##### ###.. ##.#. ##..#"),
    ("bigbird", ONE_WAY, "#.... ##... ###.. #.##. #..##"),
    ("bslongformer", {"global_block_indices": [3]}, "##.#. ####. .###. ##### ...##"),
]


@pytest.mark.parametrize("mode, options, picture", PICTURES)
def test_each_mode_draws_its_pattern(mode, options, picture):
    layout = SparseAttention(mode, block=4, **options).layout(2, 4 * len(picture.split()))
    for head in layout.tolist():
        assert " ".join("".join(".#"[live] for live in row) for row in head) == picture


def test_fixed_heads_take_turns_at_the_global_column():
    pattern = SparseAttention(block=1, different_layout_per_head=True, num_different_global_patterns=3)
    assert pattern.layout(4, 8)[:, -1, :4].nonzero()[:, 1].tolist() == [3, 2, 1, 3]


@pytest.mark.parametrize("mode", ["variable", "bigbird"])
def test_random_blocks_follow_the_seed_alone(mode):
    def layout(count=2, **options):
        return SparseAttention(mode, block=1, num_random_blocks=count, **options).layout(2, 64)

    added = (layout() & ~layout(0)).sum(-1)
    assert (layout() >= layout(0)).all() and added.max() == 2 and added.float().mean() > 1.7
    assert torch.equal(layout(), layout()) and not torch.equal(layout(), layout(seed=1))
    assert torch.equal(*layout()) and not torch.equal(*layout(different_layout_per_head=True))


def test_unidirectional_bigbird_draws_only_earlier_blocks():
    options = {"num_global_blocks": 0, "num_sliding_window_blocks": 1, "num_random_blocks": 3, **ONE_WAY}
    layout = SparseAttention("bigbird", block=1, **options).layout(1, 20)[0]
    assert not layout.triu(1).any() and (layout.sum(-1)[2:] >= 3).all()


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "banded"},
        {"block": 0},
        {"attention": "left"},
        {"num_global_blocks": 3},
        {"num_different_global_patterns": 2},
        {"num_different_global_patterns": 5, "different_layout_per_head": True},
        {"horizontal_global_attention": True, **ONE_WAY},
        {"local_window_blocks": []},
        {"local_window_blocks": 4},
        {"global_block_indices": [-1]},
        {"global_block_end_indices": [1, 2]},
        {"global_block_end_indices": [2], "global_block_indices": [2]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(FzeroError, match=next(iter(options))):
        SparseAttention(**options)
