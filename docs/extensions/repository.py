"""Makes a site of the repository as it stands: its scripts are pages, and its tables the menu."""

from __future__ import annotations

import ast
import os
import re
import shutil
from pathlib import Path

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx
from sphinx.config import Config

ROOT = Path(__file__).parents[2]
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
#: A table's row that starts with a link to a page, or with the bold name of a group of pages.
_ROW = re.compile(r"^\| (?:\[([^]]+)\]\(([\w./-]+)\)|\*\*([^*]+)\*\* \| \|)", re.MULTILINE)


def _include_linked_sources(app: Sphinx, config: Config) -> None:
    for page in [*ROOT.glob("*.md"), *ROOT.glob("[det]*/*.md")]:
        for link in _LINK.findall(page.read_text("utf-8")):
            if link.endswith(".py"):
                config.include_patterns.append(os.path.relpath(page.parent / link, ROOT))


def _split_script(path: Path) -> tuple[str, str, str]:
    """The first paragraph of a script's docstring, the rest of it, and the code."""
    source = path.read_text("utf-8")
    module = ast.parse(source)
    summary, _, prose = (ast.get_docstring(module) or "").partition("\n\n")
    code = "\n".join(source.splitlines()[module.body[0].end_lineno :])
    return " ".join(summary.split()), prose, code.strip()


def _script_page(path: Path) -> str:
    name = path.relative_to(ROOT)
    if path.parent.name not in ("examples", "tutorials"):
        front = "---\norphan: true\nno-search: true\n---"
        return f"{front}\n# `{name}`\n\n````python\n{path.read_text('utf-8')}````\n"
    summary, prose, code = _split_script(path)
    head = summary.rstrip(".") if path.parent.name == "tutorials" else f"`{path.name}`\n\n{summary}"
    return f"# {head}\n\n{prose}\n\n```sh\npython {name}\n```\n\n````python\n{code}\n````\n"


def _table_of_scripts(folder: Path) -> str:
    scripts = sorted(folder.glob("*.py"))
    rows = (f"| [{path.name}]({path.name}) | {_split_script(path)[0]} |\n" for path in scripts)
    return "\n| Script | What it does |\n|---|---|\n" + "".join(rows)


def _menu(text: str) -> str:
    """A toctree for each group of the table's rows."""
    groups: dict[str, list[str]] = {"": []}
    for title, page, group in _ROW.findall(text):
        if group:
            groups[f":caption: {group}"] = []
        else:
            [*groups.values()][-1].append(f"{title} <{page}>")
    return "".join(
        "\n".join(["\n```{toctree}", ":hidden:", caption, "", *pages, "```\n"])
        for caption, pages in groups.items()
        if pages
    )


def _read(app: Sphinx, docname: str, source: list[str]) -> None:
    path = Path(app.env.doc2path(docname))
    if path.suffix == ".py":
        source[0] = _script_page(path)
        return

    def to_page(link: re.Match[str]) -> str:
        return f"{link[0]}/README.md" if (path.parent / link[0]).is_dir() else link[0]

    source[0] = _LINK.sub(to_page, source[0])
    if docname == "examples/README":
        source[0] += _table_of_scripts(path.parent)
    if path.name == "README.md":
        source[0] += _menu(source[0])


def _write_home_page(app: Sphinx, failure: Exception | None) -> None:
    if not failure and app.builder.name == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    # Pygments does not know MLIR.
    app.add_lexer("mlir", TextLexer)
    app.connect("config-inited", _include_linked_sources)
    app.connect("source-read", _read)
    app.connect("build-finished", _write_home_page)
