"""Checks chapter 5 and nvdsl.ops on any GPU from sm_80 on, and times each beside its peer.

This is the benchmark and training stages of `python -m tests.hardware`, by groups.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.hardware import command, figures, summary
from tests.hardware.figures import GROUPS, STAGE_GROUPS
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

    groups = set(options.groups or GROUPS)
    stages = [stage for stage, timed in STAGE_GROUPS.items() if groups & set(timed)]

    def chosen(case: str) -> bool:
        return summary.parameter(case).partition("-")[0] in groups

    with command.as_a_command(), tempfile.TemporaryDirectory() as folder:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        run = Run(Path(folder), chosen, tune=options.tune, stand_in=options.dry_run)
        try:
            results = [result for stage in stages for result in run.stage(stage)]
        finally:
            save([Results(run.folder, stage) for stage in stages], options.output)
    print(*figures.transformer_means(rows := figures.rows_of(results)), sep="\n")
    print(summary.tally(results), *{each.get("detail", "") for each in results}, sep="\n")
    return command.status_of(results) or not rows


def save(stages: list[Results], output: Path) -> None:
    machine, results = (
        stages[0].machine,
        [each for stage in stages for each in stage.cases.values()],
    )
    if rows := figures.rows_of(results):
        others = [each for each in results if "figures" not in each]
        report = machine | {"rows": rows, "not_timed": others}
        Path(f"{output}.json").write_text(json.dumps(report, indent=1))
        figures.plot(rows, title(machine), Path(f"{output}.png"))


if __name__ == "__main__":
    sys.exit(main())
