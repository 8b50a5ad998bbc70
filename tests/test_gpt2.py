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


def tiny_model():
    sizes = gpt2.SIZES["tiny"] | {"bos_token_id": None, "eos_token_id": None}
    return gpt2.random_model(transformers.GPT2Config(**sizes)).eval()


def generated(model, prompt):
    ids = torch.tensor([list(prompt.encode())])
    return model.generate(ids, max_new_tokens=3, do_sample=False)[0].tolist()


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    "prompts",
    [["Füße", "a", "fills its page.", "on a second page."], sweep(["a"]), sweep(["x" * 61])],
    ids=["batch", "one", "longest"],
)
def test_it_gives_pytorchs_tokens_and_repacks_nothing(prompts, monkeypatch, capsys):
    monkeypatch.setattr(arrays, "copy", lambda *views: pytest.fail("an op fell back to a copy"))
    gpt2.main([*TINY, *(f"--prompt={prompt}" for prompt in prompts)])
    output, progress = capsys.readouterr()
    lines = output.splitlines()
    with torch.inference_mode():
        model = tiny_model()
        assert lines[: len(prompts)] == [str(generated(model, prompt)) for prompt in prompts]
    assert "the logits are right" in output and "the tokens are PyTorch's" in lines
    if nv.device_info().kind != "cuda":
        assert "3/3 tokens" in progress and "not timed" in output
        assert not re.search(r"second|/s|s/", output + progress)


def no_mask(patch, attention=ops.attention):
    patch.setattr(ops, "attention", lambda *qkv, causal, **rest: attention(*qkv, **rest))


def prompts_run_together(patch, attention=ops.attention):
    patch.setattr(ops, "attention", lambda *qkv, ends, **rest: attention(*qkv, **rest))


def stale_cache(patch, paged=ops.paged_attention):
    patch.setattr(ops, "paged_attention", lambda *x, out: paged(*x[:4], x[4] - 1, out=out))


def past_the_length(patch, paged=ops.paged_attention):
    patch.setattr(ops, "paged_attention", lambda *x, out: paged(*x[:4], x[4] + 1, out=out))


def dropped_bias(patch):
    patch.setattr(gpt2, "add_bias", lambda x, bias: x)


MISTAKES = [
    stale_cache,
    *map(sweep, [no_mask, prompts_run_together, past_the_length, dropped_bias]),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_check_catches(mistake, monkeypatch):
    mistake(monkeypatch)
    with pytest.raises(SystemExit, match="the logits are wrong"):
        gpt2.main(TINY)


def test_only_a_near_tie_may_change_a_token(capsys):
    def check(gap):
        """PyTorch's f16 is off by 0.1, and ours by 0.3 in favour of the second best."""
        single = torch.tensor([[[5.0, 0.0], [gap, 0.0]]])
        ours = single + torch.tensor([-0.3, 0.3])
        gpt2.check(ours.argmax(2), ours, single, single + 0.1)

    check(0.15)
    assert "but for near ties, which f16 cannot decide: 1 of 2" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"the tokens are wrong: 1 of 2 differ, by at most 0\.25"):
        check(0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt="], "--prompt: it is empty"),
        (["--prompt=\udcff"], "--prompt: invalid text"),
        (["--tokens=0"], "--tokens must be at least 1"),
        (
            ["--tiny", "--prompt=abc", "--prompt=a", "--tokens=62"],
            "3 tokens and 62 more do not fit",
        ),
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
        model, prompts = tiny_model().half(), ["The Moon is", "Water"]
        ids = [torch.tensor(list(prompt.encode())) for prompt in prompts]
        gpt2.compare_speed(model, ids, 3, rounds=1)
        expected = [generated(model, prompt)[-3:] for prompt in prompts]
    assert nv.device_info().kind == "cuda"
    assert results == [expected] * 4
    assert lines[0].endswith("nvdsl 12, PyTorch 3, ratio 4")
