"""Checks chapter 5 and nvdsl.ops on any GPU from sm_80 on, and times each beside its peer.

This is the benchmark stage of `python -m tests.hardware`, by groups.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.hardware import command, figures, summary
from tests.hardware.figures import GROUPS
from tests.hardware.results import Results, title
from tests.hardware.stages import Run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"), help="of .json and .png")
    parser.add_argument("--tune", action="store_true", help="pass tune=True to matmul")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on a stand-in driver")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}; choose among {', '.join(GROUPS)}")

    def chosen(case: str) -> bool:
        return summary.parameter(case).startswith(tuple(options.groups or GROUPS))

    with command.as_a_command(), tempfile.TemporaryDirectory() as folder:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        run = Run(Path(folder), chosen, tune=options.tune, stand_in=options.dry_run)
        try:
            results = run.stage("benchmark")
        finally:
            save(Results(run.folder, "benchmark"), options.output)
    print(*figures.transformer_means(rows := figures.rows_of(results)), sep="\n")
    print(summary.tally(results), *{each.get("detail", "") for each in results}, sep="\n")
    return command.status_of(results) or not rows


def save(results: Results, output: Path) -> None:
    if rows := figures.rows_of(results.cases.values()):
        others = [each for each in results.cases.values() if "figures" not in each]
        report = results.machine | {"rows": rows, "not_timed": others}
        Path(f"{output}.json").write_text(json.dumps(report, indent=1))
        figures.plot(rows, title(results.machine), Path(f"{output}.png"))


if __name__ == "__main__":
    sys.exit(main())
