"""The choice of a backend by the target's features, and of its configuration by cost or by time."""

from __future__ import annotations

import functools
from typing import Any

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.gemm import sm80, sm90, sm100, sm100_block_scaled, sm120, sm120_block_scaled, split_k
from nvdsl.ops.gemm.backend import Backend, Config
from nvdsl.ops.gemm.problem import Gemm, Problem

#: The first that the target has the features for, and that has a configuration that fits, is used.
BACKENDS: tuple[Backend[Any], ...] = (
    sm100_block_scaled.BACKEND,
    sm120_block_scaled.BACKEND,
    sm100.BACKEND,
    sm90.BACKEND,
    sm120.BACKEND,
    sm80.BACKEND,
)
_TUNED_CONFIGS = 6
#: Stored tuning results belong to it. Change it when a configuration's speed does.
_REVISION = "907985562a187c3ff61481984482c187c0bb36e10c3d044bc97aa9c50a07ee44"


@functools.lru_cache(maxsize=4096)
def ranked(problem: Problem) -> tuple[Config, ...]:
    """The configurations that can run a problem, the most promising first."""
    for backend in BACKENDS:
        if all(map(problem.arch.has, backend.features)) and (
            fitting := [config for config in backend.configs if backend.fits(problem, config)]
        ):
            return tuple(sorted(fitting, key=functools.partial(backend.cost, problem)))
    raise nv.ArgumentError(
        f"matmul has no kernel for these operands on {problem.arch}",
        "It needs tensor cores of sm_80 or later. docs/ops.md has the formats of each GPU.",
    )


def backend_of(config: Config) -> Backend[Any]:
    return next(each for each in BACKENDS if type(config) in map(type, each.configs))


def run(gemm: Gemm, tune: bool) -> None:
    problem = Problem.of(gemm)
    if tune:
        _tuned(ranked(problem)[:_TUNED_CONFIGS], problem.arch)(gemm, problem)
    else:
        _run(gemm, problem, ranked(problem)[0])


def _run(gemm: Gemm, problem: Problem, config: Config) -> None:
    backend, out = backend_of(config), gemm.out
    if (slices := backend.workspace_slices(config)) > 1:
        partials = split_k.workspace(gemm.like, out.shape, slices)
        backend.launch(gemm._replace(out=partials, epilogue=None), problem, config).run()
        split_k.reduce_workspace(partials, out, gemm.epilogue)
    elif backend.stores_by_tma(config) and not arrays.tma_can_store(out):
        padded = arrays.padded(gemm.like, out.shape, out.dtype)
        backend.launch(gemm._replace(out=padded), problem, config).run()
        arrays.copy(out, padded.as_strided(out.shape, padded.strides))
    else:
        backend.launch(gemm, problem, config).run()


#: Stored tuning results know the function by its own name.
run_config = _run


@functools.lru_cache(maxsize=1024)
def _tuned(configs: tuple[Config, ...], arch: nv.Architecture) -> nv.Autotuned:
    """`arch` keeps apart two backends' configurations, which as tuples may be equal."""
    tuned = nv.autotune(config=configs, key=_tuning_class)(_run)
    tuned.revision = _REVISION
    return tuned


def _tuning_class(gemm: Gemm, problem: Problem) -> Any:
    # A few rows more can cost a whole wave of tiles, so sizes count exactly.
    function = gemm.epilogue is not None and gemm.epilogue.function
    scaling = (problem.scaling,) if problem.scaling else ()
    return gemm.a, gemm.b, gemm.out, function, gemm.traits, *scaling
