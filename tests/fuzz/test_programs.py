"""Generated kernels against the same text run by Python and NumPy.

The long mode is `NVDSL_FUZZ_PROGRAMS=100000 pytest -n 2 -rP tests/fuzz`. `NVDSL_FUZZ_SEED` is the
number of the first program, so a failure's number repeats it.
"""

import collections
import contextlib
import copy
import gc
import itertools
import linecache
import math
import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler import Binary, cache, kernels
from tests.fuzz.objects import CLASSES
from tests.fuzz.programs import Writer

THREADS = 24
SHARDS = 2


def column_of(kind, rng):
    if kind == "int":
        return rng.integers(-9, 10, THREADS)
    dtype = np.dtype(kind)
    if dtype.kind not in "biu":
        edges = [0.0, -0.0, np.inf, np.nan, 1.0, 1e-6]
        values = rng.permutation([*edges, *rng.integers(-8, 9, 9), *rng.normal(0, 30, 9)])
        return (values if dtype.itemsize == 8 else values.astype(np.float32)).astype(dtype)
    bounds = np.iinfo(np.uint8 if kind == "bool_" else dtype)
    wide = rng.integers(bounds.min, bounds.max, 8, bounds.dtype)
    near = rng.integers(-5, 6, 13).astype(bounds.dtype)
    values = np.concatenate([np.array([bounds.min, bounds.max, 0], bounds.dtype), wide, near])
    return rng.permutation(values % 2 if kind == "bool_" else values).astype(dtype)


def arrays_for(program, rng):
    inputs = tuple(column_of(kind, rng) for kind in program.kinds)
    grids = rng.integers(0, 64, (THREADS, 3, 5)).astype(rng.choice(["int32", "int64"]))
    return inputs, tuple(map(np.zeros_like, inputs)), grids, np.zeros((THREADS, 2), np.int64)


def defined(source, name, **helpers):
    modules = {"np": np, "math": math, "ml_dtypes": ml_dtypes}
    namespace = {"__name__": "generated", **modules, **CLASSES, **helpers}
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"]


def by_python(source, arrays, numbers):
    program = defined(source, "<python>", thread=itertools.count().__next__, local_zeros=np.zeros)
    inputs, outputs, *rest = copy.deepcopy(arrays)
    for _ in range(THREADS):
        program(inputs, outputs, *rest, *numbers)
    return [*outputs, *rest]


def by_nvdsl(source, arrays, numbers):
    inputs, outputs, rest = (tuple(map(nv.to_device, part)) for part in (*arrays[:2], arrays[2:]))
    name = "<generated>"
    with mock.patch.dict(linecache.cache, {name: (0, None, source.splitlines(True), name)}):
        program = defined(source, name, thread=lambda: nv.thread_idx.x, local_zeros=nv.local)
        nv.kernel(program)[1, THREADS](inputs, outputs, *rest, *numbers)
    return [array.numpy() for array in (*outputs, *rest)]


def outcome_of(program, rng):
    arrays, numbers = arrays_for(program, rng), (int(rng.integers(-3, 9)), rng.normal())
    try:
        expected = by_python(program.source, arrays, numbers)
    except IndexError:
        # On a GPU this is undefined.
        if nv.device_info().kind == "sim":
            with pytest.raises((nv.KernelError, nv.CompileError)) as caught:
                by_nvdsl(program.source, arrays, numbers)
            assert getattr(caught.value, "kind", "out-of-bounds") == "out-of-bounds"
        return "out of range"
    try:
        results = by_nvdsl(program.source, arrays, numbers)
    except nv.CompileError:
        if not program.may_be_refused:
            raise
        return "refused"
    for actual, wanted in zip(results, expected, strict=True):
        if actual.dtype.kind not in "biu":
            actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_array_equal(actual, wanted)
    return "agreed"


@contextlib.contextmanager
def mostly_without_ptxas(seed):
    """The simulator needs only PTX, and the cubin would take a third of the time."""
    with pytest.MonkeyPatch.context() as patch:
        if seed % 16 > 1 and nv.device_info().kind == "sim":
            patch.setattr(kernels, "assemble", lambda ptx, *_: Binary(ptx, b"", ""))
            patch.setattr(cache, "cached", lambda key, build: build())
        yield


@pytest.fixture
def quick_collections():
    """The collector would otherwise walk every imported module, again and again."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.timeout(0)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_kernel_gives_pythons_answer(shard, quick_collections):
    seeds = itertools.count(int(os.environ.get("NVDSL_FUZZ_SEED", 0)) + shard, SHARDS)
    outcomes = collections.Counter()
    while outcomes["agreed"] * SHARDS < int(os.environ.get("NVDSL_FUZZ_PROGRAMS", 120)):
        program = Writer(seed := next(seeds)).program()
        try:
            with mostly_without_ptxas(seed):
                outcomes[outcome_of(program, np.random.default_rng(seed))] += 1
        except BaseException:
            print(f"Program {seed}:\n{program.source}")
            raise
        assert outcomes["refused"] < 20 + outcomes.total() / 5
    print(dict(outcomes))
