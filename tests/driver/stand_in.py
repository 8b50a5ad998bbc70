"""Runs a test, a Python program or a C program with the stand-in as its CUDA driver.

A process cannot change its driver, and this one may have a real one, so each gets a new process.

python -m tests.driver.stand_in pytest    runs a module of Python's, here the suite, in GPU mode
"""

import atexit
import dataclasses
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from nvdsl import config
from nvdsl.compiler import toolchain
from tests.driver import model

ROOT = Path(__file__).parents[2]
CUDA_INCLUDE = toolchain.cuda_include()
# Not INSTSONAME, which in a conda environment names a static library that is not there.
LIBPYTHON = Path("{}/libpython{}.so.1.0".format(*sysconfig.get_config_vars("LIBDIR", "LDVERSION")))


@functools.cache
def library():
    """Builds libcuda.so.1, in a folder of its own."""
    folder = Path(tempfile.mkdtemp(prefix="stand-in-"))
    atexit.register(shutil.rmtree, folder)
    path = folder / "libcuda.so.1"
    (folder / "libcuda.so").symlink_to(path.name)
    bootstrap = (
        f"__import__('sys').path += {[str(ROOT), *sys.path]!r};"
        f"__import__('importlib').import_module('tests.driver.model').connect({str(path)!r})"
    )
    constants = {
        "LIBPYTHON": str(LIBPYTHON),
        "PYTHON_HOME": sys.base_prefix,
        "BOOTSTRAP": bootstrap,
    }
    defines = [
        f"-D{name}={json.dumps(text, ensure_ascii=False)}" for name, text in constants.items()
    ]
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", f"-Wl,-soname,{path.name}"]
    source = Path(__file__).with_name("libcuda.c")
    command = ["cc", *flags, *defines, f"-I{CUDA_INCLUDE}", source, "-ldl", "-pthread", "-o", path]
    subprocess.run(command, check=True)
    return path


def environment(**settings):
    """For a program that is to find the stand-in. The settings are those of `model.Settings`."""
    search = [str(library().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(search),
        "NVDSL_DEVICE": "cuda",
        model.SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(model.Settings(**settings))),
    }


def as_the_simulated_gpu():
    """An `environment` in which the stand-in has the architecture that NVDSL_SIM_GPU names."""
    major, minor = config.SIM_GPUS[config.sim_gpu()]
    return environment(gpus=(10 * major + minor,))


@dataclasses.dataclass
class Run:
    returncode: int
    stdout: str
    stderr: str
    calls: list
    broken_rules: list
    leaks: list


def run(command, **settings):
    """Runs a program to its end, and says what it printed and what the driver saw."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        env = environment(report=str(report), **settings)
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
        assert report.exists(), f"it died, or never called the driver:\n{done.stdout}{done.stderr}"
        return Run(done.returncode, done.stdout, done.stderr, **json.loads(report.read_text()))


def compile_c(output, *arguments):
    """Builds a C program against cuda.h and the driver. It links no Python."""
    if not sysconfig.get_config_var("Py_ENABLE_SHARED") and not LIBPYTHON.exists():
        pytest.skip("the stand-in serves C programs only where Python has a shared library")
    paths = [f"-I{CUDA_INCLUDE}", f"-L{library().parent}"]
    subprocess.run(["cc", "-Wall", *paths, *arguments, "-lcuda", "-o", output], check=True)
    return output


def _in_child(library_path, settings, variables, module, name, arguments):
    os.environ.update(variables, NVDSL_DEVICE="cuda")
    driver = model.connect(library_path, model.Settings(**settings))
    try:
        getattr(importlib.import_module(module), name).__wrapped__(driver, **arguments)
    except pytest.skip.Exception as skipped:
        return skipped.msg  # The exception itself cannot be pickled.
    assert not driver.broken_rules, f"the driver's rules were broken: {driver.broken_rules}"


def on_stand_in(**settings):
    """Decorates a test whose first parameter is to be the `model.Driver`. It runs in a process of
    its own with NVDSL_DEVICE=cuda, and fails if it leaves anything in `driver.broken_rules`."""

    def decorate(test):
        @functools.wraps(test)
        def in_parent(**arguments):
            processes = multiprocessing.get_context("forkserver")
            processes.set_forkserver_preload([__name__, "nvdsl.runtime.cuda"])
            job = library(), settings, dict(os.environ), test.__module__, test.__name__, arguments
            with ProcessPoolExecutor(1, processes) as child:
                if reason := child.submit(_in_child, *job).result():
                    pytest.skip(reason)

        parameters = list(inspect.signature(test).parameters.values())
        in_parent.__signature__ = inspect.Signature(parameters[1:])
        # The test's own process has no use for a GPU.
        return pytest.mark.nvdsl_sim(in_parent)

    return decorate


if __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, "-m", *sys.argv[1:]], env=as_the_simulated_gpu()))
