"""What the simulator reports across a grid barrier, and between overlapping kernels."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.device import Image

pytestmark = pytest.mark.nvdsl_sim


@nv.kernel
def exchange(x, out, fault: nv.Const[str]):
    i = nv.block_idx.x * 32 + nv.thread_idx.x
    x[i] = i
    if fault == "block barrier":
        nv.sync_threads()
    elif fault == "one block leaves" and nv.block_idx.x == 1:
        return
    else:
        nv.sync_grid()
    out[i] = x[95 - i]
    if fault == "overwrites":
        x[i] = 0


@pytest.mark.parametrize("seed", ["", "1", "2"])
def test_a_grid_barrier_holds_under_any_schedule(seed, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_SEED", seed)
    exchange[3, 32](np.zeros(96, int), out := np.zeros(96, int), "")
    assert out.tolist() == list(range(95, -1, -1))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("block barrier", "race"), ("overwrites", "race"), ("one block leaves", "deadlock")],
)
def test_faults_around_a_grid_barrier(fault, kind):
    with pytest.raises(nv.KernelError) as raised:
        exchange[3, 32](np.zeros(96, int), np.zeros(96, int), fault)
    assert raised.value.kind == kind
    assert ("every block must arrive" in str(raised.value)) == (kind == "deadlock")


def test_indices_are_checked_after_the_barrier_in_a_grid_of_several_batches():
    @nv.kernel
    def overruns(x, columns):
        nv.sync_grid()
        if nv.thread_idx.x == 0:
            x[nv.block_idx.x, columns[nv.block_idx.x]] = 1

    columns = np.zeros(40, int)
    columns[20] = 2
    with pytest.raises(nv.KernelError, match=r"block \(20, 0, 0\)") as raised:
        overruns[40, 1024](np.zeros((40, 2)), columns)
    assert raised.value.kind == "out-of-bounds"


@nv.kernel
def copy(source, target, how: nv.Const[str]):
    i = nv.thread_idx.x
    if how == "launches first":
        nv.launch_dependents()
    if how in ("one warp", "one warp and a barrier"):
        if i < 32:
            nv.grid_dependency_wait()
        if how == "one warp and a barrier":
            nv.sync_threads()
    elif how not in ("plain", "late"):
        nv.grid_dependency_wait()
    target[i] = source.at(i).load(cache="read_only" if how == "read-only" else None)
    if how == "late":
        nv.grid_dependency_wait()
    nv.launch_dependents()


def run(*launches):
    """Each is a source, a target and a way of waiting; or a call."""
    arrays = {name: nv.to_device(np.full(64, ord(name))) for name in "abcdef"}
    for launch in launches:
        if callable(launch):
            launch(arrays)
        else:
            copy[1, 64](arrays[launch[0]], arrays[launch[1]], launch[3:])
    return "".join(chr(each.numpy()[63]) for each in arrays.values())


@pytest.mark.parametrize(
    ("launches", "result"),
    [
        (["ab plain", "bc plain"], "aaadef"),
        (["ab plain", "bc first"], "aaadef"),
        (["ab plain", "bc one warp and a barrier"], "aaadef"),
        (["ab plain", "ac late"], "aaadef"),
        (["ab plain", "ac read-only"], "aaadef"),
        (["ab plain", lambda _: nv.synchronize(), "bc late"], "aaadef"),
        (["ab plain", "cd plain", "be late"], "aaccaf"),
        (["ab plain", "cd first", "be late"], "aaccaf"),
    ],
)
def test_right_dependent_launches_pass(launches, result):
    assert run(*launches) == result


@pytest.mark.parametrize(
    ("launches", "words"),
    [
        (["ab plain", "bc late"], "reads.*written by `copy`, which may still be running"),
        (["ab plain", "ca late"], "writes.*read by `copy`"),
        (["ab plain", "bc one warp"], r"thread \(32, 0, 0\)"),
        (["ab plain", "bc read-only"], "Use an ordinary load"),
        (["ab plain", "cd launches first", "be late"], "grid_dependency_wait"),
    ],
)
def test_touching_an_earlier_kernels_data_before_the_wait_is_a_race(launches, words):
    with pytest.raises(nv.KernelError, match=words) as raised:
        run(*launches)
    assert raised.value.kind == "race"


@pytest.mark.parametrize(("frees", "how"), [(True, "late"), (True, "first"), (False, "late")])
def test_a_new_array_may_lie_on_the_previous_kernels_temporary(frees, how):
    source, temporary = nv.to_device(np.arange(64)), nv.empty(64, nv.i64)
    copy[1, 64](source, temporary, "plain")
    if frees:
        del temporary
    out = nv.empty(64, nv.i64)
    if frees and how == "late":
        with pytest.raises(nv.KernelError, match="may reuse memory that was freed"):
            copy[1, 64](source, out, how)
    else:
        copy[1, 64](source, out, how)
        assert out.numpy().tolist() == list(range(64))


def test_a_copy_between_two_kernels_ends_the_overlap():
    @nv.host
    def program(a, b, c):
        copy[1, 64](a, b, "plain")
        nv.zeros(4, nv.f32)
        copy[1, 64](b, c, "late")

    program(np.arange(64), np.zeros(64, int), c := np.ones(64, int))
    assert c.tolist() == list(range(64))


FOREIGN = """
.version 8.0
.target sm_90
.address_size 64
.file 1 "griddepcontrol.wait %envreg1"
.func (.reg .b32 r) barrier() { mov.u32 r, %envreg1; ret; }
.func wait() { griddepcontrol.wait; ret; }
.func outer() { call wait; ret; }
.entry plain() { /* call wait; */ ret; }
.entry both() { .reg .b32 r; call (r), barrier; call wait; ret; }
.entry late(.param .u64 x) {
  .reg .b64 p; .reg .b32 r;
  ld.param.u64 p, [x]; ld.global.u32 r, [p]; add.u32 r, r, 1; st.global.u32 [p], r;
  call outer; ret;
}
"""


def test_attributes_follow_a_kernels_own_calls():
    found = [Image(FOREIGN).launch_attributes(name) for name in ("plain", "both", "late")]
    assert found == [(False, False), (True, False), (False, True)]


def test_foreign_kernels_overlap_only_when_asked():
    def twice(**options):
        kernel, x = nv.load_ptx(FOREIGN, **options)["late"], nv.to_device(np.zeros(1, np.int32))
        kernel[1, 1](x)
        kernel[1, 1](x)
        return x.numpy()[0]

    assert twice() == 2
    with pytest.raises(nv.KernelError, match="dependent launch"):
        twice(dependent_launch=True)
