"""Writes docs/api.md from the signatures and docstrings: `python docs/make_api.py`."""

import dataclasses
import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import fzero
import fzero_kernels

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Generated from the docstrings by `python docs/make_api.py`. The examples assume `import torch` and
`import fzero as fz`. What is not listed here is private."""

# Members that other modules of fzero use, and users should not.
INTERNAL = {"DynamicScale.advance", "DynamicScale.floor", "ShardSpec.axis", "Checkpoint.leaves"}

# A name goes under the first title whose prefix its module has.
SECTIONS = {
    "Schedules": "fzero.transforms.schedules",
    "Transforms": "fzero.transforms",
    "Specs and leaves": "fzero.layout",
    "States and steps": (
        "fzero.api",
        "fzero.update",
        "fzero.nn",
        "fzero.grads",
        "fzero.params",
        "fzero.state",
    ),
    "Rules": "fzero.optim",
    "Collectives": "fzero.collectives",
    "Checkpoints": "fzero.checkpoint",
    "Configs": "fzero.interop",
    "Planning": "fzero.planner",
    "Extras": "fzero.extras",
    "Kernels": "fzero_kernels",
    "Ranks and errors": "fzero",
}


def exported(module=fzero, prefix="fz"):
    """Each name in `__all__` with its object, and those of the modules among them."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def results():
    """The classes that users get from a function, and never call."""
    from fzero.checkpoint.contents import Checkpoint
    from fzero.interop import Config
    from fzero.nn.module import Apply
    from fzero.planner.forecast import Forecast

    return [Apply, Checkpoint, Config, Forecast, fzero.Metrics, fzero.TrainState]


def default(value):
    if value == fzero.zero(1):
        return "zero(1)"
    if inspect.isfunction(value):
        return "..."
    return repr(value).replace("'", '"').replace("<factory>", "...")


def signature(name, function):
    """Names and defaults. The types, many of them private aliases, are left to the editor."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.name != "self":
            words.append(
                stars + each.name + ("" if each.default is each.empty else f"={default(each.default)}")
            )
    return f"{name}({', '.join(words)})"


def blocks(value):
    """A docstring as Markdown: `Args:` becomes a list, and the examples a fenced block."""
    prose, prompt, example = (inspect.getdoc(value) or "").partition(">>> ")
    for paragraph in filter(None, prose.strip().split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            paragraph = re.sub(r"^(\w[\w, ]*):", r"- `\1`:", textwrap.dedent(body), flags=re.MULTILINE)
        yield paragraph
    if example:
        yield f"```pycon\n{prompt}{example}\n```"


def members(cls):
    for name, member in sorted(vars(cls).items()):
        if f"{cls.__name__}.{name}" in INTERNAL or (
            name[0] == "_" and not (name == "__call__" and member.__doc__)
        ):
            continue
        if isinstance(member, property | functools.cached_property):
            label = f".{name}"
        elif inspect.isfunction(member) or isinstance(member, staticmethod):
            label = signature(f".{name}", getattr(cls, name))
        else:
            continue
        text = " ".join((member.__doc__ or "").partition(">>> ")[0].split())
        yield f"- `{label}`: {text}" if text else f"- `{label}`"


def entry(name, value):
    yield f"### {name}"
    if value in results():
        if dataclasses.is_dataclass(value):
            shown = [each.name for each in dataclasses.fields(value) if each.repr and each.name[0] != "_"]
            yield textwrap.fill("Fields: " + ", ".join(f"`{each}`" for each in shown) + ".", 110)
    elif not (inspect.isclass(value) and issubclass(value, Exception | fzero.Transform)):
        yield f"```text\n{textwrap.fill(signature(name, value), 100, subsequent_indent='    ')}\n```"
    yield from blocks(value)
    if inspect.isclass(value) and (lines := list(members(value))):
        yield "\n".join(lines)


def page():
    names = dict(itertools.chain(exported(), exported(fzero_kernels, "fzero_kernels")))
    del names["fz.optim.chain"], names["fz.optim.partition"]  # the same as `fz.chain` and `fz.partition`
    names |= {cls.__name__: cls for cls in results() if cls not in names.values()}
    sections = {title: [] for title in ["States and steps", "Transforms", "Specs and leaves", *SECTIONS]}
    for name in sorted(names, key=str.lower):
        module = names[name].__module__
        sections[next(title for title, start in SECTIONS.items() if module.startswith(start))].append(name)
    index, body = ["| Section | Names |", "|---|---|"], []
    for title, listed in sections.items():
        links = (f"[{name.rpartition('.')[2]}](#{name.lower().replace('.', '')})" for name in listed)
        index.append(f"| {title} | {', '.join(links)} |")
        body += [f"## {title}", *(block for name in listed for block in entry(name, names[name]))]
    return "\n\n".join([INTRODUCTION, "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
