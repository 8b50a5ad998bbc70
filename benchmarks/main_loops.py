"""Counts the SASS of each op's main loop, beside Triton's for the same tile and chip.

    python -m benchmarks.main_loops [GPU ...] [--only WORD] [--kinds] [--list]      (needs Triton)

The loop is the shortest that holds tensor-core instructions. Where a producer warp issues the
copies, ours is the loop of the warps that multiply. Triton's issues them itself.
"""

import argparse
import collections
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import nvdsl as nv
from benchmarks import launches, own_kernels, triton_kernels
from nvdsl import ops
from nvdsl.compiler import Binary
from nvdsl.config import SIM_GPUS
from nvdsl.ops.gemm.dispatch import ranked
from nvdsl.ops.gemm.operands import TILE_K_BYTES

MMA = r"[HQO]G?MMA|UTC[HQO]MMA"
KINDS = {
    "products": MMA,
    "their fences and waits": r"WARPGROUP|UTCBAR",
    "barriers": r"SYNCS|BAR|DEPBAR|LDGDEPBAR",
    "floats": r"F[A-Z2]+|MUFU",
    "shuffles": r"SHFL",
    "copies": r"UTMA|LDG|LDS|STS|LDTM|STTM",
    "branches": r"BRA|BSSY|BSYNC|WARPSYNC",
    "uniform integers": r"U[A-Z]+|R2UR|S2UR",
    "the rest": r"",
}
_SIDE = 8192


class Case(NamedTuple):
    name: str
    tile: tuple[int, ...]
    ours: Callable[[], str]
    tritons: Callable[[], bytes]
    #: Finds our loop, if `main_loop` does not.
    our_loop: Callable[[str], list[str]] | None = None


def main_loop(sass: str, holding: str = MMA) -> list[str]:
    instructions, labels, loops, last = [], {}, [], ""
    for label, instruction in re.findall(r"^(\.L_\w+):|\*/\s+([^;\n]+?)\s*;", sass, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        # A poll that failed comes back from the kernel's end unconditionally, and is no loop.
        # Before sm_90, a long loop leaves by a predicated call, which a plain branch follows.
        is_conditional = re.match(r"@|BRA\S* !?U?P\d", instruction) or "CALL" in last
        instructions.append(last := instruction)
        back = re.search(r"BRA.*\((\.L_\w+)\)", instruction)
        if is_conditional and back and back[1] in labels:
            loops.append(instructions[labels[back[1]] :])
    return min((loop for loop in loops if re.search(holding, " ".join(loop))), key=len)


def _half_a_step(sass: str) -> list[str]:
    """Of attention with tensor memory: a warpgroup's softmax, and its half of the products."""
    issuing = main_loop(sass)
    return main_loop(sass, "MUFU.EX2") + issuing[: -(-len(issuing) // 2)]


def counts(loop: list[str]) -> collections.Counter:
    opcodes = (re.sub(r"^@\S+ ", "", instruction) for instruction in loop)
    return collections.Counter(
        next(kind for kind, pattern in KINDS.items() if re.match(pattern, opcode))
        for opcode in opcodes
    )


def _sass_of(call) -> Callable[[], str]:
    return lambda: next(b.sass for b in launches.binaries(call) if re.search(MMA, b.sass))


def _chip(arch: nv.Architecture) -> tuple[int, bool]:
    """Triton's number for it, and whether tiles come by TMA."""
    major, minor = arch.compute_capability
    return 10 * major + minor, arch.has("tma")


def _matmul(arch: nv.Architecture, name: str, dtype, is_scaled: bool = False) -> Case:
    """In the configuration that a large product takes."""
    a, b = nv.empty((_SIDE, _SIDE), dtype), nv.empty((_SIDE, _SIDE), dtype).T
    scales = tuple(nv.empty((rows, _SIDE // 128), nv.f32) for rows in (_SIDE, _SIDE // 128))
    call = functools.partial(ops.matmul, a, b, block_scales=scales if is_scaled else None)
    problem = launches.problem_of(call)
    # Triton's tiles have sides that are powers of two.
    config = next(each for each in ranked(problem) if each.tile_n & each.tile_n - 1 == 0)
    k = getattr(config, "tile_k_bytes", TILE_K_BYTES) // problem.itemsize
    tile, warps = (config.tile_m, config.tile_n, k), getattr(config, "warps", 8)
    # Blackwell's tensor cores keep all the bits of fp8's sums.
    promotes = problem.promotes and not arch.has("fp4")
    sums = "scaled" if is_scaled else "promoted" if promotes else "plain"
    kind = "bf16" if dtype is nv.bf16 else "fp8e4nv"
    peer = functools.partial(triton_kernels.matmul_cubin, *_chip(arch), kind, sums, tile)
    ours = _sass_of(launches.in_configuration(call, config))
    return Case(name, tile, ours, lambda: peer(warps, config.stages))


def _block_scaled(arch: nv.Architecture, name: str, is_nvfp4: bool) -> Case:
    """For mxfp8 on sm_120, our loop takes two K tiles, which share their scales' atoms."""
    numbers, scales, block = (nv.f4e2m1x2, nv.f8e4m3, 8) if is_nvfp4 else (nv.f8e4m3, nv.f8e8m0, 32)
    a, of_a = nv.empty((_SIDE, _SIDE), numbers), nv.empty((_SIDE, _SIDE // block), scales)
    call = functools.partial(ops.matmul, a, a.T, block_scales=(of_a, of_a.T))
    config = ranked(launches.problem_of(call))[0]
    tile = 128, config.tile_n, max(getattr(config, "tile_k_bytes", TILE_K_BYTES), 4 * block)
    peer = functools.partial(triton_kernels.block_scaled_cubin, _chip(arch)[0], is_nvfp4, tile)
    ours = _sass_of(launches.in_configuration(call, config))
    return Case(name, (*tile[:2], tile[2] << is_nvfp4), ours, lambda: peer(config.stages))


def _attention(arch: nv.Architecture, name: str) -> Case:
    """The causal one, whose tile on Hopper is one that Triton can have too."""
    q, k, v = (nv.empty((1, 1, 1024, 128), nv.bf16) for _ in range(3))
    tile, warps, stages = own_kernels.attention_tile(arch)
    peer = functools.partial(triton_kernels.attention_cubin, *_chip(arch), False, tile)
    ours = _sass_of(lambda: ops.attention(q, k, v, causal=True))
    our_loop = _half_a_step if arch.has("tcgen05") else None
    return Case(name, tile, ours, lambda: peer(warps, stages), our_loop)


def _chapter_5(arch: nv.Architecture, name: str) -> Case:
    peer = functools.partial(triton_kernels.cubin, "gemm")
    return Case(name, (128, 256, 64), lambda: own_kernels.chapter_5().sass, peer)


#: Each kernel, the feature that it needs, and what makes its case.
KERNELS = {
    "Chapter 5": ("wgmma", _chapter_5),
    "`matmul`, bf16": ("bf16", functools.partial(_matmul, dtype=nv.bf16)),
    "`matmul`, fp8": ("fp8", functools.partial(_matmul, dtype=nv.f8e4m3)),
    "`matmul`, fp8 in blocks": ("fp8", functools.partial(_matmul, dtype=nv.f8e4m3, is_scaled=True)),
    "`matmul`, mxfp8": ("fp4", functools.partial(_block_scaled, is_nvfp4=False)),
    "`matmul`, nvfp4": ("fp4", functools.partial(_block_scaled, is_nvfp4=True)),
    "`attention`": ("bf16", _attention),
}


def cases(word: str) -> Iterator[Case]:
    """For the GPU that is being simulated."""
    arch = nv.Architecture.of(nv.device_info().compute_capability)
    for name, (feature, make) in KERNELS.items():
        if word in name and arch.has(feature):
            yield make(arch, name)


def _report(gpu: str, case: Case, options: argparse.Namespace) -> bool:
    """Whether ours is no longer."""
    loops = (
        (case.our_loop or main_loop)(case.ours()),
        main_loop(Binary("", case.tritons(), "").sass),
    )
    products = " and ".join(dict.fromkeys(str(counts(loop)["products"]) for loop in loops))
    cells = gpu, case.name, "x".join(map(str, case.tile)), products, *map(len, loops)
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    for kind in KINDS if options.kinds else ():
        print(f"| | {kind} | | | {' | '.join(str(counts(loop)[kind]) for loop in loops)} |")
    for side, loop in zip(("Ours", "Triton's"), loops, strict=True) if options.list else ():
        print(side, *loop, sep="\n    ")
    return len(loops[0]) <= len(loops[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("gpus", nargs="*", metavar="GPU", help=f"of {', '.join(SIM_GPUS)}")
    parser.add_argument("--only", default="", metavar="WORD", help="kernels with it in their name")
    parser.add_argument("--kinds", action="store_true", help="count each kind of instruction")
    parser.add_argument("--list", action="store_true", help="print the instructions too")
    options = parser.parse_args()
    if unknown := set(options.gpus) - set(SIM_GPUS):
        parser.error(f"there is no GPU {unknown.pop()}; choose among {', '.join(SIM_GPUS)}")
    print("| GPU | Kernel | Tile | Products | Ours | Triton's |\n|---|---|---|--:|--:|--:|")
    holds = []
    for gpu in options.gpus or SIM_GPUS:
        with launches.simulating(gpu):
            holds += [_report(gpu, case, options) for case in cases(options.only)]
    return not all(holds)


if __name__ == "__main__":
    sys.exit(main())
