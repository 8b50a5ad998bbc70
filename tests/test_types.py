"""What an editor or a type checker sees of the public interface."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from tests import typed_host, typed_kernels
from tests.language.support import run

#: Each returns Any, since its result depends on what no annotation can say.
UNTYPED = {
    "Tensor.__getitem__": "integers give an element or a view, by the tensor's rank",
    "Fragment.__getitem__": "likewise",
    "bitcast": "a scalar or a vector, by the sizes of the two types",
    "empty_like": "for CuPy, JAX and views, whose kinds no protocol tells apart",
    "run_mlir": "what the file's function returns",
}
#: Python calls these, and no user's code does.
HOOKS = {"__reduce__", "__deepcopy__", "__get__"}


def public_functions():
    for module in nv, ops:
        for name in module.__all__:
            thing = getattr(module, name)
            if not inspect.isclass(thing):
                yield name, thing
                continue
            for attribute, member in inspect.getmembers_static(thing):
                if re.fullmatch(r"[^_].*|__\w+__", attribute) and attribute not in HOOKS:
                    function = getattr(member, "fget", getattr(member, "func", member))
                    yield f"{name}.{attribute}", function


def returns_any(function):
    if not inspect.isfunction(function) or not function.__module__.startswith("nvdsl"):
        return False
    # A checker sees a closure as its factory declares it, which typed_kernels.py tests.
    if "<locals>" in function.__code__.co_qualname:
        return False
    declarations = typing.get_overloads(function) or [function]
    return any(each.__annotations__.get("return") == "Any" for each in declarations)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps no list of overloads")
def test_no_other_public_function_returns_any():
    assert {name for name, f in public_functions() if returns_any(f)} == set(UNTYPED)


def test_kernels_pass_a_type_checker(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    lenient = ["untyped-defs", "incomplete-defs", "untyped-calls", "subclassing-any"]
    command += [f"--allow-{what}" for what in lenient]
    command += ["examples", "tutorials", "tests/typed_host.py", typed_kernels.__file__]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_typed_host_code_is_right():
    values = np.arange(64, dtype=np.float32)
    doubled, total = typed_host.doubled_and_total(values)
    assert_array_equal(doubled, 2 * values)
    assert total == 4 * values[1]


def test_the_typed_kernels_are_right():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 512), np.float32)
    out, count = np.zeros((3, 2), np.float32), np.zeros(3, np.int64)
    run(typed_kernels.row_statistics, x, out, count, 2.0, grid=3, block=typed_kernels.THREADS)
    assert_allclose(out[:, 0], np.linalg.norm(np.where(x > 0, 2 * x, x), axis=1), rtol=1e-5)
    assert_array_equal(out[:, 1], 2 * x.max(1))
    assert_array_equal(count, (x > 0).sum(1))

    a, b = rng.standard_normal((2, 16, 16)).astype(np.float16)
    out = np.zeros((16, 16), np.float32)
    run(typed_kernels.softmax_of_product, a, b, out, block=32)
    weights = np.exp(a.astype(np.float64) @ b)
    assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-4)
