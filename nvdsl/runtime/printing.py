"""Where the text of a kernel or a host program goes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from nvdsl.runtime.matrix_records import Assembler

_libc = ctypes.CDLL(None)
_redirecting = threading.RLock()
_held: ContextVar[list[bytes] | None] = ContextVar("nvdsl_held_text", default=None)


def write(text: bytes) -> None:
    if (held := _held.get()) is None:
        print(text.decode(errors="replace"), end="")
    else:
        held.append(text)


def open_output() -> Assembler:
    """For one launch, or one run of a host program."""
    return Assembler(lambda text: write(text.encode()))


def is_muted() -> bool:
    return _held.get() is not None


@contextlib.contextmanager
def muted(held: list[bytes] | None = None) -> Iterator[None]:
    """The text is dropped, or else added to `held`."""
    token = _held.set([] if held is None else held)
    try:
        yield
    finally:
        _held.reset(token)


class _MemoryStream:
    """C's `open_memstream`. It is never closed, as another thread may be printing to it."""

    def __init__(self) -> None:
        self.text, self.size = ctypes.c_void_p(), ctypes.c_size_t()
        _libc.open_memstream.restype = ctypes.c_void_p
        self.file = ctypes.c_void_p(
            _libc.open_memstream(*map(ctypes.byref, (self.text, self.size)))
        )

    def take(self) -> bytes:
        _libc.fflush(self.file)
        text = ctypes.string_at(self.text, self.size.value)
        _libc.rewind(self.file)
        return text


_memory_stream = functools.cache(_MemoryStream)


@contextlib.contextmanager
def forwarding_c_output() -> Iterator[None]:
    """The driver prints to C's `stdout`, which has its own buffer, and is not a notebook's.

    Only that variable changes. The file descriptor is also other threads' and child processes'.
    """
    stdout = ctypes.c_void_p.in_dll(_libc, "stdout")
    with _redirecting:
        print(end="", flush=True)
        _libc.fflush(original := ctypes.c_void_p(stdout.value))
        try:
            stdout.value = _memory_stream().file.value
            yield
        finally:
            stdout.value = original.value
            # In case the driver has kept the original.
            _libc.fflush(original)
            with contextlib.closing(open_output()) as output:
                output.write(_memory_stream().take().decode(errors="replace"))
