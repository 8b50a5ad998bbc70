import json
import os
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock

import pytest

import nvdsl as nv
from nvdsl.estimator.model import Estimator

TRANSPOSES = Path(__file__).parents[2] / "examples/slow_transposes.py"
SCRIPT = """
import sys
import numpy as np
import nvdsl as nv

@nv.kernel
def double(x):
    if nv.thread_idx.x % 4 == 0:
        x[nv.thread_idx.x // 4] *= x[8]  # </code><script>alert("é")</script> &amp;

for _ in range(int(sys.argv[1])):
    double[1, 32](np.ones(9, np.float32))
"""


@pytest.fixture(autouse=True)
def the_script_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("NVDSL_DEVICE", os.environ.get("NVDSL_DEVICE", "auto"))
    monkeypatch.setenv("NVDSL_SIM_GPU", "h100")


class Page(HTMLParser):
    """Its tags, and the pieces of text in each line of source."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self._is_in_row = [], [], False
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "details":
            self.rows.append([])
            self._is_in_row = True

    def handle_endtag(self, tag):
        self._is_in_row &= tag != "details"

    def handle_data(self, data):
        if self._is_in_row:
            self.rows[-1].append(data)


def test_all_of_it_follows_the_named_gpu(nvdsl):
    Path("script.py").write_text(SCRIPT, "utf-8")
    status, out, _ = nvdsl("profile", "--gpu", "rtx4090", "script.py", 1)
    # Ada has room for 24 blocks of one warp, among its 48 warps.
    assert status == 0 and "50% on sm_89" in out and "room for 24 blocks" in out
    assert "published times for the RTX 4090" in out
    assert "TFLOP/s on the RTX 4090" in Path("script.profile.html").read_text("utf-8")


def test_it_points_at_the_slow_line_of_each_transpose(nvdsl):
    status, out, _ = nvdsl("profile", TRANSPOSES)
    naive, unpadded, padded = out.split("\n\n")[1:4]
    assert status == 0
    # Each of the 128 x 128 stores moves a sector, of which it uses an eighth.
    assert re.findall(r"py:\d+: (.*?)\..*\n\s+(.*)", naive) == [
        ("uncoalesced stores: 16,384 sectors moved for 2,048 used", "out[column, row] = value")
    ]
    assert re.findall(r"py:\d+: (.*?)\..*\n\s+(.*)", unpadded) == [
        ("32-way bank conflict in shared loads", "out[left + i, top + j] = tile[j, i]")
    ]
    assert ".py:" not in padded
    assert unpadded.startswith("tiled, specialisation 1 of 2: padding=0\n")
    assert padded.startswith("tiled, specialisation 2 of 2: padding=1\n")
    tags = Page("slow_transposes.profile.html").tags
    assert sum(attributes.get("class") == "flagged" for _, attributes in tags) == 2


def test_specialisations_are_told_apart_by_their_arrays(nvdsl):
    more = "double[1, 32](np.ones(9))\ndouble[1, 8](np.ones(18, np.float32)[::2])"
    Path("script.py").write_text(SCRIPT.replace("x[8]", "2") + more, "utf-8")
    _, out, _ = nvdsl("profile", "script.py", 1)
    assert re.findall("of 3: (.*)", out) == [
        "x is 1-D f32, blocks of 32",
        "x is 1-D f64, blocks of 32",
        "x is 1-D f32, x is strided, blocks of 8",
    ]


def test_it_points_at_a_layout_conversion_and_not_at_a_reduction(nvdsl):
    lines = [
        "import numpy as np, nvdsl as nv",
        "@nv.kernel",
        "def turn(x):",
        "    f = nv.load_fragment(x[:64, :64], scope='block')",
        "    f -= f.max(axis=0)",
        "    x[:64, :64] = f.T",
        "turn[1, 256](np.ones((64, 64), np.float32))",
    ]
    Path("script.py").write_text("\n".join(lines), "utf-8")
    out = nvdsl("profile", "script.py").out
    assert re.findall(r"py:(\d+): layout conversion.*: (\S+) bytes", out) == [("6", "16,384")]
    assert "uncoalesced" not in out


def test_a_line_has_its_code_and_counts_and_stays_text(nvdsl):
    Path("a b.py").write_text(SCRIPT, "utf-8")
    status, out, _ = nvdsl("profile", "-o", "page.html", "a b.py", 3)
    assert status == 0 and "3, of 3 blocks" in out and "coalesced" not in out
    page = Page("page.html")
    (row,) = (row for row in page.rows if row[0] == "9")
    source, (sectors, lanes), (ptx, sass) = row[1], row[4:6], row[-2:]
    assert source == SCRIPT.split("\n")[8]
    assert (sectors, lanes) == ("7 / 9", "25%")
    assert re.search(r" 3  mul\S*f32", ptx) and "FMUL" in sass
    assert max(int(row[0]) for row in page.rows if row[0].isdecimal()) == 9
    assert not any("src" in attributes for _, attributes in page.tags)
    assert "<script>alert" not in Path("page.html").read_text("utf-8")


def test_what_ran_before_a_failure_is_shown(nvdsl):
    Path("script.py").write_text(SCRIPT + "assert False, 'wrong answer'\n", "utf-8")
    status, out, err = nvdsl("profile", "script.py", 1)
    assert status == 1 and "up to its failure" in out
    assert "wrong answer" in err and "runpy" not in err


def test_foreign_ptx_is_counted_too(nvdsl):
    ptx = ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry nothing() {\nret;\n}\n"
    Path("script.py").write_text(f"import nvdsl\nnvdsl.load_ptx({ptx!r})['nothing'][2, 64]()")
    assert "4 of PTX" in nvdsl("profile", "script.py").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no file"),
        (["script.py", 0], "ran no kernel"),
        (["-o", "script.py", "script.py", 1], "would replace the script"),
        (["-o", "nowhere/page.html", "script.py", 1], "no folder"),
        (["-o", ".", "script.py", 1], "would replace the folder"),
        (["--gpu", "z80", "script.py", 1], "no model of the GPU 'z80'"),
        (["--clock-mhz", "nan", "script.py", 1], "SM clock in MHz"),
    ],
)
def test_mistakes_are_named(nvdsl, words, message):
    Path("script.py").write_text(SCRIPT, "utf-8")
    status, _, err = nvdsl("profile", *words)
    assert status == 1 and message in err


@pytest.mark.parametrize(
    ("term", "dtype", "is_flagged"),
    [("i * 0.1", "f4", True), ("nv.f32(i) * 0.1", "f4", False), ("i * 0.1", "f8", False)],
)
def test_it_points_at_pythons_floats_in_a_hot_loop(nvdsl, term, dtype, is_flagged):
    script = f"""
import numpy as np, nvdsl as nv
@nv.kernel
def ramp(x):
    x[nv.thread_idx.x, 0] *= 1 / len(x)
    for i in range(x.shape[1]):
        x[nv.thread_idx.x, i] += {term}
ramp[1, 32](np.ones((32, 20), "{dtype}"))
"""
    Path("script.py").write_text(script, "utf-8")
    assert re.findall(r"py:(\d+): f64", nvdsl("profile", "script.py").out) == ["7"] * is_flagged


def test_the_trace_never_replaces_the_script(nvdsl):
    Path("a.perfetto.json").write_text(SCRIPT, "utf-8")
    status, _, err = nvdsl("profile", "-o", "a.html", "a.perfetto.json", 1)
    assert status == 1 and "the trace would replace the script" in err
    assert Path("a.perfetto.json").read_text("utf-8") == SCRIPT


SCALE = """
import numpy as np, nvdsl as nv
@nv.kernel
def scale(x):
    i = nv.block_idx.x * 256 + nv.thread_idx.x
    value = x[i]
    x[i] = 2 * value
def launch(blocks):
    scale[blocks, 256](x := np.ones(256 * blocks, np.float32))
    return x
"""


def profile(nvdsl, lines, *options):
    Path("script.py").write_text(SCALE + lines, "utf-8")
    return nvdsl("profile", *options, "script.py")


def test_it_shows_what_ran_and_what_the_script_estimates(nvdsl):
    lines = "launch(2)\nnv.estimate(lambda: launch(2**15), clock_mhz=1500)"
    status, out, _ = profile(nvdsl, lines, "--clock-mhz", 1000)
    ran, estimated = out.split("\n\n")[:2]
    assert status == 0
    assert "at 1000 MHz" in ran and "Warp instructions" in ran and "too small" in ran
    assert "scale, in nv.estimate" in estimated and "at 1500 MHz" in estimated
    assert re.search(r"at line 7 of script.py, for the loads of line 6\n +x\[i\] = 2", estimated)
    page = Page("script.profile.html")
    classes = [attributes.get("class") for _, attributes in page.tags]
    assert classes.count("timeline") == classes.count("figures units") == 2
    assert [tag for tag, _ in page.tags].count("circle") == 2
    (store,) = (row for row in page.rows if row[0] == "7")
    assert any("here, for the loads of line 6" in text for text in store)
    ids = {attributes.get("id") for _, attributes in page.tags}
    assert {attributes["href"][1:] for tag, attributes in page.tags if tag == "a"} <= ids
    events = json.loads(Path("script.profile.perfetto.json").read_text("utf-8"))["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == [
        "scale (estimated, at 1000 MHz)",
        "scale, in nv.estimate (estimated, at 1500 MHz)",
    ]


def test_estimate_only_runs_no_kernel(nvdsl):
    lines = "print('largest', launch(2**15).max())\nnv.estimate(lambda: launch(1))"
    status, out, _ = profile(nvdsl, lines, "--estimate-only")
    assert status == 0 and "largest 1.0" in out and "Warp instructions" not in out
    assert "32768 blocks of 256 threads" in out and "in nv.estimate" in out


def test_few_of_many_launches_are_estimated_and_the_longest_is_shown(nvdsl, monkeypatch):
    grids, launch = [], Estimator.launch

    def counted(self, each):
        grids.append(each.shape.grid[0])
        return launch(self, each)

    monkeypatch.setattr(Estimator, "launch", counted)
    lines = "for blocks in [*[8] * 20, *range(9, 16), 2**15, 8]: launch(blocks)"
    assert "(launch 28 of 29)" in profile(nvdsl, lines, "--estimate-only").out
    assert grids == [8, 9, 10, 11, 2**15]


@pytest.mark.parametrize("error", [nv.EstimateError("too <odd>"), KeyError("too <odd>")])
def test_a_launch_with_no_estimate_still_runs_and_is_counted(nvdsl, monkeypatch, error):
    monkeypatch.setattr(Estimator, "launch", Mock(side_effect=error))
    status, out, _ = profile(nvdsl, "assert (launch(1) == 2).all()")
    assert status == 0 and "64 used of 64 moved" in out
    assert re.search("no estimate: .*too <odd>", out)
    assert "too &lt;odd&gt;" in Path("script.profile.html").read_text("utf-8")
