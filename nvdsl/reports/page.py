"""A profile as one HTML page, with nothing to fetch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element

from nvdsl.errors import ArgumentError
from nvdsl.estimator.results import LaunchEstimate
from nvdsl.reports.listing import Listing
from nvdsl.reports.markup import figures, html, tag
from nvdsl.reports.perfetto import chrome_trace
from nvdsl.reports.roofline import roofline
from nvdsl.reports.sections import Section, busy_units, duration
from nvdsl.reports.timeline import file_and_line, timeline_view


def page(title: str, sections: Sequence[Section]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", _asset("page.css")),
    )
    body = tag(
        "body",
        tag("h1", title),
        *([_contents(sections)] if len(sections) > 1 else []),
        *(_section(section, f"k{number}") for number, section in enumerate(sections)),
        tag("script", _asset("timeline.js")),
        tag("script", _asset("page.js")),
    )
    return f"<!DOCTYPE html>\n{html(tag('html', head, body, lang='en'))}\n"


def trace(sections: Sequence[Section]) -> str:
    return chrome_trace(section.timeline for section in sections if section.timeline)


def save(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """The page or the trace, as the suffix says."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".json"):
        raise ArgumentError(
            f"{os.fspath(path)!r} ends in neither .html nor .json",
            "Use .html for a page, or .json for a trace that Perfetto opens.",
        )
    text = page(title, sections) if suffix == ".html" else trace(sections)
    Path(path).write_text(text, "utf-8", errors="replace")


def framed(title: str, sections: Sequence[Section]) -> str:
    """For a notebook, whose own styles and scripts must not meet the page's."""
    style = "width: 100%; height: 40em; border: 0"
    return html(tag("iframe", srcdoc=page(title, sections), title=title, style=style))


def _asset(name: str) -> str:
    return files("nvdsl.reports").joinpath(name).read_text("utf-8")


def _contents(sections: Sequence[Section]) -> Element:
    rows = []
    for number, section in enumerate(sections):
        cells: list[Element | str] = [tag("a", section.title, href=f"#k{number}")]
        if isinstance(estimate := section.estimate, LaunchEstimate):
            cells += [f"an estimated {duration(estimate.ms)}", f"limited by {estimate.limit}"]
        elif estimate:
            cells.append("no estimate")
        rows.append(tag("tr", *(tag("td", cell) for cell in cells)))
    return tag("table", *rows, class_="contents")


def _section(section: Section, name: str) -> Element:
    listing, counts, timeline = Listing(section, name), section.counts, section.timeline
    overview = [figures([*section.estimate_facts(), *(counts.facts() if counts else [])])]
    stalls = [(s.place, s.describe("here") if s.place else str(s)) for s in section.notable_stalls]
    notes = [
        tag("li", tag("a", file_and_line(at), href=f"#{listing.anchors[at]}"), f": {text}")
        if at and at.file
        else tag("li", text)
        for at, text in (*stalls, *section.findings())
    ]
    notes += [tag("li", remark) for remark in section.remarks()]
    if isinstance(estimate := section.estimate, LaunchEstimate):
        overview.append(_utilisation(estimate))
        if estimate.flops:
            overview.append(roofline(estimate))
    return tag(
        "section",
        tag("h2", section.title),
        tag("div", *overview, class_="overview"),
        tag("ul", *notes),
        *([timeline_view(timeline, listing.anchors)] if timeline and timeline.spans else []),
        *listing.files(),
        id=name,
    )


def _utilisation(estimate: LaunchEstimate) -> Element:
    rows = (
        tag(
            "tr",
            tag("th", unit),
            tag("td", tag("div", style=f"width: {share:.1%}"), class_="meter"),
            tag("td", f"{share:.0%}"),
            class_="limit" if unit == estimate.limit else "",
        )
        for unit, share in busy_units(estimate)
    )
    return tag("table", tag("caption", "Estimated utilisation"), *rows, class_="figures units")
