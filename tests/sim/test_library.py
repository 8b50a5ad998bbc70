"""Printing, assertions, the heap and the stack."""

import ctypes
import struct

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim


def string(name, text):
    return f".global .b8 {name}[] = {{{', '.join(map(str, text.encode() + bytes(1)))}}};\n"


def printed(capsys, template, setup):
    vprintf = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);"
    body = f""".local .align 8 .b8 values[8]; {setup} st.local.b64 [values], y;
    cvta.global.u64 x, template; cvta.local.u64 y, values; call (a), vprintf, (x, y);"""
    run_ptx(ptx(body, vprintf + string("template", template) + string("text", "héllo")), block=1)
    return capsys.readouterr().out


def c_printed(template, value):
    buffer = ctypes.create_string_buffer(512)
    ctypes.CDLL(None).snprintf(buffer, ctypes.c_size_t(512), template.encode(), value)
    return buffer.value.decode()


@pytest.mark.parametrize("value", [0, 65, -12345, 2**40 + 65])
def test_integers_print_as_in_c(capsys, value):
    for form in ["d", "+05d", "-7u", "#x", "#o", ".0d", "8.3lld", "hhd", "llX", "llu"]:
        template = f"[%{form}] 100%%"
        want = c_printed(template, ctypes.c_longlong(value))
        assert printed(capsys, template, f"mov.b64 y, {value};") == want


@pytest.mark.parametrize("value", [0.0, -2.5, 1e-7, 123456789.125, float("inf")])
def test_floats_print_as_in_c(capsys, value):
    for template in ["%f", "%09.2f", "% e", "%G", "%#g", "%-12.3g|", "%a", "%.2A"]:
        setup = f"mov.b64 y, 0x{struct.pack('>d', value).hex()};"
        assert printed(capsys, template, setup) == c_printed(template, ctypes.c_double(value))


def test_strings_print_as_in_c(capsys):
    for template in ["%s", "%9s", "%-5.3s|"]:
        want = c_printed(template, "héllo".encode())
        assert printed(capsys, template, "cvta.global.u64 y, text;") == want


def test_assert_names_every_thread_that_fails():
    @nv.kernel
    def check(x):
        assert x[nv.thread_idx.x] > 0, "must be positive"

    check[1, 4](np.ones(4))
    with reported("assert", "assert x[", match="must be positive", block=0, thread=1) as caught:
        check[1, 4](np.array([1.0, 0, 1, -1]))
    assert [failure.thread[0] for failure in caught.value.failures] == [1, 3]


def test_malloc_and_free():
    library = """.extern .func (.param .b64 address) malloc(.param .b64 size);
    .extern .func free(.param .b64 address);"""
    body = "call (x), malloc, (4); st.b32 [x], t; {}\nld.b32 a, [x];\nst.global.b32 [own], a;"
    assert run_ptx(ptx(body.format(""), library), block=4)[:4].tolist() == [0, 1, 2, 3]
    with reported("out-of-bounds", "ld.b32"):
        run_ptx(ptx(body.format("call free, (x);"), library), block=4)


def test_alloca():
    body = """mov.u32 c, 0;
    AGAIN: stacksave.u64 own; cvt.u64.u32 y, t; add.u64 y, y, {}; alloca.u64 x, y, 16;
    alloca.u64 y, 4; st.local.b32 [x], t; st.local.b32 [y], c; ld.local.b32 a, [x];
    stackrestore.u64 own; add.u32 c, c, 1; setp.lt.u32 p, c, 20; @p bra AGAIN;
    mad.wide.u32 own, t, 4, base; st.global.b32 [own], a;"""
    assert run_ptx(ptx(body.format(1000)))[:32].tolist() == list(range(32))
    with reported("illegal", "alloca", match="stack overflow"):
        run_ptx(ptx(body.format(2**20)))


def test_recursion_without_end():
    with reported("illegal", "call forever", match="stack overflow"):
        run_ptx(ptx("call forever;", ".func forever() { call forever; ret; }"), block=1)
