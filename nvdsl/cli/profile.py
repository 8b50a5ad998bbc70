"""Simulate a script or an MLIR file, and show each kernel's estimated time and its lines' work."""

from __future__ import annotations

import argparse
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from nvdsl import config
from nvdsl.cli import report
from nvdsl.cli.run import value_of
from nvdsl.errors import ArgumentError, Error
from nvdsl.runner.isolation import Job, OnFault, isolated
from nvdsl.runner.output_files import write_file
from nvdsl.runner.reading import Source
from nvdsl.runner.running import Program
from nvdsl.runtime import devices


class _Report(NamedTuple):
    """As text, since an MLIR file's comes from a child process."""

    status: int
    title: str
    summary: str
    page: str
    trace: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="default: SCRIPT.profile.html, here")
    parser.add_argument("--gpu", help="the GPU to simulate and estimate (default: NVDSL_SIM_GPU)")
    parser.add_argument("--clock-mhz", type=float, help="default: what it sustains under the load")
    parser.add_argument(
        "--estimate-only",
        action="store_true",
        help="run no kernel, so that any size is quick; the script gets no results",
    )
    parser.add_argument("script", type=Path, help="FILE.py or FILE.mlir")
    parser.add_argument(
        "args", nargs=argparse.REMAINDER, help="passed to the script, or as to nvdsl run"
    )


def main(arguments: argparse.Namespace) -> int:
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
    made: _Report
    if script.suffix in (".mlir", ".mlirbc"):
        build = partial(_compile, Source.read(arguments.script), arguments)
        job = Job(build, partial(_profile_file, arguments))
        made = isolated(str(arguments.script), job)
    else:
        made = _profile(partial(_run, script, arguments.args), arguments)
    print(made.summary)
    write_file(page_path, made.page.encode(errors="replace"))
    print(f"\n{made.title}: {page_path}")
    # Nothing belongs beside /dev/null.
    if page_path.is_file():
        write_file(trace_path, made.trace.encode())
        print(f"Its estimated timelines, for Perfetto: {trace_path}")
    return made.status


def _choose_gpu(arguments: argparse.Namespace) -> str:
    from nvdsl.estimator.gpus import name_of

    gpu = config.sim_gpu() if arguments.gpu is None else name_of(arguments.gpu)
    config.set_device("sim")
    config.set_sim_gpu(gpu)
    return gpu


def _compile(source: Source, arguments: argparse.Namespace) -> Program:
    _choose_gpu(arguments)
    return Program(source)


def _profile_file(arguments: argparse.Namespace, program: Program, on_fault: OnFault) -> _Report:
    def run() -> int:
        try:
            program.run(values, device=devices.simulator())
        except Error as error:
            report("error", error)
            return 1
        return 0

    values = [*map(value_of, arguments.args)]
    return _profile(run, arguments)


def _profile(work: Callable[[], int], arguments: argparse.Namespace) -> _Report:
    from nvdsl.reports.page import page, trace
    from nvdsl.reports.script_launches import ScriptLaunches
    from nvdsl.reports.sections import sections_of
    from nvdsl.sim import Simulator
    from nvdsl.tuning.estimates import collected_estimates
    from nvdsl.tuning.interception import Interception
    from nvdsl.tuning.watching import simulated_launches

    launches = ScriptLaunches(_choose_gpu(arguments), arguments.clock_mhz)
    status = 0

    def run() -> None:
        nonlocal status
        status = work()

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
    if not sections:
        raise ArgumentError(f"{arguments.script} ran no kernel, so there is nothing to show")
    title = f"Profile of {arguments.script.name}{', up to its failure' if status else ''}"
    summary = "\n".join(f"\n{section.summary()}" for section in sections)
    return _Report(status, title, summary, page(title, sections), trace(sections))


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
