"""The targets for one of 1,024 ranks and 70B parameters. Those for votes are in tests/comm."""

import pytest
from cluster import HOST, MODEL_70B, open_manifest, start, time_votes
from predict import gpt

from fzero.layout.tree import describe
from fzero.state.scatter import waves


@pytest.mark.parametrize("ranks", [64, 1024])
def test_no_rank_is_to_make_more_than_a_fiftieth_of_the_weights(ranks):
    leaves, made = describe(gpt(**MODEL_70B)[0])[0].leaves, [0] * ranks
    for wave in waves(leaves, ranks):
        for rank, leaf in wave.items():
            made[rank] += leaf.numel
    assert sum(made) == sum(leaf.numel for leaf in leaves) and max(made) <= 0.02 * sum(made)


def test_a_rank_of_the_fake_backend_starts_from_the_meta_device():
    assert 0 < start(8, MODEL_70B | {"width": 64, "layers": 4})["fraction"] < 1


@pytest.mark.slow
def test_the_busiest_rank_makes_less_than_a_fiftieth_of_the_weights():
    assert 0 < start(1024, MODEL_70B)["fraction"] <= 0.02


@pytest.mark.slow
def test_the_manifest_is_read_in_2_s_and_200_mb():
    read = open_manifest(1024, MODEL_70B)
    assert read["pieces"] > 500_000 and read["cpu_seconds"] <= 2 and read["peak"] <= 200e6


@pytest.mark.slow
def test_a_vote_of_two_ranks_is_no_slower_than_gloos_all_reduce(ranks):
    times = ranks(2, time_votes, HOST)[0]
    assert times["vote"] <= times["all_reduce"]
