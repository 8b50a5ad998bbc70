"""Counts the SASS of each main loop, beside Triton's for the same tile.

    python -m benchmarks.main_loops [--list]        (needs Triton; no GPU)

The loop is the shortest that holds a whole step's wgmmas. Ours is the consumers' loop: a producer
warp issues the copies meanwhile. Triton's issues them itself.
"""

import argparse
import collections
import re

from benchmarks import own_kernels, triton_kernels
from nvdsl.compiler import Binary

KINDS = {
    "wgmma": r"HGMMA",
    "wgmma fences and waits": r"WARPGROUP",
    "barriers": r"SYNCS|BAR",
    "floats": r"F[A-Z2]+|MUFU",
    "shuffles": r"SHFL",
    "copies": r"UTMA",
    "branches": r"BRA|BSSY|BSYNC|WARPSYNC",
    "uniform integers": r"U[A-Z]+|R2UR|S2UR",
    "the rest": r"",
}


def main_loop(sass: str) -> list[str]:
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L_\w+):|\*/\s+([^;\n]+?)\s*;", sass, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        # A poll that failed comes back from the kernel's end unconditionally, and is no loop.
        if (back := re.match(r"@.*BRA.*\((\.L_\w+)\)", instruction)) and back[1] in labels:
            loops.append(instructions[labels[back[1]] :])
    return min((loop for loop in loops if any("HGMMA" in each for each in loop)), key=len)


def counts(loop: list[str]) -> collections.Counter:
    opcodes = (re.sub(r"^@\S+ ", "", instruction) for instruction in loop)
    return collections.Counter(
        next(kind for kind, pattern in KINDS.items() if re.match(pattern, opcode))
        for opcode in opcodes
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--list", action="store_true", help="print the instructions too")
    options = parser.parse_args()
    loops = {
        "Chapter 5": own_kernels.chapter_5().sass,
        "`matmul`": own_kernels.matmul().sass,
        "Triton's GEMM": Binary("", triton_kernels.cubin("gemm"), "").sass,
        "`attention`": own_kernels.attention().sass,
        "Triton's attention": Binary("", triton_kernels.cubin("attention"), "").sass,
    }
    loops = {name: main_loop(sass) for name, sass in loops.items()}
    if options.list:
        for name, loop in loops.items():
            print(name, *loop, sep="\n    ")
    print(f"| Instructions | {' | '.join(loops)} |\n|---|{'--:|' * len(loops)}")
    for kind in KINDS:
        print(f"| {kind} | {' | '.join(str(counts(loop)[kind]) for loop in loops.values())} |")
    print(f"| **all** | {' | '.join(str(len(loop)) for loop in loops.values())} |")


if __name__ == "__main__":
    main()
