"""HTML and SVG as element trees, so that text is always escaped."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """An attribute's underscores become hyphens, and a last one is dropped, as in `class_`."""
    spelled = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, spelled)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def svg(width: float, height: float, *children: Element) -> Element:
    return tag(
        "svg",
        *children,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        font_family="sans-serif",
        font_size=11,
    )


def figures(pairs: Iterable[tuple[str, str]]) -> Element:
    rows = (tag("tr", tag("th", name), tag("td", value)) for name, value in pairs)
    return tag("table", *rows, class_="figures")


def html(element: Element) -> str:
    return tostring(element, "unicode", "html")
