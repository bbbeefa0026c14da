"""Transfers between an accelerator and host memory or disk, and training with them."""

import time
from itertools import product

import pytest
import torch

import fzero as fz
from fzero.storage.slab import SlabSpec, create
from tests.accelerator import simulator
from tests.accelerator.simulator import record
from tests.accelerator.simulator.memory import host_view
from tests.accelerator.support import cases, check_offload, device, fall_behind, stalled
from tests.offload.cases import Meter
from tests.offload.test_parity import PLACEMENTS

SPAN = range(4096)
MEMORIES = pytest.mark.parametrize("memory", ["host", "disk"])


@pytest.mark.parametrize(
    ("world", "placement", "optimizer"),
    cases(
        [(1, "3 host host", "adamw"), (2, "2 host", "lamb"), (2, "3 disk disk", "adamw")],
        product([1, 2], PLACEMENTS, ["adamw", "lamb"]),
    ),
)
def test_offload_matches_torch(device_ranks, tmp_path, world, placement, optimizer):
    device_ranks(world, check_offload, placement, optimizer, tmp_path)


def check_early_copies(placement, folder):
    with simulator.configured(early_copies=True):
        check_offload(placement, "adamw", folder)


@pytest.mark.parametrize(("world", "placement"), cases([(1, "3 host disk")], product([1, 2], PLACEMENTS)))
def test_offload_matches_when_copies_run_ahead_of_the_kernels(sim, tmp_path, world, placement):
    sim(world, check_early_copies, placement, tmp_path)


def slab_in(memory, folder):
    memory = fz.Host() if memory == "host" else fz.Disk(folder)
    return create({0: SlabSpec(SPAN, torch.float32, memory)}, device())[0]


def ones():
    return torch.ones(len(SPAN), device=device())


def check_order(memory, folder):
    slab, grad, out = slab_in(memory, folder), ones(), ones()
    fall_behind()
    grad.fill_(2)  # the kernel that makes the gradient
    written = slab.write(SPAN, grad)
    out.fill_(-1)  # the last use of a recycled buffer
    slab.read(SPAN, out)()
    assert out.eq(2).all()
    written()
    assert slab.get(SPAN).eq(2).all()


@MEMORIES
def test_transfers_follow_the_kernels_before_them_and_each_other(device_ranks, tmp_path, memory):
    device_ranks(1, check_order, memory, tmp_path)


def check_start(memory, folder):
    slab, values, out = slab_in(memory, folder), ones(), ones() * 0
    with stalled():
        waits = [slab.write(SPAN, values), slab.read(SPAN, out)]
        assert not [sync for sync in record.syncs if sync.startswith("MainThread")]
    for wait in waits:
        wait()
    assert out.eq(1).all()


@MEMORIES
def test_starting_a_transfer_never_waits_for_the_device(sim, tmp_path, memory):
    sim(1, check_start, memory, tmp_path)


def check_start_on_a_gpu(memory, folder):
    slab, values = slab_in(memory, folder), ones()
    slab.put(SPAN, values)  # the first pinned allocations may wait for the device
    torch.cuda._sleep(10**9)
    written = slab.write(SPAN, values)
    assert not torch.cuda.current_stream().query()
    written()


@pytest.mark.gpu
@MEMORIES
def test_starting_a_transfer_never_waits_for_a_busy_gpu(shared_gpu, tmp_path, memory):
    shared_gpu(1, check_start_on_a_gpu, memory, tmp_path)


def check_prefetch(folder):
    slab, out = slab_in("disk", folder), ones()
    slab.put(SPAN, torch.full((len(SPAN),), 2.0))
    wait, deadline = slab.read(SPAN, out), time.monotonic() + 10
    while not host_view(out).eq(2).all():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    wait()


def test_a_weight_goes_from_disk_to_the_device_before_anything_waits_for_it(sim, tmp_path):
    sim(1, check_prefetch, tmp_path)


def check_disk_fault(direction, folder):
    start = getattr(slab_in("disk", folder), direction)
    with Meter(lambda kind, offset: "short"):
        wait = start(SPAN, ones())
        with pytest.raises(fz.FzeroError, match=folder.name):
            wait()


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_disk_fault_reaches_whoever_waits_for_the_device_transfer(device_ranks, tmp_path, direction):
    device_ranks(1, check_disk_fault, direction, tmp_path)


def check_pinning():
    for pin in (True, False):
        slab = create({0: SlabSpec(SPAN, torch.float32, fz.Host(pin))}, device())[0]
        assert slab.tensor.is_pinned() == pin


def test_host_memory_is_pinned_on_request(device_ranks):
    device_ranks(1, check_pinning)


def check_memory():
    host, size = fz.Host(), 1 << (12 if device().type == "sim" else 20)
    sharding = fz.shard_optimizer(fz.zero(3, offload_optimizer=host, offload_params=host))
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adam(0.01), sharding)
    torch.accelerator.reset_peak_memory_stats()
    base = torch.accelerator.memory_allocated()
    state = fz.init(tx, [torch.ones(size) for _ in range(64)])
    fz.make_step(tx, lambda params, _: sum(weight.sum() for weight in params))(state, None)
    assert 0 < torch.accelerator.max_memory_allocated() - base < 18 * 64 * size / 8


@pytest.mark.slow
def test_an_offloaded_state_leaves_the_device_nearly_empty(device_ranks):
    device_ranks(1, check_memory)
