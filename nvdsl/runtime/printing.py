"""Where the text of a kernel or a host program goes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_STDOUT = 1
_redirecting = threading.RLock()
_is_muted = ContextVar("nvdsl_muted", default=False)


def write(text: bytes) -> None:
    if not _is_muted.get():
        print(text.decode(errors="replace"), end="")


@contextlib.contextmanager
def muted() -> Iterator[None]:
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextlib.contextmanager
def forwarding_c_output() -> Iterator[None]:
    """The driver prints to C's stdout, which has its own buffer, and is not a notebook's."""
    flush_c_streams = ctypes.CDLL(None).fflush
    with _redirecting, tempfile.TemporaryFile() as caught:
        print(end="", flush=True)
        flush_c_streams(None)
        original = os.dup(_STDOUT)
        try:
            os.dup2(caught.fileno(), _STDOUT)
            yield
        finally:
            flush_c_streams(None)
            os.dup2(original, _STDOUT)
            os.close(original)
            caught.seek(0)
            write(caught.read())
