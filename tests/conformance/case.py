"""What a conformance case is: a kernel, a launch, its inputs, and what NumPy says must come out."""

import contextlib
import functools
import itertools
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

import nvdsl as nv
from nvdsl import config
from nvdsl.arch import ptx_runs_on
from tests.conformance.ptx_text import target_of

PTX_FOLDER = Path(__file__).parent / "ptx"
#: Starts the line on which a program records how it must be launched.
LAUNCH_NOTE = "// launch: "


def gpu_for(target):
    """The oldest simulated GPU that runs a target."""
    able = [name for name, number in config.SIM_GPUS.items() if ptx_runs_on(target, number)]
    return able[0] if able else config.sim_gpu()


@contextlib.contextmanager
def simulating(gpu):
    """Whatever runs on the simulator here, runs on this GPU."""
    with mock.patch.dict(os.environ, {config.SIM_GPU_VARIABLE: gpu}):
        yield


@dataclass(frozen=True)
class Output:
    """An array that the kernel writes. With no tolerance, PTX defines it bit for bit."""

    array: np.ndarray
    want: np.ndarray
    rtol: float = 0
    atol: float = 0
    #: Removes what depends on scheduling, such as the order in which atomics drew their tickets.
    settle: Callable = np.asarray

    @property
    def exact(self):
        return self.rtol == self.atol == 0

    @property
    def got(self):
        return self.settle(self.array)

    def mismatches(self):
        """Where the result is further off than PTX allows. It leaves a NaN's payload open."""
        got, want = self.got, self.want
        assert got.shape == want.shape, f"shapes {got.shape} and {want.shape}"
        with np.errstate(all="ignore"):
            if not self.exact:
                got, want = got.astype(np.float64), want.astype(np.float64)
                return ~np.isclose(got, want, self.rtol, self.atol, equal_nan=True)
            want = want.astype(got.dtype)
            bits = f"u{got.itemsize}"
            return (got.view(bits) != want.view(bits)) & ~((got != got) & (want != want))


@dataclass(frozen=True)
class Trial:
    """One launch, with fresh arguments."""

    kernel: str
    args: tuple
    outputs: list[Output]
    grid: int | tuple = 1
    block: int | tuple = 128
    cluster: int | tuple = 1
    shared_bytes: int = 0
    #: Arrays whose element i alone decides element i of each output; a failure shows them.
    operands: tuple = ()

    def launch(self, ptx):
        shape = {name: getattr(self, name) for name in ("grid", "block", "cluster", "shared_bytes")}
        with simulating(gpu_for(target_of(ptx))):
            nv.load_ptx(ptx)[self.kernel].configure(**shape)(*self.args)

    def check(self):
        for number, output in enumerate(self.outputs):
            got, want = output.got, output.want
            wrong = np.argwhere(output.mismatches())
            examples = [
                f"\n  at {at}: got {got[at]!s}, want {want[at]!s}"
                + "".join(f", from {operand[at[0]]!s}" for operand in self.operands)
                for at in map(tuple, wrong[:5].tolist())
            ]
            if examples:
                summary = f"{len(wrong)} of {got.size} elements of output {number} differ"
                raise AssertionError(f"{self.kernel}: {summary}{''.join(examples)}")


@dataclass(frozen=True)
class Case:
    name: str
    ptx: Callable[[], str]
    build: Callable[[np.random.Generator], Trial]

    def trial(self):
        """The same inputs every time, on every machine."""
        with np.errstate(all="ignore"):
            return self.build(np.random.default_rng(zlib.crc32(self.name.encode())))

    def run(self):
        trial = self.trial()
        trial.launch(self.ptx())
        return trial


#: Filled by importing `tests.conformance.cases`.
COMPILED: list[Case] = []


@functools.cache
def read_ptx(program):
    return (PTX_FOLDER / f"{program}.ptx").read_text()


def launch_note(program):
    return json.loads(read_ptx(program).partition(LAUNCH_NOTE)[2].partition("\n")[0])


def case(program, **choices):
    """Adds `build(rng, **choice)` for each combination of choices. `program` may use them."""

    def register(build):
        for values in itertools.product(*choices.values()):
            choice = dict(zip(choices, values, strict=True))
            name = "-".join([program.partition("/")[0], build.__name__, *map(str, values)])
            ptx = functools.partial(read_ptx, program.format(**choice))
            COMPILED.append(Case(name, ptx, functools.partial(build, **choice)))
        return build

    return register


def built_as(*patterns):
    """Adds `build(rng, program)` for each kept program that matches."""

    def register(build):
        for path in sorted(path for each in patterns for path in PTX_FOLDER.glob(f"{each}.ptx")):
            program = f"{path.parent.name}/{path.stem}"
            ptx, trial = (
                functools.partial(read_ptx, program),
                functools.partial(build, program=program),
            )
            COMPILED.append(Case(program.replace("/", "-"), ptx, trial))
        return build

    return register
