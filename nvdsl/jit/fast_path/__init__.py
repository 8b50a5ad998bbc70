"""Repeating a launch, or all the launches of an op, on device arrays at little cost.

What the general path did for a call is kept as a plan, under the call's constants and its arrays'
layouts. A later call with those fills in its own addresses, whether they are new or not. Whatever
is in any way unusual is left to the general path, which alone decides what a kernel is specialised
on, and words every refusal.
"""

from nvdsl.jit.fast_path.kernels import Shortcuts
from nvdsl.jit.fast_path.ops import planned

__all__ = ["Shortcuts", "planned"]
