"""Sets `nv.estimate` beside times that others measured, and prints Markdown.

    pip install -e ".[published]"
    python -m benchmarks.published

It needs no GPU. It fails if a point has no estimate, and not if a target is missed.
"""

import argparse
import os
import sys

from tqdm.contrib.concurrent import process_map

from benchmarks.published import jobs, report
from benchmarks.published.catalogue import FITTED, POINTS
from benchmarks.published.points import Family
from benchmarks.published.scores import Row


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.published",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    gpus = list(dict.fromkeys(point.gpu for point in POINTS))
    parser.add_argument("--gpu", choices=gpus, action="append", help="default: all")
    parser.add_argument("--family", choices=[str(each) for each in Family], action="append")
    parser.add_argument("--part", choices=["fitted", "held-out"])
    parser.add_argument("--name", default="", help="text that a point's kernel or problem has")
    parser.add_argument(
        "--check", action="store_true", help="instead, run each kernel small and compare with NumPy"
    )
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: 2)")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    chosen = [
        index
        for index, point in enumerate(POINTS)
        if point.gpu in (options.gpu or gpus)
        and point.family in (options.family or Family)
        and options.part in (None, "fitted" if point.kernel_on_gpu in FITTED else "held-out")
        and options.name.lower() in point.name.lower()
    ]
    if not chosen:
        kernels = ", ".join(dict.fromkeys(point.kernel for point in POINTS))
        parser.error(f"no point passes these filters. The kernels are: {kernels}")
    if options.check:
        chosen = list({POINTS[index].kernel_on_gpu: index for index in chosen}.values())

    os.environ["NVDSL_DEVICE"] = "sim"
    job = jobs.check if options.check else jobs.estimate
    results = process_map(job, chosen, max_workers=options.jobs, disable=None, leave=False)
    outcomes = [(POINTS[index], result) for index, result in zip(chosen, results, strict=True)]
    for gpu in dict.fromkeys(point.gpu for point, _ in outcomes):
        own = [(point, result) for point, result in outcomes if point.gpu == gpu]
        if options.check:
            for point, result in own:
                print(f"- {gpu}, {point.kernel}: {result or 'agrees with NumPy'}")
            continue
        rows = [
            Row(point, point.kernel_on_gpu in FITTED, result)
            for point, result in own
            if not isinstance(result, str)
        ]
        failures = [(point, result) for point, result in own if isinstance(result, str)]
        print(report.markdown(gpu, rows, failures), end="\n\n")
    return int(any(isinstance(result, str) for result in results))


if __name__ == "__main__":
    sys.exit(main())
