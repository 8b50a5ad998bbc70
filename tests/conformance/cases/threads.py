"""Address spaces, calls, branches and libdevice, from nvcc."""

import math

import numpy as np

from tests.conformance.arrays import DTYPES, any_bits, blank, normal
from tests.conformance.case import Output, Trial, case

PRIMES = np.array([2, 3, 5, 7, 11, 13, 17, 19])


def mapping(kernel, x, want, kind):
    """A kernel of (x, y) with one thread for each row of x."""
    y = blank(np.shape(want), kind)
    return Trial(kernel, (x, y), [Output(y, np.array(want))], block=len(x))


@case("cuda/threads")
def generic_pointers(rng):
    x, y, t = rng.integers(-999, 999, 65, np.int32), blank((2, 64), "s32"), np.arange(64)
    staged, v = np.append(-x[:64], 7), x[:64]
    sums = [staged[:-1] + staged[1:], 3 * v + 1, v + x[1:], PRIMES[t % 7] + PRIMES[t % 7 + 1]]
    want = np.array([np.choose(v & 3, sums), np.choose(v & 3, [1, 2, 0, 4])])
    return Trial("generic_pointers", (x, y), [Output(y, want)], block=64)


@case("cuda/threads")
def initialised_data(rng):
    x, squares = rng.permutation(128).astype(np.int32), np.array([0, 1, 4, 9, 16, 0, 0, 0])
    want = PRIMES[x & 7] * np.where(x & 8, -1.5, 0.5) + squares[x >> 4] + 100 * squares[2 + x % 2]
    return mapping("initialised_data", x, want, "f64")


@case("cuda/threads")
def local_sort(rng):
    x = any_bits(rng, (40, 12), "s16")
    return mapping("local_sort", x, np.sort(x), "s16")


@case("cuda/threads")
def by_value(rng):
    fields = [("tiny", "i1"), ("wide", "f8"), ("small", "u2", 3), ("weights", "f4", 5)]
    small, weights = rng.integers(30_000, 60_000, 3), rng.integers(-99, 99, 5) / 4
    record = np.array((-7, 0.125, small, weights), np.dtype(fields, align=True)).tobytes()
    y, t = blank(32, "f64"), np.arange(32)
    scalars = -100 + 65_000 - 2**40 + 0.75 + 2**-8
    want = scalars - 7 / 8 + small[t % 3] + weights[t % 5] + small[1] + t * (t % 3 == 1)
    args = (-100, record, 65_000, -(2**40), 0.75, record, 2**-8, y)
    return Trial("by_value", args, [Output(y, want)], block=32)


@case("cuda/threads")
def access_widths(rng):
    x, y, wide = any_bits(rng, 512, "u8"), blank(176, "s64"), blank((32, 2), "s64")
    extended = [x.view(kind)[:32].astype(np.int64) for kind in ("i1", "u1", "i2", "u2", "i4")]
    want = np.concatenate([*extended, x[:128].view("u4").byteswap().view("i8")])
    outputs = [Output(y, want), Output(wide, x.view("i8").reshape(32, 2)[:, ::-1].copy())]
    return Trial("access_widths", (x, y, wide), outputs, block=32)


@case("cuda/threads")
def geometry(rng):
    """A block of 45 threads in three dimensions: one warp and part of another."""
    y = blank((24, 45, 4), "u32")
    block, thread = np.indices((24, 45))
    lane = thread % 32
    want = np.dstack([lane, 2**lane - 1, 0 * lane + 84, thread // 5 % 3 * 10 + block // 2 % 3])
    return Trial("geometry", (y,), [Output(y, want)], (2, 3, 4), (5, 3, 3), shared_bytes=80)


@case("cuda/threads")
def struct_return(rng):
    x = any_bits(rng, 64, "s64")
    divisor = np.arange(3, 67)
    remainder = np.fmod(x, divisor)
    return mapping("struct_return", x, (x - remainder) // divisor ^ remainder, "s64")


FIBONACCI = np.array([0, 1, 1, 2, 3, 5, 8, 13, 21])


@case("cuda/threads")
def recursion(rng):
    x = rng.integers(0, 9, 40, np.int32)
    return mapping("recursion", x, FIBONACCI[x], "s32")


@case("cuda/threads")
def function_pointers(rng):
    x = rng.integers(0, 7, 40, np.int32)
    want = np.choose(np.arange(40) % 3, [2 * x, -x, FIBONACCI[x]])
    return mapping("function_pointers", x, want, "s32")


@case("cuda/threads")
def collatz(rng):
    def steps(v):
        count = 0
        while v != 1 and count < 60:
            v, count = 3 * v + 1 if v % 2 else v // 2, count + 1
        return count

    x = rng.integers(1, 500, 100, np.int32)
    want = np.where(x % 7, list(map(steps, x.tolist())), blank(100, "s32"))
    return mapping("collatz", x, want, "s32")


def interpret(v, code):
    steps = enumerate(code)
    for i, op in steps:
        if op == 8 and v & 1:
            break
        if op == 6:
            next(steps, None)
        if op == 2:
            v = int(f"{v:032b}"[::-1], 2)
        low_bytes_reversed = int.from_bytes(v.to_bytes(4, "little")[:3], "big")
        results = {0: v + 77, 1: v * 2654435761, 2: v ^ v >> 7, 3: v ^ v >> 7, 4: v << 5 | v >> 27}
        results |= {5: v // 10 + v.bit_count(), 7: i << 24 | low_bytes_reversed}
        v = results.get(op, v) % 2**32
    return v


@case("cuda/threads")
def interpreter(rng):
    code = rng.integers(0, 10, (64, 16), np.uint8)
    return mapping("interpreter", code, list(map(interpret, range(64), code.tolist())), "u32")


@case("cuda/threads")
def wide_integers(rng):
    (a, b), y = any_bits(rng, (2, 32, 2), "u64"), blank((64, 2), "u64")
    pairs = [[int.from_bytes(side[t].tobytes(), "little") for side in (a, b)] for t in range(32)]
    values = [(p * q + (p >> t) - q) % 2**128 for t, (p, q) in enumerate(pairs)]
    values += [p // (q >> 3 * t) for t, (p, q) in enumerate(pairs)]
    want = np.array([divmod(value, 2**64)[::-1] for value in values], np.uint64)
    return Trial("wide_integers", (a, b, y), [Output(y, want)], block=32)


@case("cuda/threads")
def narrow_arithmetic(rng):
    a, b = normal(rng, (2, 64, 2), "f16")
    y, z, w = blank((3, 64, 2), "f16"), blank((64, 2), "bf16"), blank((64, 2), "e4m3")
    wide = a.astype(np.float64)
    outputs = [
        Output(y, np.array([np.maximum(wide * b + wide[:, ::-1], 0), wide / b, a > b])),
        Output(z, a.astype(DTYPES["bf16"]) * b.astype(DTYPES["bf16"])),
        Output(w, wide),
    ]
    return Trial("narrow_arithmetic", (a, b, y, z, w), outputs, block=64)


# Each function with the range of its inputs. Large angles take libdevice's slow reduction.
LIBDEVICE = [
    (math.exp, -80, 80),
    (math.log, 0, 1e6),
    (math.sin, -1e12, 1e12),
    (math.tan, -10, 10),
    (math.asin, -1, 1),
    (lambda v: math.atan2(v, -0.75), -5, 5),
    (math.sinh, -3, 3),
    (lambda v: v**1.75, 0, 100),
    (np.cbrt, -1e9, 1e9),
    (math.erfc, -2, 8),
    (math.log1p, -0.9, 2),
    (lambda v: math.fmod(v, 0.375), -1e9, 1e9),
    (math.gamma, -5, 20),
]


@case("cuda/threads", kind=["f32", "f64"])
def libdevice(rng, kind):
    x = np.array([rng.uniform(low, high, 64) for _, low, high in LIBDEVICE], DTYPES[kind])
    want = [list(map(f, row)) for (f, *_), row in zip(LIBDEVICE, x.tolist(), strict=True)]
    y = blank(x.shape, kind)
    # CUDA allows its least exact function here, the gamma function, ten units in the last place.
    output = Output(y, np.array(want), rtol=12 * np.finfo(x.dtype).eps)
    return Trial(f"math_{kind}", (x, y), [output], block=64)
