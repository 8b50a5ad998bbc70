"""Repeating a launch on device arrays at little cost.

When the general path has made a direct launch, a shortcut is kept for calls like it. They may have
other addresses, sizes, numbers, grid and stream. Whatever is in any way unusual is left to the
general path, which alone decides what a kernel is specialised on, and words every refusal.
"""

from nvdsl.frontend.shortcuts.learning import Shortcuts

__all__ = ["Shortcuts"]
