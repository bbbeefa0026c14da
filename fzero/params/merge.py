"""Joins the ranks' values of buffers.

The values travel as bytes and are joined locally. So all dtypes and all kinds of merge share one collective,
all ranks get the same bits, and a value on which they agree is never computed with.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.layout.tree import Merge
from fzero.layout.units import Unit, round_up
from fzero.storage.device import HOST, upload, widest_dtype

Flats = dict[Unit, Tensor]

# If all ranks' buffers together take more, each rank joins only one part, which costs a second collective.
GATHER_BYTES = 16 << 20
_ALIGNMENT = 16  # bytes: the widest element


class Version(NamedTuple):
    """The buffers as a rank, or one microbatch, has left them."""

    flats: Flats
    had_data: Tensor


def merge_versions(
    group: Group, old: Flats, own: Sequence[Version], places: list[int] | None = None
) -> Flats:
    """The merge of all ranks' versions of values that were `old` before the step. It waits for no device.

    Each rank has equally many. `places` chooses and orders them, out of a row of them for each rank.
    """
    parts = 1 if group.size * len(own) * sum(unit.nbytes for unit in old) <= GATHER_BYTES else group.size
    rows = []
    for flats, had_data in own:
        blocks = [_in_parts(flats[unit], parts) for unit in old]
        rows.append(torch.cat([had_data.to(torch.uint8).expand(parts, _ALIGNMENT), *blocks], dim=1))
    widths, sent = [block.shape[1] for block in blocks], torch.cat(rows, dim=1)
    if parts == 1:
        received = _gather(group, sent.view(-1))
    else:
        sizes = [sent.shape[1]] * parts
        received = group.all_to_all(sent.view(-1), sizes, sizes)
    received = received.view(group.size * len(own), -1)
    if places is not None:
        received = received[upload(torch.tensor(places, device=HOST), received.device)]
    flags, *by_unit = received.split([_ALIGNMENT, *widths], dim=1)
    active, joined = flags[:, :1] > 0, []
    for unit, versions in zip(old, by_unit, strict=True):
        start = _in_parts(old[unit], parts)[group.rank % parts]
        joined.append(_join(unit.policy.merge, unit.policy.dtype, start, versions, active))
    if parts > 1:
        joined = list(_gather(group, torch.cat(joined)).split(widths, dim=1))
    merged = zip(old, joined, strict=True)
    return {unit: data.reshape(-1)[: unit.nbytes].view(unit.policy.dtype) for unit, data in merged}


def _in_parts(flat: Tensor, parts: int) -> Tensor:
    """The bytes of `flat`, padded, in `parts` rows."""
    padding = round_up(flat.nbytes, parts * _ALIGNMENT) - flat.nbytes
    return F.pad(flat.view(torch.uint8), (0, padding)).view(parts, -1)


def _gather(group: Group, own: Tensor) -> Tensor:
    whole = own.new_empty(group.size * len(own))
    group.all_gather(whole, own)()
    return whole.view(group.size, -1)


def _join(merge: Merge, dtype: torch.dtype, start: Tensor, rows: Tensor, active: Tensor) -> Tensor:
    """Bytes from bytes. `rows` has a row for each version, and `active` says which of them had data."""
    first = rows.index_select(0, active.int().argmax(0))[0]
    if merge == "first":
        return first.clone()
    dtype = dtype.to_real()
    # One without data repeats what cannot change the result.
    neutral = start if merge == "sum" else first
    rows = torch.where(active, rows, neutral)
    same = (rows == neutral).view(len(rows), -1, dtype.itemsize).all(2)
    values = _widen(rows, dtype)
    if merge == "sum":
        before = _widen(start, dtype)
        result = before + _sum_rows(torch.where(same, 0, values - before))
    elif merge == "mean":
        result = _sum_rows(torch.where(active, values / active.sum(), 0))  # dividing last could overflow
    elif dtype == torch.uint64:  # as int64, its upper half is negative
        sign = torch.iinfo(torch.int64).min
        result = (values ^ sign).amax(0) ^ sign
    else:
        result = values.amax(0)
    computed = result.to(dtype).view(torch.uint8).view(-1, dtype.itemsize)
    return torch.where(same.all(0).unsqueeze(1), neutral.view_as(computed), computed).view(-1)


def _sum_rows(rows: Tensor) -> Tensor:
    """In pairs. The order of torch's own sum depends on a column's place, and so on the buckets."""
    while (half := len(rows) // 2) > 0:
        rows = torch.cat([rows[:half] + rows[half : 2 * half], rows[2 * half :]])
    return rows[0]


def _widen(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(dtype).to(widest_dtype(data.device) if dtype.is_floating_point else torch.int64)
