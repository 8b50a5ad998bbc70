"""The child process of `isolation.py`."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from nvdsl.compiler.pipeline import before_pass
from nvdsl.errors import CompileError, Error
from nvdsl.runner.crashes import dry_run
from nvdsl.runner.isolation import Job
from nvdsl.runner.nesting import FLATTEN

_PR_SET_PDEATHSIG = 1


@contextmanager
def _buffered_stderr() -> Iterator[None]:
    """Buffers what is printed until the block ends, so that an abort prints nothing."""
    with tempfile.TemporaryFile() as held:
        stderr = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            held.seek(0)
            sys.stderr.buffer.write(held.read())


def _serve(parent: Connection) -> None:
    job: Job = parent.recv()
    if job.with_dry_runs:
        before_pass.set(dry_run)
    try:
        with _buffered_stderr():
            result = job.build()
        if job.run:
            parent.send(("running", None))
            result = job.run(result, lambda fault: parent.send(("fault", fault)))
        parent.send(("result", result))
    except Error as error:
        parent.send(("error", error))
    except RecursionError:
        parent.send(("error", CompileError("the program nests too deeply", FLATTEN)))
    except Exception as unexpected:
        failure = Error(f"nvdsl failed with {unexpected!r}", "This is a fault in nvdsl.")
        vars(failure)["__notes__"] = [traceback.format_exc()]
        parent.send(("error", failure))


if __name__ == "__main__":
    # MLIR's passes never return to Python, so only the operating system can stop them.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _serve(Connection(int(sys.argv[1])))
    # Nothing is buffered, and tearing down MLIR takes longer than a small program does.
    os._exit(0)
