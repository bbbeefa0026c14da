"""Describes the public interface as plain data. `python -m tests.release.surface` writes a snapshot of it.

The description maps each name that a user can write to what the user relies on:

- `call`: the signature, without annotations;
- `fields`: the order of a named tuple;
- `bases`: the public and built-in classes that a class derives from;
- `required`, `nargs`, `default`, `choices`: of an argument on the command line.

Objects are reached through public names alone, so private modules and classes are free to move.
"""

import argparse
import dataclasses
import inspect
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

import fzero as fz
import fzero_kernels
from fzero import hf

SNAPSHOTS = Path(__file__).with_name("snapshots")
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
# These have no underscore, but the API reference leaves them out, which makes them private.
PRIVATE = {
    *(f"Apply.{name}" for name in ("block_names", "changed", "is_outdated", "kept_in_fp32", "meta_copy")),
    *(f"Apply.{name}" for name in ("metas", "unchanged", "untied")),
    "Checkpoint.leaves",
    "fz.DynamicScale.advance",
    "fz.DynamicScale.floor",
    "fz.Hyperparam.check",
    "fz.Rule.__call__",
    "fz.ShardSpec.axis",
    "fz.Transform.__call__",
}


def describe():
    surface = {}
    for name, value in [*exported(fz, "fz"), *exported(hf, "hf"), *exported(fzero_kernels, "fzero_kernels")]:
        surface |= describe_export(name, value)
    return surface | describe_results() | describe_command("fzero", command_parser())


def exported(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{prefix}.{name}", value
        if inspect.ismodule(value):
            yield from exported(value, f"{prefix}.{name}")


def describe_export(name, value):
    # A schedule may be a class, but it is documented as a function, and its lower-case name says so.
    if not inspect.isclass(value) or name.rpartition(".")[2].islower():
        return {name: {"call": signature(value)} if callable(value) else {}}
    facts = {}
    if not issubclass(value, Exception) and value not in (fz.Tile, fz.TrainState, fz.Transform):
        facts["call"] = signature(value)
    if hasattr(value, "_fields"):
        facts["fields"] = list(value._fields)
    if bases := [base.__name__ for base in value.__mro__[1:-1] if is_public(base)]:
        facts["bases"] = bases
    return {name: facts} | describe_members(name, value)


def describe_results():
    """The objects that functions return, whose classes have no public name."""
    tx, params = fz.chain(fz.adam(), fz.shard_optimizer()), {"w": torch.ones(4)}
    state = fz.init(tx, params, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        handle = fz.save(folder, state, background=True)
        checkpoint = fz.aggregate(handle.result())
    config = fz.from_deepspeed({"train_batch_size": 1, "optimizer": {"type": "Adam"}})
    forecast = fz.plan(tx, params, world_size=2)
    timing = fz.plan(tx, 1e6, world_size=2, tokens=8, rates="h100").timing
    results = {
        "Apply": fz.from_module(torch.nn.Linear(1, 1))[1],
        "Checkpoint": checkpoint,
        "Config": config,
        "Forecast": forecast,
        "Forecast.collectives[i]": forecast.collectives[0],
        "Forecast.kernels[i]": forecast.kernels[0],
        "Forecast.peak": forecast.peak,
        "Forecast.timing": timing,
        "fz.save(background=True)": handle,
    }
    surface = {}
    for name, result in results.items():
        surface |= describe_members(name, type(result), getattr(result, "__dict__", ()))

    surface |= {f"Forecast.timing.as_dict()[{key!r}]": {} for key in timing.as_dict()}

    # Of these, only the named attributes are documented.
    partition = checkpoint.partitions()["w"]["mu"]
    for name, result, attributes in [
        ("Checkpoint.partitions()[path][slot]", partition, ["pieces", "shape"]),
        ("Checkpoint.partitions()[path][slot].pieces[i]", partition.pieces[0], ["rank", "start", "stop"]),
        ("hf.sharded(...)", hf.sharded(transformers.Trainer, fz.zero(3)), ["train_state", "unshard_model"]),
        ("Config.values[key]", config.values["train_batch_size"], ["source", "value"]),
    ]:
        surface |= {f"{name}.{each}": {} for each in attributes if hasattr(result, each)}

    for name, function in {
        "fz.make_step(...)": fz.make_step(tx, torch.dot),
        "fz.value_and_grad(...)": fz.value_and_grad(tx, torch.dot),
    }.items():
        surface[name] = {"call": signature(function)}
    return surface


def describe_members(owner, cls, instance_attributes=()):
    """Methods, properties and fields. They are all just attributes, so a field may become a property."""
    # What a class inherits from torch is torch's to keep.
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "torch")]
    names = {name for base in bases for name in vars(base)}
    names.update(instance_attributes)
    if issubclass(cls, Exception):
        names |= set(inspect.get_annotations(cls))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
        names -= {field.name for field in dataclasses.fields(cls) if not field.repr}
    members = {}
    for name in names:
        if (name in PROTOCOLS or not name.startswith("_")) and f"{owner}.{name}" not in PRIVATE:
            members[f"{owner}.{name}"] = describe_member(cls, name)
    return members


def describe_member(cls, name):
    member = getattr(cls, name, None)
    # Python supplies the arguments of the other protocols, and the standard library those of its mix-ins.
    ours = inspect.isroutine(member) and not getattr(member, "__module__", "").startswith("collections")
    if not ours or name in PROTOCOLS - {"__call__"}:
        return {}
    return {"call": signature(member, drop_self=inspect.isfunction(inspect.getattr_static(cls, name)))}


def is_public(cls):
    return cls.__module__ == "builtins" or cls.__name__ in (*fz.__all__, *fzero_kernels.__all__)


class Source(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def signature(function, *, drop_self=False):
    made = field_defaults(function) if dataclasses.is_dataclass(function) else {}
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[drop_self:]:
        default = (
            each.empty if each.default is each.empty else Source(spell(made.get(each.name, each.default)))
        )
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def field_defaults(cls):
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
    }


def spell(value):
    """A default as a Python expression that holds no private name. A private object is `...`."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, tuple | list):
        return repr(tuple(Source(spell(each)) for each in value))
    if isinstance(value, dict):
        return repr({key: Source(spell(each)) for key, each in value.items()})
    if dataclasses.is_dataclass(value) and is_public(type(value)):
        # Fields at their own default are left out, so that the class can gain more of them.
        given = [
            f"{name}={spell(getattr(value, name))}"
            for name, default in field_defaults(value).items()
            if getattr(value, name) != default
        ]
        return f"{type(value).__name__}({', '.join(given)})"
    return "..."


def command_parser():
    """The parser of `python -m fzero`, caught as it is about to read its arguments."""
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    ) as parse:
        try:
            runpy.run_module("fzero", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def describe_command(command, parser):
    surface, position = {command: {}}, 0
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                surface |= describe_command(f"{command} {name}", subparser)
            continue
        default = list(action.default) if isinstance(action.default, tuple | range) else action.default
        facts = {"required": action.required, "nargs": action.nargs, "default": default}
        if action.choices is not None:
            facts["choices"] = list(action.choices)
        names = action.option_strings
        if not names:
            position += 1
            names = [f"<{position}: {action.dest}>"]
        surface |= {f"{command} {name}": json.loads(json.dumps(facts, default=str)) for name in names}
    return surface


def write_snapshot():
    path = SNAPSHOTS / f"{fz.__version__}.json"
    if path.exists():
        sys.exit(f"{path} exists, and a release's snapshot never changes; raise fzero.__version__ first")
    lines = [f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(describe().items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write_snapshot()
