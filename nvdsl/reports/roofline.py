"""A GPU's roofline, with a launch's estimate on it."""

from __future__ import annotations

import math
from xml.etree.ElementTree import Element

from nvdsl.estimator.replay.state import SCHEDULERS
from nvdsl.estimator.results import LaunchEstimate
from nvdsl.ir.trace import WARP
from nvdsl.reports.markup import svg, tag

_LEFT, _BOTTOM, _TOP, _DECADE_WIDTH, _DECADE_HEIGHT = 44, 170, 20, 54, 30
_X_DECADES, _Y_DECADES = range(-2, 5), range(-1, 4)


def _x(intensity: float) -> float:
    decade = min(max(math.log10(intensity), _X_DECADES[0]), _X_DECADES[-1])
    return round(_LEFT + (decade - _X_DECADES[0]) * _DECADE_WIDTH, 1)


def _y(rate: float) -> float:
    return min(round(_BOTTOM - (math.log10(rate) + 1.5) * _DECADE_HEIGHT, 1), _BOTTOM)


def roofline(estimate: LaunchEstimate) -> Element:
    """For a launch that has float operations. A point beyond an axis is drawn at its end."""
    gpu = estimate.gpu
    least, right, bandwidth = 10.0 ** _X_DECADES[0], _x(math.inf), gpu.dram_read_tb_per_s
    shapes = [tag("path", d=f"M{_LEFT},{_TOP}V{_BOTTOM}H{right}", class_="axis")]
    for decade in _X_DECADES:
        label = f"{10**decade:g}"
        shapes.append(tag("text", label, x=_x(10**decade), y=_BOTTOM + 14, text_anchor="middle"))
    for decade in _Y_DECADES:
        label = f"{10**decade:g}"
        shapes.append(tag("text", label, x=_LEFT - 5, y=_y(10**decade) + 4, text_anchor="end"))
    for_each_cycle = {
        "f16 tensor cores": gpu.tensor_flops,
        "f32": 2 * WARP * SCHEDULERS / gpu.pipe_intervals["fma"],
    }
    for name, flops in for_each_cycle.items():
        peak = flops * gpu.sms * estimate.clock_mhz / 1e6
        ridge, y = _x(peak / bandwidth), _y(peak)
        outline = f"M{_LEFT},{_y(least * bandwidth)}L{ridge},{y}H{right}"
        shapes.append(tag("path", d=outline, class_="roof"))
        shapes.append(tag("text", f"{name}: {peak:.0f}", x=ridge - 8, y=y, text_anchor="end"))
    intensity = estimate.flops / estimate.dram_bytes if estimate.dram_bytes else math.inf
    x, y = _x(intensity), _y(estimate.flops / estimate.ms / 1e9)
    axis = "operations for each byte of DRAM"
    shapes += [
        tag("path", d=f"M{x},{_BOTTOM}V{y}", class_="mark"),
        tag("circle", cx=x, cy=y, r=4.5),
        tag("text", f"Estimated TFLOP/s on the {gpu.name}", x=4, y=11, font_weight="bold"),
        tag("text", axis, x=right, y=_BOTTOM + 30, text_anchor="end"),
    ]
    return svg(right + 20, _BOTTOM + 36, *shapes)
