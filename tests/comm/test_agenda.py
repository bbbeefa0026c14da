"""Whatever ranks ask for, they all start the same tasks in the same order."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fzero as fz
from fzero.comm.agenda import Agenda, Task, merge, one_pass
from fzero.comm.calls import collective
from fzero.comm.collectives import traffic
from fzero.comm.control import ControlGroup


@given(st.lists(st.lists(st.integers(0, 5), max_size=12), max_size=4))
def test_a_merged_list_holds_every_order(orders):
    merged = merge(orders)
    for order in orders:
        rest = iter(merged)
        assert all(code in rest for code in order)
    assert len(merged) <= sum(map(len, set(map(tuple, orders))))


def test_one_pass_ends_where_a_trace_repeats():
    assert one_pass([0, 1, 2, 1, 2]) == (0, 1, 2)
    assert one_pass([0, 1, 2, 0, 1, 2, 0]) == (0, 1, 2, 0)


class Recorder:
    """Six tasks. Like gathers, the even ones may start early."""

    def __init__(self, budget):
        self.budget, self.memory, self.started, self.open, self.most_open = budget, {}, [], 0, 0

    def start(self, code):
        self.started.append(code)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        return code

    def drop(self, ticket):
        self.open -= 1

    @collective("step", closes=False)
    def round(self, needs, repeats=False):
        """Returns the number of votes."""
        agenda, votes = Agenda(ControlGroup()), traffic.votes
        agenda.budget = self.budget
        for code in range(6):
            agenda.add(Task(lambda code=code: self.start(code), self.drop, nbytes=1 - code % 2))
        with agenda.round(self.memory, "key", repeats=repeats):
            for code in needs:
                assert agenda.need(code) == code
                self.drop(code)
        return traffic.votes - votes


def random_rounds(budget, repeats):
    recorder, draw = Recorder(budget), random.Random(fz.rank())

    def needs(failing):
        yield from draw.choices(range(6), k=draw.randrange(10))
        if failing:
            raise ValueError("no data")

    for number in range(12):
        if number % 5 == 3:
            with pytest.raises(ValueError, match="rank 2 raised"):
                recorder.round(needs(fz.rank() == 2), repeats)
        else:
            recorder.round(needs(False), repeats)
        assert recorder.open == 0
    assert recorder.most_open <= budget + 1
    return recorder.started, recorder.memory


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("budget", [0, 2])
def test_ranks_with_random_needs_and_failures_start_the_same_tasks(ranks, budget, repeats):
    first, *others = ranks(3, random_rounds, budget, repeats)
    assert others == [first, first]


def count_votes():
    recorder, decoder = Recorder(2), Recorder(2)
    steady = [recorder.round([3, 0, 5, 0]) for _ in range(3)]
    recorder.round([1])
    returning = recorder.round([3, 0, 5, 0])
    return steady, returning, [decoder.round([4, 2, 1] * 5, repeats=True) for _ in range(2)][1]


def test_a_steady_round_costs_one_vote_and_a_decode_one_a_pass(ranks):
    assert ranks(3, count_votes) == [([5, 1, 1], 1, 6)] * 3
