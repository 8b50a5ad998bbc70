"""How `matmul` chooses a configuration: by its cost models, or by tuning."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from benchmarks import gemm_estimates, launches
from nvdsl import ops
from nvdsl.ops.gemm import dispatch, sm90_configs
from nvdsl.ops.gemm.problem import Problem
from nvdsl.tuning.shape_classes import key_text
from tests.driver.stand_in import on_stand_in
from tests.ops.support import exact, slices_of, target, wide
from tests.sweeps import sweep


def test_stored_tuning_results_tell_a_backends_configurations_apart():
    assert key_text({"config": sm90_configs.CONFIGS[0]}, True) == "(config=(True, 256, 4, 2))"
    for backend in dispatch.BACKENDS:
        assert len({key_text(config, True) for config in backend.configs}) == len(backend.configs)


@on_stand_in()
def test_a_stored_tuning_result_of_version_1_is_used(driver):
    """It was stored when `matmul` had Hopper's kernels alone."""
    stored = Path(__file__).parents[1] / "tuning/v1"
    shutil.copytree(stored, Path(os.environ["NVDSL_CACHE_DIR"], "tuning/v1"), dirs_exist_ok=True)
    a = nv.to_device(np.ones((16, 16), np.float16))
    assert_array_equal(ops.matmul(a, a, tune=True), 16)
    assert driver.calls.count("cuLaunchKernelEx") == 1
    problem = launches.problem_of(lambda: ops.matmul(a, a))
    choice = dispatch._tuned(dispatch.ranked(problem)[:6], target()).choice
    assert (choice, choice.basis) == ({"config": (False, 16, 5, 1)}, "measured")


@pytest.mark.sweep
@pytest.mark.nvdsl_on("h100")
@on_stand_in(counts_instructions=True)
def test_tuning_keeps_the_result_right(driver):
    a, b = exact(np.random.default_rng(0), (2, 24, 24), nv.f16)
    on_device = nv.to_device(a), nv.to_device(b)
    assert_array_equal(ops.matmul(*on_device, tune=True), wide(a) @ wide(b))
    tuning = driver.calls.count("cuLaunchKernelEx")
    assert_array_equal(ops.matmul(*on_device, tune=True), wide(a) @ wide(b))
    assert driver.calls.count("cuLaunchKernelEx") == tuning + 1 > 6


@pytest.mark.nvdsl_sim
@pytest.mark.nvdsl_on()
@pytest.mark.sweep
def test_tuning_by_estimate(rng):
    a, b = exact(rng, (16, 4104), nv.f16), exact(rng, (40, 4104), nv.f16).T
    assert_array_equal(ops.matmul(a, b, dtype=nv.f32, tune=True), wide(a) @ wide(b))
    problem = launches.problem_of(lambda: ops.matmul(a, b, dtype=nv.f32))
    assert dispatch._tuned(dispatch.ranked(problem)[:6], target()).choice.basis == "estimated"


@pytest.mark.nvdsl_sim
@pytest.mark.nvdsl_on("a100", "h100")
@pytest.mark.parametrize("shape", [(16, 2048, 2048), sweep((1536, 2560, 1024))])
def test_the_cost_model_agrees_with_the_estimate(shape):
    loss, errors = gemm_estimates.agreement(shape, tried=2)
    assert loss < 0.05
    assert max(map(abs, errors)) < 0.15


@pytest.mark.nvdsl_on()
def test_skinny_products_reach_most_sms():
    sms = nv.device_info().sm_count
    for rows, side in itertools.product((1, 16, 128), (4096, 8192)):
        config = dispatch.ranked(Problem(target(), sms, 1, rows, side, 2 * side))[0]
        (m, n), (tile_m, tile_n) = (rows, side), (config.tile_m, config.tile_n)
        # Some kernels compute the transpose.
        tiles = (-(-m // x) * -(-n // y) for x, y in ((tile_m, tile_n), (tile_n, tile_m)))
        assert min(tiles) * slices_of(config) >= 0.7 * sms, (rows, side, config)
