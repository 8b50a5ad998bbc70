"""Keeping Python objects alive while a GPU may still use their memory."""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from nvdsl.errors import Error

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
#: Room for a `sem_t`, which has 32 bytes on x86-64 and Arm.
_SEMAPHORE_BYTES = 64
_POLLS_AT_A_TIME = 64


class KeepAlive:
    """Holds objects until a test passes. It polls, as a host callback may not call the driver."""

    def __init__(self) -> None:
        self._kept: collections.deque[tuple[object, Callable[[], bool]]] = collections.deque()

    def add(self, thing: object, until: Callable[[], bool]) -> None:
        self._kept.append((thing, until))

    def collect(self, most: int | None = _POLLS_AT_A_TIME) -> None:
        """Releases those whose test now passes, polling at most `most` of them."""
        for _ in range(min(len(self._kept), most or len(self._kept))):
            # Another thread may have emptied the queue. After a sticky error, no work runs.
            with contextlib.suppress(IndexError, Error):
                thing, until = self._kept.popleft()
                if not until():
                    self.add(thing, until)


def graph_watch(graph: Any, call: Callable[..., Any]) -> Callable[[], bool]:
    """Tells when a graph and all its instances are gone, and their replays done.

    The graph gets a user object whose destructor posts a semaphore. The driver may run that as the
    process ends, so neither it nor its memory is Python's.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
    flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    user_object = call(cu.cuUserObjectCreate, semaphore.value, post, 1, flags)
    move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    call(cu.cuGraphRetainUserObject, graph, user_object, 1, move)

    def is_gone() -> bool:
        if was_posted := _libc.sem_trywait(semaphore) == 0:
            _libc.free(semaphore)
        return bool(was_posted)

    return is_gone
