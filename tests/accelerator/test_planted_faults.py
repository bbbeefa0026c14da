"""Faults that only an accelerator shows. Each is planted in fzero, and a check of this package must fail."""

from unittest import mock

import pytest
import torch

import fzero_kernels
from fzero.comm.collectives import Group
from fzero.grads import batch
from fzero.storage import device, slab
from tests.accelerator import simulator
from tests.accelerator.support import check_no_syncs, check_offload, check_parity, check_refilled_batch


def wrong_numbers():
    return pytest.raises(AssertionError, match="not close")


def a_copy_does_not_wait_for_the_kernel_that_makes_its_data():
    def copy_aside(dst, src, *after):
        return device.copy_aside(dst, src, *([] if dst.is_cpu else after))

    with mock.patch.object(slab, "copy_aside", copy_aside), wrong_numbers():
        check_offload("2 host", "adamw", ".")


def a_copy_does_not_wait_for_the_last_use_of_its_target():
    def copy_aside(dst, src, *after):
        return device.copy_aside(dst, src, *(after if dst.is_cpu else []))

    early = simulator.configured(early_copies=True)
    with mock.patch.object(slab, "copy_aside", copy_aside), early, wrong_numbers():
        check_offload("3 host host", "adamw", ".")


def a_buffer_is_freed_while_a_copy_still_reads_it():
    """The stream waits for the copy, but nothing holds on to the copy's source."""
    write = slab.RamSlab.write

    def write_a_temporary(self, part, src):
        write(self, part, src.clone())
        return self._last[0].wait if self._last else slab.no_wait

    with mock.patch.object(slab.RamSlab, "write", write_a_temporary), wrong_numbers():
        check_offload("2 host", "adamw", ".")


def a_buffer_is_reused_while_a_collective_still_reads_it():
    reduce_scatter = Group.reduce_scatter

    def reuse_at_once(group, whole, out, scratch):
        wait = reduce_scatter(group, whole, out, scratch)
        if out is not None:
            whole.zero_()
        return wait

    with mock.patch.object(Group, "reduce_scatter", reuse_at_once), wrong_numbers():
        check_parity("2")


def weights_are_used_without_a_wait_for_their_gather():
    all_gather, calls = Group.all_gather, []

    def forget_one_wait(group, *args):
        calls.append(all_gather(group, *args))
        return slab.no_wait if len(calls) == 5 else calls[-1]

    with mock.patch.object(Group, "all_gather", forget_one_wait), wrong_numbers():
        check_parity("3")


def new_weights_are_used_before_they_have_arrived():
    all_gather_late = Group.all_gather_late

    def forget_the_wait(group, whole):
        all_gather_late(group, whole)
        return slab.no_wait

    with mock.patch.object(Group, "all_gather_late", forget_the_wait), wrong_numbers():
        check_parity("2")


def a_batch_is_uploaded_without_a_snapshot():
    def upload(tensor, target, dtype=None):
        return tensor.to(target, dtype, non_blocking=True)

    with mock.patch.object(batch, "upload", upload), wrong_numbers():
        check_refilled_batch()


def the_step_reads_a_number_on_the_host():
    sum_squares = fzero_kernels.sum_squares

    def checked(tensors):
        sums = sum_squares(tensors)
        return sums if sums.isfinite().all() else sums.fill_(torch.inf)

    waited = pytest.raises(AssertionError, match=r"the host waited at.*test_planted_faults")
    with mock.patch.object(fzero_kernels, "sum_squares", checked), waited:
        check_no_syncs(3)


def fresh_memory_is_taken_for_zeros():
    def allocate(numel, dtype, device, *, pin=False):
        return torch.empty(numel, dtype=dtype, device=device)

    with mock.patch.object(slab, "allocate", allocate), wrong_numbers():
        check_parity("1")


@pytest.mark.parametrize(
    ("world", "fault"),
    [
        (1, a_copy_does_not_wait_for_the_kernel_that_makes_its_data),
        (1, a_copy_does_not_wait_for_the_last_use_of_its_target),
        (1, a_buffer_is_freed_while_a_copy_still_reads_it),
        (1, a_batch_is_uploaded_without_a_snapshot),
        (1, the_step_reads_a_number_on_the_host),
        (1, fresh_memory_is_taken_for_zeros),
        (2, a_buffer_is_reused_while_a_collective_still_reads_it),
        (2, weights_are_used_without_a_wait_for_their_gather),
        (2, new_weights_are_used_before_they_have_arrived),
    ],
)
def test_the_simulator_catches_it(sim, world, fault):
    sim(world, fault)
