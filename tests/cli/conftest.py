import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from nvdsl.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="package", autouse=True)
def children_keep_their_bytecode():
    """Otherwise each child would spend most of its time compiling nvdsl's own source."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(autouse=True)
def imports_undone(monkeypatch):
    """A command imports the user's file by its bare name, which could hide a package later on."""
    before = list(sys.path)
    monkeypatch.setattr(sys, "path", list(before))
    yield
    for folder in set(sys.path) - set(before):
        for file in Path(folder).glob("*.py"):
            if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
                del sys.modules[file.stem]


@pytest.fixture
def nvdsl(capfd, tmp_path, monkeypatch):
    """The command, run in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        return Done(main([*map(str, words)]), *capfd.readouterr())

    return command


@pytest.fixture
def no_child(monkeypatch):
    """For tests of what `compile` and `export` make, and not of how they survive a crash."""
    for module in ("nvdsl.cli.compile", "nvdsl.aot.writing"):
        monkeypatch.setattr(f"{module}.isolated", lambda name, job: job.build())
