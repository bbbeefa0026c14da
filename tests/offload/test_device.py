"""Transfers between GPU and host: on a real GPU, and on a stand-in whose streams run as late as they may."""

import threading
from contextlib import contextmanager

import pytest
import torch

import fzero as fz
from fzero.state.train_state import store_of
from fzero.storage import slab as slabs
from fzero.storage.slab import HOST, SlabSpec, create
from tests import reference as ref
from tests.offload.cases import Meter, spec, wide
from tests.offload.test_parity import OPTIMIZERS, PLACEMENTS

SPAN = range(4096)
local, lock = threading.local(), threading.RLock()


class Event:
    def __init__(self, blocking=False):
        self.stream, self.position = None, 0

    def synchronize(self):
        with lock:
            while self.stream.done < self.position:
                self.stream.done += 1
                self.stream.queue[self.stream.done - 1]()


class Stream:
    """Work runs only when something waits for an event behind it, so a missing wait gives stale values."""

    def __init__(self):
        self.queue, self.done = [], 0

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.position = self, len(self.queue)
        return event

    def wait_event(self, event):
        self.queue.append(event.synchronize)


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_:
            assert kwargs == {"non_blocking": True}
            dst, src = (torch.Tensor.as_subclass(each, torch.Tensor) for each in args)
            return local.stream.queue.append(lambda: dst.copy_(src))
        return super().__torch_function__(func, types, args, kwargs)


@pytest.fixture
def compute(monkeypatch):
    """The stand-in's compute stream."""
    compute, lanes = Stream(), {True: Stream(), False: Stream()}

    @contextmanager
    def use(stream):
        local.stream = stream
        yield
        del local.stream

    for name, fake in {"Event": Event, "stream": use, "current_stream": lambda device: compute}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(slabs, "_lane", lambda device, inbound: lanes[inbound])
    monkeypatch.setattr(slabs, "_staging", lambda like: torch.full((len(like),), torch.nan))
    return compute


def slab_in(memory, folder, device=HOST):
    memory = fz.Host() if memory == "host" else fz.Disk(folder)
    return create({0: SlabSpec(SPAN, torch.float32, memory)}, device)[0]


@pytest.mark.parametrize("memory", ["host", "disk"])
def test_transfers_follow_the_kernels_before_them_and_each_other(compute, tmp_path, memory):
    slab, grad, out = slab_in(memory, tmp_path), torch.zeros(4096), torch.zeros(4096)
    compute.queue.append(lambda: grad.fill_(1))  # the kernel that makes the gradient
    written = slab.write(SPAN, grad.as_subclass(OnGpu))
    compute.queue.append(lambda: out.fill_(-1))  # the last use of a recycled buffer
    slab.read(SPAN, out.as_subclass(OnGpu))()
    compute.record_event().synchronize()
    assert out.eq(1).all()
    written()
    assert slab.get(SPAN).eq(1).all()


@pytest.mark.parametrize("memory", ["host", "disk"])
def test_starting_a_transfer_never_waits_for_the_device(compute, tmp_path, memory):
    slab, values, busy = slab_in(memory, tmp_path), torch.ones(4096).as_subclass(OnGpu), threading.Event()
    released = []
    compute.queue.append(lambda: released.append(busy.wait(5)))
    waits = [slab.write(SPAN, values), slab.read(SPAN, values)]
    busy.set()
    for wait in waits:
        wait()
    assert released == [True]


def test_a_weight_goes_from_disk_to_the_device_before_anything_waits_for_it(compute, tmp_path):
    slab, arrived = slab_in("disk", tmp_path), threading.Event()
    compute.queue.append(arrived.set)  # only the copy waits for this
    wait = slab.read(SPAN, torch.ones(4096).as_subclass(OnGpu))
    assert arrived.wait(5)
    wait()


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_disk_fault_reaches_whoever_waits_for_the_device_transfer(compute, tmp_path, direction):
    start = getattr(slab_in("disk", tmp_path), direction)
    with Meter(lambda kind, offset: "short"):
        wait = start(SPAN, torch.ones(4096).as_subclass(OnGpu))
        with pytest.raises(fz.FzeroError, match=tmp_path.name):
            wait()


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["host", "disk"])
def test_real_transfers_run_behind_a_busy_compute_stream(tmp_path, memory):
    device = torch.device("cuda", torch.cuda.current_device())
    slab, (grad, out) = slab_in(memory, tmp_path, device), torch.zeros(2, 4096, device=device)
    slab.put(SPAN, grad)  # the first pinned allocations may wait for the device
    slab.read(SPAN, out)()
    torch.cuda._sleep(10**9)
    grad.fill_(1)
    written = slab.write(SPAN, grad)
    assert not torch.cuda.current_stream().query()
    slab.read(SPAN, out)()
    written()
    assert out.eq(1).all() and slab.get(SPAN).eq(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_offload_from_a_gpu_matches_torch(tmp_path, placement, name):
    def delayed(forward, batch):
        torch.cuda._sleep(10**7)  # the host runs ahead, so a copy that does not wait reads too early
        return ref.mse(forward, batch)

    ours, theirs, options = OPTIMIZERS[name]
    batches, sharding = [ref.rows(step) for step in range(3)], fz.shard_optimizer(spec(placement, tmp_path))
    tx = fz.chain(fz.accumulate(4), fz.clip(0.1), ours(**options), sharding)
    state, history = ref.train(tx, wide(), delayed, batches, device="cuda")
    model, expected = ref.train_reference(
        wide(), lambda m: theirs(m.parameters(), **options), ref.mse, batches, 0.1
    )
    ref.assert_same_history(history, expected, 1e-5)
    ref.assert_same_weights(state, model, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("pin", [True, False])
def test_an_offloaded_state_is_pinned_on_request_and_leaves_the_gpu_nearly_empty(pin):
    host, base = fz.Host(pin), torch.cuda.memory_allocated()
    sharding = fz.shard_optimizer(fz.zero(3, offload_optimizer=host, offload_params=host))
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adam(0.01), sharding)
    torch.cuda.reset_peak_memory_stats()
    state = fz.init(tx, [torch.ones(1 << 20) for _ in range(64)], device="cuda")
    step = fz.make_step(tx, lambda params, _: sum(weight.sum() for weight in params))
    for _ in range(2):
        state, _ = step(state, None)
    assert {slab.tensor.is_pinned() for slab in store_of(state).slabs.values()} == {pin}
    assert torch.cuda.max_memory_allocated() - base < 18 * 64 * 2**20 / 8
