"""Fills the reference's pages from the docstrings, and links each `nv.name` to its entry."""

from __future__ import annotations

import functools
import re
import textwrap
from collections.abc import Iterator

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.domains import Domain
from sphinx.ext import napoleon
from sphinx.util import logging

from docs.extensions.public_names import LISTING, NAMES, Entry, entry

_NAPOLEON = napoleon.Config(napoleon_use_param=False)
_NAME = re.compile(r"(?<![\w.])(?:nv|nvdsl(?=\.ops\.))(\.[\w.]+)")


@functools.cache
def _entries() -> dict[str, Entry]:
    members = {f"{name}.{each.name}": each for name in NAMES for each in entry(name).members}
    return {name: entry(name) for name in NAMES} | members


class Counterparts(Domain):
    """Leads the search to an entry from the CUDA and PTX names in its first paragraph."""

    name = label = "counterpart"

    def get_objects(self) -> Iterator[tuple[str, str, str, str, str, int]]:
        for name, place in self.env.domains.python_domain.objects.items():
            each = _entries()[name]
            summary = each.doc.partition("\n\n")[0]
            words = re.findall(r"`(?!nv\.)([A-Za-z_][\w.:]{3,})(?:\([^`]*\))?`", summary)
            for word in {*words} - {*(each.signature.parameters if each.signature else ())}:
                # The search shows an object's type beside its name.
                yield word, word, name, place.docname, place.node_id, 1


def _rest(each: Entry, is_member: bool = False) -> str:
    doc = each.doc
    if not is_member and each.kind != "exception" and each.section("GPUs") is None:
        doc += "\n\nGPUs:\n    All."
    # Napoleon would take the words before a colon in these for a type.
    doc = re.sub(
        r"^(Returns|Yields|Limits|GPUs):\n((?: .*\n|\n)*)", r":\1:\n\2\n", doc + "\n", flags=re.M
    )
    body = [str(napoleon.GoogleDocstring(doc, _NAPOLEON))]
    body += [_rest(member, is_member=True) for member in each.members]
    options = "\n   :no-contents-entry:" * is_member
    options += "\n   :staticmethod:" * isinstance(each.value, staticmethod)
    head = f".. py:{each.kind}:: {each.name}{each.signature or ''}{options}"
    return f"{head}\n\n" + textwrap.indent("\n\n".join(body), "   ")


def _fill(app: Sphinx, docname: str, source: list[str]) -> None:
    def entries(listing: re.Match[str]) -> str:
        rest = "\n\n".join(_rest(entry(name)) for name in listing[1].split())
        return f"````{{eval-rst}}\n{rest}\n````"

    source[0], count = LISTING.subn(entries, source[0])
    if count:
        # Any module may hold one of the page's docstrings.
        app.env.note_reread()


def _link_names(app: Sphinx, doctree: nodes.document) -> None:
    for code in list(doctree.findall(nodes.literal)):
        linked = nodes.reference | nodes.title | addnodes.pending_xref
        text = code.astext()
        # Docstrings name a member as `Slot.release`.
        if text[:1].isupper() and "." in text and f"nv.{text}" in _entries():
            text = f"nv.{text}"
        if isinstance(code.parent, linked) or not (found := _NAME.search(text)):
            continue
        name = "nv" + found[1]
        while name and name not in _entries():
            name = name.rpartition(".")[0]
        if name:
            link = addnodes.pending_xref(
                refdomain="py", reftype="obj", reftarget=name, refwarn=True
            )
            code.replace_self(link)
            link += code
        elif found[0].startswith("nv.") and found[1].removesuffix(".__all__") not in ("", ".ops"):
            logging.getLogger(__name__).warning(f"nv{found[1]} is not public", location=code)


def setup(app: Sphinx) -> None:
    app.add_domain(Counterparts)
    app.connect("source-read", _fill)
    app.connect("doctree-read", _link_names)
