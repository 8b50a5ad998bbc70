"""The driver prints to C's stdout. A kernel's text must still come where Python's own would."""

import contextlib
import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver as cu

import nvdsl as nv
from nvdsl.runtime.printing import forwarding_c_output, muted
from tests.driver import stand_in
from tests.driver.bindings import captured, enter_gpu, ok


@nv.kernel
def say(x):
    print("ü", x[0])


@nv.host
def program(x):
    print("before")
    say[1, 1](x)
    print("after")


def conversation():
    on_device, stream = nv.to_device(np.int32([1])), nv.Stream()
    print("start")
    for launch in say[1, 1], say[1, 1], say.configure(grid=1, block=1, stream=stream), program:
        launch(on_device)
        print("next")
    say[1, 1](np.int32([2]))


EXPECTED = ["start", *["ü 1", "next"] * 3, "before", "ü 1", "after", "next", "ü 2"]


def test_a_pipe_gets_it_in_order():
    code = f"import {__name__} as module; module.conversation()"
    assert stand_in.run([sys.executable, "-c", code]).stdout.splitlines() == EXPECTED


@stand_in.on_stand_in()
def test_it_reaches_a_replaced_stdout_as_in_a_notebook(driver):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        conversation()
    assert text.getvalue().splitlines() == EXPECTED


@stand_in.on_stand_in()
def test_a_kernel_that_prints_can_be_captured(driver):
    x, stream = nv.zeros(1, nv.i32), nv.Stream()
    with captured(stream._handle) as graph:
        say.configure(grid=1, block=1, stream=stream)(x)
    assert graph


@nv.kernel
def show(x):
    print("x", x, nv.load_fragment(x, (0, 0), (64, 64)))


MATRIX = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) / 7
SHOWN = f"x {MATRIX} {MATRIX}\n"


def shown():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        show[1, 128](nv.to_device(MATRIX))
    return text.getvalue()


@stand_in.on_stand_in()
def test_the_buffer_is_enlarged_for_matrices_and_an_overflow_is_marked(driver):
    enter_gpu(0)
    ok(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, 100))
    assert shown() == SHOWN
    # Room for the line and the fragment, but not for the tensor, which was sent first.
    driver.contexts[0].printf_bytes = 4500
    line, note = shown().split("nvdsl: ")
    assert line == f"x ?? {MATRIX}\n" and "buffer overflowed" in note


@pytest.mark.sweep
@stand_in.on_stand_in()
def test_a_buffer_that_can_no_longer_be_enlarged_is_used_as_it_is(driver):
    driver.contexts[0].has_printed = True
    assert shown() == SHOWN


@pytest.mark.sweep
@stand_in.on_stand_in()
def test_replays_that_come_out_with_a_later_launch_are_formatted(driver):
    x, stream = nv.to_device(MATRIX), nv.Stream()
    with captured(stream._handle) as graphs:
        show.configure(grid=1, block=128, stream=stream)(x)
    for _ in range(2):
        ok(cu.cuGraphLaunch(graphs[0], stream._handle))
    with contextlib.redirect_stdout(io.StringIO()) as text:
        show.configure(grid=1, block=128, stream=stream)(x)
    assert text.getvalue() == 3 * SHOWN


def replay():
    x, stream = nv.to_device(MATRIX), nv.Stream()
    with captured(stream._handle) as graphs:
        show.configure(grid=1, block=128, stream=stream)(x)
    ok(cu.cuGraphLaunch(graphs[0], stream._handle))
    nv.synchronize()


@pytest.mark.sweep
def test_a_replay_by_itself_shows_positions_and_values():
    code = f"import {__name__} as module; module.replay()"
    pairs = re.findall(r" (\d+)=(\S+)", stand_in.run([sys.executable, "-c", code]).stdout)
    assert len(dict(pairs)) == 36
    assert all(MATRIX.flat[int(at)] == np.float32(value) for at, value in pairs)


def print_beside_a_child():
    with forwarding_c_output(), muted():
        child = subprocess.Popen(["sh", "-c", "read _; echo child"], stdin=subprocess.PIPE)
        os.write(1, b"descriptor\n")
    child.communicate(b"\n")


def test_other_output_is_left_alone():
    code = f"import {__name__} as module; module.print_beside_a_child()"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=stand_in.ROOT)
    assert printed == b"descriptor\nchild\n"
