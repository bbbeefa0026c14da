import itertools

import pytest

import fzero as fz

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
SUBSETS = [subset for n in range(4) for subset in itertools.combinations((TOTAL, MICRO, STEPS), n)]


def solved(config, **options):
    result = fz.from_deepspeed(config, **options)
    return result.values[TOTAL].value, result.micro_batch_size, result.accumulation_steps


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("subset", SUBSETS, ids="+".join)
def test_every_subset_of_the_batch_keys_is_solved_or_explained(subset, world):
    config = {key: {TOTAL: 16, MICRO: 2, STEPS: 4}[key] for key in subset}
    expected = {
        (TOTAL,): {1: (16, 16, 1), 2: (16, 8, 1)},
        (MICRO,): {1: (2, 2, 1), 2: (4, 2, 1), 3: (6, 2, 1)},
        (TOTAL, MICRO): {1: (16, 2, 8), 2: (16, 2, 4)},
        (TOTAL, STEPS): {1: (16, 4, 4), 2: (16, 2, 4)},
        (MICRO, STEPS): {1: (8, 2, 4), 2: (16, 2, 4), 3: (24, 2, 4)},
        (TOTAL, MICRO, STEPS): {2: (16, 2, 4)},
    }.get(subset, {})
    if world in expected:
        assert solved(config, world_size=world) == expected[world]
        return
    with pytest.raises(fz.FzeroError) as error:
        solved(config, world_size=world)
    message = str(error.value)
    assert all(f"{key} {value}" in message for key, value in config.items())
    assert f"world size {world} (given as world_size)" in message
    assert ("set train_batch_size to" if TOTAL in subset else 'auto={"micro_batch_size": ...}') in message


def test_the_fixes_in_the_error_work():
    with pytest.raises(
        fz.FzeroError, match=r"one process.* = 6; set train_batch_size to 6, or run on 4 ranks"
    ):
        solved({TOTAL: 24, MICRO: 3, STEPS: 2})
    assert solved({TOTAL: 6, MICRO: 3, STEPS: 2}) == (6, 3, 2)
    assert solved({TOTAL: 24, MICRO: 3, STEPS: 2}, world_size=4) == (24, 3, 2)


@pytest.mark.parametrize(
    ("config", "auto", "expected"),
    [
        (
            dict.fromkeys((TOTAL, MICRO, STEPS), "auto"),
            {"micro_batch_size": 3, "accumulation_steps": 5},
            (30, 3, 5),
        ),
        ({TOTAL: "auto", MICRO: "auto"}, {"micro_batch_size": 3}, (6, 3, 1)),
        ({TOTAL: 12, MICRO: "auto", STEPS: 2}, {}, (12, 3, 2)),
        ({TOTAL: 12, MICRO: "auto", STEPS: "auto"}, {"micro_batch_size": 2}, (12, 2, 3)),
        ({TOTAL: "auto"}, {"micro_batch_size": 3}, (6, 3, 1)),
        ({}, {"micro_batch_size": 3, "accumulation_steps": 2}, (12, 3, 2)),
        ({TOTAL: 12}, {"micro_batch_size": 1, "accumulation_steps": 2}, (12, 6, 1)),
    ],
)
def test_auto_fills_only_what_the_config_leaves_open(config, auto, expected):
    assert solved(config, auto=auto, world_size=2) == expected


def test_an_auto_size_that_does_not_fit_is_named_as_such():
    with pytest.raises(fz.FzeroError, match=r'per_gpu 5 \(auto\["micro_batch_size"\]\) x world size 1'):
        solved({TOTAL: 12, MICRO: "auto"}, auto={"micro_batch_size": 5})
