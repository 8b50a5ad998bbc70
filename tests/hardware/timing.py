"""Checks a case of the GPU benchmark, and times it beside its peers."""

import itertools
import math

import pytest
import torch
from torch._functorch import config as aot_config

import nvdsl as nv
from benchmarks.gpu_cases.case import Setup
from tests.hardware.figures import OURS

ROUNDS = 40


def parametrize(metafunc, cases_of):
    small, tune = map(metafunc.config.getoption, ("--small", "--tune"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    groups, named = {}, {}
    for case in cases_of(Setup(device, small, tune)):
        groups.setdefault(case.group, []).append(case)
    # The groups take turns, so that a short run has a figure for each.
    for case in filter(None, itertools.chain(*itertools.zip_longest(*groups.values()))):
        named.setdefault(f"{case.group} {case.name}".replace(" ", "-"), case)
    metafunc.parametrize("case", named.values(), ids=named)


def check(case):
    """The largest error, in units of what rounding allows. An output starts as NaN."""
    *inputs, last = arrays = case.arrays()
    got = case.ours(*inputs, last if case.is_backward else last.fill_(math.nan))
    given = arrays if case.is_backward else inputs
    wanted = case.reference(*(x.double() if x.is_floating_point() else x for x in given))
    pairs = zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(last, wanted)]
    return max(error_of(*pair, case.is_backward) for pair in pairs) / case.slack


def error_of(got, want, is_gradient):
    squares = want.square()
    typical = squares.mean(-1, keepdim=True).sqrt()
    if is_gradient:
        # A row of a gradient may cancel to nothing, while its terms' errors do not. So it is also
        # measured by the same row of the other heads, and by the whole.
        across = squares.mean([*range(want.ndim - 2), -1], keepdim=True).sqrt()
        typical = typical + across + squares.mean().sqrt()
    # The log-sum-exp is f32, but is made of approximate exponentials.
    allowed = max(torch.finfo(got.dtype).eps, 2**-14) * (want.abs() + 2 * typical)
    return ((got.double() - want).abs() / allowed).nan_to_num(math.inf).max().item()


def time_case(case, rounds, l2_bytes):
    first = case.arrays()
    nbytes = case.nbytes or sum(x.nbytes for x in first)
    # One cycle serves all contenders, so that none finds in L2 what another has just read.
    sets = [first, *(case.arrays() for _ in range(1 + 3 * l2_bytes // nbytes))]
    contenders, unavailable = {OURS: case.ours}, {}
    for name, peer in case.peers.items():
        try:
            peer(*first)
            contenders[name] = peer
        except (RuntimeError, ValueError) as error:
            unavailable[name] = str(error).partition("\n")[0]
    if case.is_backward:
        # These calls run the forward passes, which must not be timed.
        for run, arrays in itertools.product(contenders.values(), sets):
            run(*arrays)
    turns = itertools.cycle(sets)
    works = {name: lambda run=run: run(*next(turns)) for name, run in contenders.items()}
    timings = nv.benchmark(works, rounds=rounds, flush_l2=False)
    times = {name: timing.median_ms for name, timing in timings.items()}
    ratios = {}
    for name in sorted(times.keys() - {OURS}, key=times.get):
        ratios.setdefault(name.partition("/")[0], times[name] / times[OURS])
    amount, unit = (case.flops / 1e9, "TFLOP/s") if case.flops else (nbytes / 1e6, "GB/s")
    speeds = {name: amount / milliseconds for name, milliseconds in times.items()}
    return {
        "milliseconds": times,
        "speeds": speeds,
        "unit": unit,
        "ratios": ratios,
        "missing": unavailable,
    }


# A compiled backward pass that reuses its saved tensors' memory could run only once.
@aot_config.patch(donated_buffer=False)
def run_case(case, rounds, l2_bytes):
    torch.manual_seed(0)
    # Each shape is compiled for itself, and Dynamo allows a function only a few.
    torch.compiler.reset()
    error = check(case)
    assert error <= 1, f"wrong, by {error:.3g} times what rounding allows"
    about = {"group": case.group, "name": case.name, "targets": case.targets, "error": error}
    return about | time_case(case, rounds, l2_bytes)


def figures_of(case, small, on_hardware, device):
    if on_hardware and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    try:
        row = run_case(case, *((1, 0) if small else (ROUNDS, device.l2_bytes)))
    except torch.OutOfMemoryError:
        pytest.skip("the GPU has too little free memory")
    return row | {"gpu": device.name}
