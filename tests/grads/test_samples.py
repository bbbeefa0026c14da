"""`accumulate` cuts between samples, whatever holds them, or says that it cannot."""

import types
import warnings
from collections import UserDict, namedtuple
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import default_collate

import fzero as fz
from fzero.grads.batch import split, to_device
from tests import support
from tests.grads.test_batch import seen_by_the_loss

pytestmark = pytest.mark.filterwarnings("error:fzero")
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: Any
    y: Any = None


@dataclass
class Derived:
    x: Any
    doubled: Any = field(init=False)

    def __post_init__(self):
        self.x = self.x + 1
        self.doubled = 2 * self.x


def wave(n, length=None):
    return support.noise(0, n, length or 2 + 2 * n)


def rows(ids, width=3):
    return torch.stack([wave(n, width) for n in ids])


def target(n, boxes=None):
    count = n if boxes is None else boxes
    return {"boxes": support.noise(1, n, count, 4), "labels": torch.full((count,), n), "id": torch.tensor(n)}


def image(n):
    return support.noise(2, n, 3, 2 + n, 2)


# Each makes a batch of the samples with these numbers.
COLLATE = {
    "waveforms": lambda ids: {"audio": [*map(wave, ids)], "text": [*map(str, ids)], "y": rows(ids)},
    "equal waveforms": lambda ids: {"audio": [wave(n, 8) for n in ids], "y": rows(ids)},
    "waveforms beside strings": lambda ids: {"audio": [wave(n, 8) for n in ids], "text": [*map(str, ids)]},
    "waveforms alone": lambda ids: {"audio": [*map(wave, ids)]},
    "arrays": lambda ids: {"audio": tuple(wave(n).numpy() for n in ids), "y": rows(ids)},
    "missing samples": lambda ids: {"audio": [wave(n, 6) if n % 2 else None for n in ids], "y": rows(ids)},
    "lists of crops": lambda ids: {"crops": [[wave(n, 6)] * (n + 1) for n in ids], "y": rows(ids)},
    "detection": lambda ids: (tuple(map(image, ids)), tuple(map(target, ids))),
    "detection, equal boxes": lambda ids: ([*map(image, ids)], [target(n, 6) for n in ids]),
    "stacked images": lambda ids: [rows(ids), [*map(target, ids)]],
    "list of odd waveforms": lambda ids: [wave(n, 3 + n) for n in ids],
    "list of dicts": lambda ids: [{"x": wave(n, 3 + n), "id": n} for n in ids],
    "list of dataclasses": lambda ids: {"items": [Frozen(wave(n, 2)) for n in ids], "y": rows(ids)},
    "dataclass": lambda ids: Frozen(rows(ids), Frozen([*map(wave, ids)], "constant")),
    "nested dataclass": lambda ids: {"inputs": Derived(rows(ids)), "y": rows(ids)},
    "dataclass of ids": lambda ids: {"meta": Frozen([*map(str, ids)]), "y": rows(ids)},
    "tuple of dataclasses": lambda ids: (Frozen(rows(ids)), Frozen(rows(ids, 5))),
    "config": lambda ids: {"config": Frozen((1, 2, 3)), "y": rows(ids)},
    "named tuple": lambda ids: Pair([*map(wave, ids)], Pair(rows(ids), None)),
    "nested mapping": lambda ids: {"text": UserDict(ids=rows(ids)), "y": rows(ids)},
    "packed": lambda ids: {"x": pack_sequence([*map(wave, ids)], enforce_sorted=False), "y": rows(ids)},
    "packed, sorted": lambda ids: pack_sequence([wave(n, 20 - n) for n in ids]),
    "tuple": lambda ids: (rows(ids), rows(ids, 5)),
    "collated": lambda ids: default_collate([(wave(n, 3), wave(n, 5)) for n in ids]),
    "collated, nested": lambda ids: default_collate([((wave(n, 3), n), wave(n, 5)) for n in ids]),
}


def describe(value):
    """Types, structure and values, as something that `==` compares."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.shape, value.tolist()
    if isinstance(value, Frozen | Derived):
        return type(value), [describe(getattr(value, name)) for name in value.__dataclass_fields__]
    if isinstance(value, dict | UserDict):
        return type(value), [(key, describe(item)) for key, item in value.items()]
    return (type(value), [*map(describe, value)]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", COLLATE)
def test_microbatches_equal_those_that_were_collated_apart(kind, count):
    collate, ids = COLLATE[kind], range(count)
    halves = [collate(ids[: count // 2]), collate(ids[count // 2 :])]
    assert describe(seen_by_the_loss(collate(ids))) == describe(halves)


@pytest.mark.parametrize("kind", COLLATE)
def test_the_loader_cuts_an_uneven_share_between_samples(kind):
    (share,) = fz.extras.Loader(range(5), 5, shuffle=False, collate_fn=COLLATE[kind])
    assert describe(split(share, 2)) == describe([COLLATE[kind](ids) for ids in ([0, 1, 2], [3, 4])])


def test_the_loader_knows_what_it_collated():
    (views,) = fz.extras.Loader([{"views": (wave(n, 3), wave(n, 3))} for n in range(2)], 2, shuffle=False)
    assert describe(split(views, 2)) == describe([{"views": [rows([n])] * 2} for n in range(2)])
    (listed,) = fz.extras.Loader([*map(wave, range(2))], 2, shuffle=False, collate_fn=list)
    assert describe(split(listed, 2)) == describe([[wave(0)], [wave(1)]])


def tensors_in(value):
    if isinstance(value, PackedSequence):
        return unpack_sequence(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return [torch.as_tensor(value)]
    if isinstance(value, Frozen | Derived):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    items = value.values() if isinstance(value, dict | UserDict) else value
    return [] if isinstance(value, str | int | None) else [x for item in items for x in tensors_in(item)]


def train_on_every_kind():
    def loss_of(params, batch):  # not additive, so a cut through a sample shows
        return sum((params["w"] * x.sum()).sin().sum() for x in tensors_in(batch))

    tx = support.chain(3, fz.accumulate(2), fz.sgd(0.1), replicate_below=0)
    state, step = fz.init(tx, {"w": wave(9, 3)}, device="cpu"), fz.make_step(tx, loss_of)
    weight = wave(9, 3).requires_grad_()
    for collate in COLLATE.values():
        state, _ = step(state, collate([2 * fz.rank(), 2 * fz.rank() + 1]))
        loss = sum(loss_of({"w": weight}, collate([n])) for n in range(4)) / 4
        weight = (weight - 0.1 * torch.autograd.grad(loss, weight)[0]).detach().requires_grad_()
        torch.testing.assert_close(fz.full_params(state)["w"], weight.detach(), rtol=1e-12, atol=1e-12)
        state = state.replace(params={"w": weight.detach()})


def test_training_on_every_kind_matches_one_process(ranks):
    ranks(2, train_on_every_kind)


def test_tokenizer_outputs_keep_their_type_and_their_records():
    transformers = pytest.importorskip("transformers")
    records = [types.SimpleNamespace(n_sequences=1, id=n) for n in range(4)]
    text = transformers.BatchEncoding({"input_ids": rows(range(4))}, encoding=records)
    batch = {"text": text, "vision": transformers.BatchFeature({"pixel_values": [*map(image, range(4))]})}
    for part, ids in zip(seen_by_the_loss(batch), ([0, 1], [2, 3]), strict=True):
        assert describe(part["text"]) == (type(text), [("input_ids", describe(rows(ids)))])
        assert part["text"].encodings == [records[n] for n in ids]
        assert type(part["vision"]) is transformers.BatchFeature
        assert describe(part["vision"].pixel_values) == describe([*map(image, ids)])
    assert to_device(text, torch.device("meta")).encodings == records and text.input_ids.is_cpu


@pytest.mark.parametrize("kind", COLLATE)
def test_all_tensors_move_but_the_sizes_of_a_packed_sequence(kind):
    batch = COLLATE[kind](range(2))
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is type(batch) and describe(batch) == describe(COLLATE[kind](range(2)))
    packed = moved["x"] if kind == "packed" else moved
    if isinstance(packed, PackedSequence):
        assert packed.data.is_meta and packed.batch_sizes.is_cpu
        assert packed.sorted_indices is None or packed.sorted_indices.is_meta
    else:
        assert sum(x.is_cpu for x in tensors_in(moved)) == (2 if kind == "arrays" else 0)


def test_a_dataclass_that_refers_to_itself_is_moved_but_not_cut():
    batch = Derived(rows(range(2)))
    batch.owner = batch
    with pytest.raises(fz.FzeroError, match=r"batch\.owner"):
        split(batch, 2)
    assert to_device(batch, torch.device("meta")).x.is_meta


Y, FLAT = rows(range(2)), rows(range(8))


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"x": FLAT, "cu_seqlens": torch.tensor([0, 1, 3, 8])}, "cu_seqlens"),
        ({"x": FLAT, "cu_seq_lens_q": torch.empty(4, device="meta")}, "cu_seq_lens_q"),
        ((FLAT, torch.tensor([0, 1, 3, 8])), r"boundaries are in batch\[1\]"),
        (Frozen(FLAT, np.array([0, 1, 3, 8])), r"batch\.y"),
        ({"x": FLAT, "lengths": [5, 3], "y": Y}, "lengths"),
        ({"pixel_values": FLAT, "image_grid_thw": torch.tensor([[1, 2, 3], [1, 1, 2]])}, "pixel_values"),
        ({"y": Y, "graph": types.SimpleNamespace(inner={"x": Y})}, "graph.*SimpleNamespace"),
        ({"y": Y, "clips": types.SimpleNamespace(x=[wave(3), wave(4)])}, "clips"),
        ({"audio": [wave(1), wave(2)], "square": [Y, Y], "y": Y}, "square"),
        ([wave(1), wave(2)], "samples or columns"),
        ([(wave(1), wave(2)), (wave(3), wave(4, 3))], "samples or columns"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name_with_a_fix_that_works(batch, named):
    with pytest.raises(fz.FzeroError, match=rf"{named}.*Microbatches"):
        split(batch, 2)
    assert split(fz.Microbatches([batch]), 2)[0] is batch


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"views": [Y, Y], "y": Y}, "views"),
        ({"views": [FLAT, FLAT]}, "views"),
        ({"pair": (rows(range(4)), FLAT), "y": rows(range(4))}, "pair"),
        ({"pixel_values": FLAT, "input_ids": Y}, "pixel_values"),
        ({"pixel_values": FLAT, "grid": torch.tensor([[1, 1, 2]] * 4), "input_ids": Y}, "pixel_values"),
        ({"points": FLAT, "owner": torch.tensor([0, 0, 0, 1, 1, 1, 1, 1]), "y": Y}, "owner"),
        ((FLAT, torch.tensor([5, 3])), r"batch\[1\]"),
        ({"y": Y, "table": Frozen(FLAT)}, "table"),
        ({"y": Y, "config": Frozen((0.9, 0.99))}, "config"),
    ],
)
def test_a_guess_is_named_in_a_warning_at_the_callers_line(batch, named):
    with pytest.warns(UserWarning, match=rf"{named}.*Microbatches") as caught:
        assert len(split(batch, 2)) == 2
    assert caught[0].filename == __file__


def test_as_many_collated_columns_as_rows_are_still_columns():
    samples = [((wave(n, 3), wave(n + 5, 3)), n) for n in range(2)]
    with warnings.catch_warnings(action="ignore"):
        parts = split(default_collate(samples), 2)
    assert describe(parts) == describe([default_collate([sample]) for sample in samples])


def test_columns_of_other_lengths_are_each_cut_if_nothing_says_that_they_are_packed():
    grid = torch.tensor([[1, 2, 2], [1, 2, 2]])
    for part in split({"pixel_values": FLAT, "image_grid_thw": grid, "model": torch.nn.Linear(2, 2)}, 2):
        assert (len(part["pixel_values"]), len(part["image_grid_thw"])) == (4, 1)
    labelled, unlabelled = split(([Y, torch.tensor([3, 1])], FLAT), 2)[1]
    assert describe([labelled, unlabelled]) == describe([[Y[1:], torch.tensor([1])], FLAT[4:]])
