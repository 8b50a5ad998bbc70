"""Checks chapter 5 and nvdsl.ops, and times each beside its peers."""

import itertools
import math

import pytest

import nvdsl as nv
from tests.hardware.figures import OURS

torch = pytest.importorskip("torch")

ROUNDS = 40


def pytest_generate_tests(metafunc):
    from benchmarks.gpu_cases import Cases

    small, tune = map(metafunc.config.getoption, ("--small", "--tune"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    groups, named = {}, {}
    for case in Cases(device, small, tune):
        groups.setdefault(case.group, []).append(case)
    # The groups take turns, so that a short run has a figure for each.
    for case in filter(None, itertools.chain(*itertools.zip_longest(*groups.values()))):
        named.setdefault(f"{case.group} {case.name}".replace(" ", "-"), case)
    metafunc.parametrize("case", named.values(), ids=named)


def check(case):
    """The largest error, in units of what rounding allows. The output starts as NaN."""
    *inputs, out = case.arrays()
    case.ours(*inputs, out.fill_(math.nan))
    want = case.reference(*(x.double() for x in inputs))
    typical = want.square().mean(-1, keepdim=True).sqrt()
    allowed = torch.finfo(out.dtype).eps * (want.abs() + 2 * typical)
    return ((out.double() - want).abs() / allowed).nan_to_num(math.inf).max().item()


def time_case(case, rounds, l2_bytes):
    first = case.arrays()
    nbytes = sum(x.nbytes for x in first)
    # One cycle serves all contenders, so that none finds in L2 what another has just read.
    sets = itertools.cycle([first, *(case.arrays() for _ in range(1 + 3 * l2_bytes // nbytes))])
    contenders, unavailable = {OURS: case.ours}, {}
    for name, peer in case.peers.items():
        try:
            peer(*first)
            contenders[name] = peer
        except (RuntimeError, ValueError) as error:
            unavailable[name] = str(error).partition("\n")[0]
    works = {name: lambda run=run: run(*next(sets)) for name, run in contenders.items()}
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


def run_case(case, rounds, l2_bytes):
    torch.manual_seed(0)
    # Each shape is compiled for itself, and Dynamo allows a function only a few.
    torch.compiler.reset()
    error = check(case)
    assert error <= 1, f"wrong, by {error:.3g} times what rounding allows"
    about = {"group": case.group, "name": case.name, "targets": case.targets, "error": error}
    return about | time_case(case, rounds, l2_bytes)


def test_case(case, small, on_hardware, nvdsl_device, record_property):
    if on_hardware and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    try:
        row = run_case(case, *((1, 0) if small else (ROUNDS, nvdsl_device.l2_bytes)))
    except torch.OutOfMemoryError:
        pytest.skip("the GPU has too little free memory")
    record_property("figures", row | {"gpu": nvdsl_device.name})
