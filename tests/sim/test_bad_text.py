"""Whatever the text, the simulator runs it or raises an nvdsl error with its line."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvdsl as nv
from nvdsl.device import Image
from nvdsl.sim import Simulator
from tests.conformance.case import PTX_FOLDER
from tests.sim.support import HEADER, launch, ptx, reported, run_ptx, upload

pytestmark = pytest.mark.nvdsl_sim

SEEDED = settings(max_examples=250, derandomize=True, database=None, deadline=None)
SAMPLE = ptx(
    """.loc 1 3 5
    .local .align 4 .b8 stack[16];
    setp.lt.u32 p, t, 4 * (1 << 2); selp.f32 a, 0f3F800000, -1.5, p;
    cvt.rn.f16x2.f32 b, a, a; mov.b64 x, {a, b}; st.local.v2.b32 [stack+8], {a, b};
    { .param .b32 result; call.uni (result), twice, (t); ld.param.b32 c, [result]; }
    shfl.sync.bfly.b32 d|q, c, 1, 31, -1; @!p bra.uni END;
    ld.const.b32 a, [table+4]; vadd4.u32.u32.u32.sat a.b10, a, d.b7654, t;
    atom.global.add.u32 a, [own], a;
    END: bar.sync 0; st.shared.b32 [s], 1;""",
    """.file 1 "kernel.cu"
    .const .align 4 .b32 table[2] = {0x10, 020}; .global .u64 pointer = generic(table)+4;
    .shared .b32 s;
    .func (.reg .b32 out) twice(.reg .b32 in) { add.s32 out, in, in; ret; }""",
)
TOKENS = re.findall(r"\s+|\.?\w+|.", SAMPLE)
ODD_TOKENS = ["", "0", "-1", "_", "1e999", "9" * 30, "/*", '"', "\0", "é", ".b128", ".pred", "%tid"]
#: The first statement of each opcode in the corpus, whose registers say their own type.
STATEMENTS = list(
    {
        found[1]: re.sub(r"%(p|rs|rd|fd|r|f)\d+", r"%\g<1>1", found[0])
        for path in sorted(PTX_FOLDER.glob("*/*.ptx"))
        for found in re.finditer(r"^([a-z][\w.:]+) [^;$]*;", path.read_text(), re.M)
    }.values()
)
REGISTERS = """.reg .pred %p1; .reg .b16 %rs1; .reg .b32 %r1, %f1; .reg .b64 %rd1, %fd1;
mov.b32 %r1, s; mov.b32 %f1, t; mov.b64 %rd1, base; cvt.u64.u32 %fd1, t; setp.lt.u32 %p1, t, 9;
"""
OPERANDS = ["%p1", "%rs1", "%r1", "%f1", "%rd1", "_", "s", "0", "-1", "1.5", "[%r1]", "{%r1, %f1}"]
MODIFIERS = sorted({word for each in STATEMENTS for word in re.findall(r"\.[\w:]+", each)})


def check(text):
    simulator = Simulator()
    try:
        launch(simulator, text, upload(simulator, np.zeros(256, np.int32)), block=128)
    except nv.ArgumentError as error:
        assert "`k`" in str(error)
    except (nv.CompileError, nv.KernelError) as error:
        assert 1 <= error.place.line <= text.count("\n") + 1


@pytest.fixture(autouse=True, scope="module")
def short_loops():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVDSL_SIM_STEP_LIMIT", "2000")
        yield


def test_the_sample_is_right():
    assert run_ptx(SAMPLE)[:4].tolist() == [18, 16, 22, 20]


@SEEDED
@given(
    st.lists(
        st.tuples(st.integers(0, len(TOKENS) - 1), st.sampled_from(TOKENS + ODD_TOKENS)),
        min_size=1,
        max_size=3,
    )
)
def test_changed_tokens(changes):
    tokens = list(TOKENS)
    for position, token in changes:
        tokens[position] = token
    check("".join(tokens))


@SEEDED
@given(st.integers(0, len(SAMPLE)), st.text(max_size=12))
def test_text_cut_short_with_noise_after_it(length, noise):
    check(SAMPLE[:length] + noise)


@SEEDED
@given(st.sampled_from(STATEMENTS), st.data())
def test_changed_operands_and_modifiers(statement, data):
    parts = re.split(r"(\.[\w:]+|%\w+|\b\d+\b)", statement)
    at = data.draw(st.sampled_from(range(1, len(parts), 2) or [0]))
    parts[at] = data.draw(st.sampled_from(["", *(MODIFIERS if "." in parts[at] else OPERANDS)]))
    check(ptx(REGISTERS + "".join(parts), ".shared .align 1024 .b8 s[32768];"))


@pytest.mark.parametrize(
    ("statement", "match"),
    [
        ("add.s32 a, b c;", "expected `;`"),
        ("add.s32 a, b;", "takes 3 operands"),
        ("add.s32 a, b, nowhere;", "`nowhere` is not a declared register"),
        ("add.s64 a, b, c;", "cannot be a .s64 operand"),
        ("bra NOWHERE;", "not a label"),
        ("mov.b32 a, 1 / 0;", "has no value"),
        pytest.param("mov.b32 a, " + "(" * 5000, "nested too deeply", id="nesting"),
    ],
)
def test_the_error_is_at_its_line(statement, match):
    text = ptx(statement)
    with pytest.raises(nv.CompileError, match=match) as caught:
        Simulator().load(Image(text), "k")
    assert text.split("\n")[caught.value.place.line - 1] == statement


def test_text_with_no_kernel():
    with pytest.raises(nv.CompileError, match=r"<ptx>:5: expected a directive"):
        nv.load_ptx(HEADER + "\nnonsense")


@pytest.mark.parametrize(
    "statement", ["frobnicate.b32 a;", "add.s32.quickly a, b, c;", "mov.u32 a, %pm0;"]
)
def test_an_unknown_instruction_is_an_error_only_if_it_runs(statement):
    assert run_ptx(ptx(f"st.global.b32 [own], 1; ret;\n{statement}"))[0] == 1
    with reported("unsupported", statement):
        run_ptx(ptx(statement))
