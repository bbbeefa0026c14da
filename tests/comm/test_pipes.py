"""The signals of one host, with all ranks in this process so that a test can order their messages."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fzero.comm.signals import Signals

pytestmark = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="only Linux shares memory")


def connected(monkeypatch, size, timeout):
    monkeypatch.setenv("FZERO_TIMEOUT", str(timeout))
    ranks = [Signals(rank) for rank in range(size)]
    for each in ranks:
        each.connect([os.getpid()] * size, [peer.fd for peer in ranks])
    return ranks


def test_a_late_rank_does_not_restart_the_wait_for_a_missing_one(monkeypatch):
    first, late, _missing = connected(monkeypatch, 3, timeout=2)
    with ThreadPoolExecutor() as pool:
        start = time.monotonic()
        waiting = pool.submit(first.meet)
        time.sleep(1.5)
        pool.submit(late.meet)
        with pytest.raises(RuntimeError, match="Timed out"):
            waiting.result()
        seconds = time.monotonic() - start
        first.hang_up()
    assert 2 <= seconds < 3


def test_a_rank_that_has_timed_out_joins_no_later_meeting(monkeypatch):
    early, slow = connected(monkeypatch, 2, timeout=0.1)
    with pytest.raises(RuntimeError, match="Timed out"):
        early.meet(1)
    with pytest.raises(RuntimeError, match="hung up"):
        early.meet(2)
    assert slow.meet(3) == [1, 3]
    with pytest.raises(RuntimeError, match="Timed out"):
        slow.meet(4)
