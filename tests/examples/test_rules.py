import copy

import torch

import fzero as fz
from tests.examples.running import descend, everyones, run


def check_diffusion():
    example = run("diffusion.py", "--steps", 12)
    model = example.model
    average, optimizer = copy.deepcopy(model.state_dict()), torch.optim.AdamW(model.parameters(), 5e-3)
    for count, batches in enumerate(everyones(example.batches)):
        losses = [(model(noisy, level) - clean).square().mean() for clean, level, noisy in batches]
        descend([optimizer], sum(losses) / len(losses), clip=1.0)
        for name, weight in model.state_dict().items():
            average[name].lerp_(weight, 1 - (1 + count) / (10 + count))
    torch.testing.assert_close(fz.full_params(example.averaged), dict(average), rtol=1e-4, atol=1e-4)
    assert example.losses[-1] < 0.7 * example.losses[0] and example.error < 1.5


def test_the_diffusion_example_keeps_the_average_that_one_process_does(ranks):
    ranks(2, check_diffusion)


def port():
    example = run("from_optax.py", "--steps", 40)
    x = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0))
    return example.trained, example.loss_fn(example.trained, x) / example.loss_fn(example.params, x)


def test_the_port_from_optax_learns_alike_on_one_rank_and_two(ranks):
    torch.testing.assert_close(ranks(2, port)[0], expected := port(), rtol=1e-4, atol=1e-4)
    assert expected[1] < 0.5
