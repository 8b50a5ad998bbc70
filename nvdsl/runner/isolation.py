"""Does work in a child process: MLIR's assertions abort, and a host program is machine code."""

from __future__ import annotations

import codecs
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, NamedTuple

from nvdsl.errors import CompileError, Error, KernelError

OnFault = Callable[[KernelError], None]

#: `python -m` would put the working folder first, where a user's file could hide a module.
_START = f"""import os, sys
sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
import runpy
runpy.run_module("{__package__}.child", run_name="__main__")"""


class Job(NamedTuple):
    """Both functions must be picklable. `run` gets what `build` returned, and an `OnFault`."""

    build: Callable[[], Any]
    run: Callable[[Any, OnFault], Any] | None = None
    #: Tries each pass in a fork first, to find the op that it crashes on.
    with_dry_runs: bool = False


def isolated(name: str, job: Job, on_fault: OnFault | None = None) -> Any:
    """Does a job on the file `name`, and returns or raises what its last function did."""
    messages, status = _run_child(job, on_fault)
    if "error" in messages:
        raise messages["error"]
    if "result" in messages:
        return messages["result"]
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    end = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
    if "running" in messages:
        raise Error(
            f"{name}: the host program ended with {end}",
            "Look for a load or store outside a memref, or a division by zero, in its host code."
            * (status < 0),
        )
    if not job.with_dry_runs:
        isolated(name, Job(job.build, with_dry_runs=True))
    raise CompileError(f"{name}: MLIR crashed on this file, with {end}")


def _run_child(job: Job, on_fault: OnFault | None) -> tuple[dict[str, Any], int]:
    ours, theirs = Pipe()
    # -u also turns off C's buffers, so the driver's output stays in order with Python's.
    command = [sys.executable, "-uc", _START, str(theirs.fileno())]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
    with (
        ours,
        subprocess.Popen(
            command,
            env=os.environ | settings,
            pass_fds=[theirs.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as child,
    ):
        theirs.close()
        try:
            ours.send(job)
            assert child.stdout and child.stderr
            outputs = [_Relay(child.stdout, sys.stdout), _Relay(child.stderr, sys.stderr)]
            return _listen(ours, outputs, on_fault), child.wait()
        finally:
            child.kill()


class _Relay:
    """Passes on what the child prints, since `sys.stdout` may be no file, as in a notebook."""

    def __init__(self, pipe: IO[bytes], stream: IO[str]) -> None:
        self.fileno = pipe.fileno
        self.is_open = True
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def forward(self) -> None:
        data = os.read(self.fileno(), 1 << 16)
        self.is_open = bool(data)
        self._stream.write(self._decoder.decode(data, final=not data))
        self._stream.flush()


def _listen(child: Connection, outputs: list[_Relay], on_fault: OnFault | None) -> dict[str, Any]:
    messages: dict[str, Any] = {}
    sources: list[Any] = [*outputs, child]
    while sources:
        ready: list[Any] = wait(sources)
        # Output comes first, so that a fault is reported after what was printed before it.
        if output := next((output for output in outputs if output in ready), None):
            output.forward()
            if not output.is_open:
                sources.remove(output)
            continue
        try:
            kind, value = child.recv()
        except (EOFError, ConnectionError):
            sources.remove(child)
            continue
        messages[kind] = value
        if kind == "fault" and on_fault:
            on_fault(value)
    return messages
