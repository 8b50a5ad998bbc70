"""A roofline with a kernel's arithmetic intensity marked. The simulator has no time to plot."""

from __future__ import annotations

import math
from xml.etree.ElementTree import Element

from nvdsl.reports.markup import svg, tag

# NVIDIA's published peaks for the H100 SXM, in units of 10^12 a second.
_BYTES = 3.35
_ROOFS = {"f16 tensor cores": 989, "f32": 67}

_LEFT, _BOTTOM, _TOP, _DECADE_WIDTH, _DECADE_HEIGHT = 44, 170, 20, 62, 30
_X_DECADES, _Y_DECADES = range(-2, 5), range(-1, 4)


def _x(intensity: float) -> float:
    decade = min(max(math.log10(max(intensity, 1e-9)), _X_DECADES[0]), _X_DECADES[-1])
    return round(_LEFT + (decade - _X_DECADES[0]) * _DECADE_WIDTH, 1)


def _y(rate: float) -> float:
    return round(_BOTTOM - (math.log10(rate) + 1.5) * _DECADE_HEIGHT, 1)


def roofline(intensity: float) -> Element:
    least, right = 10.0 ** _X_DECADES[0], _x(math.inf)
    shapes = [tag("path", d=f"M{_LEFT},{_TOP}V{_BOTTOM}H{right}", class_="axis")]
    for decade in _X_DECADES:
        label = f"{10**decade:g}"
        shapes.append(tag("text", label, x=_x(10**decade), y=_BOTTOM + 14, text_anchor="middle"))
    for decade in _Y_DECADES:
        label = f"{10**decade:g}"
        shapes.append(tag("text", label, x=_LEFT - 5, y=_y(10**decade) + 4, text_anchor="end"))
    for name, peak in _ROOFS.items():
        outline = f"M{_LEFT},{_y(least * _BYTES)}L{_x(peak / _BYTES)},{_y(peak)}H{right}"
        shapes.append(tag("path", d=outline, class_="roof"))
        shapes.append(tag("text", name, x=right, y=_y(peak) + 13, text_anchor="end"))
    shapes += [
        tag("path", d=f"M{_x(intensity)},{_TOP}V{_BOTTOM}", class_="mark"),
        tag("text", f"{intensity:.3g}", x=_x(intensity) + 5, y=_BOTTOM - 6, font_weight="bold"),
        tag("text", "Peak TFLOP/s of an H100 SXM", x=4, y=11),
        tag("text", "operations for each byte moved", x=right, y=_BOTTOM + 30, text_anchor="end"),
    ]
    return svg(right + 20, _BOTTOM + 36, *shapes)
