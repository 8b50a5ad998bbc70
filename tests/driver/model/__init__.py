"""The rules behind the stand-in libcuda.so.1. Each driver call is a function of the same name."""

import atexit
import ctypes
import json
import os

from tests.driver.model import contexts, graphs, launches, memory, streams, tensor_maps
from tests.driver.model.state import Driver, Settings

__all__ = [
    "Driver",
    "Settings",
    "connect",
    "contexts",
    "graphs",
    "launches",
    "memory",
    "streams",
    "tensor_maps",
]

SETTINGS_VARIABLE = "STAND_IN_DRIVER"
_Handler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
)


def connect(library_path, settings=None):
    """Loads the library and answers its calls. From then on it is this process's CUDA driver."""
    settings = settings or Settings(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
    library = ctypes.CDLL(str(library_path), ctypes.RTLD_GLOBAL)
    driver = Driver(settings, library)
    handler = _Handler(
        lambda name, context, args, n: driver.answer(name.decode(), context, args[:n])
    )
    # The library keeps the handler for good, so Python must too.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
    slot = ctypes.c_void_p.in_dll(library, "stand_in_model")
    slot.value = ctypes.cast(handler, ctypes.c_void_p).value
    atexit.register(driver.finish)
    return driver
