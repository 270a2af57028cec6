"""A MkDocs hook that makes the links of a git host work on the site.

Pages link by their paths in the repository, and some of those lead out of docs/. The README becomes the
home page, and any other file or folder that is linked to becomes a page under source/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
# Code comes first, so that what only looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"(?s)```.*?```|`[^`]*`|(?<=\]\()(?P<path>[\w./-]+)(?=[#)])")

_origins: dict[str, str] = {}  # by the address of a page that is made here, its path in the repository


def _address(path: str) -> str:
    """Where a path of the repository is on the site."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"source/{path.removesuffix('.md')}.md"


def _target(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _as_markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    text = f"# {path.relative_to(ROOT)}\n"
    for file in sorted(path.glob("*.*")) if path.is_dir() else [path]:
        if file.is_file():
            text += f'\n````{file.suffix[1:] or "text"} title="{file.name}"\n{file.read_text()}````\n'
    return text


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for all that is reached from the README or docs/. MkDocs reports what does not exist."""
    _origins.clear()
    waiting = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text = _as_markdown(ROOT / path)
        if not path.startswith("docs/"):
            _origins[_address(path)] = path
            files.append(File.generated(config, _address(path), content=text))
        linked = {_target(path, found["path"]) for found in CODE_OR_LINK.finditer(text) if found["path"]}
        waiting += [each for each in linked - seen if not each.startswith("docs/") and (ROOT / each).exists()]
        seen |= linked
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its target's place on the site."""
    address = page.file.src_uri
    path = _origins.get(address, f"docs/{address}")

    def relink(found: re.Match[str]) -> str:
        if not found["path"]:
            return found[0]
        return posixpath.relpath(_address(_target(path, found["path"])), posixpath.dirname(address) or ".")

    if config.not_in_nav and config.not_in_nav.match_file(address):
        page.meta["search"] = {"exclude": True}
    return CODE_OR_LINK.sub(relink, markdown)
