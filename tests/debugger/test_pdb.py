"""Sessions with a real pdb, through stdin."""

import os
import subprocess
import sys

import pytest

SCRIPT = """\
import numpy as np
import nvdsl as nv


@nv.func
def twice(v):
    w = v * 2
    breakpoint()
    return w


@nv.kernel
def kernel(x, offset: nv.Const[int]):
    i = nv.block_idx.x * 2 + nv.thread_idx.x
    if i < 3:
        x[i] = twice(x[i]) + offset


def test_it():
    x = nv.to_device(np.array([1, 2, 3], np.int32))
    try:
        kernel[2, 2](x, 10)
    finally:
        print("result", x.numpy())


if __name__ == "__main__":
    test_it()
"""


@pytest.fixture
def session(tmp_path):
    def session(commands, *command, script=SCRIPT):
        (tmp_path / "test_script.py").write_text(script)
        done = subprocess.run(
            [sys.executable, *command, "test_script.py"],
            input="\n".join(commands) + "\n",
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"HOME": str(tmp_path), "PYTHON_COLORS": "0"},
            timeout=300,
        )
        first, *answers = done.stdout.split("(Pdb) ")
        return first, dict(zip(commands, answers, strict=False)), done

    return session


def test_a_session(session):
    commands = ["p w", "n", "s", "a", "ll", "w", "[int(w[j] + v[j]) for j in range(2)]", "u"]
    commands += [
        "b 15",
        "pp i, offset",
        "l",
        "c",
        "p w, nv.thread_idx.x, nv.block_idx.x",
        "continue",
    ]
    first, answers, done = session(commands)
    assert "`kernel` stopped in block (0, 0, 0), with 2 of 2 threads here" in first
    assert "test_script.py(8)twice()\n-> breakpoint()" in first
    assert answers["p w"] == "array([2, 4], dtype=int32)\n"
    assert "cannot be stepped" in answers["n"]
    assert "cannot be stepped" in answers["s"]
    assert answers["a"] == "v = array([1, 2], dtype=int32)\n"
    assert "def twice(v):" in answers["ll"]
    assert "8  ->\t    breakpoint()" in answers["ll"]
    calls = [line.rpartition("test_script.py")[2] for line in answers["w"].splitlines()[::2]]
    assert calls == ["(28)<module>()", "(22)test_it()", "(16)kernel()", "(8)twice()"]
    assert answers[commands[6]] == "[3, 6]\n"
    assert answers["pp i, offset"] == "(array([0, 1]), 10)\n"
    assert "only at a breakpoint() in its source" in answers["b 15"]
    assert "16  ->" in answers["l"]
    assert "block (1, 0, 0), with 1 of 2 threads" in answers["c"]
    masked = "(masked([6, --], dtype=int32), masked([0, --], dtype=int64), 1)\n"
    assert answers[commands[-2]] == masked
    assert (answers["continue"], done.returncode) == ("result [12 14 16]\n", 0)


@pytest.mark.sweep
@pytest.mark.parametrize("launch", ["kernel[2, 2](x, 10)", "nv.host(program)(x)"])
def test_quitting_abandons_the_launch(session, launch):
    script = "def program(x): kernel[2, 2](x, 10)\n" + SCRIPT.replace("kernel[2, 2](x, 10)", launch)
    _, _, done = session(["q", "y"], script=script)
    assert done.stderr.count("File ") <= 4, done.stderr
    assert "result [1 2 3]" in done.stdout
    assert done.returncode == 1


@pytest.mark.sweep
def test_interact(session):
    _, _, done = session(["interact", "print('sum', sum(w[j] for j in range(2)))"])
    assert "sum 6" in done.stdout


@pytest.mark.sweep
def test_under_pytests_capture(session):
    first, answers, done = session(["p w", "n", "c", "continue"], "-m", "pytest", "-q")
    assert "stopped in block (0, 0, 0)" in first
    assert answers["p w"] == "array([2, 4], dtype=int32)\n"
    assert "cannot be stepped" in answers["n"]
    assert "1 passed" in done.stdout


@pytest.mark.sweep
def test_set_trace_stops_in_the_trace(session):
    script = SCRIPT.replace("breakpoint()", "import pdb; pdb.set_trace()")
    _, answers, _ = session(["p w", "c"], script=script)
    assert answers == {"p w": "<run-time i32>\n", "c": "result [12 14 16]\n"}
