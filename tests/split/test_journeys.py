"""A plain function on random meshes with random splits, moved between them by checkpoints."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import fzero as fz
from fzero.collectives import all_gather
from tests import reference as ref
from tests.checkpoint.test_journeys import draw_mesh

SHAPES = {"up": (24, 12), "cube": (12, 24, 12), "bias": (24,), "base": (12, 12), "gain": ()}
STEPS, SAMPLES = 2, 24  # of a leg, and of a step


def initial(name):
    generator = torch.Generator().manual_seed(list(SHAPES).index(name))
    return torch.randn(SHAPES[name], generator=generator, dtype=torch.float64) / 3


def samples(step):
    return torch.randn(SAMPLES, 12, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def total_and_count(w, x):
    hidden = torch.tanh(x @ w["base"] @ w["up"].T + w["bias"])
    errors = w["gain"] * torch.einsum("bi,ijk,bj->bk", x, w["cube"], hidden) - x.roll(1, 1)
    counted = x > 0  # so the counts differ
    return (errors.square() * counted).sum(), counted.sum()


def draw_split(draw, mesh):
    same_batch, split = {axis: draw.random() < 0.6 for axis in mesh}, {}
    for name, shape in SHAPES.items():
        dims = draw.sample([*range(len(shape)), None, None, None], len(mesh))
        axes = [(axis, dim) for axis, dim in zip(mesh, dims, strict=True) if draw.random() < 0.7]
        split[name] = tuple(fz.Split(axis, dim, same_batch=same_batch[axis]) for axis, dim in axes)
    return split


def draw_layout(draw, folder):
    mesh = draw_mesh(draw, fz.world_size()) or {"a": fz.world_size()}
    split, disk = draw_split(draw, mesh), fz.Disk(folder.parent, buffer_bytes=4096, threads=1)
    sharded = [fz.Sharded(draw.choice([None, *mesh]), None)]
    sharded += [fz.Sharded(sharded[0].axis, memory) for memory in (None, fz.Host(), disk)]
    parts = [*draw.choices([*sharded, *[fz.Replicated()] * 3], k=2), draw.choice(sharded)]
    return split, fz.shard_optimizer(
        fz.ShardSpec(*parts if draw.random() < 0.8 else (), split=split),
        mesh=mesh,
        bucket_size=draw.choice([None, 1, 700]),
        replicate_below=draw.choice([None, 0]),
    )


def start(draw, tx, folder):
    """From rank 0's tensors, from an initialiser, or from a file."""
    source, weights = draw.choice(["given", "meta", "file"]), {name: initial(name) for name in SHAPES}
    file = folder.parent / f"{folder.name}-{fz.rank()}.safetensors"
    save_file(weights, file)
    own = {name: w * (fz.rank() == 0) if source == "given" else w.to("meta") for name, w in weights.items()}
    options = {"meta": {"initializer": lambda path, _: initial(path)}, "file": {"weights": file}}
    return fz.resume(folder, tx, own | {"base": fz.Frozen(own["base"])}, **options.get(source, {}))


def one_process(steps):
    model = torch.nn.ParameterDict({name: initial(name) for name in SHAPES})
    model["base"].requires_grad_(False)

    def mean(model, step):
        total, count = total_and_count(model, samples(step))
        return total / count

    adamw = lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)  # noqa: E731
    return ref.train_reference(model, adamw, mean, range(steps), max_norm=0.5)


def run_leg(seed, leg, folder):
    draw = random.Random(f"{seed} {leg}")
    split, layout = draw_layout(draw, folder)
    tx = fz.chain(fz.accumulate(draw.choice([1, 3])), fz.clip(0.5), fz.adamw(0.01, weight_decay=0.1), layout)

    def loss_fn(blocks, x):
        whole = dict(blocks)
        for name in split:
            for each in split[name]:
                if each.dim is not None:
                    whole[name] = all_gather(whole[name], each.axis, each.dim)
        return fz.Loss(*total_and_count(whole, x))

    state, step, history = start(draw, tx, folder), fz.make_step(tx, loss_fn), []
    index, count = fz.data_shard(tx)
    for number in range(leg * STEPS, (leg + 1) * STEPS):
        parts = samples(number).chunk(count)[index].chunk(tx.transforms[0].k)
        state, metrics = step(state, fz.Microbatches(parts))
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    background = draw.random() < 0.3
    saved = fz.save(folder, state, keep=1, background=background, frozen=draw.random() < 0.7)
    if background:
        saved.result()
    model, expected = one_process((leg + 1) * STEPS)
    ref.assert_same_history(history, expected[-STEPS:], 1e-9)
    ref.assert_same_weights(state, model, 1e-9)
    live, stored = fz.aggregate(state), fz.aggregate(folder)
    ref.assert_same_bits(stored.moments(), live.moments())
    exported = load_file(fz.export(folder, folder.parent / f"{folder.name}-{fz.rank()}"))
    ref.assert_same_bits(exported["cube"], fz.full_params(state)["cube"])
    moved = fz.rechain(fz.chain(fz.adamw(0.01), draw_layout(draw, folder)[1]), state)
    ref.assert_same_bits(fz.full_params(moved, slot="nu"), fz.full_params(state, slot="nu"))
    return stored.step


def run_legs(seeds, leg, root):
    steps = []
    for seed in seeds:
        try:
            steps.append(run_leg(seed, leg, root / str(seed)))
        except Exception as error:
            error.add_note(f"in leg {leg} of seed {seed}")
            raise
    return steps


@pytest.mark.parametrize(
    ("worlds", "seeds"),
    [((4, 3, 1, 4), range(3)), pytest.param((6, 4, 2, 6, 4), range(3, 15), marks=pytest.mark.slow)],
)
def test_a_run_follows_one_process_through_any_series_of_splits(ranks, tmp_path, worlds, seeds):
    for leg, world in zip(itertools.count(), worlds):
        steps = ranks(world, run_legs, seeds, leg, tmp_path, timeout=280)
        assert steps == [[(leg + 1) * STEPS] * len(seeds)] * world
