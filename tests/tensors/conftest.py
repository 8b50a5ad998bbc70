import ctypes

import pytest

from nvdsl.host_program.engine.runtime import Runtime


@pytest.fixture
def launches(monkeypatch):
    """The grid's size along x, for each launch."""
    grids, launch = [], Runtime.launch

    def noted(self, kernel, blocks, *rest):
        grids.append(blocks)
        launch(self, kernel, blocks, *rest)

    monkeypatch.setattr(Runtime, "launch", noted)
    return grids


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


@pytest.fixture
def held_bytes(monkeypatch):
    """What malloc has handed out, at the program's each line of output."""
    mallinfo, samples = ctypes.CDLL(None).mallinfo2, []
    mallinfo.restype = Mallinfo

    def sample(self, text):
        counts = mallinfo().counts
        samples.extend([counts[4] + counts[7]] * text.count(b"\n"))

    monkeypatch.setattr(Runtime, "write", sample)
    return samples
