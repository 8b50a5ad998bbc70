"""Litmus tests of PTX's memory model: each program is right, or races, by chapter 8."""

import contextlib

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.sim.checks import history, shadow
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim

SHARED = ".shared .align 16 .b64 m[2]; .shared .align 16 .b32 s[8];"
WORDS = {
    "write": "st.global.b32 [base], 7;",
    "read": "ld.global.b32 b, [base];",
    "sync": "bar.sync 0;",
    "init": "mbarrier.init.shared.b64 [m], 1;",
    "arrive": "mbarrier.arrive.shared.b64 _, [m];",
    "cluster": "barrier.cluster.arrive; barrier.cluster.wait;",
    "peer": "mov.u32 d, m; mapa.shared::cluster.u32 d, d, 1;",
}


def until(access, value=1, flag=4):
    operand = {"atom": ", 0"}.get(access[:4], "")
    return f"{{ L: {access}.b32 a, [base+{flag}]{operand}; setp.ne.u32 q, a, {value}; @q bra L; }}"


def wait(qualifiers=""):
    return f"{{ L: mbarrier.try_wait.parity{qualifiers}.shared.b64 q, [m], 0; @!q bra L; }}"


def run(*parts, races, match=None, grid=4, block=64, **shape):
    """A part is code for all, or a thread's number in the grid, or a range of them, and code."""
    lines = ["mov.u32 c, %ctaid.x; mov.u32 d, %ntid.x; mad.lo.u32 c, c, d, t;"]
    for index, part in enumerate(parts):
        who, *code = (range(grid * block), part) if isinstance(part, str) else part
        who = range(who, who + 1) if isinstance(who, int) else who
        lines += [f"sub.u32 r7, c, {who.start}; setp.ge.u32 p, r7, {len(who)}; @p bra SKIP{index};"]
        lines += [*(WORDS.get(each, each) for each in code), f"SKIP{index}:"]
    with reported("race", "", match=match) if races else contextlib.nullcontext():
        return run_ptx(ptx("\n".join(lines), SHARED), grid=grid, block=block, **shape)


def release(scope="gpu", flag=4):
    return f"st.release.{scope}.b32 [base+{flag}], 1;"


RELAXED, ACQUIRE = "st.relaxed.gpu.b32 [base+4], 1;", until("ld.acquire.gpu")
FENCE, POLL = "fence.acq_rel.gpu;", until("ld.relaxed.gpu")


@pytest.mark.parametrize("reader", [1, 32, 192], ids=["lane", "warp", "block"])
@pytest.mark.parametrize(
    ("sender", "receiver", "races"),
    [
        (["write", release()], [ACQUIRE], False),
        (["write", FENCE, RELAXED], [POLL, FENCE], False),
        (["write", FENCE, "red.add.u32 [base+4], 1;"], [until("atom.acquire.or")], False),
        (["write", "st.release.gpu.b32 [base+4], 2;", RELAXED], [ACQUIRE], False),
        ([release(), "write"], [ACQUIRE], True),
        ([FENCE, "write", RELAXED], [ACQUIRE], True),
        (["write", release(flag=8), RELAXED], [ACQUIRE], True),
        (["write", "fence.acquire.gpu;", RELAXED], [ACQUIRE], True),
        (["write", release()], [FENCE, POLL], True),
        (["write", release()], [until("ld.volatile")], True),
        (["write", release()], [until("atom.or")], True),
        (["write", release()], ["red.or.b32 [base+4], 0;", FENCE], True),
        (["write", release()], [POLL, "ld.acquire.gpu.b32 a, [base+8];"], True),
    ],
)
def test_release_and_acquire_patterns(sender, receiver, races, reader):
    run((0, *sender), (reader, *receiver, "read"), races=races)


@pytest.mark.parametrize("fenced", [False, True])
@pytest.mark.parametrize("distance", range(3))
@pytest.mark.parametrize("scopes", [(0, 0), (0, 2), (2, 0), (1, 1), (1, 2), (2, 2)])
def test_scopes(scopes, distance, fenced):
    first, second = (("cta", "cluster", "gpu")[each] for each in scopes)
    sender, receiver = [release(first)], [until(f"ld.acquire.{second}")]
    if fenced:
        sender, receiver = [f"fence.sc.{first};", RELAXED], [POLL, f"fence.sc.{second};"]
    reader, races = (32, 64, 128)[distance], distance > min(scopes)
    run((0, "write", *sender), (reader, *receiver, "read"), races=races, cluster=2)


@pytest.mark.parametrize(
    ("scope", "threads", "races"),
    [("cta", 64, False), ("cta", 65, True), ("cluster", 128, False), ("cluster", 129, True)],
)
def test_atomics_beyond_their_scope(scope, threads, races):
    add = f"red.{scope}.add.u32 [base], 1;"
    data = run((range(threads), add, add), races=races, match="too narrow a scope", cluster=2)
    assert races or data[0] == 2 * threads


@pytest.mark.parametrize(
    ("middle", "races"),
    [
        ([POLL, "red.add.u32 [base+4], 1;"], False),
        ([POLL, "st.relaxed.gpu.b32 [base+4], 2;"], True),
        ([ACQUIRE, "st.release.gpu.b32 [base+4], 2;"], False),
        ([POLL, "st.release.gpu.b32 [base+4], 2;"], True),
    ],
)
def test_a_third_thread_passes_the_flag_on(middle, races):
    last = 128, until("ld.acquire.gpu", 2), "read"
    run((0, "write", release()), (64, *middle), last, races=races)


@pytest.mark.parametrize("barriers", [(1, 1), (0, 1), (1, 0)])
@pytest.mark.parametrize("barrier", ["bar.warp.sync -1;", "bar.warp.sync 3;", "sync"])
def test_a_lane_speaks_for_others_only_after_a_barrier(barrier, barriers):
    width = 2 if "3" in barrier else 64
    before, after = ([(range(64 * i, 64 * i + width), barrier)] * barriers[i] for i in range(2))
    parts = (1, "write"), *before, (0, release()), (64, ACQUIRE), *after, (65, "read")
    run(*parts, races=not all(barriers))


BLOCK_0, BLOCK_1 = range(64), range(64, 128)


@pytest.mark.parametrize("barrier", ["sync", "bar.sync 1, 64;", "bar.warp.sync -1;"])
@pytest.mark.parametrize(
    ("before", "after", "races"),
    [
        ([(1, "write", FENCE)], [(65, FENCE, "read")], False),
        ([(1, "write"), (BLOCK_0, FENCE)], [(range(64, 96), FENCE, "read")], False),
        ([(1, "write")], [(65, FENCE, "read")], True),
        ([(1, FENCE, "write")], [(65, FENCE, "read")], True),
        ([(1, "write"), (2, FENCE)], [(65, FENCE, "read")], True),
        ([(1, "write", "fence.sc.cta;")], [(65, FENCE, "read")], True),
        ([(1, "write", FENCE)], [(65, "read")], True),
        ([(1, "write", FENCE)], [(66, FENCE), (65, "read")], True),
        ([(1, "write", FENCE)], [(65, "fence.sc.cta;", "read")], True),
    ],
)
def test_a_barrier_between_a_fence_and_another_threads_flag(before, after, barrier, races):
    flag = (BLOCK_0, barrier), (0, RELAXED), (64, POLL), (BLOCK_1, barrier)
    run(*before, *flag, *after, races=races, grid=2)


@pytest.mark.parametrize("scopes", [("gpu", "gpu"), ("cluster", "gpu"), ("gpu", "cluster")])
def test_a_cluster_barrier_between_a_fence_and_another_blocks_flag(scopes):
    first, second = (f"fence.sc.{scope};" for scope in scopes)
    sender = (65, "write", first), (range(128), "cluster"), (0, RELAXED)
    receiver = (128, POLL), (range(128, 256), "cluster"), (193, second, "read")
    run(*sender, *receiver, races="cluster" in scopes, cluster=2)


@pytest.mark.parametrize(
    ("arriver", "waiter", "races"), [(1, 33, False), (0, 33, True), (1, 32, True)]
)
def test_an_mbarrier_orders_only_the_lanes_that_use_it(arriver, waiter, races):
    parts = (1, "write"), (arriver, "arrive"), (waiter, wait()), (33, "read")
    run((0, "init"), "sync", *parts, races=races, grid=1)


@pytest.mark.parametrize("count", [64, 96])
def test_arrivals_past_the_count_belong_to_the_next_phase(count):
    start = (0, f"mbarrier.init.shared.b64 [m], {count};"), "sync"
    run(*start, "read", "arrive", (0, wait(), "write"), races=count < 96, grid=1, block=96)


@pytest.mark.parametrize("left_out", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("access", ["read", "red.add.u32 [base], 1;"])
@pytest.mark.parametrize("by", [1, 32, 64], ids=["lanes", "warps", "blocks"])
@pytest.mark.parametrize("budget", [history.BUDGET, 0], ids=["listed", "thinned"])
def test_every_earlier_access_is_remembered(by, access, left_out, budget, monkeypatch):
    monkeypatch.setattr(history, "BUDGET", budget)
    monkeypatch.setattr(shadow, "BUDGET", budget)
    orders = ["relaxed" if each == left_out else "release" for each in range(5)]
    parts = [(by * i, access, f"red.{x}.gpu.add.u32 [base+4], 1;") for i, x in enumerate(orders)]
    run(*parts, (350, until("ld.acquire.gpu", 5), "write"), races=left_out is not None, grid=6)


@pytest.mark.parametrize("weak", ["read", "write"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "atomic", ["atom.cas.b32 a, [base], 5, 6;", "st.relaxed.gpu.b32 [base], 7;"]
)
def test_a_plain_access_races_with_an_atomic(atomic, weak, order):
    run(*[(0, weak), (32, atomic)][::order], races=True)


@pytest.mark.parametrize(
    ("operation", "races"), [("atom.add.u32 a,", False), ("red.add.u32", True)]
)
def test_a_thread_follows_the_atomics_that_it_observed(operation, races):
    add = "red.add.u32 [base], 1;"
    run((range(64, 256), add), (0, f"{operation} [base], 1;", "write"), races=races)


@pytest.mark.parametrize("other", ["read", "st.global.b32 [base], 6;"])
def test_writes_of_one_value_each_follow_what_came_before(other):
    run((0, other, "write"), (32, "write"), races=True)


def test_a_write_follows_all_the_writes_of_the_value_before():
    first = (0, "write"), (32, "write")
    run(*first, (0, "read"), (32, "read"), races=False)
    run(*first, (0, "st.global.b32 [base], 6;"), races=True)
    run(*first, (32, "st.global.b32 [base], 6;"), races=True)


@pytest.mark.parametrize("last", ["sync", "bar.warp.sync -1;"])
def test_a_whole_block_reads_a_whole_blocks_atomics(last):
    run("red.add.u32 [base], 1;", last, "read", races=last != "sync", grid=1, block=1024)


@pytest.mark.parametrize(
    "access",
    [
        "st.shared::cluster.b32 [d+8], 1;",
        "red.shared::cluster.add.u32 [d+8], 1;",
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [d];",
    ],
)
def test_another_block_must_be_known_to_have_started(access):
    start = (64, "init", "st.shared.b32 [m+8], 0;")
    run(start, "cluster", (0, "peer", access), "cluster", races=False, grid=2, cluster=2)
    run(start, (0, "peer", access), "cluster", races=True, match="started", grid=2, cluster=2)


@pytest.mark.parametrize(
    ("first", "arrival", "after", "races"),
    [
        (["write"], ".release.cluster", [wait(".acquire.cluster")], False),
        (["write"], ".release.cluster", [wait()], True),
        (["write"], "", [wait(".acquire.cluster")], True),
        (["write"], ".release.cluster", [wait(".relaxed.cluster")], True),
        (["write", FENCE], ".relaxed.cluster", [wait(".relaxed.cluster"), FENCE], False),
        (["write", FENCE], ".relaxed.cluster", [wait(), FENCE], True),
        (["write", FENCE], ".relaxed.cta", [wait(".acquire.cluster")], True),
        (["read"], "", [wait()], False),
    ],
)
def test_an_arrival_from_another_block(first, arrival, after, races):
    arrive = f"mbarrier.arrive{arrival}.shared::cluster.b64 _, [d];"
    parts = (0, *first, "peer", arrive), (64, *after, "st.global.b32 [base], 6;")
    run((64, "init"), "cluster", *parts, "cluster", races=races, grid=2, cluster=2)


@pytest.mark.parametrize(("waiter", "races"), [(0, False), (1, True)])
def test_a_thread_waits_for_its_own_copies_alone(waiter, races):
    copy = 0, "cp.async.ca.shared.global [s], [base], 4; cp.async.commit_group;"
    read = "bar.warp.sync -1; ld.shared.b32 a, [s];"
    run(copy, (waiter, "cp.async.wait_all;"), read, races=races, grid=1, block=32)
    run(copy, "cp.async.wait_all;", (waiter, "ld.shared.b32 a, [s];"), races=races, grid=1)


@pytest.mark.parametrize(
    ("fence", "races"), [("", True), ("fence.proxy.async.global;", True), ("fence.proxy.async;", 0)]
)
@pytest.mark.parametrize("write", ["st.shared.b32 [s], 1;", "st.volatile.shared.b32 [s], 1;"])
def test_a_bulk_copy_overwrites_a_threads_write_only_after_a_proxy_fence(write, fence, races):
    copy = """mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [s], [base], 16, [m];"""
    parts = (32, write, fence), "sync", (0, "init", copy, wait())
    run(*parts, races=races, match="no proxy fence", grid=1)


@pytest.mark.parametrize("barrier", ["sync", ""])
def test_an_mbarrier_is_invalidated_after_its_last_use(barrier):
    parts = (0, "init", "arrive"), "sync", wait(), barrier, (0, "mbarrier.inval.shared.b64 [m];")
    run(*parts, races=not barrier, grid=1)


@pytest.mark.parametrize("waited", [49, 48, 17, 9])
def test_each_of_many_mbarriers_has_its_own_copies(waited):
    @nv.kernel
    def fetch(source: nv.TensorMap, out, waited):
        tiles, full = nv.shared((50, 1, 32), nv.f32), nv.mbarriers(50)
        for row in range(50):
            full[row].arrive(expect_bytes=source.tile.nbytes)
            source.load(tiles[row], (row, 0), full[row])
        full[waited].wait(0)
        out[0] = tiles[49, 0, 0]
        for row in range(50):
            full[row].wait(0)

    x, out = np.arange(1600, dtype="f").reshape(50, 32), np.zeros(1, "f")
    with reported("race", "out[0] =") if waited != 49 else contextlib.nullcontext():
        fetch[1, 1](nv.TensorMap(x, (1, 32), None), out, waited)
        assert out[0] == x[49, 0]


@pytest.mark.parametrize("scopes", [("cta", "gpu"), ("gpu", "cta")])
def test_an_atomic_load_beyond_a_scope(scopes):
    store, load = f"st.relaxed.{scopes[0]}.b32 [base+4], 1;", until(f"ld.relaxed.{scopes[1]}")
    run((0, store), (64, load), races=True, match="too narrow a scope")


@pytest.mark.parametrize("fence", ["fence.acquire.cta;", ""])
def test_a_relaxed_wait_needs_a_fence(fence):
    parts = (0, "write", "arrive"), (32, wait(".relaxed.cta"), fence, "read")
    run((0, "init"), "sync", *parts, races=not fence, grid=1)


def test_lanes_meet_only_with_the_same_mask():
    early = range(2, 32), "bar.warp.sync -1;", "read"
    pair = (range(2), "bar.warp.sync 3;"), (0, "write"), (range(2), "bar.warp.sync -1;")
    run(early, *pair, races=False, grid=1)


@pytest.mark.parametrize(
    ("scope", "reader", "races"), [("cta", 32, False), ("cta", 64, True), ("cluster", 64, False)]
)
def test_a_fence_before_a_relaxed_cluster_barrier(scope, reader, races):
    barrier = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    run((0, "write", f"fence.sc.{scope};"), barrier, (reader, "read"), races=races, cluster=2)


WORD, WIDE = "red.add.u32 [base+4], 1;", "red.add.u64 [base], 1;"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("one", "other", "races"),
    [
        (WORD, WIDE, True),
        (WORD, "ld.relaxed.gpu.b64 x, [base];", True),
        (WORD, "ld.relaxed.gpu.v2.b32 {a, b}, [base];", False),
        (WORD, "ld.relaxed.gpu.b16 h, [base+6];", False),
        (WORD, "red.add.u64 [base+8], 1;", False),
        ("ld.relaxed.gpu.b32 a, [base];", "ld.relaxed.gpu.b64 x, [base];", False),
    ],
)
def test_atomics_of_two_sizes(one, other, order, races):
    first, second = [one, other][::order]
    run((0, first), (64, second), races=races, match="a difference in size")
    run((0, first), "sync", (32, second, first), races=False)


@pytest.mark.parametrize(("second", "races"), [(8, False), (7, True), (4, True)])
@pytest.mark.parametrize(
    "poll",
    [
        "ld.acquire.gpu.b32 a, [base]",
        "atom.acquire.gpu.add.u32 a, [base], 0",
        "atom.acquire.gpu.cas.b32 a, [base], d, d",
    ],
)
def test_a_grid_barrier_that_opens_early(poll, second, races, monkeypatch):
    monkeypatch.delenv("NVDSL_SIM_SEED", raising=False)

    def barrier(count):
        wait = f"{{ L: {poll}; setp.lt.u32 q, a, {count}; @q bra L; }}"
        return "red.release.gpu.add.u32 [base], 1;", wait

    mine = "mad.wide.u32 x, c, 4, base; st.global.b32 [x+4], 1;"
    theirs = "xor.b32 d, c, 1; mad.wide.u32 x, d, 4, base; ld.global.b32 b, [x+4];"
    run(*barrier(4), mine, *barrier(second), theirs, *barrier(12), races=races, block=1)


@pytest.mark.parametrize("scope", ["gpu", "cta"])
def test_an_atomic_passes_on_only_a_release_from_within_its_scope(scope):
    relay = POLL, f"red.relaxed.{scope}.add.u32 [base+4], 1;"
    reader = until("ld.acquire.gpu", value=2), "read"
    run((0, "write", release()), (64, *relay), "sync", (96, *reader), races=scope == "cta")


@pytest.mark.parametrize("count", ["", ", 32"])
def test_a_warp_that_exited_is_no_part_of_a_counted_barrier(count):
    rest = range(32, 64)
    parts = (0, "write"), (range(32), "ret;"), (rest, f"bar.sync 1{count};"), (32, "read")
    run(*parts, races=bool(count), grid=1)


@pytest.mark.parametrize(("scope", "reader"), [("cta", 32), ("gpu", 64)])
@pytest.mark.parametrize("count", [1, 2])
def test_a_wait_for_too_low_a_count(count, scope, reader, monkeypatch):
    monkeypatch.delenv("NVDSL_SIM_SEED", raising=False)
    step = f"red.release.{scope}.add.u32 [base+4], 1;"
    poll = f"{{ L: ld.acquire.{scope}.b32 a, [base+4]; setp.lt.u32 q, a, {count}; @q bra L; }}"
    run((0, step, "write", step), (reader, poll, "read"), races=count == 1)


@pytest.mark.parametrize("order", ["", ".relaxed.cta"])
def test_a_relaxed_arrival_does_not_pass_on_an_observed_write(order):
    start = (0, "init"), "sync", (1, "red.relaxed.cta.add.u32 [base], 1;")
    arrive = f"mbarrier.arrive{order}.shared.b64 _, [m];"
    relay = 32, until("ld.relaxed.cta", flag=0), arrive
    run(SHARED, *start, relay, (2, wait(), "read"), races=bool(order), grid=1)
