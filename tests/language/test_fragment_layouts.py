"""One function runs on a NumPy array, and on that array as fragments of several layouts."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run

#: The shape, the scope, the block's threads, and whether it is loaded as its transpose.
STARTS = {
    "warp": ((32, 24), "warp", 32, False),
    "warpgroup": ((64, 24), "warpgroup", 128, False),
    "transposed": ((24, 64), "warpgroup", 256, True),
    "block": ((20, 48), "block", 96, False),
}


def check(function, start, dtype=np.float32, reference=None):
    shape, scope, block, is_transposed = STARTS.get(start, start)
    x = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    expected = np.atleast_1d((reference or function)(x.copy(), np))
    sides = expected.shape
    helper = nv.func(function) if function.__name__ != "<lambda>" else function

    def kernel(x, out):
        f = nv.load_fragment(
            x.T if is_transposed else x, None, shape[:: 1 - 2 * is_transposed], scope=scope
        )
        result = helper(f.T if is_transposed else f, nv)
        own = out[nv.warpgroup_idx if scope == "warpgroup" else 0]
        if isinstance(result, nv.Fragment):
            assert result.shape == sides
            result.store(own)
        elif nv.thread_idx.x % 128 == 31:
            own[0] = result

    out = np.zeros((block // 128 if scope == "warpgroup" else 1, *expected.shape), expected.dtype)
    run(kernel, x, out, block=block)
    assert_array_equal(out, np.broadcast_to(expected, out.shape))


def assigned(f, xp):
    f[:, ::2] = f[:, 1::2] * 2
    f[3:11, 5] = -1
    f[::-1, 8:16] += f[:, 16:17]
    f[2] = f[7] + 1
    f[f % 5 == 0] = 3
    f[f[:, 1] > 70] = 4
    return f


def assigned_in_regions(f, xp):
    for i in range(3):
        if f[0, 0] > i:
            f[:, :8] = f[:, 8:16] + i
        else:
            f[:, 8:16] = -2
        f[:4] -= 1
    return f


CASES = {
    "transpose": lambda f, xp: f[:16, :16] - 2 * f[:16, :16].T,
    "columns": lambda f, xp: f - f.sum(axis=0, keepdims=True) * f.max(axis=1, keepdims=True),
    "outer": lambda f, xp: f.min(axis=1, keepdims=True) - f.max(axis=0, keepdims=False),
    "all": lambda f, xp: f.sum(axis=None),
    "argmax": lambda f, xp: (
        (f // 8).argmax(axis=0, keepdims=True) * 100 + (f // 8).argmin(axis=1, keepdims=True)
    ),
    "flat argmax": lambda f, xp: (f // 8).argmax(axis=None),
    "slices": lambda f, xp: f[1:17, 3:19:4] + f[15::-1, 22:18:-1] + f[4, 2],
    "joined": lambda f, xp: xp.concatenate([f[:, 8:], -f[:, :5], f[:, 7:8]], axis=1),
    "interleaved": lambda f, xp: xp.stack([f, -f], axis=-1).reshape(len(f), -1),
    "reshaped": lambda f, xp: f.reshape(-1, 5 if len(f) == 20 else 16, 2).transpose(2, 0, 1),
    "assigned": assigned,
    "regions": assigned_in_regions,
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("start", STARTS)
def test_as_in_numpy(start, case):
    check(CASES[case], start)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16, np.int64])
@pytest.mark.parametrize("start", ["warp", "transposed"])
def test_any_type_changes_layout(start, dtype):
    check(lambda f, xp: xp.concatenate([f[:16, 2:18], f[:16, :16].T]), start, dtype)


def test_a_large_fragment_passes_through_shared_memory_in_rounds():
    check(lambda f, xp: f - f.T + f[::-1], ((128, 128), "warpgroup", 128, False))


@pytest.mark.parametrize("start", ["warp", "transposed"])
def test_run_time_subscripts(start):
    def picked(f, xp):
        ids = f[:, :8].astype(np.int32) % 20 - 10
        i = ids[1, 1]
        return f[ids, ids[:, :1]] + f[i, :8] * f[i, i]

    check(picked, start)


def test_a_nan_is_the_largest_and_the_least():
    def extremes(f, xp):
        f = xp.where(f % 37 == 5, np.nan, f)
        return f.argmax(axis=1, keepdims=True) * 100 + f.argmin(axis=1, keepdims=True)

    check(extremes, "warp")


def random_steps(rng, shape):
    """A few expressions in `f`, each valid for what the last one gives."""
    f, steps = np.zeros(shape), []

    def cut(side):
        start, stop = sorted(rng.sample(range(side + 1), 2))
        step = rng.choice([1, 1, 2, 3, 4])
        return rng.choice([":", f"{start}:{stop}:{step}", f"::{step}", f"::-{step}"])

    for _ in range(rng.randint(1, 4)):
        axis, cuts = rng.randrange(f.ndim), ", ".join(map(cut, f.shape))
        rows = rng.choice([n for n in range(1, f.size + 1) if f.size % n == 0])
        choices = [
            "f.T",
            f"f[{cuts}]",
            f"f + f[{', '.join(rng.choice([':', '::-1', ':1']) for _ in f.shape)}]",
            f"f.reshape({rows}, -1)",
            f"f - f.max(axis={axis}, keepdims=True)",
            f"xp.concatenate([f, f[{':, ' * axis}{cut(f.shape[axis])}]], axis={axis})",
            "f.reshape(-1) + f.T.reshape(-1)",
        ]
        steps.append(rng.choice(choices))
        f = eval(steps[-1], {"f": f, "xp": np})
    return steps


@pytest.mark.parametrize("seed", range(int(os.environ.get("NVDSL_TEST_LAYOUT_SEEDS", 8))))
@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
def test_random_steps(seed):
    rng = random.Random(seed)
    start = rng.choice(list(STARTS))
    steps = random_steps(rng, STARTS[start][0])
    text = "[f := f, " + ", ".join(f"f := {step}" for step in steps) + "][-1]"
    try:
        check(eval(f"lambda f, xp: {text}"), start, rng.choice([np.int16, np.float32, np.int8]))
    except nv.CompileError as error:
        assert "elements for each thread" in str(error), text


def alias(f, xp):
    g = f
    f[0] = 1
    return g


def view(f, xp):
    g = f.T
    f[0] = 1
    return g


def base(f, xp):
    g = f[:, :8]
    g[0] = 1
    return f


def merged(f, xp):
    g = f if f[0, 0] > 3 else -f
    g[0] = 1
    return f


def earlier_in_the_loop(f, xp):
    g, total = f[:4], f[:4] * 0
    for _ in range(2):
        total += g
        f[0] = 1
    return total


def previous_round(f, xp):
    previous, total = f * 0, f * 0
    for i in range(3):
        f[0] = i
        total += previous
        previous = f
    return total


def run_time_view(f, xp):
    row = f[f[0, 0].astype(np.int32) % 4]
    row[:] = 0
    return f


def in_a_helper(f, xp):
    def clear(part):
        part[0] = 0

    clear(f)
    return f


@pytest.mark.parametrize(
    "function",
    [alias, view, base, merged, earlier_in_the_loop, previous_round, run_time_view, in_a_helper],
)
def test_another_name_for_assigned_elements_is_refused(function):
    with refused(r"Take f.copy\(\)"):
        check(function, "warp")


def test_a_copy_or_a_view_of_other_elements_survives_an_assignment():
    def rotated(f, xp):
        even, odd = f[:, ::2].copy(), f[:, 1::2]
        f[:, ::2] = even - odd
        f[:, 1::2] = even + odd
        same, positive = f.astype(f.dtype), +f
        same[0], positive[1] = 0, 0
        return f + same * positive

    check(rotated, "warp")
