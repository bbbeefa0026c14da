"""The links, on real gloo connections between threads of this process."""

import math
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from cluster import count_votes, on_threads

import fzero as fz
from fzero._torch import lazy_gloo
from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup


def numbers(rank):
    return np.random.default_rng(rank).integers(-(2**62), 2**62, 5)


def value(rank):
    return {"rank": rank, "text": "x" * (rank % 3 * 100_000)}


def use(links):
    own = numbers(links.rank)
    gathered = links.all_gather(own), links.all_gather(own[:0]).shape
    mine = value(links.rank)
    return links.maximum(own), gathered, links.exchange(mine), links.collect(mine), links.first([links.rank])


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 8, 13])
def test_every_rank_gets_what_all_have_given(size):
    table, values = np.stack([numbers(rank) for rank in range(size)]), list(map(value, range(size)))
    for rank, (maximum, (gathered, empty), exchanged, collected, first) in enumerate(on_threads(size, use)):
        assert np.array_equal(maximum, table.max(0)) and np.array_equal(gathered, table)
        assert (exchanged, collected, first, empty) == (values, [] if rank else values, [0], (size, 0))


@pytest.mark.parametrize("size", [24, pytest.param(1024, marks=pytest.mark.slow)])
def test_hops_and_connections_are_logarithmic(size):
    counted, log = count_votes(size), math.ceil(math.log2(size))
    assert counted["hops"] == log and log < counted["connections"] <= 2 * log


@collective("lockstep")
def vote(fails=False):
    control = ControlGroup()
    control.vote()
    if fails:
        raise KeyError("planted")
    return control.vote(rank=fz.rank())["rank"]


def fail_and_go_on(culprit):
    vote()
    started = time.monotonic()
    with pytest.raises(KeyError, match="planted"):
        vote(fz.rank() == culprit)
    seconds = time.monotonic() - started
    dist.barrier()
    return vote(), seconds


@pytest.mark.slow
def test_an_error_wakes_the_ranks_that_have_no_link_to_its_rank(ranks):
    for extremes, seconds in ranks(6, fail_and_go_on, 1):  # rank 4 has none
        assert extremes == (0, 5) and seconds < 2  # the watchdog would take three


def interrupt_the_connecting():
    def delayed(store, rank, *options):
        backend = lazy_gloo(store, rank, *options)
        if rank == 0:
            time.sleep(1)
        elif rank == 1:  # it is then waiting for rank 0, and has yet to connect to rank 2
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        return backend

    vote()
    with pytest.raises(KeyError, match="planted"):
        vote(fails=True)  # so that the next call connects anew
    dist.barrier()
    started = time.monotonic()
    with mock.patch("fzero.comm.links.lazy_gloo", delayed), pytest.raises(BaseException) as raised:
        vote()
    seconds = time.monotonic() - started
    dist.barrier()
    return "KeyboardInterrupt" in repr(raised.value) and seconds < 20, vote()


@pytest.mark.slow
def test_ctrl_c_between_two_connections_hangs_nobody(ranks):
    assert ranks(3, interrupt_the_connecting) == [(True, (0, 2))] * 3
