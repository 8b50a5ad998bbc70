"""Checks chapter 5 and nvdsl.ops on an H100, and times each beside its peer.

python -m benchmarks.gpu                  the whole table
python -m benchmarks.gpu chapter5         chapter 5 beside cuBLAS at 4096^3
python -m benchmarks.gpu --dry-run        the same path at tiny sizes, with no GPU
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

import torch

import nvdsl as nv
from benchmarks.gpu_cases import Case, Cases
from nvdsl.compiler import toolchain

GROUPS = ("chapter5", "matmul", "transformer", "attention", "softmax", "rms_norm")
TRANSFORMER_TARGET = 0.95
SECONDS_ALLOWED = 450
OURS = "nvdsl"


def check(case: Case) -> float:
    """The largest error, in units of what rounding allows. The output starts as NaN."""
    *inputs, out = case.arrays()
    case.ours(*inputs, out.fill_(math.nan))
    want = case.reference(*(x.double() for x in inputs))
    typical = want.square().mean(-1, keepdim=True).sqrt()
    allowed = torch.finfo(out.dtype).eps * (want.abs() + 2 * typical)
    return ((out.double() - want).abs() / allowed).nan_to_num(math.inf).max().item()


def time_case(case: Case, rounds: int, l2_bytes: int) -> dict:
    first = case.arrays()
    nbytes = sum(x.nbytes for x in first)
    # One cycle serves all contenders, so that none finds in L2 what another has just read.
    sets = itertools.cycle([first, *(case.arrays() for _ in range(1 + 3 * l2_bytes // nbytes))])
    contenders, unavailable = {OURS: case.ours}, {}
    for name, peer in case.peers.items():
        try:
            peer(*first)
            contenders[name] = peer
        except RuntimeError as error:
            unavailable[name] = str(error).partition("\n")[0]
    works = {name: lambda run=run: run(*next(sets)) for name, run in contenders.items()}
    timings = nv.benchmark(works, rounds=rounds, flush_l2=False)
    times = {name: timing.median_ms for name, timing in timings.items()}
    ratios = {}
    for name in sorted(times.keys() - {OURS}, key=times.get):
        ratios.setdefault(name.partition("/")[0], times[name] / times[OURS])
    amount, unit = (case.flops / 1e9, "TFLOP/s") if case.flops else (nbytes / 1e6, "GB/s")
    speeds = {name: amount / milliseconds for name, milliseconds in times.items()}
    return {
        "milliseconds": times,
        "speeds": speeds,
        "unit": unit,
        "ratios": ratios,
        "missing": unavailable,
    }


def run_case(case: Case, rounds: int, l2_bytes: int) -> dict:
    row = {"group": case.group, "name": case.name, "targets": case.targets, "ratios": {}}
    # Each shape is compiled for itself, and Dynamo allows a function only a few.
    torch.compiler.reset()
    try:
        if (error := check(case)) > 1:
            return row | {"failure": f"wrong, by {error:.3g} times what rounding allows"}
        return row | {"error": error} | time_case(case, rounds, l2_bytes)
    except Exception as error:
        traceback.print_exc()
        return row | {"failure": repr(error)}


def line(row: dict) -> str:
    ratios = [
        f"{ratio:.2f} x {peer}" + " (below target)" * (ratio < row["targets"].get(peer, 0))
        for peer, ratio in row["ratios"].items()
    ]
    speed = row.get("failure") or f"{row['speeds'][OURS]:.0f} {row['unit']}"
    return f"| {row['group']} | {row['name']} | {speed} | {', '.join(ratios)} |"


def plot(report: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [(row, peer) for row in report["rows"] for peer in row["ratios"]]
    figure = Figure((9, 1.5 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for position, (row, peer) in enumerate(bars):
        axes.barh(position, row["ratios"][peer], color=f"C{GROUPS.index(row['group'])}")
        if peer in row["targets"]:
            axes.plot(row["targets"][peer], position, "k|", markersize=12)
    axes.set_yticks(range(len(bars)), [f"{r['group']} {r['name']} / {peer}" for r, peer in bars])
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(title=report["gpu"], xlabel="our speed over the peer's; a tick marks the target")
    axes.set_ylim(len(bars), -1)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"), help="of .json and .png")
    parser.add_argument("--tune", action="store_true", help="pass tune=True to matmul")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on a stand-in driver")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}; choose among {', '.join(GROUPS)}")
    if options.dry_run:
        from tests.driver import model, stand_in

        model.connect(stand_in.library())
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --dry-run needs none")
    os.environ["NVDSL_DEVICE"] = "cuda"
    torch.manual_seed(0)
    gpu, rows, started = nv.device_info(), [], time.monotonic()
    report = {
        "gpu": "a dry run, whose figures mean nothing" if options.dry_run else gpu.name,
        "torch": torch.__version__,
        "ptxas": ".".join(map(str, toolchain.ptxas_version())),
        "tuned": options.tune,
        "rows": rows,
    }
    print(f"{report['gpu']}\n\n| Kernel | Case | Speed | Ratio |\n|---|---|---|---|")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for case in Cases("cpu" if options.dry_run else "cuda", options.dry_run, options.tune):
        if case.group not in (options.groups or GROUPS):
            continue
        if time.monotonic() - started > SECONDS_ALLOWED:
            row = {"group": case.group, "name": case.name, "ratios": {}, "failure": "out of time"}
        else:
            row = run_case(case, *((1, 0) if options.dry_run else (40, gpu.l2_bytes)))
        rows.append(row)
        print(line(row), flush=True)
        layers = [
            r for row in rows if row["group"] == "transformer" for r in row["ratios"].values()
        ]
        report["transformer_mean"] = statistics.geometric_mean(layers) if layers else None
        # A hang in a later case then loses nothing.
        Path(f"{options.output}.json").write_text(json.dumps(report, indent=1))
    if mean := report["transformer_mean"]:
        print(f"\nTransformer shapes: geometric mean {mean:.2f}, target {TRANSFORMER_TARGET}")
    plot(report, Path(f"{options.output}.png"))
    return any("failure" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
