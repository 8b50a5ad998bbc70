"""Generated kernels against the same functions run by Python and NumPy.

The long mode is `NVDSL_FUZZ_PROGRAMS=10000 pytest tests/fuzz`; `NVDSL_FUZZ_SEED` picks others.
"""

import linecache
import os
from unittest import mock

import hypothesis
import numpy as np
import pytest

import nvdsl as nv
from tests.fuzz.programs import programs

THREADS = 24
FILE = "<generated>"


def inputs_of(dtype, rng):
    if dtype.is_float:
        edges = [0.0, -0.0, np.inf, np.nan, 1.0, 1e-6]
        values = [*edges, *rng.integers(-8, 9, 9), *rng.normal(0, 30, 9)]
        return rng.permutation(values).astype(np.float32).astype(dtype)
    bounds = np.iinfo(dtype.dtype if dtype.is_integer else np.uint8)
    wide = rng.integers(bounds.min, bounds.max, 8, bounds.dtype)
    near = rng.integers(-5, 6, 13).astype(bounds.dtype)
    values = np.concatenate([np.array([bounds.min, bounds.max, 0], bounds.dtype), wide, near])
    return rng.permutation(values if dtype.is_integer else values % 2).astype(dtype)


def keep(outputs, thread, *values):
    for column, value in zip(outputs, values, strict=True):
        column[thread] = value


def unfusable(value):
    """The same bits, by a way that the compiler cannot see through."""
    bits = getattr(nv, f"u{value.dtype.bits}")
    return nv.bitcast(nv.bitcast(value, bits) ^ bits(nv.block_idx.z), value.dtype)


def defined(source, **helpers):
    namespace = {"__name__": "generated", "nv": nv, "np": np, "keep": keep, **helpers}
    exec(compile(source, FILE, "exec"), namespace)
    return namespace["program"]


def by_python(source, inputs):
    outputs = tuple(map(np.zeros_like, inputs))
    threads = iter(range(THREADS))
    program = defined(
        source,
        thread=threads.__next__,
        rounded=lambda x: x,
        local_zeros=lambda: np.zeros(4, np.int32),
    )
    with np.errstate(all="ignore"):
        for _ in range(THREADS):
            program(inputs, outputs)
    return outputs


def by_nvdsl(source, inputs):
    outputs = tuple(nv.empty(THREADS, column.dtype) for column in inputs)
    with mock.patch.dict(
        linecache.cache, {FILE: (len(source), None, source.splitlines(True), FILE)}
    ):
        program = defined(
            source,
            thread=lambda: nv.thread_idx.x,
            rounded=unfusable,
            local_zeros=lambda: nv.local(4, nv.i32),
        )
        nv.kernel(program)[1, THREADS](tuple(map(nv.to_device, inputs)), outputs)
    return [column.numpy() for column in outputs]


@pytest.mark.timeout(0)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::nvdsl.PerformanceWarning")
@hypothesis.seed(int(os.environ.get("NVDSL_FUZZ_SEED", 0)))
@hypothesis.settings(
    max_examples=int(os.environ.get("NVDSL_FUZZ_PROGRAMS", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    report_multiple_bugs=False,
)
@hypothesis.given(programs())
def test_a_kernel_gives_pythons_answer(program):
    source, types = program
    hypothesis.note(source)
    rng = np.random.default_rng(0)
    inputs = tuple(inputs_of(dtype, rng) for dtype in types)
    results = zip(by_nvdsl(source, inputs), by_python(source, inputs), types, strict=True)
    for actual, expected, dtype in results:
        if dtype.is_float:
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(actual, expected)
