"""Times source to cubin, beside Triton, in CPU time with that of ptxas.

    python -m benchmarks.compile_time        (needs Triton; no GPU)

"Cold" has an empty cache, in a process that has already compiled one other kernel. The other rows
count all that a new process does, its imports included, except for importing NumPy.
"""

import importlib
import os
import resource
import subprocess
import sys
import tempfile

ROUNDS = 7
SIDES = "own", "triton"
PAIRS = {
    "saxpy": ("saxpy", "saxpy"),
    "GEMM, chapter 5": ("chapter_5", "gemm"),
    "GEMM, `matmul`": ("matmul", "gemm"),
    "`attention`": ("full_attention", "attention"),
    "causal `attention`": ("attention", "causal_attention"),
}


def cpu_milliseconds() -> float:
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return 1000 * sum(each.ru_utime + each.ru_stime for each in used)


def in_this_process(side: str, *kernels: str) -> None:
    """Prints the milliseconds of each compile. The first includes the imports."""
    importlib.import_module("numpy")
    start = cpu_milliseconds()
    module = importlib.import_module(f"benchmarks.{side}_kernels")
    for name in kernels:
        assert module.cubin(name) if side == "triton" else getattr(module, name)().cubin
        print(cpu_milliseconds() - start)
        start = cpu_milliseconds()


def in_new_process(cache: str, side: str, *kernels: str) -> float:
    settings = {
        "NVDSL_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": cache,
        "TRITON_DEFAULT_FP_FUSION": "1",
        # NumPy's idle threads spin, and would be counted.
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", __spec__.name, side, *kernels]
    return float(subprocess.check_output(command, env=os.environ | settings).split()[-1])


def measure(side: str, *kernels: str, is_cached: bool = False) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return [in_new_process(cache, side, *kernels) for _ in range(1 + is_cached)][-1]


def report(label: str, pair: tuple[str, str], *first: str, is_cached: bool = False) -> None:
    """The sides take turns, so that a change in the machine's load falls on both. Load
    only adds time, so the least counts.
    """
    rounds = [
        [
            measure(side, *first, kernel, is_cached=is_cached)
            for side, kernel in zip(SIDES, pair, strict=True)
        ]
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"| {label} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as bytecode:
        # Both sides get their bytecode, as `pip install` gives it, even if this shell writes none.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode)
        for side in SIDES:
            measure(side, "attention")
        print("| Compile | nvdsl, ms | Triton, ms | Ratio |\n|---|--:|--:|--:|")
        for label, pair in PAIRS.items():
            report(f"{label}, cold", pair, "fill")
        report("saxpy, cold in a new process", PAIRS["saxpy"])
        for label in "saxpy", "causal `attention`":
            report(f"{label}, from disk in a new process", PAIRS[label], is_cached=True)


if __name__ == "__main__":
    in_this_process(*sys.argv[1:]) if sys.argv[1:] else main()
