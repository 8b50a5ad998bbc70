"""A module's target, and the instructions that each target has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from nvdsl.errors import CompileError, DeviceError
from nvdsl.sim.hardware import GPUS, Gpu, Target
from nvdsl.sim.ptx.syntax import Function, Module, Name, Statement

_NAME = re.compile(r"(?:sm|compute)_(\d{2,3})([af]?)")

_DATA_CENTRE = "sm_100f sm_110f"
_BLACKWELL = f"{_DATA_CENTRE} sm_120f"
#: The targets that have an instruction, from each one's "Target ISA Notes" in the PTX manual. A
#: plain target stands for all later ones too, and an `f` for the later `f` and `a` of its family.
#: A pattern is searched for in the opcode, then "/" and the number of operands, and then the names
#: of its special registers. An instruction needs every row that it matches.
_NEEDS = {
    "sm_80": r"""
        ^(cp\.async|mbarrier|redux|createpolicy|applypriority|discard|mma\.sp) | \.(bf16|tf32)
        | \.L2::(cache_hint|256B) | \.relu | ^cvt.*\.f16x2 | ^(min|max).*\.(NaN|f16)
        | ^w?mma.*\.(f64|and|m16n16k8) | ^mma.*\.m16n8k(?!8)""",
    "sm_86": r"\.xorsign",
    "sm_89": r"\.e(4m3|5m2)",
    "sm_90": r"""
        (\.|::)cluster | %(n?cluster|is_explicit_cluster|aggr_smem)
        | ^(griddepcontrol|elect|stmatrix|mapa|getctarank|multimem|tensormap|(st|red)\.async)
        | ^cp.*\.bulk | \.tensormap | ^mbarrier.*\.(try_wait|expect_tx|complete_tx|relaxed)
        | ^mbarrier\.arrive(?!.*noComplete).*/3
        | ^fence.*\.(async|mbarrier_init|acquire|release)
        | ^(atom|red)\..*(bf16|\.v[248]|b128) | ^(add|min|max).*\.([us]16x2|relu) | \.oob
        | ^(add|sub|mul|ex2|tanh|setp?)\..*bf16 | ^mma.*\.m16n8.*\.f64
        | ^cvt(?!.*(\.bf16(x2)?\.f32|\.f32\.bf16)/).*bf16 | ^cvt.*\.ftz.*\.f32\.bf16
        | ^cvt.*\.r[nz]\..*tf32""",
    "sm_100": r"""
        ^(clusterlaunchcontrol|st\.bulk) | \.f32x2 | \.cp_mask | \.(tile::gather4|im2col::w)
        | ^(min|max).*\.f32/4 | ^(add|sub|fma).*\.f32\.b?f16 | ^(ld|st)\..*\.(v8\..32|v4\..64)
        | ^(ld|st)\..*\.L2::evict | ^(st|red)\.async.*\.release
        | ^cvt.*\.r[nz]\..*satfinite.*tf32""",
    "sm_90a": r"^wgmma",
    f"sm_90a {_BLACKWELL}": r"^(setmaxnreg|tensormap\.replace)",
    _BLACKWELL: r"""
        ^cvt.*\.(e2m1|e2m3|e3m2|ue8m0|e[45]m[23]x2\.bf16x2) | ^(ld|st)matrix.*\.b8
        | multicast::cluster::all | \.swizzle_atomicity""",
    _DATA_CENTRE: r"""
        ^tcgen05 | \.cta_group | \.(tile::scatter4|im2col::w::128)
        | ^(?=.*(shared::cluster|prefetch)).*\.(tile::gather4|im2col::w)""",
    "sm_100f": r"^redux.*\.f32",
    "sm_103f sm_110f": r"^tcgen05\.ld\.red",
    "sm_120f": r"^mma.*\.kind::",
    "sm_100a sm_110a": r"\.kind::i8",
    "sm_100a sm_103a": r"^cvt.*\.rs\.",
    "sm_100a sm_103a sm_110a": r"^tcgen05\.(shift|mma\.sp.*kind::mxf4)",
    "sm_100a sm_103a sm_110a sm_120a sm_121a": r"\.s2f6x2",
    "sm_120a sm_121a": r"^mma\.sp.*kind::mxf4",
}


def _parsed(name: str) -> Target | None:
    found = _NAME.fullmatch(name)
    return Target(int(found[1]), found[2]) if found else None


def target_of(module: Module, gpu: Gpu) -> Target:
    """Refuses, as the driver does, a module that is not for this GPU."""
    target = next(filter(None, map(_parsed, module.target)), gpu.target)
    if not gpu.runs(target):
        others = [name for name, other in GPUS.items() if other.runs(target)]
        raise DeviceError(
            f"the PTX is for {target}, and the {gpu.info.name} is {gpu.target}",
            f"Set NVDSL_SIM_GPU to {' or '.join(others)}."
            if others
            else f"No simulated GPU runs {target}. Compile for {gpu.target}.",
        )
    return target


@lru_cache(maxsize=4096)
def _lacking(form: str, target: Target) -> str | None:
    """The narrowest row that `form` matches, and that leaves out `target`."""
    for names, pattern in reversed(_NEEDS.items()):
        having = filter(None, map(_parsed, names.split()))
        if not any(map(target.includes, having)) and re.search(pattern, form, re.VERBOSE):
            return names
    return None


def _form(statement: Statement) -> str:
    form = f"{'.'.join(statement.words)}/{len(statement.operands)}"
    source = statement.operands[-1] if statement.operands else None
    is_special = isinstance(source, Name) and statement.scope.find(source.text) is None
    return f"{form} {source.text}" if is_special and isinstance(source, Name) else form


def refusals(module: Module, function: Function, target: Target) -> Iterator[CompileError]:
    """An error for each instruction that `target` lacks, which ptxas would refuse too."""
    for statement in function.body or ():
        if names := _lacking(_form(statement), target):
            needed = names.replace(" ", " or ") + " or later" * names[-1].isdigit()
            yield CompileError(
                f"`{'.'.join(statement.words)}` needs {needed}, and the PTX's target is {target}",
                "Compile for a target that has it, or use another instruction.",
                module.place(statement.line),
            )
