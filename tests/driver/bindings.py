"""Calling the driver directly, as another library in the same process would."""

import contextlib

from cuda.bindings import driver as cu


def ok(returned):
    status, *results = returned
    assert not status, status.name
    return results[0] if results else None


def enter_gpu(index):
    ok(cu.cuInit(0))
    context = ok(cu.cuDevicePrimaryCtxRetain(index))
    ok(cu.cuCtxSetCurrent(context))
    return int(context)


def current_context():
    return int(ok(cu.cuCtxGetCurrent()))


@contextlib.contextmanager
def captured(stream):
    """Captures in the strictest mode. The list that it gives then holds the runnable graph."""
    result = []
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        yield result
    finally:
        ended = cu.cuStreamEndCapture(stream)
    result.append(ok(cu.cuGraphInstantiate(ok(ended), 0)))
    ok(cu.cuGraphDestroy(ended[1]))
