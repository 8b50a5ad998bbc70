"""Putting a launch or a copy in order with all other work on its arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from nvdsl.errors import Error
from nvdsl.runtime.allocations import Allocation
from nvdsl.runtime.device import Device
from nvdsl.runtime.frameworks import Export
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.streams import Queue, queue_of, stream_handle
from nvdsl.runtime.torch_tensors import TorchView
from nvdsl.runtime.views import ArrayView, default_stream

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice


def _owners_streams(views: Sequence[ArrayView]) -> list[int]:
    asks = dict.fromkeys(view.current_stream for view in views if view.current_stream)
    return [handle for ask in asks if (handle := ask()) is not None]


def _chosen(stream: Any, device: Device, theirs: list[int]) -> int:
    return next(filter(None, theirs), 0) if stream is None else stream_handle(stream, device)


def stream_for(stream: Any, device: Device, views: Sequence[ArrayView]) -> int:
    """The stream for work on `views`: the one given, or else their own library's current one."""
    return _chosen(stream, device, _owners_streams(views))


def common_stream(views: Sequence[ArrayView]) -> Callable[[], int | None] | None:
    """If all are PyTorch's, or all nvdsl's, what gives the stream that needs no ordering.

    For nvdsl's, that holds only while no allocation `is_elsewhere`.
    """
    if all(isinstance(view, TorchView) for view in views):
        return views[0].current_stream
    return default_stream if all(isinstance(v.owner, Allocation) for v in views) else None


@contextlib.contextmanager
def in_order(
    stream: Any, device: Device, views: Sequence[ArrayView], written: Sequence[ArrayView] = ()
) -> Iterator[int]:
    """Gives the stream for the block's work, which then follows all earlier work on `views`.

    Their owners' streams wait for it in turn: an owner may use or reuse the memory there at once.
    """
    theirs = _owners_streams(views)
    chosen = _chosen(stream, device, theirs)
    ours = [(view.owner, view) for view in views if isinstance(view.owner, Allocation)]
    others = {*theirs, *(lent for owner, _ in ours for lent in owner.lent_to)} - {chosen}
    # Only a GPU captures, and never on the default stream.
    involved = {chosen, *others} - {0} if others or ours else ()
    if captured := {*filter(device.is_capturing, involved)}:
        # A graph cannot depend on work outside it, so that order is left to whoever replays it.
        others &= captured
    for other in others:
        device.order(chosen, after=other)
    queue = queue_of(device, chosen) if ours and not captured else None
    try:
        for allocation, view in ours:
            if queue:
                allocation.move_to(queue, view.low, view.high)
            else:
                allocation.enter_capture(chosen)
        if observer := current_observer():
            observer.will_write(written, chosen)
        yield chosen
    except BaseException:
        # A program may have queued a part of its work. After a fault, that is the error to raise.
        with contextlib.suppress(Error):
            _join(device, chosen, others, queue, views)
        raise
    _join(device, chosen, others, queue, views)
    for view in written:
        view.note_write()


def _join(
    device: Device, stream: int, others: set[int], queue: Queue | None, views: Sequence[ArrayView]
) -> None:
    if queue:
        queue.record()
    for other in others:
        device.order(other, after=stream)
    if exports := [view.owner for view in views if view.device and isinstance(view.owner, Export)]:
        cast("CudaDevice", device).keep_for_stream(stream, exports)
