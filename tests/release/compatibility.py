"""Compares two descriptions from `surface.py`: does all that worked with the old one work with the new?"""

import ast
import re
from itertools import zip_longest
from typing import NamedTuple


def breaks(old, new):
    """A line for each incompatible change, which starts with the name that it affects."""
    found = []
    for name, facts in old.items():
        if name in new:
            found += [f"{name}: {problem}" for problem in changed_facts(facts, new[name])]
        else:
            found.append(f"{name}: removed or renamed")
    for name, facts in new.items():
        command = re.split(" [-<]", name)[0]
        if facts.get("required") and name not in old and command in old:
            found.append(f"{name}: a new required argument")
    return found


def changed_facts(old, new):
    if "call" in old:
        if "call" in new:
            yield from changed_parameters(parse(old["call"]), parse(new["call"]))
        else:
            yield "can no longer be called"
    # Even a field at the end of a named tuple breaks the code that unpacks it.
    for fact in ("fields", "nargs", "default"):
        if fact in old and old[fact] != new.get(fact):
            yield f"{fact} changed from {old[fact]!r} to {new.get(fact)!r}"
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            yield f"no longer derives from {base}"
    if new.get("required") and not old.get("required"):
        yield "is now required"
    if "choices" in new:
        if "choices" not in old:
            yield f"now takes only {new['choices']}"
        yield from (
            f"lost the choice {each!r}" for each in old.get("choices", ()) if each not in new["choices"]
        )


class Parameters(NamedTuple):
    positional: list[str]
    by_keyword: list[str]
    defaults: dict[str, str]
    var_positional: bool
    var_keyword: bool


def parse(signature):
    args = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [each.arg for each in (*args.posonlyargs, *args.args)]
    keyword_only = [each.arg for each in args.kwonlyargs]
    defaults = [
        *zip(reversed(positional), reversed(args.defaults), strict=False),
        *zip(keyword_only, args.kw_defaults, strict=True),
    ]
    return Parameters(
        positional=positional,
        by_keyword=positional[len(args.posonlyargs) :] + keyword_only,
        defaults={name: ast.unparse(value) for name, value in defaults if value is not None},
        var_positional=args.vararg is not None,
        var_keyword=args.kwarg is not None,
    )


def changed_parameters(old, new):
    # Each old parameter's name today. Only one that no caller could name may have another.
    names = {name: name for name in old.by_keyword}
    for index, (was, now) in enumerate(zip_longest(old.positional, new.positional)):
        if was is None:
            if old.var_positional:
                yield f"{now!r} takes an argument that went to *args"
        elif was not in old.by_keyword and now is not None:
            names[was] = now
        elif was != now:
            yield f"{was!r} is no longer positional argument {index + 1}"
    for name in old.by_keyword:
        if name not in new.by_keyword:
            yield f"the keyword {name!r} was removed or renamed"

    current = dict.fromkeys(new.positional + new.by_keyword)
    for name, default in old.defaults.items():
        if names.get(name) in current and (now := new.defaults.get(names[name], "none at all")) != default:
            yield f"the default of {name!r} changed from {default} to {now}"
    for name in current:
        if name not in names.values() and name not in new.defaults:
            yield f"{name!r} is a new required argument"

    if old.var_positional and not new.var_positional:
        yield "no longer takes *args"
    if old.var_keyword and not new.var_keyword:
        yield "no longer takes **kwargs"
