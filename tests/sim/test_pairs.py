"""Shared addresses in a cluster, and TMA loads that signal the other block of a pair."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim
on_b200 = pytest.mark.nvdsl_on("b200")

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


def test_a_blocks_own_addresses_hold_its_rank():
    body = f"""
    mov.u32 r0, %ctaid.x; mov.u32 a, s; st.shared.u32 [a], r0; {SYNC}
    and.b32 b, a, 0xFEFFFFFF; ld.shared::cluster.u32 c, [b]; getctarank.shared::cluster.u32 d, b;
    mapa.shared::cluster.u32 r1, b, r0; sub.u32 r1, r1, a; shr.u32 a, a, 24;
    mad.wide.u32 x, r0, 16, base; st.global.v4.u32 [x], {{a, c, d, r1}}; {SYNC}"""
    data = run_ptx(ptx(body, ".shared .u32 s;"), np.zeros((4, 4), np.int32), 4, 1, cluster=4)
    assert data.tolist() == [[rank, rank & 2, rank & 2, 0] for rank in range(4)]


def paired_load(copy, mask=""):
    """Each block gets a row of 128 bytes, and only the first block of each pair has an mbarrier."""
    body = f"""
    ld.param.u64 y, [map]; mov.u32 r0, %ctaid.x; mov.u32 a, m; and.b32 b, a, 0xFEFFFFFF;
    setp.eq.u32 p, t, 0; setp.eq.and.u32 q, a, b, p;
    @q mbarrier.init.shared.b64 [m], 1; @q mbarrier.arrive.expect_tx.shared.b64 _, [m], 256; {SYNC}
    and.b32 r1, r0, 1; mov.b32 r2, 5; shl.b32 r2, r2, r1; cvt.u16.u32 h, r2;
    setp.lt.and.u32 p, r0, {2 if mask else 4}, p;
    @p {copy} [s], [y, {{0, r0}}], [b]{mask};
    @!q bra DONE; WAIT: mbarrier.try_wait.parity.shared.b64 p, [m], 0; @!p bra WAIT;
    DONE: {SYNC}
    mov.u32 c, s; mad.lo.u32 c, t, 4, c; ld.shared.u32 c, [c];
    mad.wide.u32 x, r0, 128, own; st.global.u32 [x], c;"""
    text = ptx(body, ".shared .align 128 .b8 s[128]; .shared .align 8 .b64 m;")
    text = text.replace("sm_90a", "sm_100a").replace(" data)", " data, .param .u64 map)")
    rows, out = np.arange(128, dtype=np.int32).reshape(4, 32), np.zeros((4, 32), np.int32)
    launch = nv.load_ptx(text)["k"].configure(grid=4, block=32, cluster=4)
    launch(out, nv.TensorMap(rows, (1, 32), None))
    return rows, out


@on_b200
def test_both_blocks_of_a_pair_signal_the_first():
    rows, out = paired_load(f"{LOAD}.cta_group::2")
    np.testing.assert_array_equal(out, rows)


@on_b200
def test_a_multicast_signals_the_first_block_of_each_pair_that_it_reaches():
    rows, out = paired_load(f"{LOAD}.multicast::cluster.cta_group::2", ", h")
    np.testing.assert_array_equal(out, rows[[0, 1, 0, 1]])


@on_b200
@pytest.mark.parametrize("group", ["", ".cta_group::1"])
def test_otherwise_the_mbarrier_is_in_the_block_that_is_written(group):
    with reported("illegal", LOAD, match="rank 1, but its mbarrier is in that of rank 0"):
        paired_load(LOAD + group)
