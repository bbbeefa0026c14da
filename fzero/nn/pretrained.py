"""Finds the leaves in the files of `init(weights=)`. For a model of transformers, its own loader does."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fzero._torch import without_wrappers
from fzero.errors import FzeroError
from fzero.layout.formulas import dense_meta
from fzero.layout.tree import Leaf, ModuleKey, Tree, describe
from fzero.nn.libraries import is_pretrained, outermost
from fzero.nn.wrappers import bare, named_tensors
from fzero.state.found import Found, note
from fzero.state.weights import Source, Weights
from fzero.storage.device import HOST, seeded


class _Loaded(NamedTuple):
    """What transformers made of the files for one model. The keys are paths or aliases of leaves."""

    tensors: dict[str, Tensor]
    members: set[str]  # all that belong to the model
    optional: set[str]  # those that its files never hold
    mismatched: dict[str, tuple[int, ...]]  # the shapes in the files that do not fit
    used: set[str]  # names in the files


class _Vocabularies(NamedTuple):
    stored: int
    wanted: int


def find_weights(
    source: Source, params: Any, tree: Tree, tensors: dict[str, Tensor], seed: int
) -> tuple[Tree, dict[str, Tensor], Found]:
    """The tree may change as `from_pretrained` would change the model: in its ties and its fp32 weights."""
    files = Weights(source)
    with seeded(HOST, (seed, "new tokens")), torch.no_grad(), HOST:
        models = _load_models(files, tree.leaves)
    loaded = {name: x for model in models for name, x in model.tensors.items()}
    if parts := {leaf.path: groups for leaf in tree.leaves if len(groups := _ties(leaf, loaded)) > 1}:
        tree, tensors = _untied(params, tree, parts)
    found, members = Found(files), {name for model in models for name in model.members}
    for model in models:
        found.used |= model.used
        found.optional |= model.optional
    mismatched = {path: shape for model in models for path, shape in model.mismatched.items()}
    names = {} if all(leaf.path in members for leaf in tree.leaves) else files.match(tree.leaves)
    leaves = []
    for leaf in tree.leaves:
        if shape := mismatched.get(leaf.path):
            raise FzeroError(f"{leaf.path!r} has shape {leaf.shape}, but in {files.source} it has {shape}")
        if (name := next((each for each in (leaf.path, *leaf.aliases) if each in loaded), None)) is not None:
            found.tensors[leaf.path] = loaded[name].detach()
            leaf = replace(leaf, dtype=torch.float32) if leaf.dtype in leaf.origin.fp32_under else leaf
        elif leaf.path in names and leaf.path not in members:
            found.take(leaf, names[leaf.path])
        leaves.append(leaf)
    return replace(tree, leaves=tuple(leaves)), tensors, found


def by_module(leaves: Sequence[Leaf]) -> dict[tuple[Any, str], list[Leaf]]:
    """The leaves of modules with a model of transformers or peft, by `apply` and the prefix of paths."""
    groups = defaultdict(list)
    for leaf in leaves:
        if leaf.origin.apply is not None and leaf.path.endswith(leaf.origin.name):
            groups[leaf.origin.apply, leaf.path.removesuffix(leaf.origin.name)].append(leaf)
    return groups


def _load_models(files: Weights, leaves: Sequence[Leaf]) -> list[_Loaded]:
    """Each model reads the tensors under its own path. If there are none, the files are for one model."""
    stored, nested, plain = files.tensors, [], []
    for (apply, prefix), group in by_module(leaves).items():
        # Only an export has the parts of quantised weights, or peft's names, and it needs no conversion.
        if any(leaf.origin.exact for leaf in group):
            continue
        if any(".base_layer." in leaf.path and without_wrappers(leaf.path) in stored for leaf in group):
            continue
        for at, _ in outermost(bare(apply.meta_copy())[0], is_pretrained):
            if prefix + at and any(name.startswith(prefix + at) for name in stored):
                nested.append(_load(apply, prefix, at, stored, prefix + at))
            plain.append(_load(apply, prefix, at, stored, ""))
    best = max(plain, key=_size, default=None)
    if best is not None and _size(best) > sum(map(_size, nested)):
        return [best]
    return list(filter(_size, nested))


def _size(model: _Loaded) -> int:
    return len(model.tensors) + len(model.mismatched)


def _load(apply: Any, prefix: str, at: str, stored: dict[str, Tensor], under: str) -> _Loaded:
    """Loads the tensors `under` a prefix into the model that lies `at` a path of the bare module."""
    from fzero import _transformers

    def empty() -> tuple[Any, dict[str, str]]:
        # A wider dtype loses nothing, and the state rounds to its own.
        module, names = bare(apply.meta_copy(at_least=torch.float32))
        paths = {
            plain.removeprefix(at): prefix + name for name, plain in names.items() if plain.startswith(at)
        }
        return module.get_submodule(at.removesuffix(".")), paths

    offered = {name.removeprefix(under): x for name, x in stored.items() if name.startswith(under)}
    model, paths = empty()
    report = _transformers.load_into(model, offered)
    if sizes := _vocabularies(model, report.mismatched):
        model = copy.deepcopy(empty()[0])  # resizing changes the config
        model.resize_token_embeddings(sizes.stored, mean_resizing=False)
        report = _transformers.load_into(model, offered)
        if not report.mismatched:
            note(f"the embeddings are resized from the {sizes.stored} tokens of the files to {sizes.wanted}")
            model.resize_token_embeddings(sizes.wanted)
    tensors = named_tensors(model)
    return _Loaded(
        tensors={path: tensors[name] for name, path in paths.items() if not tensors[name].is_meta},
        members=set(paths.values()),
        optional={path for name, path in paths.items() if name not in report.missing},
        mismatched={paths[name]: shape for name, shape in report.mismatched.items()},
        used={under + name for name in offered.keys() - report.unused},
    )


def _vocabularies(model: Any, mismatched: dict[str, tuple[int, ...]]) -> _Vocabularies | None:
    """The numbers of tokens, if the input embedding differs from the stored one in those alone."""
    if not mismatched:
        return None
    try:
        weight = model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError):
        return None
    for name, tensor in named_tensors(model).items():
        if tensor is weight and name in mismatched and mismatched[name][1:] == weight.shape[1:]:
            return _Vocabularies(mismatched[name][0], len(weight))
    return None


def _ties(leaf: Leaf, loaded: dict[str, Tensor]) -> list[list[str]]:
    """The names of a leaf, in groups that have the same values in the files."""
    groups: list[list[str]] = []
    names = (leaf.path, *leaf.aliases)
    for name in filter(loaded.__contains__, names):
        for group in groups:
            if loaded[group[0]] is loaded[name] or torch.equal(loaded[group[0]], loaded[name]):
                group.append(name)
                break
        else:
            groups.append([name])
    if groups:
        groups[0] += [name for name in names if name not in loaded]
    return sorted((sorted(group, key=names.index) for group in groups), key=lambda g: names.index(g[0]))


def _untied(params: Any, tree: Tree, parts: dict[str, list[list[str]]]) -> tuple[Tree, dict[str, Tensor]]:
    """Makes a leaf of each group of names, as `from_pretrained` unties what the files store apart."""
    leaves = {leaf.path: leaf for leaf in tree.leaves}

    def visit(node: Any, prefix: str) -> Any:
        if type(node) in (list, tuple):
            return type(node)(visit(each, f"{prefix}{index}.") for index, each in enumerate(node))
        if type(node) is not dict:
            return node
        items: dict[Any, Any] = {}
        for key, value in node.items():
            if (path := f"{prefix}{key}") in parts and key == leaves[path].origin.name:
                items |= _split(
                    leaves[path], value, [[x.removeprefix(prefix) for x in g] for g in parts[path]]
                )
            else:
                items[key] = visit(value, f"{path}.")
        return items

    tree, tensors = describe(visit(params, ""))
    for first, second, *_ in parts.values():
        if second[0] not in tensors:
            raise FzeroError(
                f"{first[0]!r} and {second[0]!r} are tied in the model, but differ in the files; untie them "
                "before from_module, or use hf.from_pretrained"
            )
        note(f"{first[0]!r} and {second[0]!r} differ in the files, so they are not tied")
    return tree, tensors


def _split(leaf: Leaf, value: Any, groups: list[list[str]]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for name, *aliases in groups:
        key = ModuleKey(name)
        key.origin = replace(leaf.origin, name=name, aliases=tuple(aliases))
        items[key] = optree.tree_map(dense_meta, value) if items else value
        if name != leaf.origin.name:
            leaf.origin.apply.untied.update(dict.fromkeys((name, *aliases), name))
    return items
