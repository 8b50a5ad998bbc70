"""Cases that run only with `pytest --sweeps`, which keeps the usual run under ten minutes."""

import pytest


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def all_but_first(cases, count=1):
    """Cases of one value each, of which those after the first `count` are sweeps."""
    cases = list(cases)
    return [*cases[:count], *map(sweep, cases[count:])]
