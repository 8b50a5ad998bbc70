"""Kernels in the places and the spellings in which people keep them."""

import ast
import linecache
import runpy

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

SOURCE = '''
import nvdsl as nv

if True:
    @nv.kernel
    def größe(maß, n: nv.Const[int]):
        """Sums.
A line at the margin."""
        zähler = nv.shared(n, nv.i64)
        zähler[0] = 0
        for ñ in range(n):
            if ñ != 1: zähler[0] += ñ  # ü
        maß[0] = zähler[0]
'''


def check(kernel):
    out = np.zeros(1, np.int64)
    kernel[1, 1](out, 5)
    assert out[0] == 9


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        ("from __future__ import annotations" + SOURCE.replace("    ", "\t")).encode(),
        ("# coding: latin-1\n\f" + SOURCE).encode("latin-1"),
    ],
    ids=["windows", "tabs", "latin-1"],
)
def test_in_a_file(tmp_path, content):
    path = tmp_path / 'mein "Kérnel".py'
    path.write_bytes(content)
    kernel = runpy.run_path(str(path))["größe"]
    path.write_text("# Saved over before the first launch.\n")
    check(kernel)


def test_in_a_notebook_cell(monkeypatch):
    name, namespace = "<ipython-input-3-abc>", {}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), namespace)
    check(namespace["größe"])


def test_with_no_source_it_says_so():
    namespace = {}
    exec(SOURCE, namespace)
    with refused("the source of größe is not available"):
        check(namespace["größe"])


@pytest.mark.parametrize(
    "name", ["_", "main", "exp", "vprintf", "WARP_SZ", "shared_tile", "add", "核"]
)
def test_any_name_serves(name, capfd):
    def function(out):
        tile = nv.shared(1, nv.f32)
        tile[0] = nv.exp(out[0])
        out[0] = tile[0]
        print("hello")

    function.__name__ = name
    out = np.zeros(1, np.float32)
    run(function, out)
    assert (out[0], capfd.readouterr().out) == (1, "hello\n")


FACTORY = """
import nvdsl as nv

def make():
    def fill(x):
        for i in range(2):
            if i < 1:
                x[i] = max(3, 4, key=abs)
            x[2] += 1
    return nv.kernel(fill)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("3, 4", "3, 5"),
        ("max", "min"),
        ("i < 1", "i > 1"),
        ("    x[2]", "x[2]"),
        ("+=", "-="),
        ("x[i] =", "i[x] ="),
    ],
)
def test_a_factory_never_runs_the_later_text_of_its_file(tmp_path, old, new):
    x, early, late = np.zeros(3), tmp_path / "early.py", tmp_path / "late.py"
    for path in early, late:
        path.write_text(FACTORY)
    make_early, make_late = (runpy.run_path(str(path))["make"] for path in (early, late))
    make_early()
    for path in early, late:
        path.write_text(FACTORY.replace(old, new) + "# Edited.\n")
    run(make_early(), x)
    assert x.tolist() == [4, 0, 2]
    with refused("not the code that Python imported"):
        run(make_late(), x)


def test_a_cell_that_is_compiled_a_statement_at_a_time(monkeypatch):
    name, namespace = "<ipython-input-4-abc>", {}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    check(namespace["größe"])
