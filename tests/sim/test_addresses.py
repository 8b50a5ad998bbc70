"""Bounds and alignment, in every state space."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim


# With no checks of indices, it is the addresses that are reported.
@nv.kernel(check_bounds=False)
def shift(source, target, by):
    i = nv.block_idx.x * 32 + nv.thread_idx.x
    value = source[i + by]
    target[i] = value


def test_global_read():
    source, target = np.arange(65, dtype="f"), np.zeros(64, "f")
    shift[2, 32](source, target, 1)
    assert (target == source[1:]).all()
    with reported("out-of-bounds", "source[i + by]", buffer="source", block=1, thread=31) as caught:
        shift[2, 32](source, target, 2)
    assert caught.value.place.file == __file__
    with reported("out-of-bounds", "source[i + by]", match="offset -4 ", block=0, thread=0):
        shift[2, 32](source, target, -66)


def test_global_write_leaves_the_host_array_alone():
    target = np.zeros(60, "f")
    with reported("out-of-bounds", "target[i] =", buffer="target", block=1, thread=28):
        shift[2, 32](np.ones(64, "f"), target, 0)
    assert not target.any()


@pytest.mark.parametrize("padding", [1, 20_000], ids=["static", "dynamic"])
def test_shared_write(padding):
    @nv.kernel(check_bounds=False)
    def fill(out, by):
        t = nv.thread_idx.x
        spare = nv.shared(32 * (padding // 32 + 1), nv.i32)
        tile = nv.shared(40, nv.i32)
        after = nv.shared(32, nv.i32)
        spare[t], after[t] = 1, 2
        tile[t + by] = 3
        nv.sync_threads()
        out[t] = spare[31 - t] + after[31 - t] + tile[39 - t]

    out = np.zeros(32, np.int32)
    fill[1, 32](out, 8)
    assert (out == 6).all()
    with reported("out-of-bounds", "tile[t + by]", buffer="tile", thread=31):
        fill[1, 32](out, 9)


def test_local_read():
    @nv.kernel(check_bounds=False)
    def pick(out, at):
        table = nv.local(8, nv.i32)
        table[nv.thread_idx.x] = 5
        out[nv.thread_idx.x] = table[at]

    out = np.ones(4, np.int32)
    pick[1, 4](out, 2)
    assert out.tolist() == [0, 0, 5, 0]
    with reported("out-of-bounds", "table[at]", match="local"):
        pick[1, 4](out, 8)


SPACES = {
    "global": (".global .align 8 .b32 v[2] = {7, 7};", ""),
    "const": (".const .align 8 .b32 v[2] = {7, 7};", ""),
    "shared": (".shared .align 8 .b32 v[2];", "st.shared.v2.b32 [v], {7, 7};"),
    "local": ("", ".local .align 8 .b32 v[2]; st.local.v2.b32 [v], {7, 7};"),
}


@pytest.mark.parametrize("generic", [False, True], ids=["named", "generic"])
@pytest.mark.parametrize("space", SPACES)
def test_each_space(space, generic):
    def read_at(offset):
        declaration, setup = SPACES[space]
        address = f"cvta.{space}.u64 x, v;" if generic else "mov.u64 x, v;"
        load = f"ld{'' if generic else '.' + space}.b32 a, [x+{offset}];"
        return run_ptx(ptx(f"{setup}\n{address}\n{load}\nst.global.b32 [own], a;", declaration))

    assert (read_at(4)[:32] == 7).all()
    for kind, offset in ("out-of-bounds", 8), ("out-of-bounds", -4), ("misaligned", 2):
        with reported(kind, f"[x+{offset}]") as caught:
            read_at(offset)
        assert caught.value.place.file == "<ptx>"


@pytest.mark.parametrize(
    ("kind", "statement"),
    [
        ("out-of-bounds", "ld.param.b32 a, [data+8];"),
        ("misaligned", "ld.param.b32 a, [data+2];"),
        ("out-of-bounds", "mov.u64 x, 0; ld.b32 a, [x];"),
        ("misaligned", "ld.global.v4.b32 {a, b, c, d}, [base+8];"),
        ("out-of-bounds", "atom.global.add.u32 a, [base+256], 1;"),
        ("illegal", "cvta.const.u64 x, table; st.b32 [x], t;"),
        ("out-of-bounds", "mapa.shared::cluster.u32 a, s, 1; st.shared::cluster.b32 [a], 0;"),
        ("misaligned", "cp.async.cg.shared.global [s], [base+4], 16;"),
        ("misaligned", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {a}, [s+8];"),
    ],
)
def test_other_accesses(kind, statement):
    with reported(kind, statement):
        run_ptx(ptx(statement, ".const .b32 table = 1; .shared .align 16 .b8 s[32];"))


def test_dynamic_shared_memory_ends_where_the_launch_says():
    text = ptx("st.shared.b32 [s+124], 0;", ".extern .shared .align 16 .b8 s[];")
    run_ptx(text, shared_bytes=128)
    with reported("out-of-bounds", "[s+124]", match="which has 124 bytes"):
        run_ptx(text, shared_bytes=124)


def test_tma_box_must_start_on_16_bytes():
    @nv.kernel
    def load_box(source: nv.TensorMap, out, column):
        tile, full = nv.shared(source.tile), nv.mbarrier()
        full.arrive(expect_bytes=source.tile.nbytes)
        source.load(tile, (0, column), full)
        full.wait(0)
        out[0] = tile[1, 0]

    x, out = np.arange(128, dtype="e").reshape(2, 64), np.zeros(1, "e")
    source = nv.TensorMap(x, (2, 8), swizzle=None)
    load_box[1, 1](source, out, 8)
    assert out[0] == x[1, 8]
    with reported("misaligned", "source.load"):
        load_box[1, 1](source, out, 3)
