"""TMA, bulk copies and cp.async, from nvcc. Tiles are compared raw, so no swizzle can cancel."""

import numpy as np

import nvdsl as nv
from tests.conformance.arrays import DTYPES, any_bits, blank, normal, summable
from tests.conformance.case import Output, Trial, case

SWIZZLES = [None, 32, 64, 128]
# By rank: the element type, and the outer axes of the array and of the box.
GEOMETRY = {
    1: ("u16", (), ()),
    2: ("f16", (21,), (16,)),
    3: ("f32", (3, 7), (2, 8)),
    4: ("u8", (3, 2, 5), (2, 2, 4)),
    5: ("f64", (2, 3, 2, 3), (2, 2, 2, 2)),
}


def swizzled(tile, swizzle, skip=0):
    """The bytes of a tile that lies `skip` bytes past a multiple of 1024.

    Within each line of 128 bytes, the number of a 16-byte chunk is xored with the line's number,
    modulo the chunks in the swizzle width.
    """
    chunks = np.ascontiguousarray(tile).view(np.uint8).reshape(-1, 16)
    number = np.arange(len(chunks))
    line = number // 8 + skip // 128
    return chunks[number ^ line % ((swizzle or 16) // 16)].ravel()


def coordinates_record(coordinates):
    return np.array([*reversed(coordinates), 0, 0, 0, 0][:5], np.int32).tobytes()


def overlap(shape, box, coordinates):
    """The part of a box that lies inside the array, as slices of the array and of the box."""
    ranges = [
        (max(c, 0), min(c + b, n), c) for n, b, c in zip(shape, box, coordinates, strict=True)
    ]
    in_array = tuple(slice(low, high) for low, high, _ in ranges)
    return in_array, tuple(slice(low - c, high - c) for low, high, c in ranges)


def geometry(rng, rank, swizzle):
    """An array whose rows end 16 bytes before the box does, the box, and its inner coordinate."""
    kind, outer, box = GEOMETRY[rank]
    itemsize, width = DTYPES[kind].itemsize, swizzle or 48
    array = any_bits(rng, (*outer, (32 + width - 16) // itemsize), kind)
    return array, (*box, width // itemsize), 32 // itemsize


def load(array, box, coordinates, swizzle, skip=0):
    tile = np.zeros(box, array.dtype)
    in_array, in_box = overlap(array.shape, box, coordinates)
    tile[in_box] = array[in_array]
    raw = blank(tile.nbytes, "u8")
    source = nv.TensorMap(array, box=box, swizzle=swizzle)
    return Trial(
        f"load_{array.ndim}d",
        (source, coordinates_record(coordinates), tile.nbytes, skip, raw),
        [Output(raw, swizzled(tile, swizzle, skip))],
        shared_bytes=skip + tile.nbytes + 8,
    )


@case("cuda/copies", rank=GEOMETRY, swizzle=SWIZZLES)
def tma_load(rng, rank, swizzle):
    array, box, inner = geometry(rng, rank, swizzle)
    return load(array, box, (*[1, 0, 1, -1][5 - rank :], inner), swizzle)


@case("cuda/copies", swizzle=SWIZZLES[1:])
def tma_load_off_the_pattern(rng, swizzle):
    array, box, inner = geometry(rng, 2, swizzle)
    return load(array, box, (2, inner), swizzle, skip=384)


@case("cuda/copies", where=["before", "outside", "ragged", "view"])
def tma_load_at_an_edge(rng, where):
    array = normal(rng, (20, 40))
    array, coordinates = {
        "before": (array, (-3, -8)),
        "outside": (array, (20, 40)),
        "ragged": (array[:, :37], (15, 12)),
        "view": (array[3::2, 4:], (2, 0)),
    }[where]
    return load(array, (8, 32), coordinates, 128)


@case("cuda/copies", rank=GEOMETRY, swizzle=SWIZZLES)
def tma_store(rng, rank, swizzle):
    array, box, inner = geometry(rng, rank, swizzle)
    coordinates = (*[1, 0, 1, 6 if rank == 2 else 2][5 - rank :], inner)
    tile, want = any_bits(rng, box, GEOMETRY[rank][0]), array.copy()
    in_array, in_box = overlap(array.shape, box, coordinates)
    want[in_array] = tile[in_box]
    target = nv.TensorMap(array, box=box, swizzle=swizzle)
    args = (target, coordinates_record(coordinates), tile.nbytes, swizzled(tile, swizzle))
    return Trial(f"store_{rank}d", args, [Output(array, want)], shared_bytes=tile.nbytes)


REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@case(
    "cuda/copies",
    form=[
        *(f"{op}.u32" for op in REDUCTIONS),
        *(f"add.{kind}" for kind in ("s32", "u64", "f16", "bf16", "f32")),
        *("min.s32", "max.s64", "min.f16", "max.bf16", "xor.u64"),
    ],
)
def tma_reduce(rng, form):
    op, kind = form.split(".")
    width = 64 // DTYPES[kind].itemsize
    array, tile = (normal if "f" in kind else any_bits)(rng, (2, 8, width), kind)
    if op in ("inc", "dec"):
        array, tile = array % 4, tile % 4
    want = array.copy()
    want[3:] = REDUCTIONS[op](array[3:], tile[:5])
    target = nv.TensorMap(array, box=tile.shape, swizzle=64)
    args = (target, coordinates_record((3, 0)), 512, swizzled(tile, 64), list(REDUCTIONS).index(op))
    return Trial("reduce_2d", args, [Output(array, want)], shared_bytes=512)


@case("cuda/copies")
def bulk_reduce(rng):
    parts = [summable(rng, (4, 128), "f32"), any_bits(rng, (4, 64), "s32")]
    parts.append(summable(rng, (4, 128), "f16"))
    raw = np.hstack([part[1:].view(np.uint8) for part in parts])
    totals = [part[0].copy() for part in parts]
    outputs = list(map(Output, totals, [parts[0].sum(0), parts[1].max(0), parts[2].sum(0)]))
    return Trial("bulk_reduce", (raw, *totals), outputs, grid=3, shared_bytes=1024)


@case("cuda/copies", mask=[0b1111, 0b0110])
def tma_multicast(rng, mask):
    x, raw = normal(rng, (64, 32)), blank((8, 4096), "u8")
    want = raw.copy()
    for block in range(8):
        if mask >> block % 4 & 1:
            want[block] = swizzled(x[block // 4 * 32 :][:32], 128)
    args = (nv.TensorMap(x, box=(8, 32), swizzle=128), raw, mask)
    return Trial("multicast", args, [Output(raw, want)], grid=8, cluster=4, shared_bytes=4104)


@case("cuda/copies")
def bulk_reverse(rng):
    x, y = any_bits(rng, (5, 128), "u32"), blank((5, 128), "u32")
    return Trial("bulk_reverse", (x, y, 5), [Output(y, x[:, ::-1].copy())])


@case("cuda/copies")
def cp_async_sizes(rng):
    x, y = any_bits(rng, 1024, "u8"), blank(1792, "u8")
    large = np.where(np.arange(16) < np.arange(64)[:, None] % 17, x.reshape(64, 16), 0)
    want = np.concatenate([x[:256], x[:512], large.ravel()])
    return Trial("cp_async_sizes", (x, y), [Output(y, want)], block=64)


@case("cuda/copies")
def barrier_memcpy(rng):
    x, y = any_bits(rng, (2, 128), "u32"), blank(128, "u32")
    return Trial("barrier_memcpy", (x, y), [Output(y, (x[0] ^ x[1])[::-1].copy())])
