import concurrent.futures
import dataclasses
import types

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused

SCALE = 2


def result_of(kernel, *arguments):
    out = nv.zeros(1, nv.f64)
    kernel[1, 1](out, *arguments)
    return out.numpy()[0]


def test_one_trace_serves_every_size_and_value():
    traces = []

    @nv.kernel
    def last(out, x, shift):
        traces.append(x.dtype)
        out[0] = x[-1] + shift

    assert [result_of(last, np.arange(n), n) for n in (1, 5, 16)] == [1, 9, 31]
    assert result_of(last, np.ones(3, np.float32), 1) == 2
    assert traces == [nv.i64, nv.f32]


def test_a_changed_global_compiles_anew(monkeypatch):
    @nv.func
    def scaled():
        return 10 * SCALE

    @nv.kernel
    def read(out):
        out[0] = scaled()

    assert result_of(read) == 20
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result_of(read) == 30


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


def test_whatever_the_trace_reached_is_checked_again():
    class Settings:
        base = 1

    helpers, space, slotted, cell = (
        [lambda: 10],
        types.SimpleNamespace(f=lambda: 100),
        Slotted(1000),
        0,
    )

    @nv.kernel
    def read(out):
        out[0] = Settings.base + helpers[0]() + space.f() + slotted.value + cell

    results = [result_of(read)]
    Settings.base = 2
    results.append(result_of(read))
    helpers[0] = lambda: 20
    results.append(result_of(read))
    space.f = lambda: 200
    results.append(result_of(read))
    slotted.value = 2000
    results.append(result_of(read))
    cell = 0.5
    assert [*results, result_of(read)] == [1111, 1112, 1122, 1222, 2222, 2222.5]


def test_a_helper_whose_code_or_defaults_are_replaced():
    def plain(value=1):
        return value

    @nv.func
    def decorated(value=10):
        return value

    @nv.kernel
    def read(out):
        out[0] = plain() + decorated()

    def doubled(value):
        return 2 * value

    results = [result_of(read)]
    plain.__defaults__ = (2,)
    results.append(result_of(read))
    plain.__code__ = decorated.__wrapped__.__code__ = doubled.__code__
    assert [*results, result_of(read)] == [11, 12, 24]


def test_one_factory_makes_two_kernels():
    def make(value):
        def read(out):
            out[0] = value

        return nv.kernel(read)

    assert [result_of(make(3)), result_of(make(9))] == [3, 9]


def test_equal_constants_of_different_kinds_are_distinct():
    @nv.kernel
    def spell(out, value: nv.Const[object]):
        out[0] = len(repr(value))

    for value in 1, True, 1.0, 0.0, -0.0, (1,), (True,), [1, 2], Slotted(1), Slotted(1.0):
        assert result_of(spell, value) == len(repr(value))


def test_ranges_and_numpy_integers_stay_themselves():
    @nv.kernel
    def fill(out, tiles: nv.Const[range], mask: nv.Const):
        out[0], out[1] = tiles.stop, ~mask

    for tiles, mask in (range(0, 100, 16), np.uint8(200)), (range(0, 112, 16), np.uint8(200)):
        out = np.zeros(2, np.int64)
        fill[1, 1](out, tiles, mask)
        assert out.tolist() == [tiles.stop, ~mask]


def test_a_captured_array_is_refused():
    table = np.arange(4)
    holder = types.SimpleNamespace(table=table)

    def reads(out):
        out[0] = table[1]

    def writes(out):
        holder.table[0] = 7

    with refused("`table` is an array from outside", "table[1]"):
        result_of(nv.kernel(reads))
    with refused("writes to `holder.table`"):
        result_of(nv.kernel(writes))


def test_methods_and_static_methods():
    class Filter:
        def __init__(self, taps):
            self.__taps = taps

        @nv.kernel
        def method(self, out):
            out[0] = sum(self.__taps)

        @staticmethod
        @nv.kernel
        def static(out, value):
            out[0] = value

    assert [result_of(Filter((1, 2)).method), result_of(Filter((3, 4)).method)] == [3, 7]
    assert result_of(Filter(()).static, 5) == 5


def test_many_threads_compile_and_launch_at_once():
    @nv.kernel
    def fill(out, value: nv.Const[int]):
        for i in range(out.shape[0]):
            out[i] = value + i

    def job(value):
        out = np.zeros(3, np.int64)
        fill[1, 1](out, value % 6)
        return out.tolist()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(job, range(24)))
    assert results == [[v % 6 + i for i in range(3)] for v in range(24)]


def test_every_stage_is_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("NVDSL_DUMP", str(tmp_path))

    @nv.kernel
    def one(out):
        out[0] = 1

    compiled = one.compile(np.zeros(1), block=1)
    files = {path.suffix: path for path in tmp_path.iterdir()}
    assert sorted(files) == [".cubin", ".log", ".mlir", ".ptx", ".sass"]
    assert files[".ptx"].read_text() == compiled.ptx
    assert files[".cubin"].read_bytes() == compiled.cubin
    for op in "gpu.alloc", "gpu.memcpy", "gpu.launch_func", "gpu.wait", "gpu.dealloc":
        assert op in compiled.mlir
        assert op in files[".mlir"].read_text()


def test_an_unknown_architecture_is_refused():
    with pytest.raises(nv.ArgumentError, match="'sm_9' is not an architecture"):
        nv.kernel(lambda: None).compile(arch="sm_9")
