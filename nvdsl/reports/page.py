"""A profile as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element

from nvdsl.errors import Place
from nvdsl.reports.counts import KernelReport, Line, sectors_used
from nvdsl.reports.markup import figures, html, tag
from nvdsl.reports.roofline import roofline

#: A gap of up to this many lines without code is shown rather than elided.
_LONGEST_GAP = 12
_HEADINGS = ("Warp instructions", "Sectors used / moved", "Bank conflict", "Active lanes")


def page(title: str, reports: Sequence[KernelReport]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", files("nvdsl.reports").joinpath("page.css").read_text("utf-8")),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", "These are the simulator's counts, not times. Open a line for its PTX and SASS."),
        *itertools.starmap(_section, enumerate(reports)),
    )
    return f"<!DOCTYPE html>\n{html(tag('html', head, body, lang='en'))}\n"


def _section(number: int, report: KernelReport) -> Element:
    anchors = {place: f"k{number}-{index}" for index, place in enumerate(report.lines)}
    findings = [
        tag("li", tag("a", f"Line {place.line}", href=f"#{anchors[place]}"), f": {text}")
        for place, text in report.findings()
    ]
    intensity = report.operations_per_byte
    chart = [] if intensity is None else [roofline(intensity)]
    return tag(
        "section",
        tag("h2", report.title),
        tag("div", figures(report.facts()), *chart, class_="overview"),
        tag("ul", *findings) if findings else tag("p", "No line stands out."),
        *_listing(report, anchors),
    )


def _listing(report: KernelReport, anchors: dict[Place, str]) -> Iterator[Element]:
    busiest = max((line.counts.warp_instructions for line in report.lines.values()), default=0)
    for file, places in itertools.groupby(report.lines, lambda place: place.file):
        rows, previous = [], 0
        if file:
            yield tag("h3", file)
            headings = (tag("span", heading) for heading in ("Line", "", *_HEADINGS))
            rows.append(tag("div", *headings, class_="row head"))
        for place in places:
            is_near = previous and place.line - previous <= _LONGEST_GAP
            if previous and not is_near:
                rows.append(tag("div", tag("span", "⋮"), class_="row idle"))
            for between in range(previous + 1, place.line) if is_near else ():
                rows.append(tag("div", *_source(Place(file, between)), class_="row idle"))
            rows.append(_row(place, report.lines[place], busiest, anchors[place]))
            previous = place.line
        yield tag("div", *rows)


def _source(place: Place) -> list[Element]:
    text = place.text or linecache.getline(place.file, place.line).rstrip()
    return [tag("span", str(place.line or "")), tag("code", text)]


def _row(place: Place, line: Line, busiest: int, anchor: str) -> Element:
    counts, findings = line.counts, line.findings
    issued, moved = counts.warp_instructions, counts.global_sectors
    ways = counts.shared_wavefronts / max(counts.ideal_shared_wavefronts, 1)
    summary = tag(
        "summary",
        *_source(place),
        tag("span", f"{issued:,}", class_="heat", style=f"--share: {issued / max(busiest, 1):.0%}"),
        tag("span", f"{sectors_used(counts):,} / {moved:,}" if moved else ""),
        tag("span", f"{ways:.3g}-way" if ways > 1 else "none" if ways else ""),
        tag("span", f"{counts.active_lanes / (32 * issued):.0%}" if issued else ""),
        *(tag("span", finding, class_="finding") for finding in findings),
        class_="row",
    )
    ptx = [f"{each.warp_instructions:>9,}  {text}" for text, each in line.ptx]
    listings = ["    warps  PTX", *ptx], ["SASS", *line.sass]
    code = tag("div", *(tag("pre", "\n".join(lines)) for lines in listings), class_="code")
    return tag("details", summary, code, id=anchor, class_="flagged" if findings else "line")
