"""`nn.Parameter` of a weight's view or cast, as peft's DoRA makes one, is a new leaf at every stage."""

import pytest
import torch
from torch import nn

from tests.support import TIGHT, chain, check_function, noise


def check_new_parameter(stage):
    def loss_of(p, step, rank):
        holder, x = nn.Module(), noise(step, rank, 2, 4)
        holder.turned, holder.cast = nn.Parameter(p["w"].T), nn.Parameter(p["w"].float(), requires_grad=False)
        assert [each.requires_grad for each in holder.parameters()] == [True, False]
        assert holder.turned.is_leaf and not isinstance(holder.turned.T, nn.Parameter)
        (slope,) = torch.autograd.grad(holder.turned.sin().sum(), holder.turned)
        return (x @ (p["w"] * slope.T + holder.cast) / holder.turned.norm(dim=1)).sin().sum()

    check_function({"w": noise(0, 0, 4, 3)}, loss_of, chain(stage, **TIGHT))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_made_of_a_weight_behaves_as_in_one_process(ranks, stage):
    ranks(2, check_new_parameter, stage)
