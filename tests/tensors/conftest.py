import pytest

from nvdsl.host_program.engine.runtime import Runtime
from tests.tensors.tensor_text import allocated_bytes


@pytest.fixture
def launches(monkeypatch):
    """The grid's size along x, for each launch. Also checks that the device's memory is freed."""
    grids, launch, finish = [], Runtime.launch, Runtime.finish

    def checked(self):
        assert not self._allocations
        finish(self)

    def noted(self, kernel, blocks, *rest):
        grids.append(blocks)
        launch(self, kernel, blocks, *rest)

    monkeypatch.setattr(Runtime, "launch", noted)
    monkeypatch.setattr(Runtime, "finish", checked)
    return grids


@pytest.fixture
def held_bytes(monkeypatch):
    """What malloc has handed out, at the program's each line of output."""
    samples = []

    def sample(self, text):
        samples.extend([allocated_bytes()] * text.count(b"\n"))

    monkeypatch.setattr(Runtime, "write", sample)
    return samples
