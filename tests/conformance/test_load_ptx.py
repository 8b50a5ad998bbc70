"""How `load_ptx` packs a foreign kernel's arguments, and what it refuses."""

import struct

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.driver.kernels import HEADER, INCREMENT

increment = nv.load_ptx(INCREMENT)["increment"]


def received(declaration, nbytes, value):
    """The bytes that a kernel finds in a parameter."""
    copies = "".join(
        f"ld.param.u8 v, [p+{at}]; st.global.u8 [to+{at}], v;\n" for at in range(nbytes)
    )
    ptx = f"""{HEADER}// .entry decoy(.param .u64 x) {{
    .visible .entry echo(.param .u64 out, /* , */ .param {declaration}) {{
        .reg .b16 v; .reg .b64 to; ld.param.u64 to, [out]; {copies} }}"""
    out = np.zeros(nbytes, np.uint8)
    (echo,) = nv.load_ptx(ptx).values()
    echo[1, 1](out, value)
    return out.tobytes()


@pytest.mark.parametrize(
    ("declaration", "value", "want"),
    [
        (".u32 p", -2, struct.pack("<i", -2)),
        (".u32 p", 2**32 - 1, b"\xff" * 4),
        (".u8 p", True, b"\1"),
        (".s64 p", np.int8(-3), struct.pack("<q", -3)),
        (".f32 p", 3, struct.pack("<f", 3)),
        (".f64 p", np.float32(1.5), struct.pack("<d", 1.5)),
        (".b32 p", 1.5, struct.pack("<f", 1.5)),
        (".b16 p", ml_dtypes.bfloat16(1.5), b"\xc0\x3f"),
        (".u64 .ptr .global .align 1 p", None, bytes(8)),
        (".align 4 .b8 p[8]", np.array((7, 0.5), "i4,f4")[()], struct.pack("<if", 7, 0.5)),
        (".align 4 .b8 p[8]", {0: b"abcdefg", 2: np.int16(0x4241)}, b"abABefg\0"),
    ],
)
def test_a_value_is_packed_by_its_parameters_type(declaration, value, want):
    assert received(declaration, len(want), value) == want


@pytest.mark.parametrize(
    ("declaration", "value", "complaint"),
    [
        (".u32 p", 2**32, "cannot hold 4294967296"),
        (".u32 p", 1.5, "cannot hold 1.5"),
        (".u32 p", np.zeros(4), "cannot hold 8 bytes"),
        (".u64 p", [1, 2], r"cannot hold \[1, 2\]"),
        (".align 4 .b8 p[8]", {0: 1}, "field at 0 of p is 1, whose size is not known"),
        (".align 4 .b8 p[8]", {4: np.int64(1)}, "no room for 8 at 4"),
        (".align 4 .b8 p[8]", {-1: b"a"}, "no room for 1 at -1"),
        (".align 4 .b8 p[8]", {"x": b"a"}, "no room for 1 at x"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(declaration, value, complaint):
    with pytest.raises(nv.ArgumentError, match=complaint):
        received(declaration, 1, value)


def test_arrays_in_a_struct_are_copied_in_and_back():
    ptx = INCREMENT.replace(".param .u64 x, .param .u64 y", ".param .align 8 .b8 both[16]")
    ptx = ptx.replace("[x]", "[both]").replace("[y]", "[both+8]", 1)
    x = np.arange(8, dtype=np.int32)
    nv.load_ptx(ptx)["increment"][1, 4]({0: x[:4], 8: x[4:]})
    assert_array_equal(x, [0, 1, 2, 3, 1, 2, 3, 4])


@pytest.mark.nvdsl_sim
def test_a_launch_that_fails_changes_no_array():
    x, y = np.ones(8, np.int32), np.zeros(4, np.int32)
    with pytest.raises(nv.KernelError, match=r"(?s)<ptx>:\d+.*`y`.*st.global") as fault:
        increment[1, 8](x, y)
    assert fault.value.kind == "out-of-bounds" and not y.any()


def test_only_a_read_only_array_that_changed_is_refused():
    x, y = np.arange(4, dtype=np.int32), np.zeros(8, np.int32)
    x.flags.writeable = False
    increment[1, 4](x, y[::2])
    assert_array_equal(y, [1, 0, 3, 0, 0, 0, 0, 0])
    with pytest.raises(nv.ArgumentError, match="y is read-only"):
        increment[1, 4](y, x)
    assert_array_equal(x, np.arange(4))


def test_mistakes_in_the_call_are_explained():
    module = nv.load_ptx(INCREMENT)
    assert list(module) == ["increment", "reserve"] and "absent" not in module
    with pytest.raises(nv.ArgumentError, match="It has: increment, reserve"):
        module["absent"]
    with pytest.raises(nv.ArgumentError, match="has 2 parameters, but got 1"):
        increment[1, 1](None)
    with pytest.raises(nv.ArgumentError, match="got a bytes"):
        nv.load_ptx(INCREMENT.encode())
    with pytest.raises(nv.Error, match="<ptx>:1"):
        nv.load_ptx("kernel.ptx")


def test_a_tensor_map_by_pointer_in_text_with_a_byte_order_mark():
    ptx = """\ufeff.version 8.0
    .target sm_90
    .address_size 64
    .visible .entry fill(.param .u64 map) {
        .shared .align 128 .b32 tile[4];
        .reg .b64 at; .reg .b32 word, first;
        ld.param.u64 at, [map];
        mov.b32 word, 7; mov.b32 first, 4;
        st.shared.v4.b32 [tile], {word, word, word, word};
        fence.proxy.async;
        cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [at, {first}], [tile];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
    }"""
    for x in np.zeros(12, np.int32), nv.zeros(12, nv.i32):
        nv.load_ptx(ptx)["fill"][1, 1](nv.TensorMap(x, 4, None))
        assert_array_equal(x, np.repeat([0, 7, 0], 4))
