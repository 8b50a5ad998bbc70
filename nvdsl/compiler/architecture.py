"""Which architecture a program needs, and which devices can run code for one."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.arch import ARCHITECTURES

OLDEST = "sm_75"

# The newest comes first. A pattern matches the names of ops, and the inline PTX that they become.
_NEEDS = {
    "sm_120a": r"block_scale",
    "sm_100a": r"tcgen05|clusterlaunchcontrol|nvvm\.convert\.\w*f[46]x|st\.bulk",
    "sm_90a": r"wgmma|nvgpu\.warpgroup|setmaxreg|setmaxnreg",
    "sm_90": r"nvgpu\.tma|cp\.async\.bulk|cluster_(?:id|dim|block)|clusters in|[.%]n?cluster"
    r"|elect\.sync|stmatrix|mapa|expect_tx|complete_tx|try_wait|fence\.(?:proxy|mbarrier)"
    r"|griddepcontrol|tensormap|known_cluster_size",
    "sm_89": r"e4m3|e5m2|f8E4M3|f8E5M2",
    "sm_80": r"mbarrier|cp\.async|device_async|redux|tf32|mma\.(?:sp\.)?sync|bf16"
    r"|mma_matrix<\w+f64|wmma.*f64",
}
_TARGET = re.compile(r'#nvvm\.target<[^>]*chip = "(\w+)"')
# Symbols, and the strings that a program prints, say nothing about its needs.
_WORDS = re.compile(r'@[\w.$]+|@"[^"]*"|(?:gpu\.printf|cf\.assert|vector\.print)[^\n]*')


def infer(module: Any) -> str:
    """The oldest architecture that has all that the kernels use and that their targets name."""
    text = _WORDS.sub("", module.operation.get_asm(large_elements_limit=0))
    needed = next((arch for arch, use in _NEEDS.items() if re.search(use, text)), OLDEST)
    named = [chip for chip in _TARGET.findall(text) if chip in ARCHITECTURES]
    return max([needed, *named], key=lambda arch: (capability(arch), arch))


def capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.removeprefix("sm_").rstrip("af")), 10)


def ptx_runs_on(arch: str, device: tuple[int, int]) -> bool:
    """Plain PTX runs on anything newer, `f` within its family, and `a` only on itself."""
    if arch.endswith("a"):
        return capability(arch) == device
    return cubin_runs_on(arch, device) if arch.endswith("f") else capability(arch) <= device


def cubin_runs_on(arch: str, device: tuple[int, int]) -> bool:
    major, minor = capability(arch)
    return major == device[0] and (minor == device[1] if arch.endswith("a") else minor <= device[1])
