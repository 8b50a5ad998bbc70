"""The driver prints to C's stdout. A kernel's text must still come where Python's own would."""

import contextlib
import io
import os
import subprocess
import sys

import numpy as np

import nvdsl as nv
from nvdsl.runtime.printing import forwarding_c_output, muted
from tests.driver import stand_in
from tests.driver.bindings import captured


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


def print_beside_a_child():
    with forwarding_c_output(), muted():
        child = subprocess.Popen(["sh", "-c", "read _; echo child"], stdin=subprocess.PIPE)
        os.write(1, b"descriptor\n")
    child.communicate(b"\n")


def test_other_output_is_left_alone():
    code = f"import {__name__} as module; module.print_beside_a_child()"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=stand_in.ROOT)
    assert printed == b"descriptor\nchild\n"
