"""Where ptxas reads %ntid, %nctaid and the like in constant bank 0, which the driver would fill."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping

import numpy as np

from nvdsl.device import LaunchShape

BANK_BYTES = 1 << 16
_STACK_TOP = 1 << 20

_AMPERE = {"block": 0x0, "grid": 0xC, "shared": 0x18, "local": 0x20, "stack": 0x28}
_AMPERE |= {"dynamic shared": 0x2C, "bank": 0x40, "module": 0x50, "grid barrier": 0x8C}
_HOPPER = {"block": 0x0, "grid": 0xC, "local": 0x20, "stack": 0x28, "dynamic shared": 0x2C}
_HOPPER |= {"grid barrier": 0x44, "module": 0xD0, "is cluster": 0x140, "cluster": 0x144}
_HOPPER |= {"reciprocals": 0x150, "clusters": 0x15C, "cluster size": 0x188, "param": 0x198}
_BLACKWELL = {"module": 0x120, "grid barrier": 0x254, "cluster": 0x2A0, "dynamic shared": 0x2AC}
_BLACKWELL |= {"reciprocals": 0x2B0, "clusters": 0x2C0, "cluster size": 0x2CC, "local": 0x2F8}
_BLACKWELL |= {"param": 0x348, "block": 0x360, "is cluster": 0x36C, "grid": 0x370, "stack": 0x37C}
#: By where the parameters start, which differs between the generations.
_LAYOUTS = {0x160: _AMPERE, 0x210: _HOPPER, 0x380: _BLACKWELL}


def launch_constants(base: int, shape: LaunchShape, windows: Mapping[str, int]) -> bytearray:
    """`windows` has the upper words of the state spaces' generic addresses."""
    grid, block, cluster, dynamic = shape
    words = {
        "block": block,
        "grid": grid,
        "stack": (_STACK_TOP,),
        "dynamic shared": (dynamic,),
        # Its upper word comes first.
        "grid barrier": (windows["module"], 0),
        # The parameters' window, less their place in the bank.
        "bank": (2**32 - base, windows["param"] - 1),
        "is cluster": (math.prod(cluster) > 1,),
        "cluster": cluster,
        "reciprocals": tuple(map(_reciprocal, cluster)),
        "clusters": tuple(side // part for side, part in zip(grid, cluster, strict=True)),
        "cluster size": (math.prod(cluster),),
        **{space: (0, upper) for space, upper in windows.items()},
    }
    bank = bytearray(BANK_BYTES)
    for name, offset in _LAYOUTS.get(base, _HOPPER).items():
        struct.pack_into(f"<{len(words[name])}I", bank, offset, *words[name])
    return bank


def _reciprocal(size: int) -> int:
    """An f32's bits. It is rounded up, since ptxas multiplies by it and truncates."""
    near = np.float32(1 / size)
    return int(near.view(np.uint32)) + (float(near) * size < 1)
