"""The manual's code runs, its links lead somewhere, and its reference is complete and current."""

import doctest
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import fzero

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_of([page for page in PAGES if "```python" in read(page)])
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    text, module = read(page), types.ModuleType("page")
    blocks = [block for block in FENCE.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "a block is indented, or its fence is not closed"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for block in blocks:
            padding = "\n" * text.count("\n", 0, block.start(2))  # a traceback then names the page's line
            exec(compile(padding + block[2], str(page), "exec"), vars(module))


@each_of(PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from exported(value) if isinstance(value, types.ModuleType) else [(name, value)]


def test_every_public_name_has_a_docstring_with_an_example():
    examples = doctest.DocTestParser().get_examples
    assert not [name for name, value in exported(fzero) if not examples(value.__doc__ or "")]


def test_the_api_reference_lists_every_name():
    listed = re.findall(r"^::: fzero\.(\w+)$", read(ROOT / "docs/api.md"), re.MULTILINE)
    assert set(listed) >= set(fzero.__all__)


def test_the_page_of_errors_quotes_real_messages():
    source = "".join(read(path) for path in ROOT.glob("fzero/**/*.py"))
    source = re.sub(r'"\n\s+f?"', "", source)  # a message may go on in the next line
    quotes = re.findall(r"^\| `([^`]+)`", read(ROOT / "docs/errors.md"), re.MULTILINE)
    assert quotes and not [quote for quote in quotes if quote not in source]
