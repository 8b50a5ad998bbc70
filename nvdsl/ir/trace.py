"""The state of one trace: where operations go, and which line of Python they come from."""

from __future__ import annotations

import collections
import contextlib
import copy
import dis
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from nvdsl.device import NamedRegion
from nvdsl.errors import CompileError, Place
from nvdsl.ir.bindings import ir
from nvdsl.ir.target import Target

if TYPE_CHECKING:
    from nvdsl.frontend.control_flow.snapshots import PythonState
    from nvdsl.host_program.memory import Queue
    from nvdsl.language.core.affine import AffineExpr, Symbol
    from nvdsl.language.core.bounds import Region
    from nvdsl.language.core.checks import Check
    from nvdsl.language.core.in_place import Update
    from nvdsl.language.core.range_analysis import Bounds
    from nvdsl.language.core.types import DType
    from nvdsl.language.core.values import Scalar
    from nvdsl.language.fragments.state import FragmentState
    from nvdsl.language.memory.shared_plan import SharedPlan
    from nvdsl.language.mma.completion import InFlight
    from nvdsl.language.regions import RegionState
    from nvdsl.language.threads.registers import RegisterBudget
    from nvdsl.language.tmem.allocation import Allocation
    from nvdsl.specialisation.builds import Build

K = TypeVar("K")
T = TypeVar("T")

#: Starts the inline PTX that names an operation's result and operands for NVDSL_SIM_TRAP.
RESULT_MARKER = "// nvdsl.result "
#: The steps of such an operation have this column, since a location outlives every lowering.
STEP_COLUMN = 0xFFFF

MAX_OPERATIONS = 100_000
WARP = 32
WARPGROUP = 128

PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
#: These hold kernels of their own, whose lines are reported as a user's are.
_WITH_KERNELS = ("cli", "ops", "tuning")
_OWN_FILES = (
    *(os.path.join(PACKAGE, part) for part in os.listdir(PACKAGE) if part not in _WITH_KERNELS),
    *(
        os.path.join(PACKAGE, "tuning", part)
        for part in os.listdir(os.path.join(PACKAGE, "tuning"))
        if part != "spin_kernel.py"
    ),
    contextlib.__file__,
    copy.__file__,
    functools.__file__,
)

_current: ContextVar[Trace | None] = ContextVar("nvdsl_trace", default=None)


@dataclass(eq=False)
class Scope:
    """A region being traced. Its values can be used only while it is open."""

    trace: Trace | None
    parent: Scope | None
    insertion_point: Any
    place: Place | None = None
    #: For an arm of a branch: the condition, and the truth value that leads here.
    condition: tuple[Any, bool] | None = None
    #: For the body of a loop over a range: its counter.
    counter: Any = None
    #: Whether it is the body of a loop over a work queue.
    steals_work: bool = False
    #: The built-in indices that `reread_indices` has read anew for the rest of it.
    indices: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_loop(self) -> bool:
        """Of the regions that a user's code runs in, only a loop's body has no condition."""
        return self.parent is not None and self.condition is None

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False)
class Trace:
    """One kernel or host program being traced. `target` is None for a host program.

    A feature that keeps state for a whole trace has a field here, which it alone fills.
    """

    target: Target | None
    #: The body of the module that holds the function, for globals.
    symbols: Any
    entry: Any
    #: The front end's state: captured objects, aliases and unset variables.
    python_state: PythonState
    operations: int = 0
    #: Run when the function's body is done, for choices that depend on all of it.
    finishers: list[Callable[[], None]] = field(default_factory=list)
    #: Emit what every thread of a kernel does last.
    before_exit: list[Callable[[], None]] = field(default_factory=list)
    #: For the function's op.
    attributes: dict[str, Any] = field(default_factory=dict)

    # Values in the prologue: see `hoisted`.
    constants: dict[tuple[DType, str], Scalar] = field(default_factory=dict)
    index_constants: dict[int, Any] = field(default_factory=dict)
    constant_data: dict[bytes, Any] = field(default_factory=dict)
    deferred: dict[Symbol, Any] = field(default_factory=dict)

    # Range analysis, and the checks that it could not remove.
    expressions: dict[Hashable, AffineExpr] = field(default_factory=dict)
    regions: dict[Scope, Region] = field(default_factory=dict)
    bounds: dict[Region | None, Bounds] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    in_place_updates: dict[Place, list[Update]] = field(default_factory=dict)

    #: NumPy's, as they were when the trace began.
    print_options: Mapping[str, Any] = field(default_factory=np.get_printoptions)
    printed_matrices: int = 0

    # Kernels. Each is made at its first use.
    shared_plan: SharedPlan | None = None
    register_budget: RegisterBudget | None = None
    products: InFlight | None = None
    tensor_memory: Allocation | None = None
    #: Whether the next ops are the steps of one operation of the language, such as `**`.
    is_in_compound: bool = False
    has_work_queue: bool = False
    #: Where it waits for the previous kernel, which it may overlap if there is any such place.
    dependency_waits: list[Scope] = field(default_factory=list)
    fragments: FragmentState | None = None
    #: The `nv.region`s around the code being traced, outermost first.
    open_regions: tuple[NamedRegion, ...] = ()
    region_state: RegionState | None = None

    # Host programs.
    #: What the kernels that it launches are compiled for.
    launch_arch: str = ""
    #: Those kernels, each with the name of its `gpu.module`.
    launched: dict[Build, str] = field(default_factory=dict)
    queue: Queue | None = None

    def __post_init__(self) -> None:
        self._locations: dict[tuple[str, int, tuple[NamedRegion, ...]], Any] = {}
        # Operations that every region may use go in front of this one.
        self._marker = ir.Operation.create(
            "llvm.mlir.undef", [ir.IntegerType.get_signless(1)], ip=ir.InsertionPoint(self.entry)
        )
        self._prologue = Scope(self, None, ir.InsertionPoint(self._marker))
        self.scope = self.body = Scope(self, None, ir.InsertionPoint(self.entry))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._caller = id(_user_frame())
        token = _current.set(self)
        try:
            yield
            for finish in self.finishers:
                finish()
            self._marker.erase()
        finally:
            _current.reset(token)

    def location(self) -> Any:
        frame = _user_frame()
        if id(frame) == self._caller:
            # What nvdsl adds around the function belongs to its definition, not to the first call.
            return ir.Location.current
        key = frame.f_code.co_filename, frame.f_lineno, self.open_regions
        if key not in self._locations:
            self._locations[key] = ir.Location.file(*key[:2], 0)
        if self.is_in_compound:
            return ir.Location.file(*key[:2], STEP_COLUMN)
        return self._locations[key]

    def line_regions(self) -> dict[Place, tuple[NamedRegion, ...]]:
        """For `Image.line_regions`."""
        if not any(regions for _, _, regions in self._locations):
            return {}
        uses = collections.Counter(key[:2] for key in self._locations)
        return {Place(*key[:2]): key[2] for key in self._locations if uses[key[:2]] == 1}

    def frames(self) -> Iterator[FrameType]:
        """Python's frames within this trace, the innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._caller:
            yield frame
            frame = frame.f_back

    def count(self, operations: int = 1) -> None:
        self.operations += operations
        if self.operations > MAX_OPERATIONS:
            raise CompileError(
                f"the trace has passed {MAX_OPERATIONS:,} operations",
                "Unroll less: a plain `for i in range(n)` stays a loop. Recursion needs a "
                "compile-time end.",
            )

    def enter(self, block: Any, condition: tuple[Any, bool] | None = None) -> Scope:
        self.scope = Scope(self, self.scope, ir.InsertionPoint(block), user_place(), condition)
        return self.scope

    def leave(self, scope: Scope) -> None:
        self.require_innermost(scope)
        assert scope.parent is not None
        scope.trace, self.scope = None, scope.parent

    def require_innermost(self, scope: Scope) -> None:
        if self.scope is not scope:
            raise CompileError(
                "an exception was raised inside a run-time branch or loop, and caught outside it",
                "The device has no exceptions. Test for the case with `if`.",
                self.scope.place,
            )

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Goes back into a scope that was left, to add operations at its end."""
        previous, owner = self.scope, scope.trace
        self.scope, scope.trace = scope, self
        try:
            yield
        finally:
            self.scope, scope.trace = previous, owner

    def prologue(self) -> contextlib.AbstractContextManager[None]:
        """Emits at the top of the function, where every thread runs and every region can see."""
        return self.inside(self._prologue)

    def hoisted(self, table: dict[K, T], key: K, make: Callable[[], T]) -> T:
        """`table[key]`, which is made in the prologue at its first use."""
        if key not in table:
            with self.prologue():
                table[key] = make()
        return table[key]


def tracing() -> Trace | None:
    return _current.get()


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise CompileError(
            "this belongs in a kernel, and no kernel is being compiled",
            "Use it in a function under @nv.kernel, launched as kernel[grid, block](...).",
            user_place(),
        )
    return trace


@functools.cache
def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN_FILES)


def _user_frame() -> FrameType:
    frame = sys._getframe(2)
    while is_own_file(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


def user_place() -> Place:
    """The innermost line of the user's code that is running."""
    frame = _user_frame()
    return Place(frame.f_code.co_filename, frame.f_lineno)


def assigned_name(default: str) -> str:
    """The variable that gets the result of the user's current call, for reports to name."""
    frame = _user_frame()
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    match = re.match(r"\s*([\w., ]+)(?::[^=]+)?=(?!=)\s*", line)
    names = re.findall(r"(\w+)\s*(?:,|$)", match[1]) if match else []
    if match is None or len(names) < 2:
        return names[0] if names else default
    position = _place_in_tuple(frame, line, match.end())
    return (
        names[position]
        if position is not None and -len(names) <= position < len(names)
        else default
    )


def _place_in_tuple(frame: FrameType, line: str, start: int) -> int | None:
    """Which of the values in `a, b = f(), g()` is the running call, as an index."""
    if sys.version_info >= (3, 11):
        column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))[2]
        depth = commas = 0
        for character in line[start:column]:
            depth += (character in "([{") - (character in ")]}")
            commas += character == "," and not depth
        return None if depth or column is None else commas
    # Python 3.10 keeps no columns, so count the values that are still to be pushed.
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    pushed = 0
    for step, following in itertools.pairwise(later):
        pair = step.opname, following.opname
        if pair[0].startswith("ROT") or pair == ("BUILD_TUPLE", "UNPACK_SEQUENCE"):
            return -1 - pushed
        pushed += dis.stack_effect(step.opcode, step.arg, jump=False)
        if pushed < 0 or step.opname in ("JUMP_FORWARD", "UNPACK_SEQUENCE"):
            break
    return None
