"""Follows the debugging page: makes each of its edits, and types each of its sessions."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(py|diff|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def side(diff, sign):
    return "".join(line[1:] for line in diff.splitlines(True) if line[0] in (" ", sign))


def run(script, command="", typed=()):
    settings = dict(re.findall(r"(\w+)=(\S+)", command), NVDSL_DEVICE="sim", PYTHONPATH=str(ROOT))
    return subprocess.run(
        [sys.executable, script],
        env=os.environ | settings,
        input="".join(f"{line}\n" for line in typed),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_the_page_takes_its_kernel_to_the_fix(tmp_path):
    script = tmp_path / "softmax.py"
    for kind, text in BLOCK.findall((ROOT / "docs" / "debugging.md").read_text("utf-8")):
        if kind == "py":
            script.write_text(text)
        elif kind == "diff":
            assert side(text, "-") in script.read_text()
            script.write_text(script.read_text().replace(side(text, "-"), side(text, "+")))
        else:
            command, *lines = text.splitlines()
            typed = [line.removeprefix("(Pdb) ") for line in lines if line.startswith("(Pdb)")]
            shown = [line.removesuffix("...]") for line in lines if not line.startswith("(Pdb)")]
            output = run(script, command, typed).stdout.replace(f"{tmp_path}/", "")
            assert re.search(".*".join(map(re.escape, shown)), output, re.DOTALL), output
    assert (fixed := run(script)).returncode == 0, fixed.stdout
