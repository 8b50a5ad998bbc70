"""Unwritten memory, division by zero and missing lanes: reported if used, and only then."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim

#: Lanes 16 and up load words that nothing wrote, and `p` is true in the others.
HALF_WRITTEN = """setp.lt.u32 p, t, 16; mov.u32 b, s; mad.lo.u32 b, t, 4, b;
@p st.shared.b32 [b], t;
ld.shared.b32 a, [b];
"""
SHARED = ".shared .align 16 .b32 s[32];"


def test_shared_memory():
    @nv.kernel
    def reverse(out, written):
        t = nv.thread_idx.x
        tile = nv.shared(64, nv.i64)
        if t < written:
            tile[t] = t
        nv.sync_threads()
        value = tile[63 - t]
        out[t] = value * 2

    out = np.zeros(64, np.int64)
    reverse[2, 64](out, 64)
    assert (out == 2 * np.arange(64)[::-1]).all()
    with reported("uninitialized", "tile[63 - t]", "out[t] =", buffer="tile", block=0, thread=0):
        reverse[1, 64](out, 63)


def test_fresh_device_memory():
    @nv.kernel
    def count(x):
        nv.atomic_add(x, nv.thread_idx.x, 1)

    @nv.kernel
    def double(x):
        x[nv.thread_idx.x] *= 2

    ones = nv.to_device(np.ones(8, np.int32))
    for kernel, line in (count, "atomic_add"), (double, "*= 2"):
        kernel[1, 8](ones)
        with reported("uninitialized", line, thread=0):
            kernel[1, 8](nv.empty_like(ones))
    assert (ones.numpy() == 4).all()


def test_division_by_zero():
    @nv.kernel
    def divide(x, y):
        t = nv.thread_idx.x
        quotient = x[t] // y[t]
        x[t] = quotient

    x = np.array([7, -7, 9])
    divide[1, 3](x, np.array([2, 2, -4]))
    assert x.tolist() == [3, -4, -3]
    with reported("illegal", "x[t] // y[t]", match="division by zero", thread=1):
        divide[1, 3](x, np.array([1, 0, 1]))


@pytest.mark.parametrize(
    "use",
    [
        "add.s32 c, a, 1; st.global.b32 [own], c;",
        "mad.wide.u32 x, a, 0, base; ld.global.b32 c, [x];",
        "setp.eq.s32 q, a, 99; @q bra END; END:",
        "setp.eq.s32 q, a, 99; @q st.global.b32 [own], t;",
        "selp.b32 c, 0, a, p; st.global.b32 [own], c;",
        "shfl.sync.bfly.b32 a, a, 16, 31, -1; @p st.global.b32 [own], a;",
        "redux.sync.add.s32 c, a, -1;",
        "@p mov.b32 a, 0; st.global.b32 [own], a;",
    ],
)
def test_uses_are_reported_at_the_load(use):
    with reported("uninitialized", "ld.shared", use, buffer="s", thread=16):
        run_ptx(ptx(HALF_WRITTEN + use, SHARED))


@pytest.mark.parametrize(
    "drop",
    [
        "@p st.global.b32 [own], a;",
        "selp.b32 c, a, 0, p; st.global.b32 [own], c;",
        "@!p mov.b32 a, 0; st.global.b32 [own], a;",
        "setp.ge.s32 q, a, 0; and.pred q, q, p; @q st.global.b32 [own], t;",
        "shfl.sync.bfly.b32 a, a, 16, 31, -1; @!p st.global.b32 [own+-64], a;",
        "@!p bra END; st.global.b32 [own], a; END:",
        "selp.b32 c, 1, 0, p; div.u32 a, t, c; @p st.global.b32 [own], a;",
    ],
)
def test_values_that_are_dropped_are_not(drop):
    assert run_ptx(ptx(HALF_WRITTEN + drop, SHARED))[:32].tolist() == [*range(16), *[0] * 16]


def test_each_element_of_a_vector_counts_alone():
    load = "st.shared.b32 [s], 5;\nld.shared.v2.b32 {a, b}, [s];\nst.global.b32 [own], "
    assert run_ptx(ptx(load + "a;", SHARED))[0] == 5
    with reported("uninitialized", "ld.shared.v2", match="byte 4 "):
        run_ptx(ptx(load + "b;", SHARED))


def test_shuffle_from_a_lane_that_does_not_exist():
    @nv.kernel
    def total(out, first):
        value = nv.thread_idx.x
        for step in nv.unroll(range(5)):
            if 16 >> step <= first:
                value += nv.shuffle_down(value, 16 >> step)
        if nv.thread_idx.x == 0:
            out[0] = value

    out = np.zeros(1, np.int64)
    total[1, 16](out, 8)
    assert out[0] == sum(range(16))
    with reported("illegal", "shuffle_down", "out[0] =", match="has exited"):
        total[1, 16](out, 16)
