"""The video instructions, against NumPy on the parts of each word."""

import numpy as np
import pytest

from tests.sim.support import ptx, run_ptx

pytestmark = pytest.mark.nvdsl_sim


def parts(words, kind):
    return np.ascontiguousarray(words).view(kind).reshape(len(words), -1).astype(object)


def packed(values, kind):
    return np.ascontiguousarray(values % 256 ** int(kind[1]), f"u{kind[1]}").view("u4").ravel()


FORMS = {
    "vadd4.s32.s32.s32.sat d, a, b, c": lambda a, b, c: packed(
        (parts(a, "i1") + parts(b, "i1")).clip(-128, 127), "i1"
    ),
    "vsub2.u32.u32.u32 d, a, b, c": lambda a, b, c: packed(parts(a, "u2") - parts(b, "u2"), "u2"),
    "vavrg4.u32.u32.u32 d, a, b, c": lambda a, b, c: packed(
        (parts(a, "u1") + parts(b, "u1") + 1) // 2, "u1"
    ),
    "vabsdiff4.u32.u32.s32.add d, a, b, c": lambda a, b, c: (
        abs(parts(a, "u1") - parts(b, "i1")).sum(1) + c
    ),
    "vset2.s32.s32.lt d, a, b, c": lambda a, b, c: packed(
        1 * (parts(a, "i2") < parts(b, "i2")), "u2"
    ),
    "vmax2.u32.u32.u32 d.h0, a.h03, b.h21, c": lambda a, b, c: (
        np.maximum(a, b) >> 16 | c & 0xFFFF0000
    ),
    "vsub.u32.u32.u32.sat d, a, b": lambda a, b, c: a - np.minimum(a, b),
    "vadd.s32.s32.u32.max d, a.b1, b.h1, c": lambda a, b, c: np.maximum(
        parts(a, "i1")[:, 1] + (b >> 16), c.view("i4")
    ),
    "vmin.u32.u32.u32 d.b2, a.b0, b.b3, c": lambda a, b, c: (
        np.minimum(a & 255, b >> 24) << 16 | c & 0xFF00FFFF
    ),
    "vshl.u32.u32.u32.wrap.add d, a, b, c": lambda a, b, c: (a << b % 32) + c,
    "vshr.s32.s32.u32.clamp d, a, b.b0": lambda a, b, c: a.view("i4") >> np.minimum(b & 255, 31),
    "vset.u32.u32.ge.add d, a, b, c": lambda a, b, c: (a >= b) + c,
    "vmad.s32.s32.s32.sat.shr15 d, -a, b.h0, c": lambda a, b, c: (
        c.view("i4") - parts(a, "i4")[:, 0] * parts(b, "i2")[:, 0] >> 15
    ).clip(-(2**31), 2**31 - 1),
    "vmad.u32.u32.u32.po d, a, b, c": lambda a, b, c: a * b + c + 1,
}


@pytest.mark.parametrize("form", FORMS)
def test_form(form, rng):
    words = rng.integers(0, 2**32, (3, 64), np.uint32)
    want = np.asarray(FORMS[form](*words), object) % 2**32
    body = f"""ld.global.b32 a, [own]; ld.global.b32 b, [own+256]; ld.global.b32 c, [own+512];
    {form}; st.global.b32 [own], d;"""
    assert run_ptx(ptx(body), words, block=64)[0].tolist() == want.tolist()
