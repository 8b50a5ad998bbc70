"""Cases that run only with `pytest --sweeps`, which keeps the usual run under ten minutes."""

import pytest


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)
