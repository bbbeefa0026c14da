"""Solves DeepSpeed's three batch sizes against the number of ranks."""

from typing import Any

from fzero.interop.code import Pending
from fzero.interop.settings import Settings

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_AUTO = {MICRO: "micro_batch_size", STEPS: "accumulation_steps"}


def solve(s: Settings, world: int, origin: str, *, train: bool) -> tuple[Any, Any, Any]:
    """The global batch size, the size of a microbatch, and the accumulation steps.

    A frozen model needs none of them, so without `train` what stays open is None.
    """
    known = {path: s[path] for path in (TOTAL, MICRO, STEPS) if s.has(path)}
    # With neither size in the config, the caller's `auto` has to supply them.
    sizeless = not any(s.has(path) or s.is_auto(path) for path in (TOTAL, MICRO))
    wanted = [path for path in _AUTO if path not in known and (s.is_auto(path) or sizeless)]
    known |= {path: s.from_auto(path, _AUTO[path]) for path in wanted if s.supplied(_AUTO[path])}
    if len(known) < 2:
        needed = [path for path in _AUTO if path not in known and s.is_auto(path)]
        if not known.keys() & {TOTAL, MICRO} and MICRO not in needed:
            needed.insert(0, MICRO)
            steps = f" x {STEPS} {known[STEPS]}" if known else ""
            s.hints.append(
                f"The config gives no batch size: {TOTAL} = {MICRO}{steps} x world size {world} ({origin})"
            )
        if needed and not train:
            return None, known.get(MICRO), 1
        known |= {path: s.from_auto(path, _AUTO[path]) for path in needed}
    if len(known) < 2:
        known[STEPS] = s.set(STEPS, 1, "default")
    if any(isinstance(value, Pending) for value in known.values()):
        steps = known.get(STEPS, Pending(_AUTO[STEPS]))
        total = known.get(TOTAL, Pending(f"{known.get(MICRO)} * {steps} * {world}"))
        return total, known.get(MICRO), steps
    solved = _solve(s, known, world, origin)
    for path in (TOTAL, MICRO, STEPS):
        if path not in known:
            s.set(path, solved[path], f"solved for {_ranks(world)} ({origin})")
    return solved[TOTAL], solved[MICRO], solved[STEPS]


def _solve(s: Settings, known: dict[str, int], world: int, origin: str) -> dict[str, int]:
    factors = {path: known[path] for path in (MICRO, STEPS) if path in known}
    each = factors.get(MICRO, 1) * factors.get(STEPS, 1)
    total, unit = known.get(TOTAL, each * world), each * world
    if total == unit or (len(factors) == 1 and total % unit == 0):
        return {MICRO: total // unit, STEPS: total // unit, TOTAL: total} | factors
    product = " x ".join(f"{path} {value}{_unless_in_config(s, path)}" for path, value in factors.items())
    relation = "is not" if len(factors) == 2 else "is not a multiple of"
    fix = f"set {TOTAL} to {unit if len(factors) == 2 else -(-total // unit) * unit}"
    if total % each == 0:
        fix += f", or run on {_ranks(total // each)}"
    s.fail(f"{TOTAL} {total} {relation} {product} x world size {world} ({origin}) = {unit}; {fix}")


def _unless_in_config(s: Settings, path: str) -> str:
    return "" if s.has(path) else f" ({s.values[path].source})"


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"
