"""The GPT-2 example on its tiny model, and the mistakes that its check must catch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.common import arrays
from tests.driver.stand_in import on_stand_in
from tests.sweeps import sweep

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
gpt2 = pytest.importorskip("examples.gpt2")

ROOT = Path(__file__).parents[1]
TINY = ["--tiny", "--tokens=3"]


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    "prompt", ["Füße", *map(sweep, ["a", "x" * 61])], ids=["utf8", "one", "longest"]
)
def test_it_agrees_with_pytorch_and_repacks_nothing(prompt, monkeypatch, capsys):
    monkeypatch.setattr(arrays, "copy", lambda *views: pytest.fail("an op fell back to a copy"))
    gpt2.main([*TINY, "--prompt", prompt])
    assert "the logits are right" in capsys.readouterr().out


@pytest.mark.nvdsl_sim
def test_the_simulator_is_not_timed(capsys):
    gpt2.main(TINY)
    output = "".join(capsys.readouterr())
    assert "3/3 tokens" in output and "not timed" in output
    assert not re.search(r"second|/s|s/", output)


def no_mask(patch, attention=ops.attention):
    patch.setattr(ops, "attention", lambda *qkv, causal, out: attention(*qkv, False, out=out))


def mask_on_later_tokens(patch, attention=ops.attention):
    patch.setattr(ops, "attention", lambda *qkv, causal, out: attention(*qkv, True, out=out))


def stale_cache(patch, attention=ops.attention):
    def without_the_newest(q, k, v, causal, out):
        keys = slice(None if causal else -1)
        attention(q, k[:, :, keys], v[:, :, keys], causal, out=out)

    patch.setattr(ops, "attention", without_the_newest)


def dropped_bias(patch):
    patch.setattr(gpt2, "add_bias", lambda x, bias: x)


def not_a_number(patch):
    patch.setattr(gpt2, "add_bias", lambda x, bias: x * float("nan"))


MISTAKES = [no_mask, stale_cache, *map(sweep, [mask_on_later_tokens, dropped_bias, not_a_number])]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_check_catches(mistake, monkeypatch):
    mistake(monkeypatch)
    with pytest.raises(SystemExit, match="the logits are wrong"):
        gpt2.main(TINY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt="], "--prompt: it is empty"),
        (["--prompt=\udcff"], "--prompt: invalid text"),
        (["--tokens=0"], "--tokens must be at least 1"),
        (["--tiny", "--prompt=abc", "--tokens=62"], "3 tokens and 62 more do not fit"),
        (["--random", "--tokens=1024"], "the model's 1024 positions"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpt2.main(arguments)
    assert message in capsys.readouterr().err


def test_a_failed_download_is_one_line_that_names_the_way_out(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, ROOT / "examples/gpt2.py"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--random needs no download" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_download_that_stopped_before_the_vocabulary_is_refused(tmp_path, monkeypatch):
    transformers.GPT2Config().save_pretrained(tmp_path)
    monkeypatch.setattr(gpt2, "NAME", str(tmp_path))
    with pytest.raises(SystemExit, match="--random needs no download: the tokenizer"):
        gpt2.main([])


@pytest.mark.sweep
@on_stand_in()
def test_the_timing_gives_each_rate_after_the_warm_up(driver):
    """The clock is scripted: ours takes 0.5 s and PyTorch 2 s, after a slow first round."""
    times, results, lines = iter([100, 100, 0.5, 2]), [], []
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr("timeit.timeit", lambda work, number: results.append(work()) or next(times))
        patch.setattr(gpt2, "print", lines.append, raising=False)
        model = gpt2.random_model(transformers.GPT2Config(**gpt2.SIZES["tiny"])).half().eval()
        prompt = torch.tensor(list(b"The Moon is"))
        gpt2.compare_speed(model, prompt, 3, rounds=1)
        expected = model.generate(prompt[None], max_new_tokens=3, do_sample=False)[0, -3:]
    assert nv.device_info().kind == "cuda"
    assert results == [expected.tolist()] * 4
    assert lines[0].endswith("nvdsl 6, PyTorch 1.5, ratio 4")
