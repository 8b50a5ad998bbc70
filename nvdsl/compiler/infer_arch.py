"""Which architecture an MLIR program needs, by the features that its ops use."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.arch import ARCHITECTURES, Architecture, Feature, ptx_runs_on
from nvdsl.compiler.checks import features
from nvdsl.ir.rewriting import op_names

# For what `features` does not list, a pattern matches `nvvm`'s ops, types and PTX.
_USES: dict[Feature, str] = {
    "cp.async": r"cp\.async",
    "mbarrier": r"mbarrier",
    "redux": r"redux",
    "mma.sync": r"mma\.(?:sp\.)?sync|tf32|wmma.*f64",
    "bf16": r"bf16",
    "fp8": r"e4m3|e5m2|f8E4M3|f8E5M2",
    "clusters": r"cluster_(?:id|dim|block|size)|clusters in|[.%]n?cluster|mapa|fence\.mbarrier"
    r'|syncscope\("cluster',
    "tma": r"cp\.async\.bulk|tensormap|fence\.proxy",
    "mbarrier.try_wait": r"try_wait",
    "mbarrier.expect_tx": r"expect_tx|complete_tx",
    "elect": r"elect\.sync",
    "stmatrix": r"stmatrix",
    "griddepcontrol": r"griddepcontrol",
    "wgmma": r"wgmma",
    "setmaxnreg": r"setmaxreg|setmaxnreg",
    "tensormap.replace": r"tensormap\.replace",
    "clusterlaunchcontrol": r"clusterlaunchcontrol",
    "clusterlaunchcontrol.multicast": r"clusterlaunchcontrol.*multicast",
    "st.bulk": r"st\.bulk",
    "tma.gather": r"gather4",
    "tma.scatter": r"scatter4",
    "fp4": r"nvvm\.convert\.\w*f[46]x",
    "tcgen05": r"tcgen05",
    "tcgen05.i8": r"tcgen05\S*kind(?:::|<)i8",
    "mma.block_scale": r"(?<!tcgen05\.)mma\.\S*block_scale",
}
_TARGET = re.compile(r'#nvvm\.target<[^>]*chip = "(\w+)"')
# Symbols, and the strings that a program prints, say nothing about its needs.
_WORDS = re.compile(r'@[\w.$]+|@"[^"]*"|(?:gpu\.printf|cf\.assert|vector\.print)[^\n]*')


def infer_arch(module: Any, preferred: str | None = None) -> str:
    """An architecture with all that the kernels use, and on which the targets they name run.

    That is `preferred` if it serves, else the newest that the program names, else the oldest.
    """
    text = _WORDS.sub("", module.operation.get_asm(large_elements_limit=0))
    used = {feature for feature, pattern in _USES.items() if re.search(pattern, text)}
    used |= {feature for _, feature in features.needs(module, op_names(module))}
    chips = set(_TARGET.findall(text))
    named = [name for name in reversed(ARCHITECTURES) if name in chips]

    def merit(arch: Architecture) -> tuple[int, int]:
        runs = sum(ptx_runs_on(name, arch.compute_capability) for name in named)
        return sum(map(arch.has, used)), runs

    first = [ARCHITECTURES[name] for name in (preferred, *named) if name in ARCHITECTURES]
    # Some forms of an instruction exist on `a` alone, so `f` is taken only where it is named.
    others = [arch for arch in ARCHITECTURES.values() if arch.suffix != "f"]
    # Where none has everything, the compile says what the nearest one lacks.
    return max([*first, *others], key=merit).name
