"""The simulator has the properties that the other tests rely on."""

import gc
import threading

import pytest
import torch
import torch.distributed as dist

from tests.accelerator import simulator
from tests.accelerator.simulator import record
from tests.accelerator.simulator.memory import host_view


def ones(size=4, dtype=None):
    return torch.ones(size, dtype=dtype, device="sim")


def work_runs_only_when_something_waits_for_it():
    # Memory that earlier tests have freed is released by the next allocation, and poisoned by the stream.
    gc.collect()
    ones()
    torch.accelerator.synchronize()
    first = ones() * 2
    event = torch.accelerator.current_stream().record_event()
    second = first + 1
    assert host_view(first).isnan().all()
    event.synchronize()
    assert host_view(first).eq(2).all()
    assert not host_view(second).eq(3).any()
    assert second.tolist() == [3] * 4


def streams_are_ordered_by_events_alone():
    compute, side, x = torch.accelerator.current_stream(), torch.Stream(), ones()
    compute.synchronize()
    x.fill_(2)
    with side:
        assert x.tolist() == [1] * 4
        side.wait_stream(compute)
        assert x.tolist() == [2] * 4


def fresh_and_reused_memory_is_poisoned():
    x = torch.empty(3001, device="sim")
    assert x.isnan().all()
    address = x.fill_(1).data_ptr()
    del x
    again = torch.empty(3001, device="sim")
    assert again.data_ptr() == address
    assert again.isnan().all()
    assert torch.empty(4, pin_memory=True).isnan().all()


def freed_memory_is_safe_on_another_stream_only_after_record_stream():
    for recorded in (False, True):
        side, x = torch.Stream(), ones()
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            copy = x.clone()
        if recorded:
            x.record_stream(side)
        del x
        torch.accelerator.current_stream().synchronize()
        with side:
            assert copy.eq(1).all() if recorded else copy.isnan().all()


def only_copies_from_and_to_pinned_memory_are_late():
    pageable, pinned = torch.ones(4), torch.ones(4).pin_memory()
    copies = [host.to("sim", non_blocking=True) for host in (pageable, pinned)]
    pageable.fill_(2)
    pinned.fill_(2)
    back = torch.zeros(4, pin_memory=True).copy_(copies[0], non_blocking=True)
    assert back.eq(0).all()
    assert not record.syncs
    assert [copy.tolist() for copy in copies] == [[1] * 4, [2] * 4]
    assert back.eq(1).all()


def early_copies_overtake_the_compute_stream():
    x, twos = ones(), torch.full((4,), 2.0, pin_memory=True)
    torch.accelerator.synchronize()
    total = x.sum()
    with simulator.configured(early_copies=True), torch.Stream():
        x.copy_(twos, non_blocking=True)
    assert total.item() == 8


def whatever_makes_a_gpu_wait_counts_as_a_sync():
    x = ones()
    waiting = [
        x.sum().item,
        x.cpu,
        x.nonzero,
        lambda: x[x > 0],
        lambda: x[[0]],
        lambda: torch.ones(1).to("sim"),
    ]
    for call in waiting:
        record.clear()
        call()
        assert record.syncs
    record.clear()
    x[torch.arange(2, device="sim")].mul(torch.tensor(2.0)).sum()
    assert not record.syncs


def bad_arguments_raise_at_launch_and_bad_values_at_the_next_wait():
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(4)
    ones()[torch.full((1,), 9, device="sim")]
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.accelerator.synchronize()


def backward_runs_on_the_thread_of_the_device():
    x, threads = ones().requires_grad_(), []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2] * 4
    assert threads != [threading.get_ident()] and len(threads) == 1


def an_exception_in_a_hook_reaches_the_caller_of_backward():
    x = ones().requires_grad_()
    x.register_hook(lambda grad: {}["planted"])
    with pytest.raises(KeyError, match="planted"):
        x.sum().backward()


def random_numbers_come_from_the_generator_of_the_device():
    torch.manual_seed(0)
    host = torch.get_rng_state()
    first, second = torch.rand(4, device="sim"), torch.rand(4, device="sim")
    assert torch.equal(torch.get_rng_state(), host)
    torch.manual_seed(0)
    assert torch.rand(4, device="sim").tolist() == first.tolist() != second.tolist()


@pytest.mark.parametrize(
    "check",
    [
        work_runs_only_when_something_waits_for_it,
        streams_are_ordered_by_events_alone,
        fresh_and_reused_memory_is_poisoned,
        freed_memory_is_safe_on_another_stream_only_after_record_stream,
        only_copies_from_and_to_pinned_memory_are_late,
        early_copies_overtake_the_compute_stream,
        whatever_makes_a_gpu_wait_counts_as_a_sync,
        bad_arguments_raise_at_launch_and_bad_values_at_the_next_wait,
        backward_runs_on_the_thread_of_the_device,
        an_exception_in_a_hook_reaches_the_caller_of_backward,
        random_numbers_come_from_the_generator_of_the_device,
    ],
)
def test_the_device(sim, check):
    sim(1, check)


def new_group():
    return dist.new_group(backend=dist.get_default_backend_for_device("sim"))


def wait_orders_the_stream_and_lets_the_host_go_on():
    x = ones()
    work = dist.all_reduce(x, group=new_group(), async_op=True)
    before = x.clone()
    work.wait()
    after = x.clone()
    assert not record.syncs
    # The first rank to wait makes its peer's side run too, perhaps ahead of the peer's `before`.
    if dist.get_rank() == 0:
        assert before.tolist() == [1] * 4
        assert after.tolist() == [2] * 4
    dist.barrier()
    assert after.tolist() == [2] * 4


def a_device_serves_its_peer_while_its_host_is_blocked():
    x = ones()
    dist.all_reduce(x, group=new_group())
    if dist.get_rank() == 0:
        assert x.tolist() == [2] * 4
    dist.barrier()


def only_what_nccl_takes_is_taken():
    group, whole = new_group(), ones(8)
    with pytest.raises(ValueError, match="on the device only"):
        dist.all_reduce(torch.ones(4), group=group)
    with pytest.raises(TypeError, match="int16"):
        dist.all_reduce(ones(dtype=torch.int16), group=group)
    with pytest.raises(ValueError, match="this rank's place"):
        group.all_gather_single(whole, whole[2:6], None)


def ranks_must_agree_on_sizes():
    dist.all_reduce(ones(4 + dist.get_rank()), group=new_group())
    with pytest.raises(RuntimeError, match="ranks disagree: all_reduce SUM of"):
        torch.accelerator.synchronize()


def ranks_must_agree_on_the_order_across_groups():
    groups, tensors = [new_group(), new_group()], [ones(), ones()]
    for group, tensor in zip(groups[:: -1 if dist.get_rank() else 1], tensors, strict=True):
        dist.all_reduce(tensor, group=group, async_op=True)
    with pytest.raises(RuntimeError, match="disagree on the order"):
        torch.accelerator.synchronize()


@pytest.mark.parametrize(
    "check",
    [
        wait_orders_the_stream_and_lets_the_host_go_on,
        a_device_serves_its_peer_while_its_host_is_blocked,
        only_what_nccl_takes_is_taken,
        ranks_must_agree_on_sizes,
        ranks_must_agree_on_the_order_across_groups,
    ],
)
def test_the_collectives(sim, check):
    sim(2, check)
