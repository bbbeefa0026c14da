import errno
import gc
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fzero.errors import FzeroError
from fzero.layout.spec import Disk
from fzero.storage.swap import PAGE_BYTES, SwapFile, aligned_empty


@pytest.fixture(params=["direct", "buffered"])
def make(request, tmp_path, monkeypatch):
    if request.param == "buffered":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)

    def make(nbytes, **options):
        file = SwapFile(Disk(tmp_path, block_bytes=PAGE_BYTES, queue_depth=2, **options), nbytes)
        if request.param == "direct" and not file.direct:
            pytest.skip("this file system has no direct I/O")
        assert file.direct == (request.param == "direct")
        return file

    return make


def noise(nbytes, seed=0, shift=0):
    memory = aligned_empty(nbytes + shift + 1)[shift:-1]
    return memory.random_(1, 256, generator=torch.manual_seed(seed))


def contents(swap):
    out = noise(swap.nbytes)
    swap.read(0, out).result()
    return out


def fail_with(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 1301)], ids=str)
def test_any_dtype_and_size_round_trips(make, dtype, shape):
    swap = make(100_000)
    src = torch.randn(shape, generator=torch.manual_seed(0)).relu().to(dtype)
    out = torch.ones_like(src)
    swap.write(3, src)
    swap.read(3, out).result()
    assert torch.equal(out, src)


def test_unwritten_bytes_are_zero(make):
    assert not contents(make(5 * PAGE_BYTES + 1)).any()


def test_overlapping_requests_take_effect_in_call_order(make):
    rng, size = random.Random(0), 12 * PAGE_BYTES + 5
    swap, model, reads = make(size), torch.zeros(size, dtype=torch.uint8), []
    for seed in range(300):
        start, stop = sorted(
            rng.choice([rng.randint(0, size), rng.randint(0, 12) * PAGE_BYTES]) for _ in "ab"
        )
        data = noise(stop - start, seed, shift=rng.choice([0, 1, start % PAGE_BYTES]))
        if rng.random() < 0.5:
            swap.write(start, data)
            model[start:stop] = data
        else:
            reads.append((swap.read(start, data), data, model[start:stop].clone()))
    for future, data, expected in reads:
        future.result()
        assert torch.equal(data, expected)
    assert torch.equal(contents(swap), model)


def test_neighbours_in_one_page_do_not_undo_each_other(make):
    data = noise(200 * 37)
    swap = make(len(data))
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda at: swap.write(at, data[at : at + 37]), range(0, len(data), 37)))
    assert torch.equal(contents(swap), data)


def test_aligned_pages_move_without_a_copy(make, monkeypatch):
    swap, data, calls, pwrite = make(8 * PAGE_BYTES), noise(5 * PAGE_BYTES + 9), {}, os.pwrite

    def spy(fd, memory, offset):
        calls[offset] = torch.frombuffer(memory, dtype=torch.uint8).data_ptr() - data.data_ptr(), len(memory)
        return pwrite(fd, memory, offset)

    monkeypatch.setattr(os, "pwrite", spy)
    swap.write(0, data).result()
    del calls[5 * PAGE_BYTES]
    assert calls == {
        0: (0, 2 * PAGE_BYTES),
        2 * PAGE_BYTES: (2 * PAGE_BYTES, 2 * PAGE_BYTES),
        4 * PAGE_BYTES: (4 * PAGE_BYTES, PAGE_BYTES),
    }


def test_as_many_calls_run_at_once_as_there_are_threads(make, monkeypatch):
    swap, together, seen, pwrite = make(24 * PAGE_BYTES, threads=3), threading.Barrier(3), set(), os.pwrite

    def spy(*args):
        seen.add(threading.get_ident())
        together.wait(10)
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", spy)
    swap.write(0, noise(24 * PAGE_BYTES)).result()
    assert len(seen) == 3


def test_a_tensor_is_held_just_until_its_request_is_done(make):
    swap, data = make(64 * PAGE_BYTES), noise(64 * PAGE_BYTES)
    future, alive = swap.write(0, data), weakref.ref(data)
    del data
    assert not future.cancel()
    future.result()
    assert alive() is None
    assert torch.equal(contents(swap), noise(64 * PAGE_BYTES))


@pytest.mark.parametrize("fault", [lambda fd, memory, offset: len(memory) // 2, fail_with(errno.ENOSPC)])
def test_a_bad_write_raises_with_the_path_and_so_does_all_that_follows(make, tmp_path, monkeypatch, fault):
    swap = make(8 * PAGE_BYTES)
    with monkeypatch.context() as patch, pytest.raises(FzeroError, match=re.escape(f"{tmp_path}: write")):
        patch.setattr(os, "pwrite", fault)
        swap.write(0, noise(8 * PAGE_BYTES)).result()
    with pytest.raises(FzeroError, match=re.escape(f"{tmp_path}: write")):
        contents(swap)


@pytest.mark.parametrize("fault", [lambda *args: 0, fail_with(errno.EIO)])
def test_a_bad_read_raises_with_the_path_and_can_be_retried(make, tmp_path, monkeypatch, fault):
    swap = make(8 * PAGE_BYTES)
    swap.write(0, noise(8 * PAGE_BYTES))
    with monkeypatch.context() as patch, pytest.raises(FzeroError, match=re.escape(f"{tmp_path}: read")):
        patch.setattr(os, "preadv", fault)
        contents(swap)
    assert torch.equal(contents(swap), noise(8 * PAGE_BYTES))


def test_a_failed_request_ends_only_when_no_piece_still_uses_the_tensor(make, monkeypatch):
    swap, finished = make(4 * PAGE_BYTES), []

    def one_fails_one_is_slow(fd, buffers, offset):
        if offset:
            time.sleep(0.05)
            finished.append(offset)
        return 0

    monkeypatch.setattr(os, "preadv", one_fails_one_is_slow)
    assert isinstance(swap.read(0, noise(4 * PAGE_BYTES)).exception(), FzeroError)
    assert finished == [2 * PAGE_BYTES]


def test_a_file_system_that_refuses_direct_transfers_is_used_buffered(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fail_with(errno.EINVAL))
        swap = SwapFile(Disk(tmp_path), 100)
    swap.write(0, noise(100, shift=1))
    assert not swap.direct and torch.equal(contents(swap), noise(100))


def test_two_files_share_a_directory(make, tmp_path):
    first, second = make(100), make(100)
    first.write(0, noise(100, 1))
    second.write(0, noise(100, 2))
    assert torch.equal(contents(first), noise(100, 1)) and torch.equal(contents(second), noise(100, 2))
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_leaves_nothing(tmp_path):
    if (pid := os.fork()) == 0:
        try:
            _open = SwapFile(Disk(tmp_path), 1 << 20)
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


def test_space_is_reserved_at_once_and_freed_with_the_object(tmp_path):
    swap = SwapFile(Disk(tmp_path), 1 << 20)
    fd = swap._fd
    if hasattr(os, "posix_fallocate"):
        assert os.fstat(fd).st_blocks * 512 >= 1 << 20
    del swap
    gc.collect(0)
    with pytest.raises(OSError):
        os.fstat(fd)


def test_an_unusable_directory_is_reported_with_the_bytes_needed(tmp_path, monkeypatch):
    def refused(directory, nbytes, why):
        with pytest.raises(FzeroError, match=f"{nbytes:,} bytes .* {re.escape(str(directory))}: .*{why}"):
            SwapFile(Disk(directory), nbytes)

    (tmp_path / "file").touch()
    refused(tmp_path / "missing", 12345, "No such file")
    refused(tmp_path / "file", 12345, "Not a directory")
    refused(tmp_path, 2 * shutil.disk_usage(tmp_path).total, "are free")
    monkeypatch.setattr(os, "posix_fallocate", fail_with(errno.EDQUOT), raising=False)
    refused(tmp_path, 12345, "quota")
    monkeypatch.setattr(os, "open", fail_with(errno.EACCES))  # Mode bits would not stop root.
    refused(tmp_path, 12345, "Permission denied")


def test_bad_requests_are_refused_before_anything_moves(make):
    swap, freed = make(100), torch.ones(4)
    freed.untyped_storage().resize_(0)
    for offset, tensor, why in [
        (-1, noise(1), "outside"),
        (99, noise(2), "outside"),
        (0, noise(10)[::2], "one run of RAM"),
        (0, torch.empty(2, device="meta"), "one run of RAM"),
        (0, freed, "one run of RAM"),
    ]:
        with pytest.raises(FzeroError, match=why):
            swap.write(offset, tensor)
    assert not contents(swap).any()


@pytest.mark.parametrize("nbytes", [1, PAGE_BYTES + 1])
def test_aligned_memory_starts_on_a_page(nbytes):
    buffer = aligned_empty(nbytes, pin=True)
    assert (buffer.data_ptr() % PAGE_BYTES, buffer.shape, buffer.dtype) == (0, (nbytes,), torch.uint8)


@pytest.mark.gpu
def test_pinned_memory_goes_from_the_device_to_disk(make):
    swap, buffer = make(3 * PAGE_BYTES), aligned_empty(3 * PAGE_BYTES, pin=True)
    assert buffer.is_pinned()
    buffer.copy_(noise(3 * PAGE_BYTES).cuda(), non_blocking=True)
    torch.cuda.synchronize()
    swap.write(0, buffer)
    assert torch.equal(contents(swap), noise(3 * PAGE_BYTES))


def test_an_interrupted_request_does_not_hold_up_later_ones(tmp_path):
    file = SwapFile(Disk(tmp_path, block_bytes=PAGE_BYTES, queue_depth=1), 3 * PAGE_BYTES)
    with (
        mock.patch.object(file._pool, "submit", side_effect=[None, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        file.write(0, torch.ones(3 * PAGE_BYTES, dtype=torch.uint8))
    assert not file._pending
    file.read(0, out := aligned_empty(3 * PAGE_BYTES)).result(10)
    assert out.eq(1).all()


def test_requests_are_served_after_the_threads_have_ended_as_at_exit(tmp_path):
    file = SwapFile(Disk(tmp_path), PAGE_BYTES)
    file._pool.shutdown()
    file.write(4, torch.tensor([3.0])).result(10)
    file.read(0, out := torch.ones(2)).result(10)
    assert out.tolist() == [0, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pinned_memory_is_not_handed_to_forked_workers():
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
        mock.patch("torch.get_device_module", return_value=mock.Mock(cudart=lambda: runtime)),
    ):
        tensor = aligned_empty(PAGE_BYTES, pin=True)
    with open("/proc/self/smaps") as maps:
        regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps.read(), re.MULTILINE | re.DOTALL)
    (flags,) = [flags for low, high, flags in regions if int(low, 16) <= tensor.data_ptr() < int(high, 16)]
    assert "dc" in flags.split()
