import os

import numpy as np
import pytest


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["NVDSL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def simulator_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("simulator"):
        monkeypatch.setenv("NVDSL_DEVICE", "sim")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
