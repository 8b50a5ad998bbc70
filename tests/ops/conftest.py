import pytest

from nvdsl.specialisation.builds import Build


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The binaries that a test launches. None of them may spill, or draw a note from ptxas."""
    binaries, load = [], Build.function_on

    def function_on(build, device):
        binaries.append(build.binary)
        return load(build, device)

    monkeypatch.setattr(Build, "function_on", function_on)
    yield binaries
    for binary in binaries:
        assert "Performance Loss" not in binary.log
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in binary.log
