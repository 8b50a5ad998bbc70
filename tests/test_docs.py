import os
import re
import runpy
from pathlib import Path

import pytest

import nvdsl as nv

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("[dt]*/*.md"))]
}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The blocks of testing.md are a user's files, and the pytest plugin's tests run them as such.
SCRIPTS = [page for page in PAGES if BLOCK.search(PAGES[page]) and page.name != "testing.md"]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    """A page's blocks are one script, which checks its own results."""
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text("\n".join(BLOCK.findall(PAGES[page])), "utf-8")
    for framework in re.findall(
        r"^import (torch|jax|cupy)", script.read_text("utf-8"), re.MULTILINE
    ):
        pytest.importorskip(framework)
    # A page may select a simulated GPU.
    for name in "NVDSL_DEVICE", "NVDSL_SIM_GPU":
        monkeypatch.setenv(name, os.environ.get(name, ""))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))


def test_the_docs_name_all_that_is_public_and_nothing_else():
    named = set(re.findall(r"\bnv\.(\w+)", "\n".join(PAGES.values())))
    assert named - {"ops"} == set(nv.__all__) - {"ops"}


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\(([\w./-]*\w)[#)]", BLOCK.sub("", text))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
