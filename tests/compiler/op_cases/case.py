"""An MLIR program with its arguments, and what NumPy says that they become."""

from typing import NamedTuple

import numpy as np

from tests.compiler.mlir_text import MLIR_TYPES, launch, main

SHARED = "#gpu.address_space<workgroup>"
#: Each is a function of a random generator that gives a `Case`, with whether it is only a sweep.
CASES = {}


class Case(NamedTuple):
    text: str
    arrays: dict
    expected: dict
    printed: str = ""


def case(*forms, sweeps=()):
    """Registers a function once for each form, which is a tuple of its further arguments."""

    def register(build):
        for form in (*(forms or [()]), *sweeps):
            name = "-".join([build.__name__, *map(str, form)])
            CASES[name] = (lambda rng, form=form: build(rng, *form)), form in sweeps
        return build

    return register


def program(body, expected, before="", printed="", **inputs):
    """An expected array that is no input starts as zeros."""
    arrays = {name: np.zeros_like(values) for name, values in expected.items()} | inputs
    return Case(main(body, before, **arrays), arrays, expected, printed)


def per_thread(x, rows, block=None, before=""):
    """`rows` pairs text that makes %r of thread %i's element %v with what the threads get.

    In the text `!t` is the type of %v, and `%lane` and `%odd` describe the thread.
    """
    kind = MLIR_TYPES[x.dtype.name]
    steps = "".join(
        f"scf.execute_region {{ {text}\n memref.store %r, %y[%c{row}, %i] : !y scf.yield }}\n"
        for row, (text, _) in enumerate(rows)
    )
    body = f"""%i = affine.apply affine_map<()[x, y, n] -> (x + y * n)>()[%tx, %ty, %nx]
        %v = memref.load %x[%i] : !x
        %lane = gpu.lane_id
        %odd = arith.index_cast %lane : index to i1
        {steps.replace("!t", kind)}"""
    expected = np.array([np.broadcast_to(values, x.shape) for _, values in rows]).astype(x.dtype)
    return program(launch(body, block or [len(x)]), {"y": expected}, before, x=x)


def small_integers(rng, shape, dtype, low=-3):
    return rng.integers(low, 4, shape).astype(dtype)
