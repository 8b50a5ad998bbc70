import gc
import os
from pathlib import Path

import numpy as np
import pytest

from nvdsl import config
from nvdsl.runtime import devices


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweeps"):
        config.hook.pytest_deselected(items=[t for t in items if t.get_closest_marker("sweep")])
        items[:] = [test for test in items if not test.get_closest_marker("sweep")]


def pytest_configure():
    # The programs that tests start import this tree too, whether or not it is installed.
    search = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(search)
    # JAX would take three quarters of the GPU's memory in each process.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def pytest_collection_finish():
    """Thousands of tests and their imports would be walked again by every full collection."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["NVDSL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_fault_is_left_behind():
    """A GPU reports a fault at the next wait, which would otherwise fail some later test."""
    gpu = devices.default_device() if config.device() == "cuda" else None
    yield
    if gpu:
        gpu.synchronize()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
