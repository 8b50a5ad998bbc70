"""Kernels from Triton and Gluon."""

import math

import numpy as np

import nvdsl as nv
from tests.conformance.arrays import DTYPES, any_bits, blank, normal, product, summable
from tests.conformance.case import Output, Trial, case, launch_note


class Described:
    """An array passed as one of Triton's tensor descriptors."""

    def __init__(self, array, **im2col):
        self.array, self.im2col = array, im2col

    def tensor_map(self, box, swizzle, padded=False):
        array, box = self.array, tuple(box)
        if not (padded or self.im2col):
            return nv.TensorMap(array, box=box, swizzle=swizzle)
        sizes = array.shape[-1] * (1 + padded), *array.shape[-2::-1]
        data_type = "16U4_ALIGN16B" if padded else f"UINT{8 * array.itemsize}"
        options = {"swizzle": f"{swizzle}B", **self.im2col}
        return nv.CUtensorMap(array, data_type, sizes, array.strides[-2::-1], box[::-1], **options)


def launch(program, args, outputs, grid=(1,)):
    """Follows Triton's calling convention."""
    note = launch_note(program)
    maps, flat = iter(note["tensor_maps"]), []
    for arg in args:
        if isinstance(arg, Described):
            array = arg.array
            flat.append(arg.tensor_map(**next(maps)))
            flat += [*array.shape, *(stride // array.itemsize for stride in array.strides)]
        else:
            flat.append(arg)
    scratch = np.zeros(note["scratch_bytes"] * math.prod(grid), np.uint8)
    return Trial(
        note["kernel"],
        (*flat, scratch if scratch.size else None, None),
        outputs,
        grid=(grid[0] * note["cluster"], *grid[1:]),
        block=note["threads"],
        cluster=note["cluster"],
        shared_bytes=note["shared_bytes"],
    )


@case("triton/saxpy")
def saxpy(rng):
    x, y = summable(rng, 1200, "f32"), summable(rng, 1200, "f32")
    want = np.where(np.arange(1200) < 1104, 2.5 * x + y, y)
    return launch("triton/saxpy", [x, y, 2.5, 1104], [Output(y, want)], (3,))


def row_softmax(x):
    weight = np.exp(x - x.max(-1, keepdims=True))
    return weight / weight.sum(-1, keepdims=True)


@case("triton/softmax")
def softmax(rng):
    x, y = 4 * normal(rng, (5, 201)), blank((5, 201), "f32")
    want = row_softmax(x.astype(np.float64))
    return launch("triton/softmax", [x, y, 201], [Output(y, want, rtol=1e-5)], (5,))


@case("triton/layer_norm")
def layer_norm(rng):
    x, gain, y = normal(rng, (3, 512), "bf16"), normal(rng, 512), blank((3, 512), "bf16")
    wide = x.astype(np.float64)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * gain
    return launch("triton/layer_norm", [x, gain, y], [Output(y, want, 2**-8, 1e-6)], (3,))


@case("triton/special_functions")
def special_functions(rng):
    x, y = 2 * normal(rng, 128), blank((5, 128), "f32")
    v = x.astype(np.float64)
    want = [np.tanh(v), list(map(math.erf, v)), np.log(abs(v)), 1 / (1 + np.exp(-v)), np.arctan(v)]
    return launch("triton/special_functions", [x, y], [Output(y, np.array(want), rtol=2e-6)])


@case("triton/narrow_floats")
def narrow_floats(rng):
    x = normal(rng, 512) * 2.0 ** rng.integers(-18, 6, 512, np.int8).astype(np.float32)
    kinds = ["f16", "bf16", "e4m3", "e5m2"]
    wants = [x.astype(DTYPES[kind]) for kind in kinds]
    wants.append(wants[2].astype(np.float32) - wants[3].astype(np.float32))
    arrays = [blank(512, kind) for kind in [*kinds, "f32"]]
    return launch("triton/narrow_floats", [x, *arrays], list(map(Output, arrays, wants)))


def philox_4x32(counter, seed):
    """The first word of Philox 4x32 with ten rounds (Salmon et al., 2011)."""
    words, key, low = [counter, 0, 0, 0], [seed % 2**32, seed >> 32], 2**32 - 1
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second >> 32 ^ words[1] ^ key[0],
            second & low,
            first >> 32 ^ words[3] ^ key[1],
            first & low,
        ]
        key = [key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low]
    return words[0]


@case("triton/philox")
def philox(rng):
    out, seed = blank(128, "u32"), int(rng.integers(2**62))
    want = np.array([philox_4x32(counter, seed) for counter in range(128)])
    return launch("triton/philox", [out, seed], [Output(out, want)])


@case("triton/cumulative_sum")
def cumulative_sum(rng):
    x, y = any_bits(rng, (2, 512), "s32"), blank((2, 512), "s32")
    return launch("triton/cumulative_sum", [x, y], [Output(y, x.cumsum(1))], (2,))


@case("triton/sort")
def sort(rng):
    x, y = normal(rng, (3, 64)), blank((3, 64), "f32")
    return launch("triton/sort", [x, y], [Output(y, np.sort(x))], (3,))


@case("triton/argmax")
def argmax(rng):
    x, y = normal(rng, (8, 256)).round(), blank(8, "s32")
    return launch("triton/argmax", [x, y], [Output(y, x.argmax(1))], (8,))


@case("triton/histogram")
def histogram(rng):
    x, counts = rng.integers(0, 32, 768, np.int32), np.zeros(32, np.int32)
    want = np.bincount(x, minlength=32)
    return launch("triton/histogram", [x, counts], [Output(counts, want)], (3,))


@case("triton/gather")
def gather(rng):
    x, index, y = any_bits(rng, 256, "s64"), rng.integers(0, 256, 256, np.int32), blank(256, "s64")
    return launch("triton/gather", [x, index, y], [Output(y, x[index])])


@case("triton/transpose")
def transpose(rng):
    x, y = normal(rng, (32, 64), "f16"), blank((64, 32), "f16")
    return launch("triton/transpose", [x, y], [Output(y, x.T.copy())])


@case("triton/atomics")
def atomics(rng):
    x = summable(rng, (4, 512), "f32")
    sums = [np.zeros(512, np.float32), np.zeros(512, np.float16)]
    largest = np.full(512, -np.inf, np.float32)
    outputs = [*(Output(total, x.sum(0)) for total in sums), Output(largest, x.max(0))]
    return launch("triton/atomics", [x, *sums, largest], outputs, (4,))


@case("triton/locked_sum")
def locked_sum(rng):
    x, total = any_bits(rng, (5, 128), "s32"), np.zeros(128, np.int32)
    lock = np.zeros(1, np.int32)
    outputs = [Output(total, x.sum(0)), Output(lock, np.zeros(1))]
    return launch("triton/locked_sum", [x, total, lock], outputs, (5,))


@case("triton/matmul_{kind}", kind=["bf16", "tf32", "e4m3", "s8", "f16", "f64"])
def matmul(rng, kind):
    tile = 32 if kind in ("f16", "f64") else 64
    k = 5 * max(16, 64 // DTYPES[kind].itemsize)
    a, b = summable(rng, (2 * tile, k), kind), summable(rng, (64, k), kind)
    c = blank((2 * tile, 64), {"s8": "s32", "f64": "f64"}.get(kind, "f32"))
    args = [a, b, c, 64, k]
    return launch(f"triton/matmul_{kind}", args, [Output(c, product(a, b.T))], (2, 2))


@case("triton/tma_matmul_{style}", style=["plain", "cluster"])
def tma_matmul(rng, style):
    """Ragged on all three axes."""
    m, n, k = 300, 120 if style == "plain" else 56, 104
    a, b, c = summable(rng, (m, k), "f16"), summable(rng, (k, n), "f16"), blank((m, n), "f16")
    args = [*map(Described, (a, b, c)), 3 if style == "cluster" else 5, k]
    return launch(f"triton/tma_matmul_{style}", args, [Output(c, product(a, b))], (2,))


@case("triton/specialized_matmul")
def warp_specialized(rng):
    a, b = summable(rng, (200, 112), "f16"), summable(rng, (112, 64), "f16")
    c = blank((200, 64), "f16")
    args = [a, b, c, 200, 112]
    return launch("triton/specialized_matmul", args, [Output(c, product(a, b))], (2,))


@case("triton/attention")
def attention(rng):
    q, k, v = (normal(rng, (128, 32), "f16") for _ in range(3))
    out = blank((128, 32), "f16")
    want = product(row_softmax(np.where(np.tri(128), product(q, k.T) * 0.25, -np.inf)), v)
    args = [*map(Described, (q, k, v, out)), 0.25]
    return launch("triton/attention", args, [Output(out, want, 2e-3, 2e-3)], (2,))


@case("triton/device_tensor_map")
def device_tensor_map(rng):
    x, y = normal(rng, (27, 32)), blank((32, 32), "f32")
    want = np.pad(x[:, 8:], [(0, 5), (0, 8)])
    return launch("triton/device_tensor_map", [x, y, 27, 32], [Output(y, want)], (2,))


@case("gluon/tma_to_threads_{swizzle}", swizzle=[0, 32, 64, 128])
def tma_to_threads(rng, swizzle):
    x, out = normal(rng, (25, 72), "f16"), blank((32, 64), "f16")
    want = np.pad(x[:, 16:], [(3, 4), (0, 8)])
    args = [Described(x), out, -3, 16]
    return launch(f"gluon/tma_to_threads_{swizzle}", args, [Output(out, want)])


@case("gluon/threads_to_tma_{swizzle}", swizzle=[32, 64, 128])
def threads_to_tma(rng, swizzle):
    """With the 64-byte swizzle it adds to the target."""
    x, target = normal(rng, (32, 64), "f16"), normal(rng, (30, 64), "f16")
    want = target.copy()
    want[5:, 8:] = x[:25, :56] + (target[5:, 8:] if swizzle == 64 else 0)
    args = [x, Described(target), 5, 8]
    return launch(f"gluon/threads_to_tma_{swizzle}", args, [Output(target, want)])


@case("gluon/threads_to_wgmma_{swizzle}", swizzle=[32, 64, 128])
def threads_to_wgmma(rng, swizzle):
    a, b = summable(rng, (32, 64), "f16"), summable(rng, (32, 128), "f16")
    c = blank((64, 128), "f32")
    return launch(f"gluon/threads_to_wgmma_{swizzle}", [a, b, c], [Output(c, product(a.T, b))])


@case("gluon/copy_with_barrier")
def copy_with_barrier(rng):
    x, y = normal(rng, (32, 32), "f16"), blank((32, 32), "f16")
    return launch("gluon/copy_with_barrier", [x, y], [Output(y, x)])


@case("gluon/specialized_matmul", steps=[5, 1, 0])
def specialized_matmul(rng, steps):
    a, b = summable(rng, (128, 160), "f16"), summable(rng, (160, 32), "f16")
    c, k = blank((128, 32), "f32"), 32 * steps
    args = [Described(a), Described(b), c, steps]
    return launch("gluon/specialized_matmul", args, [Output(c, product(a[:, :k], b[:k]))], (2,))


@case("gluon/im2col")
def im2col(rng):
    """One tap of a 3 by 3 filter with a padding of 1, which moves two pixels at a time along W."""
    images, out = normal(rng, (3, 4, 7, 64), "f16"), blank((32, 64), "f16")
    taps = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])[:, 2:6, 1:8:2]
    source = Described(images, corners=((-1, -1), (-1, -1)), element_strides=(1, 2, 1, 1))
    want = taps.reshape(-1, 64)[6:38]
    return launch("gluon/im2col", [source, out, 0, 3, 2, 1], [Output(out, want)])


@case("gluon/multicast")
def multicast(rng):
    x, out = normal(rng, (32, 64), "f16"), blank((32, 64), "f16")
    return launch("gluon/multicast", [Described(x), out], [Output(out, x)])
