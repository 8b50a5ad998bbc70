"""Long runs, and the settings."""

import _thread
import io
import signal
import threading

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.sim.engine import launch
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim

#: Counts up to the array's first word; from 0 it would take 2^32 laps.
COUNT = ptx("""ld.global.b32 b, [base]; mov.u32 a, 0;
LOOP: add.u32 a, a, 1; setp.ne.u32 p, a, b; @p bra LOOP;
st.global.b32 [base+4], a;""")


def count_to(laps):
    return run_ptx(COUNT, np.array([laps, 0], np.int32), block=1)[1]


def test_step_limit(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_STEP_LIMIT", "5000")
    assert count_to(1000) == 1000
    with reported("deadlock", "bra LOOP", match="5000 steps(.|\n)*NVDSL_SIM_STEP_LIMIT"):
        count_to(2000)
    monkeypatch.setenv("NVDSL_SIM_STEP_LIMIT", "7000")
    assert count_to(2000) == 2000


def test_step_limit_names_the_wait_that_a_loop_counts_on(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_STEP_LIMIT", "1000")
    body = """mbarrier.init.shared.b64 [m], 2;
    WAIT: add.u32 a, a, 1; mbarrier.try_wait.parity.shared.b64 p, [m], 0; @!p bra WAIT;
    st.global.b32 [base], a;"""
    with reported("deadlock", "WAIT", match="lacks 2 of its 2 arrivals"):
        run_ptx(ptx(body, ".shared .b64 m;"), block=1)


@pytest.mark.parametrize("setting", ["0", "-1", "many", "1e6"])
def test_bad_step_limit(monkeypatch, setting):
    monkeypatch.setenv("NVDSL_SIM_STEP_LIMIT", setting)
    with pytest.raises(nv.ArgumentError, match="NVDSL_SIM_STEP_LIMIT"):
        count_to(1)


def test_ctrl_c_leaves_the_simulator_usable(monkeypatch, request):
    # A background job starts with SIGINT ignored, and `interrupt_main` then does nothing.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setenv("NVDSL_SIM_STEP_LIMIT", str(10**12))
    timer = threading.Timer(0.1, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        count_to(0)
    assert count_to(3) == 3


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr("sys.stderr", stream := Stream())
    monkeypatch.setattr(launch, "_PROGRESS_DELAY_SECONDS", 0)
    count_to(5000)
    assert ("simulating k" in stream.getvalue()) == is_terminal


def test_race_checks_can_be_turned_off(monkeypatch):
    racy = ptx("st.global.b32 [own], t;\nld.global.b32 a, [base+4];\nst.global.b32 [own], a;")
    with reported("race", "ld.global"):
        run_ptx(racy)
    monkeypatch.setenv("NVDSL_SIM_CHECKS", "0")
    assert (run_ptx(racy)[:32] == 1).all()
    with reported("out-of-bounds", "st.global"):
        run_ptx(racy, np.zeros(31, np.int32))
