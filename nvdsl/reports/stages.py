"""A compiled kernel in a notebook."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nvdsl.reports.markup import figures, html, tag


def stages_html(title: str, facts: Iterable[tuple[str, str]], stages: Mapping[str, str]) -> str:
    folded = (
        tag(
            "details",
            tag("summary", f"{name}, {len(text.splitlines())} lines"),
            tag("pre", text, style="max-height: 30em; overflow: auto"),
        )
        for name, text in stages.items()
    )
    return html(tag("div", tag("strong", title), figures(facts), *folded))
