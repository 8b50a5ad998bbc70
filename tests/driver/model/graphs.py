"""Stream capture, graphs, and the user objects that they own."""

import ctypes
import itertools
import threading
from dataclasses import dataclass

from tests.driver.model.state import Refusal, call, put, require
from tests.driver.model.streams import GLOBAL_MODE, Graph, complete, enqueue, find_stream

_capture_numbers = itertools.count(1)


@dataclass(eq=False)
class UserObject:
    pointer: int
    destructor: int


@call(needs="init")
def cuThreadExchangeStreamCaptureMode(driver, address):
    mode, thread = ctypes.c_int.from_address(address), threading.get_ident()
    previous = driver.capture_modes.get(thread, GLOBAL_MODE)
    driver.capture_modes[thread], mode.value = mode.value, previous


@call()
def cuStreamBeginCapture(driver, context, handle, mode):
    require(handle > 1, "the default stream cannot be captured", "STREAM_CAPTURE_UNSUPPORTED")
    stream = find_stream(driver, context, handle)
    require(not stream.capture, "the stream is already being captured", "ILLEGAL_STATE")
    stream.capture = Graph(next(_capture_numbers), mode)
    stream.capture.handle = driver.new_handle(stream.capture)


@call()
def cuStreamIsCapturing(driver, context, handle, out):
    graph = find_stream(driver, context, handle).capture
    if handle <= 1 and any(other.capture and other.blocking for other in context.streams):
        raise Refusal("STREAM_CAPTURE_IMPLICIT")
    put(out, 1 + graph.wrecked if graph else 0, ctypes.c_int)


@call()
def cuStreamGetCaptureInfo(driver, context, handle, status, number, graph_out, count):
    cuStreamIsCapturing(driver, context, handle, status)
    if graph := find_stream(driver, context, handle).capture:
        for out, value in (number, graph.number), (graph_out, graph.handle), (count, 0):
            if out:
                put(out, value)


@call()
def cuStreamEndCapture(driver, context, handle, out):
    graph = find_stream(driver, context, handle).capture
    require(graph, "the stream is not being captured", "ILLEGAL_STATE")
    for stream in context.streams:
        if stream.capture is graph:
            stream.capture = None
    if graph.wrecked:
        cuGraphDestroy(driver, graph.handle)
    require(not graph.wrecked, "the capture has failed", "STREAM_CAPTURE_INVALIDATED")
    put(out, graph.handle)


@call()
def cuGraphInstantiateWithFlags(driver, context, out, graph, flags):
    put(out, driver.new_handle(driver.find(Graph, graph)))


@call()
def cuGraphLaunch(driver, context, handle, stream):
    graph, stream = driver.find(Graph, handle), find_stream(driver, context, stream)
    for action, touching in graph.actions:
        enqueue(stream, action, touching=touching)
    graph.last_replay = stream.last


@call(needs="init")
def cuGraphDestroy(driver, handle):
    graph = driver.find(Graph, handle)
    del driver.objects[handle]
    if graph.user_objects and graph not in driver.objects.values():
        complete(driver, graph.last_replay)
        for each in graph.user_objects:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(each.destructor)(each.pointer)


@call(needs="init")
def cuGraphExecDestroy(driver, handle):
    cuGraphDestroy(driver, handle)


@call()
def cuUserObjectCreate(driver, context, out, pointer, destructor, references, flags):
    require(destructor and flags == 1, "it needs a destructor, and NO_DESTRUCTOR_SYNC")
    require(references == 1, "the stand-in counts only one reference", "NOT_SUPPORTED")
    put(out, driver.new_handle(UserObject(pointer, destructor)))


@call()
def cuGraphRetainUserObject(driver, context, graph, handle, references, flags):
    require((references, flags) == (1, 1), "the stand-in only moves one reference", "NOT_SUPPORTED")
    driver.find(Graph, graph).user_objects.append(driver.find(UserObject, handle))
    del driver.objects[handle]
