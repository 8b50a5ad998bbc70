"""Tests and times nvdsl on this machine's GPU. See docs/hardware.md."""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from tests.hardware import summary
from tests.hardware.pool import CannotStart
from tests.hardware.results import NOT_REACHED, Refused
from tests.hardware.stages import SECONDS, STAGES, Run, matches


@contextlib.contextmanager
def as_a_command():
    """A run that is told to end stops its workers and writes its summary, as after Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    except CannotStart as error:
        sys.exit(f"The cases cannot start.\n{error}")
    except (Refused, OSError) as error:
        sys.exit(str(error))


def status_of(results):
    if not results:
        sys.exit("No case matches.")
    return any(result["outcome"] in ("failed", NOT_REACHED) for result in results)


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__)
    option = parser.add_argument
    option("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    option("--out", dest="folder", metavar="DIR", type=Path, required=True, help="for the results")
    option("-k", dest="patterns", metavar="PATTERN", action="append", help="only cases with this")
    option("--resume", action="store_true", help="only the cases that have no result in DIR")
    option("--seconds", type=positive, default=SECONDS, help="for each stage (%(default)s)")
    option("--jobs", type=positive, help="workers; by default one a core, as memory allows")
    option("--tune", action="store_true", help="benchmark matmul with tune=True")
    option("--small", action="store_true", help="tiny sizes")
    option("--stand-in", action="store_true", help="tiny sizes, on the stand-in driver")
    options = vars(parser.parse_intermixed_args())
    stages, patterns = options.pop("stages") or STAGES, options.pop("patterns") or [""]
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}; choose among {', '.join(STAGES)}")
    run = Run(chosen=lambda case: any(matches(case, each) for each in patterns), **options)

    every = []
    with as_a_command():
        run.folder.mkdir(parents=True, exist_ok=True)
        for stage in stages:
            try:
                results = run.stage(stage)
            finally:
                summary.write(run.folder, stage)
            print(f"{stage}: {summary.tally(results)}\n", flush=True)
            every += results
    if any(result["outcome"] == NOT_REACHED for result in every):
        print("Add --resume to go on with the cases that were not reached.")
    status = status_of(every)
    print(f"The details are in {run.folder / 'summary.md'}.")
    return status
