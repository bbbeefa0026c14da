"""Hooks for MkDocs: they add the pages that lie outside docs/, and keep the links to them working."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md"]


def _page_of(path):
    """The site's page for a path in the repository."""
    if path == "README.md":
        return "index.md"
    return path.removeprefix("docs/") if path.startswith("docs/") or path in OUTSIDE else f"{path}.md"


def on_files(files, config):
    for path in OUTSIDE:
        files.append(File.generated(config, _page_of(path), abs_src_path=str(ROOT / path)))
    for script in sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.json")]):
        text = f"# {script.name}\n\n````{script.suffix[1:]}\n{script.read_text(encoding='utf-8')}````\n"
        page = _page_of(f"examples/{script.name}")
        files.append(File.generated(config, page, content=text, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri
    source = next((path for path in OUTSIDE if _page_of(path) == here), f"docs/{here}")

    def moved(link):
        target = _page_of(posixpath.normpath(posixpath.join(posixpath.dirname(source), link[1])))
        return "](" + posixpath.relpath(target, posixpath.dirname(here) or ".")

    return re.sub(r"\]\(([\w./-]+\.(?:md|py|json))(?=[#)])", moved, markdown)
