"""Cases that go wrong on purpose, for test_command.py. No stage has them."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from tests.driver.kernels import INCREMENT


@pytest.fixture(autouse=True)
def process(record_property):
    record_property("process", os.getpid())


def increment(x, y):
    nv.load_ptx(INCREMENT)["increment"][1, 4](x, y)


def test_wrong():
    increment(x := np.zeros(4, np.int32), x)
    assert x.tolist() == [2] * 4


def test_unnoticed_fault():
    """The launch is only queued, so the case ends before its fault shows."""
    increment(None, nv.zeros(4, nv.i32))


def test_crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def test_hang():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    child = subprocess.Popen(["sleep", "600"])
    with Path(os.environ["HUNG_PROCESSES"]).open("a") as file:
        file.write(f"{os.getpid()} {child.pid}\n")
    time.sleep(600)


def test_beyond_the_gpu():
    @nv.kernel
    def meet(x):
        nv.sync_cluster()

    meet[1, 1](np.zeros(1, np.int32))


def test_right():
    increment(x := np.zeros(4, np.int32), x)
    assert x.tolist() == [1] * 4
