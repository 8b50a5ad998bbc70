"""What TMA's modes and Blackwell's other copies refuse. The corpus has them at work."""

import numpy as np
import pytest

import nvdsl as nv
from tests.conformance.case import read_ptx
from tests.conformance.cases.tma_modes import BLACKWELL, load, operands, store, whole_map
from tests.conformance.ptx_text import only_kernel, retargeted
from tests.sim.support import ptx, reported, run_ptx

pytestmark = [pytest.mark.nvdsl_sim, pytest.mark.nvdsl_on("b200")]

ROWS, IMAGES = np.zeros((8, 128), np.uint8), np.zeros((2, 4, 6, 64), np.uint8)
PADDED = (-1, -1), (-1, -1)


def rows(data_type="UINT8", box=(128, 4), **options):
    return nv.CUtensorMap(ROWS, data_type, (128, 8), (128,), box, **options)


def images(**options):
    return whole_map(IMAGES, "UINT8", (64, 8), **options)


def wide():
    return images(corners=((0,), (0,)), wide_mode="W", swizzle="64B")


def trial_of(kernel, tensor_map, at):
    tile = np.zeros(512, np.uint8)
    if kernel in ("store", "scatter"):
        return store(kernel, tensor_map, operands(*at), tile, None)
    return load(kernel, tensor_map, operands(*at), tile)


@pytest.mark.parametrize(
    ("program", "kernel", "make", "at", "words"),
    [
        (BLACKWELL, "gather", rows, [()], "needs a box of one row, not 4"),
        (BLACKWELL, "scatter", lambda: rows(box=(128, 1)), [(0, 1, -1)], "cannot start at"),
        (BLACKWELL, "store", lambda: rows("16U4_ALIGN16B"), [()], "can only be loaded"),
        (BLACKWELL, "store", lambda: rows(swizzle=5), [()], "only for loads"),
        (BLACKWELL, "load", lambda: rows("16U6_ALIGN16B"), [(64,)], "multiple of 128"),
        (BLACKWELL, "load_w128", wide, [()], "not encoded for the mode `.im2col::w::128`"),
        (BLACKWELL, "load_w", wide, [(), (0, 32)], "an offset of 32 is too large"),
        (
            "cuda/im2col",
            "load_4d",
            lambda: images(corners=PADDED),
            [(0, 5)],
            "outside its bounding",
        ),
        ("cuda/im2col", "store", lambda: images(corners=PADDED), [()], "inside the tensor"),
    ],
)
def test_a_copy_that_its_map_does_not_allow(program, kernel, make, at, words):
    with pytest.raises(nv.KernelError, match=words):
        trial_of(kernel, make(), at).launch(only_kernel(read_ptx(program), kernel))


def test_the_mbarrier_does_not_count_padding():
    with reported("deadlock", "try_wait", match="lacks 256 of its 512 bytes"):
        trial_of("load", rows("16U4_ALIGN16B"), [()]).launch(read_ptx(BLACKWELL))


def test_each_gpu_refuses_the_maps_that_it_lacks():
    text = only_kernel(read_ptx(BLACKWELL), "load")
    trial = trial_of("load", rows("16U4_ALIGN8B"), [()])
    with pytest.raises(nv.DeviceError, match="H100 SXM lacks sub-byte types"):
        trial.launch(retargeted(text, "sm_90a"))
    to_cluster = text.replace("shared::cta.global", "shared::cluster.global")
    with pytest.raises(nv.KernelError, match="sm_120 cannot load sub-byte types"):
        trial.launch(retargeted(to_cluster, "sm_120a"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rows("fp4"), "data_type is 'fp4'.*16U4_ALIGN8B"),
        (lambda: rows(box=128), "box is 128"),
        (lambda: rows(box=(128,)), "must be 2 sizes"),
        (lambda: rows("UINT16"), "spans 1152 bytes, and its array has 1024"),
        (lambda: rows("16U6_ALIGN16B", (64, 4)), "rows of 128 elements"),
        (lambda: rows(corners=((0,), (0,))), "im2col needs 3 to 5 axes"),
        (lambda: images(corners=((0, 200), (0, 0))), "2 offsets from -128 to 127"),
        (lambda: images(corners=((3, 0), (-3, 0))), "no pixel"),
        (lambda: images(wide_mode="W"), "corners is None"),
    ],
)
def test_a_bad_map_is_refused_when_it_is_made(make, words):
    with pytest.raises(nv.ArgumentError, match=f"(?s){words}"):
        make()


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("misaligned", "ld.global.v4.b64 {x, y, _, _}, [base+16];"),
        ("out-of-bounds", "st.global.v4.b64 [base+256], {base, base, base, base};"),
        ("illegal", "cvta.shared.u64 x, s; ld.v4.b64 {x, y, _, _}, [x];"),
        ("misaligned", "st.bulk.shared::cta [s], 12, 0;"),
        ("out-of-bounds", "st.bulk.shared::cta [s], 72, 0;"),
    ],
)
def test_a_bad_wide_access(kind, body):
    with reported(kind, body):
        run_ptx(retargeted(ptx(body, ".shared .align 32 .b8 s[64];"), "sm_100a"), block=1)
