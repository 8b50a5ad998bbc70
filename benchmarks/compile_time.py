"""Times source to cubin, beside Triton.

    python -m benchmarks.compile_time        (needs Triton; no GPU)

"Cold" has an empty cache, in a process that has already compiled one other kernel. The other rows
count all that a new process does, its imports included, except for importing NumPy.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 5
#: Ours and Triton's.
PAIRS = {
    "saxpy": ("saxpy", "saxpy"),
    "GEMM, chapter 5": ("chapter_5", "gemm"),
    "GEMM, `matmul`": ("matmul", "gemm"),
    "`attention`": ("attention", "attention"),
}


def in_this_process(side: str, *kernels: str) -> None:
    """Prints the milliseconds of each compile. The first includes the imports."""
    importlib.import_module("numpy")
    start = time.perf_counter()
    module = importlib.import_module(f"benchmarks.{side}_kernels")
    for name in kernels:
        assert module.cubin(name) if side == "triton" else getattr(module, name)().cubin
        print(1000 * (time.perf_counter() - start))
        start = time.perf_counter()


def in_new_process(cache: str, side: str, *kernels: str) -> float:
    settings = {
        "NVDSL_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": cache,
        "TRITON_DEFAULT_FP_FUSION": "1",
    }
    command = [sys.executable, "-m", __spec__.name, side, *kernels]
    return float(subprocess.check_output(command, env=os.environ | settings).split()[-1])


def one_round(side: str, column: int) -> dict[str, float]:
    times = {}
    for label, pair in PAIRS.items():
        with tempfile.TemporaryDirectory() as cache:
            times[f"{label}, cold"] = in_new_process(cache, side, "fill", pair[column])
    with tempfile.TemporaryDirectory() as cache:
        times["saxpy, cold in a new process"] = in_new_process(cache, side, "saxpy")
        times["saxpy, from disk in a new process"] = in_new_process(cache, side, "saxpy")
        for _ in range(2):
            times["`attention`, from disk in a new process"] = in_new_process(
                cache, side, "attention"
            )
    return times


def main() -> None:
    rounds = [(one_round("own", 0), one_round("triton", 1)) for _ in range(ROUNDS)]
    print("| Compile | nvdsl, ms | Triton, ms | Ratio |\n|---|--:|--:|--:|")
    for label in rounds[0][0]:
        ours, theirs = (statistics.median(each[side][label] for each in rounds) for side in (0, 1))
        print(f"| {label} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    in_this_process(*sys.argv[1:]) if sys.argv[1:] else main()
