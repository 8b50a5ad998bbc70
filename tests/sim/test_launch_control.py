"""Cluster launch control: blocks really are cancelled, and its rules are checked."""

import numpy as np
import pytest

from tests.sim.support import ptx, reported, run_ptx

pytestmark = [pytest.mark.nvdsl_sim, pytest.mark.nvdsl_on("b200")]

CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 q, [m], r1; @!q bra WAIT;"
#: Counts each block's work in the first row, and puts the block that did it in the second.
STEALING = f"""
.reg .b128 answer; .reg .pred first, leader;
setp.eq.u32 first, t, 0; mov.u32 r2, %cluster_ctarank; setp.eq.and.u32 leader, r2, 0, first;
@first mbarrier.init.shared.b64 [m], 1;
mov.u32 r0, %ctaid.x; mov.u32 r3, %ctaid.y; mov.u32 r4, %nctaid.x; mov.u32 r1, 0;
mad.lo.u32 r5, r3, r4, r0;
WORK:
@first mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;
{SYNC}
@leader {CANCEL}.multicast::cluster::all.b128 [s], [m];
mad.lo.u32 a, r3, r4, r0; mad.wide.u32 x, a, 4, base;
@first red.global.add.u32 [x], 1;
@first st.global.u32 [x+96], r5;
{WAIT}
xor.b32 r1, r1, 1;
ld.shared.b128 answer, [s];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer;
clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{r0, _, _, _}}, answer;
clusterlaunchcontrol.query_cancel.get_first_ctaid::y.b32.b128 r3, answer;
add.u32 r0, r0, r2;
@p bra WORK;
"""


def steal(body=STEALING, cluster=1, grid=(6, 4)):
    text = ptx(body, ".shared .align 16 .b8 s[16]; .shared .align 8 .b64 m;")
    text = text.replace("sm_90a", "sm_100a")
    return run_ptx(text, np.zeros((2, 24), np.int32), grid, 64, cluster=cluster)


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_small_grid_steals_and_does_each_block_once(cluster):
    counts, workers = steal(cluster=cluster)
    assert counts.tolist() == [1] * 24
    assert len(set(workers)) == 8
    assert (workers % cluster == np.arange(24) % cluster).all()


def test_under_seeds_a_block_is_sometimes_stolen_and_sometimes_not(monkeypatch):
    stolen = set()
    for seed in range(8):
        monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
        counts, workers = steal(cluster=2, grid=4)
        assert counts[:4].tolist() == [1] * 4
        stolen.add(workers[2] != 2)
    assert stolen == {False, True}


def test_the_response_is_read_only_after_its_mbarrier():
    with reported("race", "ld.shared.b128", "try_cancel"):
        steal(STEALING.replace(WAIT, ""))


def test_a_response_is_not_overwritten_before_the_other_block_has_it():
    body = STEALING.replace(SYNC, "bar.sync 0;").replace("WORK:", f"{SYNC} WORK:")
    with reported("race", "try_cancel", buffer="s"):
        steal(body, cluster=2)


def test_a_block_does_not_exit_with_a_response_on_its_way():
    with reported("race", "try_cancel", match="exits"):
        steal(STEALING.replace(WAIT, "ret;"))


def test_a_block_does_not_try_again_after_a_failure():
    with reported("illegal", "try_cancel", "is_canceled", match="seen a try fail"):
        steal(STEALING.replace("@p bra WORK", "bra WORK"), grid=1)


def test_a_failure_has_no_block_index():
    with reported("illegal", "get_first_ctaid", "st.global.u32 [own]", match="failed"):
        steal(STEALING + "@first st.global.u32 [own], r3;", grid=1)
