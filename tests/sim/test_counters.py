"""What a profile counts for each line."""

import numpy as np
import pytest

from nvdsl.sim import Simulator
from tests.sim.support import launch, ptx, upload


def counts(statement, before=""):
    """For one statement, run by two warps."""
    simulator = Simulator()
    text = ptx(f"{before}\n{statement}", ".shared .align 16 .b32 s[4096];")
    with simulator.profile() as launches:
        launch(simulator, text, upload(simulator, np.zeros(4096, np.int32)), block=64)
    (profile,) = launches
    assert profile.image.ptx == text
    return profile.lines[text.split("\n").index(statement) + 1]


@pytest.mark.parametrize(("stride", "sectors", "used"), [(0, 1, 4), (4, 4, 128), (128, 32, 128)])
def test_sectors(stride, sectors, used):
    line = counts("ld.global.b32 a, [x];", f"mad.wide.u32 x, t, {stride}, base;")
    assert (line.global_sectors, line.global_bytes) == (2 * sectors, 2 * used)


@pytest.mark.parametrize(
    ("store", "stride", "passes", "ideal"),
    [
        ("b32 [b], 0", 0, 1, 1),
        ("b32 [b], 0", 4, 1, 1),
        ("b32 [b], 0", 128, 32, 1),
        ("b32 [b], 0", 132, 1, 1),
        ("v4.b32 [b], {0, 0, 0, 0}", 16, 4, 4),
        ("v4.b32 [b], {0, 0, 0, 0}", 32, 8, 4),
    ],
)
def test_bank_conflicts(store, stride, passes, ideal):
    line = counts(f"st.shared.{store};", f"mov.u32 b, s; mad.lo.u32 b, t, {stride}, b;")
    assert (line.shared_wavefronts, line.ideal_shared_wavefronts) == (2 * passes, 2 * ideal)


@pytest.mark.parametrize("statement", ["bar.sync 0;", "bar.warp.sync -1;"])
def test_a_wait_is_counted_once(statement):
    assert counts(statement).warp_instructions == 2


def test_lanes_and_operations():
    before = "setp.ge.u32 p, t, 40; @p ret; setp.lt.u32 q, t, 10;"
    line = counts("@q fma.rn.f32 a, a, a, a;", before)
    assert (line.warp_instructions, line.issued_lanes, line.active_lanes) == (2, 40, 10)
    assert line.flops == 20
