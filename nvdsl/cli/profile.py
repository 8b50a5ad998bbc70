"""Run a script on the simulator, and show each kernel's estimated time and what its lines do."""

from __future__ import annotations

import argparse
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, cast

from nvdsl import config
from nvdsl.errors import ArgumentError
from nvdsl.runner.output_files import write_file
from nvdsl.runtime import devices

if TYPE_CHECKING:
    from nvdsl.reports.sections import Section


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="default: SCRIPT.profile.html, here")
    parser.add_argument("--gpu", help="the GPU to simulate and estimate (default: NVDSL_SIM_GPU)")
    parser.add_argument("--clock-mhz", type=float, help="default: what it sustains under the load")
    parser.add_argument(
        "--estimate-only",
        action="store_true",
        help="run no kernel, so that any size is quick; the script gets no results",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")


def main(arguments: argparse.Namespace) -> int:
    from nvdsl.reports.page import page, trace

    script = arguments.script.absolute()
    if not script.is_file():
        raise ArgumentError(f"there is no file {arguments.script}")
    # Absolute, since the script may change its folder.
    page_path = (arguments.output or Path(f"{script.stem}.profile.html")).absolute()
    trace_path = page_path.parent / f"{page_path.stem}.perfetto.json"
    for name, path in ("page", page_path), ("trace", trace_path):
        if path.exists() and path.samefile(script):
            raise ArgumentError(f"the {name} would replace the script, {arguments.script}")
        if path.is_dir():
            raise ArgumentError(f"the {name} would replace the folder {path}", "Name a file.")
    if not page_path.parent.is_dir():
        raise ArgumentError(f"there is no folder {page_path.parent} for the page")
    status, sections = _profile(script, arguments)
    if not sections:
        raise ArgumentError(f"{arguments.script} ran no kernel, so there is nothing to show")
    print(*(f"\n{section.summary()}" for section in sections), sep="\n")
    title = f"Profile of {script.name}{', up to its failure' if status else ''}"
    write_file(page_path, page(title, sections).encode(errors="replace"))
    print(f"\n{title}: {page_path}")
    # Nothing belongs beside /dev/null.
    if page_path.is_file():
        write_file(trace_path, trace(sections).encode())
        print(f"Its estimated timelines, for Perfetto: {trace_path}")
    return status


def _profile(script: Path, arguments: argparse.Namespace) -> tuple[int, list[Section]]:
    from nvdsl.estimator.gpus import name_of
    from nvdsl.reports.script_launches import ScriptLaunches
    from nvdsl.reports.sections import sections_of
    from nvdsl.sim import Simulator
    from nvdsl.tuning.estimates import collected_estimates
    from nvdsl.tuning.interception import Interception
    from nvdsl.tuning.watching import simulated_launches

    gpu = config.sim_gpu() if arguments.gpu is None else name_of(arguments.gpu)
    launches = ScriptLaunches(gpu, arguments.clock_mhz)
    config.set_device("sim")
    config.set_sim_gpu(gpu)
    status = 0

    def run() -> None:
        nonlocal status
        status = _run(script, arguments.args)

    with (
        cast(Simulator, devices.simulator()).profile() as profiles,
        simulated_launches(launches.add),
        collected_estimates() as estimates,
    ):
        if arguments.estimate_only:
            Interception(launches.add).run(run)
        else:
            run()
    if status and arguments.estimate_only:
        print("With --estimate-only no kernel runs, so the script has no results.", file=sys.stderr)
    sections = launches.sections(profiles)
    for number, estimate in enumerate(estimates, 1):
        which = f" {number} of {len(estimates)}" if len(estimates) > 1 else ""
        sections += sections_of(estimate, f", in nv.estimate{which}")
    return status, sections


def _run(script: Path, args: list[str]) -> int:
    """What ran before a failure is still worth showing."""
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return 1
    return 0
