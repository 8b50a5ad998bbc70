"""Kernels that use tensor memory, each whole and then broken."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.runtime import devices
from tests.sim import tcgen05
from tests.sim.support import reported
from tests.sim.tcgen05 import COLUMNS, SHARED_BYTES, descriptor, fill_shared, kernel, wait

pytestmark = pytest.mark.nvdsl_on("b200")

TILE = 8 << 16 | 16 << 32 | 1 << 46
FIRST, SECOND = "a, a, shape, no", "a, a, shape, yes"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {v0}, [own];"
STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [own], {t};"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
FREE = "mbarrier.arrive.shared::cluster.b64 _, [at];"
MMA = "tcgen05.mma.GROUP.kind::f16 [tmem],"


def start(pair=False):
    """A tile of 128 by 16 ones. Another block learns of it at this block's scope, as in CUTLASS."""
    return f""".reg .b32 shape; mov.u32 shape, {descriptor(128 << pair, 16)};
add.u64 a, tile, {TILE};
{fill_shared(4096)}mov.u32 at, free; and.b32 at, at, 0xfeffffff;
{FREE}
@!issuer bra ready;
{wait("free")}ready:
"""


def two_products(pair=False):
    """The second adds to the first, once all have loaded that. Each thread stores both sums."""
    return f"""{start(pair)}@issuer {MMA} {FIRST};
@issuer COMMIT
{wait("done")}{LOAD}
{WAIT_LD}
{FREE}
st.global.b32 [row], v0;
@!issuer bra skip;
{wait("free", 1)}{MMA} {SECOND};
COMMIT
skip:
{wait("done", 1)}tcgen05.ld.sync.aligned.32x32b.x1.b32 {{v1}}, [own+15];
st.global.b32 [row+4], v1;
SYNC // last"""


def run(body, *changes, pair=False):
    ones = np.ones((1 + pair, SHARED_BYTES // 2), np.float16)
    return tcgen05.launch(kernel(body, pair, changes=changes), ones, pair=pair)


both = pytest.mark.parametrize("pair", [False, True])


@both
@pytest.mark.parametrize("seed", [None, 1])
def test_the_whole_kernel_passes(pair, seed, monkeypatch):
    if seed:
        monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
    assert (run(two_products(pair), pair=pair)[..., :2].view(np.float32) == [16, 32]).all()


@both
def test_a_load_before_the_commit_is_seen_races(pair):
    with reported("race", "[own+15]", SECOND, match="tcgen05.commit", buffer="tensor memory"):
        run(two_products(pair), wait("done", 1), "SYNC\n", pair=pair)


def test_a_commit_tracks_only_earlier_work_of_its_own_thread():
    with reported("race", "[own+15]", SECOND):
        run(two_products(), f"{MMA} {SECOND};\nCOMMIT", f"COMMIT\n{MMA} {SECOND};")
    with reported("race", "[own];", FIRST):
        run(two_products(), "@issuer COMMIT", "SYNC setp.eq.u32 p, t, 1; @p COMMIT")


@both
def test_a_product_into_columns_that_are_being_loaded_races(pair):
    with reported("race", SECOND, LOAD, match="wait::ld"):
        run(two_products(pair), WAIT_LD, "", pair=pair)


def test_a_load_is_complete_once_its_value_is_stored():
    used = "add.f32 v2, v0, v0; st.global.b32 [row+8], v2;"
    assert (run(two_products(), WAIT_LD, used)[..., :3].view(np.float32) == [16, 32, 32]).all()
    with reported("race", SECOND, LOAD):
        run(two_products(), WAIT_LD, "add.f32 v0, v0, v0;")


@pytest.mark.parametrize(("pair", "block"), [(False, 0), (True, 1)])
@pytest.mark.parametrize("work", [f"{MMA} {FIRST}", "tcgen05.cp.GROUP.128x256b [tmem], a"])
def test_a_tile_refilled_under_the_tensor_core_races(pair, block, work):
    refill = f"setp.eq.u32 p, block, {block}; @p st.shared.b32 [tiles+64], 0;\n"
    body = f"{start(pair)}@issuer {work};\n@issuer COMMIT\nSYNC\n{wait('done')}{refill}SYNC"
    run(body, pair=pair)
    with reported("race", "[tiles+64]", "[tmem], a", buffer="tiles", block=block):
        run(body, wait("done") + refill, refill + wait("done"), pair=pair)


@pytest.mark.parametrize(("pair", "block"), [(False, 0), (True, 1)])
def test_a_tile_needs_a_proxy_fence(pair, block):
    unfenced = f"setp.eq.u32 p, block, {block}; @!p fence.proxy.async;"
    with reported("race", FIRST, "st.shared.v4", match="no proxy fence"):
        run(two_products(pair), "fence.proxy.async;", unfenced, pair=pair)


@pytest.mark.parametrize("user", [LOAD, f"SYNC @issuer {MMA} {FIRST};"])
def test_a_store_must_be_waited_for(user):
    body = f"{start()}{STORE}\n{WAIT_ST}\n{user}\n@issuer COMMIT\n{wait('done')}SYNC"
    run(body)
    with reported("race", user[-10:], STORE, match="wait::st"):
        run(body, WAIT_ST, "")


def two_warpgroups(body):
    text = kernel(body + "\nSYNC").replace("block, 128, t", "block, 256, t")
    out = np.zeros((256, COLUMNS), np.uint32)
    nv.load_ptx(text)["k"][1, 256](np.ones(SHARED_BYTES // 2, np.float16), out)
    return out[:, 0]


def test_warpgroups_share_lanes():
    body = f"setp.lt.u32 p, t, 128;\n@p {STORE}\nSYNC\n@!p {LOAD}\n@!p st.global.b32 [row], v0;"
    assert (two_warpgroups(body)[128:] == np.arange(128)).all()
    handed_back = body.replace(LOAD, f"{LOAD}\nSYNC\n@p {STORE}\n{WAIT_ST}")
    assert (two_warpgroups(handed_back)[128:] == np.arange(128)).all()
    with reported("race", STORE, LOAD):
        two_warpgroups(handed_back.replace("SYNC", f"{WAIT_ST} SYNC", 1))
    with reported("race", LOAD, STORE):
        two_warpgroups(body.replace("SYNC", WAIT_ST))
    two_warpgroups(STORE.replace("{t}", "{own}") + WAIT_ST)
    with reported("race", STORE, STORE):
        two_warpgroups(STORE + WAIT_ST)


def test_one_threads_work_runs_in_order_and_anothers_once_it_follows():
    """The copy writes A, the product reads it, and the next copy refills it."""
    copy = "tcgen05.cp.GROUP.128x256b [tmem+32], a;"
    body = f"""{start()}@issuer {copy}
SYNC setp.eq.u32 p, t, 32; @!p bra skip;
{MMA} [tmem+32], a, shape, no;
{copy}
COMMIT
skip:
{wait("done")}{LOAD}
st.global.b32 [row], v0; st.shared.b32 [tiles], 0; SYNC"""
    assert (run(body)[..., 0].view(np.float32) == 16).all()
    with reported("race", "[tmem+32], a, shape", "tcgen05.cp"):
        run(body, "SYNC setp.eq.u32 p, t, 32;", f"{wait('free')}setp.eq.u32 p, t, 32;")


def test_a_sum_onto_unwritten_columns_is_reported_where_it_is_stored():
    with reported("uninitialized", SECOND, "st.global.b32 [row], v0", match="enable-input-d"):
        run(two_products(), FIRST, SECOND)


def test_unwritten_rows_spoil_only_their_own_sums():
    half = "setp.lt.u32 p, i, 4096", "setp.lt.u32 p, i, 2048"
    clipped = ("st.global.b32 [row", "setp.lt.u32 p, t, 64; @p  st.global.b32  [row") * 2
    assert (run(two_products(), *half, *clipped)[0, :64, :2].view(np.float32) == [16, 32]).all()
    with reported("uninitialized", FIRST, "st.global.b32 [row], v0", buffer="tiles"):
        run(two_products(), *half)


def test_an_undefined_half_of_a_register_stays_undefined_in_tensor_memory():
    body = f""".reg .b16 low, high;
ld.shared.b16 high, [tiles];
cvt.u16.u32 low, t; mov.b32 v1, {{low, high}};
tcgen05.st.sync.aligned.16x64b.x1.unpack::16b.b32 [own], {{v1}}; {WAIT_ST}
tcgen05.ld.sync.aligned.16x64b.x1.pack::16b.b32 {{v0}}, [own]; {WAIT_LD}
mov.b32 {{low, high}}, v0;
st.global.b16 [row], low; SYNC"""
    assert (run(body)[0, :, 0] == np.arange(128)).all()
    with reported("uninitialized", "ld.shared.b16", "st.global"):
        run(body, "[row], low", "[row], high")


@pytest.mark.parametrize(
    ("kind", "address", "match"),
    [
        ("out-of-bounds", "[tmem]", "lanes 0 to 31 .* only 32 to 63"),
        ("misaligned", "[own+1048576]", "lanes 16 to 47"),
        ("out-of-bounds", f"[own+{COLUMNS}]", f"has not allocated column {COLUMNS}"),
        ("out-of-bounds", "[own+512]", "has not allocated column 512"),
        ("illegal", "[t]", "different addresses"),
    ],
)
def test_a_load_from_a_bad_address_is_refused(kind, address, match):
    with reported(kind, "tcgen05.ld", match=match):
        run(LOAD.replace("[own]", address))


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        (descriptor(128, 16), descriptor(256, 16), "M is 256 and N is 16"),
        (descriptor(128, 16), descriptor(128, 264), r"8, 16, 24, 32, 40, \.\.\., 256"),
        (descriptor(128, 16), descriptor(128, 16, a=2), "type of A is 2"),
        (descriptor(128, 16), descriptor(128, 16, 1, 1, 0), "bf16 is summed in f16"),
        (descriptor(128, 16), descriptor(128, 16, at23=1), "bit 23 is set"),
        (descriptor(128, 16), descriptor(128, 16, at2=1), "A is sparse"),
        (TILE, TILE - (1 << 46), "fixed bits"),
        (TILE, TILE | 3 << 61, "mode 3 does not exist"),
        (TILE, TILE | 1 << 61, "does not suit"),
        (TILE, TILE | 1 << 52, "LBO an address"),
        (TILE, TILE | 1 << 52 | 2 << 61, "needs sm_103a"),
        (MMA, MMA.replace("[tmem]", "[tmem+2097152]"), "lane 32"),
    ],
)
def test_a_bad_operand_of_a_product_is_refused(old, new, match):
    with reported("illegal", FIRST, match=match):
        run(two_products(), str(old), str(new))


def test_metadata_that_names_one_element_twice_is_refused():
    shared, tmem = np.ones((1, SHARED_BYTES // 2), np.float16), np.zeros((1, 128, COLUMNS), "u4")
    text = f"tcgen05.mma.sp.GROUP.kind::f16 [tmem], a, a, [tmem+8], {descriptor(128, 8, at2=1)}, no"
    assert not tcgen05.issue(text, shared * 0, tmem, TILE).any()
    with reported("illegal", "tcgen05.mma.sp", match="0b0000"):
        tcgen05.issue(text, shared, tmem, TILE)


ALLOCATE = "@first_warp tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [tiles], "
DEALLOCATE = "@first_warp tcgen05.dealloc"
RELINQUISH = "@first_warp tcgen05.relinquish"


@both
def test_a_second_allocation_follows_the_first(pair):
    body = f"""{ALLOCATE}64; SYNC ld.shared.b32 v0, [tiles]; st.global.b32 [row], v0;
{DEALLOCATE}.GROUP.sync.aligned.b32 v0, 64;"""
    assert (run(body, RELINQUISH, "//", pair=pair)[..., 0] == COLUMNS).all()
    with reported("illegal", "[tiles], 64", "relinquish", match="given up its right"):
        run(body, pair=pair)


def test_columns_that_are_not_freed_leak():
    with reported("illegal", "tcgen05.alloc", "ret", match="leak: .* 256 columns"):
        run("", DEALLOCATE, "//")
    with reported("illegal", "tcgen05.alloc", "ret", match="leak: .* 128 columns"):
        run("", f"tmem, {COLUMNS};", "tmem, 128;")


def test_an_allocation_that_can_never_be_served_is_a_deadlock():
    with reported("deadlock", "[tiles], 256", "[slot], 256", match="holds 512 of the 512"):
        run(f"{ALLOCATE}256;\n{ALLOCATE}256;", RELINQUISH, "//")


@pytest.mark.parametrize(
    ("body", "line", "match"),
    [
        (f"{ALLOCATE}48;", "48", "power of two"),
        (f"{ALLOCATE}512;", "512", "must not grow"),
        ("add.u32 tmem, tmem, 32;", "dealloc", "no allocation starts"),
        ("setp.lt.u32 first_warp, t, 64;", "dealloc", "once, in one warp"),
    ],
)
def test_a_bad_allocation_is_refused(body, line, match):
    with reported("illegal", line, match=match):
        run(body, RELINQUISH, "//")


def test_one_lane_cannot_allocate():
    with reported("deadlock", "tcgen05.alloc", match="divergent"):
        run("", "first_warp, t, 32", "first_warp, t, 1")


def test_columns_are_freed_only_after_every_use():
    with reported("race", "dealloc", "[own+15]", match="frees column 15"):
        run(two_products(), "SYNC // last", "")
    with reported("race", "dealloc", FIRST):
        run(f"{start()}@issuer {MMA} {FIRST};\n@issuer COMMIT\nSYNC")
    freed = f"{DEALLOCATE}.GROUP.sync.aligned.b32 tmem, {COLUMNS};\nSYNC\n{STORE}"
    with reported("out-of-bounds", STORE, "dealloc"):
        run(freed)


def test_a_pair_that_frees_on_both_sides_of_a_barrier_deadlocks():
    """The PTX manual's table 48."""
    early = f"""setp.eq.and.u32 p, rank, 1, first_warp;
@p tcgen05.dealloc.GROUP.sync.aligned.b32 tmem, {COLUMNS};"""
    with pytest.raises(nv.KernelError, match=r"waits for a warp of its peer, block \(0, 0, 0\)"):
        run(f"{early}\nSYNC setp.eq.and.u32 first_warp, rank, 0, first_warp;", pair=True)


def test_a_pair_needs_its_peer():
    leaves = "setp.eq.u32 p, rank, 1; @p ret;\n"
    with reported("deadlock", "tcgen05.alloc", match="has exited"):
        run("", "mov.u32 at, tiles;", f"{leaves}mov.u32 at, tiles;", pair=True)
    with reported("illegal", "tcgen05.alloc", match="leak", block=1):
        run(leaves, pair=True)
    with reported("illegal", "tcgen05.alloc", match="needs a pair of blocks"):
        tcgen05.launch(kernel("", pair=True))
    with pytest.raises(nv.CompileError, match=r"the same \.cta_group"):
        run("@issuer tcgen05.shift.cta_group::1.down [tmem];", pair=True)


def test_a_block_must_outlive_a_commit_to_its_mbarrier():
    commit = "tcgen05.commit.GROUP.mbarrier::arrive::one.multicast::cluster.b64 [done], both;"
    body = f"""@issuer tcgen05.shift.GROUP.down [tmem];
@issuer {commit}
{wait("done")}"""
    body = f"{STORE}{WAIT_ST}barrier.cluster.arrive; barrier.cluster.wait;\n{body}SYNC"
    nv.load_ptx(kernel(body))["k"].configure(grid=2, block=128, cluster=2)(None, None)
    body = body.replace(wait("done"), f"setp.eq.u32 p, rank, 1; @p bra on;\n{wait('done')}on:\n")
    with reported("race", "tcgen05.shift", match="or its commit", block=1):
        nv.load_ptx(kernel(body))["k"].configure(grid=2, block=128, cluster=2)(None, None)


@both
def test_a_profile_counts_operations_and_bytes(pair):
    with devices.simulator().profile() as launches:
        run(two_products(pair), pair=pair)
    lines = launches[0].lines.values()
    product, load = (next(n for n in lines if text in n.ptx.text) for text in (FIRST, LOAD))
    rows = 128 << pair
    assert (product.flops, product.tensor_memory_bytes) == (2 * rows * 16 * 16, rows * 16 * 4)
    assert (load.flops, load.tensor_memory_bytes) == (0, rows * 4)


@nv.kernel
def square(x, out, waits: nv.Const[bool]):
    tile, done = nv.shared((128, 16), nv.f16, swizzle=32), nv.mbarrier(1)
    acc = nv.tensor_memory((128, 128))
    nv.copy(tile, x)
    nv.fence_async_proxy()
    nv.sync_threads()
    if nv.warp_idx == 0 and nv.elect_one():
        acc[...] = tile @ tile.T
        done.arrive_after_products()
    if waits:
        done.wait(0)
    nv.sync_threads()
    acc.load().store(out)


def test_a_report_names_both_python_lines():
    x, out = np.arange(2048).reshape(128, 16) % 7, np.zeros((128, 128), np.float32)
    square[1, 128](x.astype(np.float16), out, True)
    np.testing.assert_array_equal(out, x @ x.T)
    with reported("race", "acc.load()", "tile @ tile.T", buffer="tensor memory"):
        square[1, 128](x.astype(np.float16), out, False)
