"""The stages. Each is a set of pytest tests, which it runs in a pool and saves."""

import fnmatch
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.hardware import estimate_tables, figures
from tests.hardware.pool import Pool
from tests.hardware.results import Results, is_file, title

#: With the time to stop the workers and to write the report, that is under eight minutes.
SECONDS = 440
#: A worker's context, its libraries and its arrays.
GIB_PER_WORKER = 3


@dataclass(frozen=True)
class Stage:
    arguments: tuple[str, ...]
    #: After this long, a case counts as hung.
    seconds_each: int
    most_jobs: int = 16
    #: Patterns for the cases that go before the rest.
    first: tuple[str, ...] = ()


def cases(*names):
    return tuple(f"tests/hardware/cases/{name}.py" for name in names)


#: A run may be cut short, so what tells most comes first.
STAGES = {
    "smoke": Stage(cases("smoke"), 40, most_jobs=4),
    "benchmark": Stage(cases("benchmark", "model"), 120, most_jobs=1),
    "training": Stage(cases("training"), 150, most_jobs=1),
    "estimates": Stage(cases("estimates"), 90, most_jobs=1),
    "frameworks": Stage(cases("streams", "pytorch", "pytorch_ops", "jax_arrays"), 150),
    "compare": Stage(cases("compare"), 60, first=("[[]nvdsl-", "gluon", "cutlass", "mma", "tma")),
    "tests": Stage(
        # The corpus has the stage above, and the driver's tests need the stand-in.
        (
            *("tests", "-m", "not nvdsl_sim", "--ignore=tests/driver"),
            "--ignore=tests/conformance/test_corpus.py",
        ),
        150,
        first=("fuzz", "test_tutorials", "tests/ops", "test_hopper", "tests/language"),
    ),
}


def matches(name, pattern):
    return fnmatch.fnmatchcase(name, f"*{pattern}*")


@dataclass
class Run:
    """What the command line chooses."""

    folder: Path
    #: Says of a case's name whether it runs.
    chosen: Callable[[str], bool] = lambda _: True
    resume: bool = False
    small: bool = False
    tune: bool = False
    stand_in: bool = False
    seconds: float = SECONDS
    jobs: int | None = None

    def stage(self, name):
        """Runs a stage, saving each result as it comes. Returns those of the chosen cases."""
        stage, results = STAGES[name], Results(self.folder, name)
        deadline, small = time.monotonic() + self.seconds, self.small or self.stand_in
        arguments = [*stage.arguments, *["--small"] * small, *["--tune"] * self.tune]
        with Pool(arguments, self._environment(), deadline) as pool:
            machine, names = pool.collect()
            machine["small"] = small
            for each in STAGES:
                Results(self.folder, each).require_like(machine)
            names = [case for case in names if is_file(case) or self.chosen(case)]
            names.sort(key=lambda case: [not matches(case, pattern) for pattern in stage.first])
            plan = [case for case in names if not (self.resume and results.is_done(case))]
            if plan:
                results.plan(machine, plan)
            print(f"{name}: {len(plan)} cases on {title(machine)}", flush=True)
            room = max(machine["memory_gib"] // GIB_PER_WORKER, 1)
            jobs = min(self.jobs or min(len(os.sched_getaffinity(0)), room), stage.most_jobs)
            for result in pool.run(plan, jobs, stage.seconds_each):
                results.add(result)
                if "figures" in result:
                    print(figures.line(result["figures"]), flush=True)
                for line in estimate_tables.lines_of(result):
                    print(line, flush=True)
                if result["outcome"] == "failed":
                    print(f"FAILED {result['case']}\n    {gist(result)}", flush=True)
        return [results.cases[case] for case in names]

    def _environment(self):
        # Pools of threads and of compilers would compete with the other workers, or with a timing.
        frugal = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if self.stand_in:
            # Only it needs a C compiler and pyelftools.
            from tests.driver import stand_in

            return frugal | stand_in.as_the_simulated_gpu()
        return frugal | os.environ | {"NVDSL_DEVICE": "cuda"}


def gist(failure):
    """The first lines of the error, which pytest marks with an E."""
    errors = re.findall(r"^E +(\S.*)", failure["detail"], re.MULTILINE)
    return (" ".join(errors[:2]) or failure["detail"])[:200]
