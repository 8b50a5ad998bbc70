"""Which GPU an estimate is for, wherever the arrays are."""

import gc
import json
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import config
from nvdsl.arch import target_of_ptx
from nvdsl.estimator import model
from nvdsl.estimator.gpus import GPUS
from tests.driver.stand_in import on_stand_in
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim

#: From NVIDIA's data sheets.
CHIPS = {
    "a100": ("sm_80", 108),
    "rtx4090": ("sm_89", 128),
    "h100": ("sm_90a", 132),
    "b200": ("sm_100a", 148),
    "rtx5090": ("sm_120a", 170),
}


@nv.kernel
def mark(x, step: nv.Const[int] = 1):
    x[nv.block_idx.x] += step


def on_every_sm(x):
    mark[nv.device_info().sm_count, 1](x)


@pytest.fixture
def targets(monkeypatch):
    """Those of the code that the model is given."""
    seen, launch = [], model.Estimator.launch

    def noting(estimator, each):
        seen.append(target_of_ptx(each.image.ptx))
        return launch(estimator, each)

    monkeypatch.setattr(model.Estimator, "launch", noting)
    return seen


@pytest.mark.parametrize("gpu", CHIPS)
def test_the_function_is_compiled_and_sized_for_the_named_gpu(gpu, targets, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_GPU", "rtx4090")
    elsewhere = nv.zeros(256, np.int32)
    monkeypatch.setenv("NVDSL_SIM_GPU", "h100")
    target, sms = CHIPS[gpu]
    estimate = nv.estimate(lambda: on_every_sm(elsewhere), gpu=gpu)
    assert targets == [target] and estimate.launches[0].shape.grid == (sms, 1, 1)
    assert estimate.gpu.sms == sms and not elsewhere.numpy().any()
    assert nv.device_info().sm_count == 132


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        sweep("a100", 312),
        ("rtx4090", 165),
        sweep("h100", 989),
        sweep("b200", 2250),
        sweep("rtx5090", 210),
    ],
)
def test_an_op_takes_the_named_gpus_kernel(gpu, peak, targets, monkeypatch):
    """`peak` is the data sheet's TFLOP/s. A GeForce runs above its stated clock."""
    monkeypatch.setenv("NVDSL_SIM_GPU", "a100")
    a, b = nv.empty((2048, 4096), nv.bf16), nv.empty((4096, 4096), nv.bf16)
    estimate = nv.estimate(lambda: nv.ops.matmul(a, b), gpu=gpu)
    assert set(targets) == {CHIPS[gpu][0]}
    assert 0.4 * peak < 2 * 2048 * 4096**2 / estimate.ms / 1e9 < 1.15 * peak


def test_by_default_it_is_for_the_device_that_the_launch_would_go_to(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_GPU", "a100")
    on_a100 = nv.zeros(256, np.int32)
    monkeypatch.setenv("NVDSL_SIM_GPU", "rtx4090")
    assert "A100" in repr(nv.estimate(lambda: mark[1, 1](on_a100)))
    assert "RTX 4090" in repr(nv.estimate(lambda: mark[1, 1](np.zeros(256, np.int32))))
    with pytest.raises(nv.ArgumentError, match=r"both the simulated A100 .* RTX 4090"):
        nv.estimate(lambda: (mark[1, 1](on_a100), mark[1, 1](np.zeros(256, np.int32))))


@on_stand_in(gpus=(86,))
def test_a_real_gpu_lends_its_arrays(driver):
    x = nv.zeros(256, np.int32)
    with pytest.raises(nv.ArgumentError, match=r"no model of the (?s:.*)gpu="):
        nv.estimate(lambda: on_every_sm(x))
    assert nv.estimate(lambda: on_every_sm(x), gpu="a100").launches[0].shape.grid == (108, 1, 1)
    mark[1, 1](x)
    assert x.numpy().tolist() == [1] + [0] * 255


@pytest.mark.parametrize("is_checked", [True, False])
def test_an_estimate_says_what_it_has_been_held_to(is_checked, tmp_path, monkeypatch):
    if not is_checked:
        monkeypatch.setitem(GPUS, "h100", replace(GPUS["h100"], evidence=None))
    x = nv.zeros(256, np.int32)
    estimate = nv.estimate(lambda: mark[1, 1](x), gpu="h100")
    estimate.save(tmp_path / "page.html")
    assert bool(estimate.evidence) is is_checked is ("unchecked" not in repr(estimate))
    for text in str(estimate), str(estimate.launches[0]), (tmp_path / "page.html").read_text():
        assert ("on average" in text) is is_checked is ("no published time" not in text)


def test_estimated_choices_are_kept_for_each_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("NVDSL_CACHE_DIR", str(tmp_path))
    tuned, x = nv.autotune(step=[1, 2])(mark), nv.zeros(256, np.int32)
    for gpu in "a100", "rtx4090", "a100":
        nv.estimate(lambda: tuned[1, 1](x), gpu=gpu)
    stored = [json.loads(path.read_text())["gpu"] for path in tmp_path.glob("tuning/estimated/*")]
    assert sorted(each.split(", ")[1] for each in stored) == ["108 SMs", "128 SMs"]


def test_an_estimate_keeps_no_array():
    x = nv.empty(256, np.int32)
    memory = weakref.ref(x._view.owner)
    gc.disable()
    try:
        nv.estimate(partial(mark[1, 1], x))
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_every_simulated_gpu_has_a_model():
    assert list(GPUS) == list(config.SIM_GPUS)
