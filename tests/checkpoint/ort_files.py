"""Builds files to ORTTrainer's layout. ORTTrainer is no longer shipped, so it cannot write them itself."""

import pickle

import numpy as np
import torch

SHAPES = {"fc1.weight": (13, 7), "fc1.bias": (13,), "fc2.weight": (5, 13), "fc2.bias": (5,)}
UPDATES = 4


def whole_state():
    """{slot: {path: tensor}}, with one frozen weight."""
    generator = torch.Generator().manual_seed(0)
    state = {
        slot: {path: torch.rand(shape, generator=generator) for path, shape in SHAPES.items()}
        for slot in ("param", "mu", "nu")
    }
    state["param"]["norm.scale"] = torch.rand(3, generator=generator)
    return state


def shares(rank, world):
    """Yields (path, slice or None if whole, view index): weights lie end to end, padded to 32 a rank."""
    total = sum(int(np.prod(shape)) for shape in SHAPES.values())
    size = (total // (32 * world) + 1) * 32
    offset = 0
    for path, shape in SHAPES.items():
        numel = int(np.prod(shape))
        low, high = max(rank * size - offset, 0), min((rank + 1) * size - offset, numel)
        if low < high:
            yield path, None if high - low == numel else slice(low, high), int(low > 0)
        offset += numel


def cut(tensor, part):
    return tensor if part is None else tensor.flatten()[part].clone()


def write_flat(folder, world, mixed, optimizer):
    state = whole_state()
    for rank in range(world):
        model = {"norm.scale": state["param"]["norm.scale"]}
        for path in SHAPES:
            weight = state["param"][path]
            model |= {f"{path}_fp16": weight.half()} if mixed else {path: weight}
        for path, part, view in shares(rank, world):
            name = path if part is None else f"{path}_view_{view}"
            if mixed:
                model[name] = cut(state["param"][path], part)
            model[f"Moment_1_{name}"] = cut(state["mu"][path], part)
            model[f"Moment_2_{name}"] = cut(state["nu"][path], part)
            model["Step" if optimizer == "lamb" else f"Update_Count_{name}"] = torch.tensor([UPDATES + 1])
        name = f"ORT_checkpoint.ZeRO.{rank}.{world - 1}.ort.pt" if world > 1 else "ORT_checkpoint.ort.pt"
        torch.save({"model": model, "epoch": 2}, folder / name)


def write_nested(folder, world, mixed, optimizer, weights="full_precision", step="Step", user=None):
    import h5py

    state = whole_state()
    for rank in range(world):
        values = {
            f"model/{weights}/{p}": w for p, w in state["param"].items() if not mixed or p not in SHAPES
        }
        for path, part, _ in shares(rank, world):
            if mixed:
                values[f"model/{weights}/{path}"] = cut(state["param"][path], part)
            if part is not None:
                values[f"partition_info/{path}/original_dim"] = list(SHAPES[path])
            values[f"optimizer/{path}/Moment_1"] = cut(state["mu"][path], part)
            values[f"optimizer/{path}/Moment_2"] = cut(state["nu"][path], part)
            count = f"shared_optimizer_state/{step}" if optimizer == "lamb" else f"{path}/Update_Count"
            values[f"optimizer/{count}"] = [UPDATES + 1]
        options = {
            "mixed_precision": mixed,
            "zero_stage": int(world > 1),
            "world_rank": rank,
            "world_size": world,
            "optimizer_name": f"{optimizer.title()}Optimizer".encode(),
        }
        values |= {f"trainer_options/{name}": value for name, value in options.items()}
        values["user_dict"] = pickle.dumps(user or {"epoch": 2}).hex()
        # The names do not sort by rank, as with ten ranks and more.
        with h5py.File(folder / f"checkpoint_{world - rank}.ortcp", "w") as file:
            for name, value in values.items():
                file[name] = value.numpy() if torch.is_tensor(value) else value
