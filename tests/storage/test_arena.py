"""Memory that other processes can read: its lifetime, who may open it, and shards side by side."""

import os
import subprocess
import sys
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fzero.storage.arena import Arena, PeerArena, PeerOffset
from fzero.storage.mosaic import Mosaic

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such memory")


def held_bytes(arena):
    return os.fstat(arena.address.fd).st_blocks * 512


def test_memory_goes_back_to_the_system_though_a_peer_has_mapped_it():
    arena = Arena()
    tensor = arena.allocate(1 << 20, torch.float32).fill_(3)
    view, peer = tensor[5:], PeerArena(arena.address)
    window = peer.window(arena.offset_of(view), len(view), view.dtype)
    del tensor
    assert window.eq(3).all() and held_bytes(arena) >= 4 << 20
    del view
    assert held_bytes(arena) == 0
    assert arena.offset_of(torch.ones(1)) is None


def test_a_peers_tensor_stays_mapped_for_as_long_as_its_counterpart_lives():
    own, other = Arena(), Arena()
    mine, theirs, moved = (arena.allocate(9, torch.int32).random_() for arena in (own, other, other))
    peer = PeerArena(other.address)
    (window,) = own.counterparts(mine, [PeerOffset(peer, other.offset_of(theirs))])
    assert torch.equal(window, theirs)
    assert own.counterparts(mine, [PeerOffset(peer, other.offset_of(theirs))])[0] is window
    (window,) = own.counterparts(mine, [PeerOffset(peer, other.offset_of(moved))])
    assert torch.equal(window, moved)
    kept = weakref.ref(window)
    del window, mine
    assert kept() is None


def test_a_forked_child_that_drops_a_tensor_leaves_its_values():
    tensor = Arena().allocate(4, torch.float32).fill_(3)
    if (child := os.fork()) == 0:
        del tensor
        os._exit(0)
    os.waitpid(child, 0)
    assert tensor.eq(3).all()


def test_the_same_numbers_on_another_host_open_nothing():
    arena = Arena()
    with pytest.raises(OSError, match="not that rank's memory"):
        PeerArena(arena.address._replace(token=arena.address.token ^ 1))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can start a process of another user")
def test_another_user_cannot_open_it():
    arena = Arena()
    command = ["head", "-c1", f"/proc/{arena.address.pid}/fd/{arena.address.fd}"]
    assert subprocess.run(command, capture_output=True).stdout == b"\0"
    other = subprocess.run(command, capture_output=True, user=65534, group=65534, env={"LC_ALL": "C"})
    assert b"Permission denied" in other.stderr and not other.stdout


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 5000), st.sampled_from([torch.uint8, torch.float64]), st.booleans())
def test_a_mosaic_follows_its_shards_and_keeps_writes_from_them(count, numel, dtype, placed):
    arenas = [Arena() for _ in range(count)]
    shards = [arena.allocate(numel, dtype, index * numel * placed) for index, arena in enumerate(arenas)]
    places = [PeerOffset(PeerArena(a.address), a.offset_of(x)) for a, x in zip(arenas, shards, strict=True)]
    mosaic = Mosaic(places, numel, dtype)
    for _ in range(2):
        whole = torch.cat([shard.random_(100) for shard in shards])
        mosaic.refresh()
        assert torch.equal(mosaic.flat, whole) and not mosaic.undo_writes()
    mosaic.flat.fill_(101)
    assert torch.equal(torch.cat(shards), whole)
    for index in (0, len(whole) // 2, len(whole) - 1):
        assert mosaic.undo_writes() and torch.equal(mosaic.flat, whole)
        mosaic.flat[index] = 101
    assert mosaic.undo_writes() and torch.equal(mosaic.flat, whole)
