"""What the driver holds, and how a call reaches the function that answers it."""

import ctypes
import gc
import itertools
import json
import os
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from cuda.bindings import driver as cu

from nvdsl.sim import GPUS, Simulator
from nvdsl.sim.hardware import Gpu

CALLS = {}


@dataclass
class Settings:
    #: Each GPU's compute capability. One simulator runs the kernels of all.
    gpus: tuple = (90,)
    version: int = 13000
    memory_bytes: int = 2**33
    #: Whether it has the stream-ordered allocator, which some virtual GPUs lack.
    memory_pools: bool = True
    #: The call that fails, by its name or by its position from 0, and how.
    fail_at: int | str | None = None
    failure: str = "OUT_OF_MEMORY"
    #: Launches, copies and waits return at once in C, which leaves only the caller's own cost.
    idle: bool = False
    #: Time passes only as kernels run, a microsecond for each instruction, so that it repeats.
    counts_instructions: bool = False
    #: A file that gets the calls, the broken rules and the leaks as JSON when the process ends.
    report: str | None = None


class Refusal(Exception):
    """Ends a call with a CUresult, named without its prefix."""

    def __init__(self, code, rule=""):
        self.code, self.rule = code, rule


def require(condition, rule, code="INVALID_VALUE"):
    if not condition:
        raise Refusal(code, rule)


def put(address, value, ctype=ctypes.c_uint64):
    require(address, "an output pointer is null")
    ctype.from_address(address).value = value


def read(address, ctype, count):
    return tuple((ctype * count).from_address(address))


def call(needs="context"):
    """Registers a driver call that needs "nothing", "init" or a "context", which it is given.

    With "any context" it is given the current one, or None.
    """

    def register(function):
        CALLS[function.__name__] = function, needs
        return function

    return register


@dataclass(eq=False)
class Context:
    """A GPU's primary context."""

    index: int
    capability: int
    handle: int = 0
    retains: int = 0
    #: After a kernel has faulted, what every call returns.
    spoiled: str | None = None
    streams: list = field(default_factory=list)
    #: How much freed memory its pool may keep.
    release_threshold: int = 0
    printf_bytes: int = 1 << 20
    has_printed: bool = False


class _AnyTarget(Gpu):
    """The driver's model has checked the target against the context's own GPU."""

    def runs(self, target):
        return True


def _simulated(capabilities):
    """The first GPU, if the simulator has one like it, and else an H100."""
    known = {gpu.target.number: gpu for gpu in GPUS.values()}
    return _AnyTarget(**vars(known.get(next(iter(capabilities), None), GPUS["h100"])))


class Driver:
    def __init__(self, settings, library):
        self.settings = settings
        self.library = library
        #: One for all GPUs, so that they share an address space as real ones do.
        self.simulator = Simulator(_simulated(settings.gpus))
        self.started = False
        self.instructions = 1
        self.objects, self.allocations, self.capture_modes = {}, {}, {}
        self._handles = itertools.count(0x1000, 0x10)
        self.contexts = [Context(*gpu) for gpu in enumerate(settings.gpus)]
        for context in self.contexts:
            context.handle = self.new_handle(context)
        #: The name of each call so far; each rule that a caller broke; the simulator's reports.
        self.calls, self.broken_rules, self.faults = [], [], []
        #: For each launch, its kernel's name and whether it was cooperative, and dependent.
        self.launches = []
        #: The calls that were made to fail.
        self.failed = []
        self._lock = threading.RLock()
        self.set_idle(settings.idle)

    def set_idle(self, idle):
        ctypes.c_int.in_dll(self.library, "stand_in_idle").value = idle

    def fail(self, at, failure="OUT_OF_MEMORY"):
        """Makes one call fail: the next of that name, or the one that comes after `at` more."""
        self.settings.fail_at = len(self.calls) + at if isinstance(at, int) else at
        self.settings.failure = failure

    def leaks(self):
        """What is still held. Modules last as long as a process, and do not count."""
        kinds = [type(thing).__name__ for thing in self.objects.values()]
        held = [kind for kind in kinds if kind in ("Stream", "Event", "Graph")]
        return held + [f"{each.nbytes} bytes of {each.kind}" for each in self.allocations.values()]

    def finish(self):
        if self.settings.report:
            report = {"calls": self.calls, "broken_rules": self.broken_rules, "leaks": self.leaks()}
            Path(self.settings.report).write_text(json.dumps(report))

    def new_handle(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def find(self, kind, handle, context=None):
        thing, name = self.objects.get(handle), kind.__name__.lower()
        require(isinstance(thing, kind), f"{handle:#x} is no live {name}", "INVALID_HANDLE")
        if context:
            require(thing.context is context, f"the {name} is another GPU's", "INVALID_HANDLE")
        return thing

    def answer(self, name, context, args):
        # A finaliser that freed memory in the middle of a call would enter the driver twice.
        with self._lock:
            collecting = gc.isenabled()
            gc.disable()
            try:
                self._dispatch(name, context, args)
                return 0
            except Refusal as refusal:
                if refusal.rule:
                    self.broken_rules.append(f"{name}: {refusal.rule}")
                return int(getattr(cu.CUresult, f"CUDA_ERROR_{refusal.code}"))
            except BaseException:
                # ctypes would swallow it, and a fault in the model must not pass for a driver's.
                traceback.print_exc()
                os._exit(70)
            finally:
                if collecting:
                    gc.enable()

    def _dispatch(self, name, current, args):
        if name == "finish":
            return self.finish()
        function, needs = CALLS[name]
        # Left out are the calls that only describe a failure or clean up after one.
        if not name.startswith(("cuGetError", "cuThreadExchange")):
            self.calls.append(name)
            if self.settings.fail_at in (name, len(self.calls) - 1):
                self.settings.fail_at = None
                self.failed.append(name)
                raise Refusal(self.settings.failure)
        require(needs == "nothing" or self.started, "cuInit comes first", "NOT_INITIALIZED")
        context = self.objects.get(current)
        if needs == "any context":
            return function(self, context, *args)
        if needs != "context":
            return function(self, *args)
        require(context and context.retains, "no context is current", "INVALID_CONTEXT")
        if context.spoiled:
            raise Refusal(context.spoiled)
        return function(self, context, *args)
