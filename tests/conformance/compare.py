"""Runs the corpus and our own kernels on a GPU and on the simulator, and compares the results.

python -m tests.conformance.compare [PATTERN ...] [--save [FOLDER]]
"""

import argparse
import fnmatch
import math
import sys
import tempfile
from pathlib import Path

from tests.conformance import hardware
from tests.hardware import command, summary
from tests.hardware.results import Results, is_stand_in
from tests.hardware.stages import Run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'cuda-wgmma-*'")
    parser.add_argument(
        "--save", nargs="?", const=hardware.FOLDER, type=Path, help="keep the GPU's small outputs"
    )
    options = parser.parse_args()

    def chosen(case):
        return any(fnmatch.fnmatch(summary.parameter(case), each) for each in options.patterns)

    with command.as_a_command(), tempfile.TemporaryDirectory() as folder:
        results = Run(Path(folder), chosen, seconds=math.inf).stage("compare")
        status = command.status_of(results)
        recording = summary.recording(Results(Path(folder), "compare"))
    print(*(summary.failure(each) for each in results if each["outcome"] == "failed"), sep="\n\n")
    print(f"{summary.tally(results)}:\n{summary.verdicts(results)}")
    if is_stand_in(recording.gpu) and options.save == hardware.FOLDER:
        sys.exit("The stand-in driver is not hardware, so its outputs are not kept as such.")
    if options.save:
        print(f"Saved {len(recording.cases)} cases in {recording.save(options.save)}")
    return status


if __name__ == "__main__":
    sys.exit(main())
