"""Deferred tensors, against the same code on real ones."""

import copy

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.layout.deferred import Deferred, computed, is_streamed
from fzero.layout.formulas import Formula, dense_meta
from tests.reference import assert_same_bits

VALUES = torch.arange(24.0).view(4, 6)


def deferred(reads):
    def whole():
        reads.append("whole")
        return VALUES

    def part(start, stop):
        reads.append((start, stop))
        return VALUES.view(-1)[start:stop]

    return Deferred.of(Formula(dense_meta(VALUES), whole, read=part))


def write_through_a_view(x):
    before = x * 1
    x[1:3].T.mul_(2)
    x.data[0] = x[3]
    return torch.cat([before, x])


def assign_data(x):
    weight = nn.Parameter(x)
    twin = copy.deepcopy(weight)
    weight.data = weight.data[:2].half()
    twin.data += 1
    return torch.cat([weight.detach().float(), twin.detach()])


PROGRAMS = {
    "fuse": lambda x: torch.stack(x.chunk(2, dim=1)).transpose(1, 2).contiguous().bfloat16(),
    "reshape": lambda x: x.T.reshape(3, 8)[1],
    "bits": lambda x: x[1:].view(torch.int32),
    "product": lambda x: x[:, :1] @ x[:1],
    "write": write_through_a_view,
    "data": assign_data,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operations_on_weights_read_nothing_and_give_the_same_values(name, mode):
    with mode():
        result = PROGRAMS[name](deferred(reads := []))
        assert not reads and is_streamed(result)
        assert_same_bits(computed(result), PROGRAMS[name](VALUES.clone()))
    assert_same_bits(VALUES, torch.arange(24.0).view(4, 6))


def test_other_operations_run_at_once():
    x = deferred([])
    assert type(x.sum()) is torch.Tensor and torch.equal(x, VALUES) and x[1].tolist() == VALUES[1].tolist()
    assert_same_bits(torch.zeros(4, 6).copy_(x), VALUES)


def test_a_part_of_a_cast_reads_only_that_part():
    x = deferred(reads := [])[2:].half()
    assert x.term.reader()(1, 3).tolist() == [13, 14] and reads == [(13, 15)]


JOINS = {
    "experts": lambda x: torch.cat([torch.stack(x[:2].unbind()), torch.stack(x[2:].unbind())], dim=1),
    "rows": lambda x: torch.cat([x[3:], x[:0], x[:2].half()]),
    "last": lambda x: torch.stack([x[:2], x[2:]], -1).bfloat16(),
    "middle": lambda x: torch.cat([x[:1].view(2, 1, 3), x[1:].view(2, 3, 3)], dim=-2),
}


@pytest.mark.parametrize("name", JOINS)
def test_every_part_of_a_stack_or_cat_reads_only_as_many_elements(name):
    read, expected = JOINS[name](deferred(reads := [])).term.reader(), JOINS[name](VALUES).view(-1)
    for start in range(len(expected) + 1):
        for stop in range(start, len(expected) + 1):
            reads.clear()
            assert_same_bits(read(start, stop), expected[start:stop])
            assert sum(end - first for first, end in reads) == stop - start


def test_a_cat_of_a_transpose_is_read_whole():
    assert torch.cat([deferred([]).T, deferred([]).T]).term.reader() is None


def test_real_operands_and_draws_are_taken_at_once_and_belong_to_one_rank():
    offset = torch.ones(6)
    x = deferred([]) + offset
    offset.zero_()
    assert_same_bits(computed(x), VALUES + 1)
    drawn = deferred([]).normal_()
    assert_same_bits(computed(drawn), computed(drawn))
    assert not is_streamed(x) and not is_streamed(drawn)


def test_nothing_gets_a_pointer_to_no_memory():
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(4, 6).data = deferred([])
    with pytest.raises(fz.FzeroError, match="no memory yet"):
        deferred([]).data_ptr()
