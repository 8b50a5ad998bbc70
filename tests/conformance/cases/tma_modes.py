"""TMA's im2col, gather and scatter, its sub-byte types and wide swizzle atoms, and the other ways
to move data that Blackwell adds. Tiles are compared raw.
"""

import itertools

import numpy as np

import nvdsl as nv
from tests.conformance.arrays import any_bits, blank, normal, packed
from tests.conformance.case import Output, Trial, case
from tests.conformance.cases.copies import swizzled

BLACKWELL = "cuda/copies_sm100a"
#: From the PTX manual's tables: for each line of 128 bytes, the order of its 16-byte chunks.
ATOM_ORDERS = {
    "128B_ATOM_32B": ["01234567", "23016745", "45670123", "67452301"],
    "128B_ATOM_64B": ["01234567", "45670123"],
}


def operands(coordinates, info=()):
    at, more = np.zeros(5, np.int32), np.zeros(4, np.uint16)
    at[: len(coordinates)], more[: len(info)] = coordinates, info
    return at.tobytes() + more.tobytes()


def load(kernel, tensor_map, at, want, moved=None, settle=np.asarray):
    """`want` is the tile's bytes, of which the copy's mbarrier counts `moved`."""
    raw = blank(want.shape, "u8")
    args = tensor_map, at, raw.nbytes, moved or raw.nbytes, raw
    output = Output(raw, settle(want), settle=settle)
    return Trial(kernel, args, [output], shared_bytes=raw.nbytes + 8)


def store(kernel, tensor_map, at, raw, output):
    return Trial(kernel, (tensor_map, at, raw.nbytes, raw), [output], shared_bytes=raw.nbytes)


def whole_map(array, data_type, box, **options):
    return nv.CUtensorMap(
        array, data_type, array.shape[::-1], array.strides[-2::-1], box, **options
    )


def pixel(images, place, channels):
    """Zeros outside the images. `place` is outermost first."""
    inside = all(0 <= index < size for index, size in zip(place, images.shape, strict=False))
    row = images[place] if inside else np.zeros_like(images[(0,) * len(place)])
    return np.pad(row, (0, channels.stop))[channels]


def filter_places(sizes, lower, upper, steps, images=9):
    """Each place of a filter's corner, outermost first, in the order in which im2col goes."""
    axes = map(range, lower, np.add(sizes, upper), steps)
    return list(itertools.product(range(images), *reversed(list(axes))))


@case("cuda/im2col", rank=[3, 4, 5])
def im2col_load(rng, rank):
    """With padding, strides and offsets. The column runs past the last image and channel."""
    count = rank - 2
    sizes, lower, upper = (9, 4, 3)[:count], (-1, -2, 0)[:count], (-2, 0, -1)[:count]
    steps, offsets = (2, 1, 1)[:count], (2, 1, 1)[:count]
    images = any_bits(rng, (2, *sizes[::-1], 40), "u16")
    places = filter_places(sizes, lower, upper, steps, images=30)[3:][:104]
    shifted = (tuple(np.add(place, (0, *offsets[::-1]))) for place in places)
    tile = np.array([pixel(images, place, slice(16, 48)) for place in shifted])
    options = {"corners": (lower, upper), "element_strides": (1, *steps, 1), "swizzle": "64B"}
    tensor_map = whole_map(images, "UINT16", (32, 104), **options)
    at = operands((16, *places[0][::-1]), offsets)
    return load(f"load_{rank}d", tensor_map, at, swizzled(tile, 64))


@case("cuda/im2col", kernel=["store", "add"])
def im2col_store(rng, kernel):
    images, tile = any_bits(rng, (2, 4, 6, 8), "u32"), any_bits(rng, (32, 8), "u32")
    want, places = images.copy(), filter_places((6, 4), (1, 0), (0, -1), (1, 1), images=2)[7:]
    for place, row in zip(places, tile, strict=False):
        want[place] = row + images[place] * (kernel == "add")
    tensor_map = whole_map(images, "UINT32", (8, 32), corners=((1, 0), (0, -1)))
    return store(kernel, tensor_map, operands((0, *places[0][::-1])), tile, Output(images, want))


@case(BLACKWELL, mode=["W", "W128"])
def im2col_wide(rng, mode):
    """Only W and the image move. The first pixel is to the left of the bounding box."""
    images, (halo, offset) = any_bits(rng, (20, 3, 13, 32), "u16"), (2, 1)
    places = [(0, -3), *filter_places((13,), (-1,), (-1,), (2,), images=21)]
    runs = [places[:26]] if mode == "W" else [places[at:][:34] for at in range(0, 128, 32)]
    tile = [pixel(images, (n, 1, w + offset), slice(32)) for run in runs for n, w in run]
    options = {"corners": ((-1,), (-1,)), "element_strides": (1, 2, 1, 1), "swizzle": "64B"}
    tensor_map = whole_map(images, "UINT16", (32, 24), wide_mode=mode, **options)
    at = operands((0, -3, 1, 0), (halo, offset))
    return load(f"load_{mode.lower()}", tensor_map, at, swizzled(np.array(tile), 64))


@case(BLACKWELL)
def gather(rng):
    x, rows = any_bits(rng, (9, 40), "u32"), (7, -1, 2, 9)
    tile = np.array([pixel(x, (row,), slice(12, 44)) for row in rows])
    tensor_map = whole_map(x, "UINT32", (32, 1), swizzle="128B")
    return load("gather", tensor_map, operands((12, *rows)), swizzled(tile, 128))


@case(BLACKWELL)
def scatter(rng):
    x, tile = any_bits(rng, (9, 40), "u32"), any_bits(rng, (4, 32), "u32")
    want = x.copy()
    want[[7, 0, 2], 12:] = tile[[0, 1, 3], :28]
    tensor_map = whole_map(x, "UINT32", (32, 1), swizzle="128B")
    at = operands((12, 7, 0, 9, 2))
    return store("scatter", tensor_map, at, swizzled(tile, 128), Output(x, want))


def in_atoms(tile, swizzle):
    orders = ATOM_ORDERS[swizzle.removesuffix("_FLIP_8B")]
    lines = tile.reshape(-1, 8, 2, 8)
    lines = np.array([x[list(map(int, orders[n % len(orders)]))] for n, x in enumerate(lines)])
    if swizzle.endswith("_FLIP_8B"):
        lines[1::2] = lines[1::2, :, ::-1]
    return lines.ravel()


@case(BLACKWELL, swizzle=[*ATOM_ORDERS, "128B_ATOM_32B_FLIP_8B"])
def atoms_load(rng, swizzle):
    x = any_bits(rng, (10, 128), "u8")
    tensor_map = whole_map(x, "UINT8", (128, 9), swizzle=swizzle)
    return load("load", tensor_map, operands((0, 1)), in_atoms(x[1:], swizzle))


@case(BLACKWELL, swizzle=ATOM_ORDERS)
def atoms_store(rng, swizzle):
    x, tile = blank((9, 128), "u8"), any_bits(rng, (9, 128), "u8")
    tensor_map = whole_map(x, "UINT8", (128, 9), swizzle=swizzle)
    return store("store", tensor_map, operands((0, 0)), in_atoms(tile, swizzle), Output(x, tile))


@case(BLACKWELL, data_type=["16U4_ALIGN8B", "16U4_ALIGN16B", "16U6_ALIGN16B"])
def sub_byte_load(rng, data_type):
    """The box's last row is outside. Padding is arbitrary, so it is left out."""
    bits, is_padded = int(data_type[3]), data_type.endswith("16B")
    x, used = packed(any_bits(rng, (4, 256), "u8"), bits), 2 * bits if is_padded else 16
    chunks = np.pad(x[1:, 16 * bits :], [(0, 1), (0, 0)]).reshape(-1, used)
    tensor_map = nv.CUtensorMap(x, data_type, (256, 4), x.strides[:1], (128, 4))
    tile = np.pad(chunks, [(0, 0), (0, 16 - used)])
    return load("load", tensor_map, operands((128, 1)), tile, chunks.size, lambda t: t[:, :used])


@case(BLACKWELL, data_type=["16U4_ALIGN8B", "16U6_ALIGN16B"])
def sub_byte_store(rng, data_type):
    """Six-bit elements have a byte each in the tile, whose top bits are dropped."""
    bits, codes = int(data_type[3]), any_bits(rng, (4, 128), "u8")
    x = blank((4, 32 * bits), "u8")
    want = x.copy()
    want[1:, 16 * bits :] = packed(codes, bits)[:3]
    tensor_map = nv.CUtensorMap(x, data_type, (256, 4), x.strides[:1], (128, 4))
    tile = codes if bits == 6 else packed(codes, 4)
    return store("store", tensor_map, operands((128, 1)), tile, Output(x, want))


@case(BLACKWELL)
def clear_and_mask(rng):
    x, y, mask = any_bits(rng, 512, "u8"), any_bits(rng, 512, "u8"), 0b1011_0001_1110_0010
    byte = np.arange(512)
    want = np.where(mask >> byte % 16 & 1, x * ((byte < 24) | (byte >= 224)), y)
    return Trial("clear_and_mask", (x, y, mask), [Output(y, want)], shared_bytes=512)


@case(BLACKWELL)
def wide_accesses(rng):
    x, words = any_bits(rng, (128, 8), "u32"), blank((128, 8), "u32")
    doubles = blank((128, 4), "u64")
    want = np.where([1, 1, 0, 1], x.view(np.uint64)[:, ::-1], doubles)
    outputs = [Output(words, x[:, ::-1].copy()), Output(doubles, want)]
    return Trial("wide_accesses", (x, words, doubles), outputs)


@case(BLACKWELL)
def float_reductions(rng):
    x, y = normal(rng, (8, 16)), blank((4, 8, 16), "f32")
    x[1, 3], x[2], x[3] = np.nan, np.nan, -0.0
    x[3, 5] = 0.0
    want = np.array([np.fmin.reduce(x, 1), np.fmax.reduce(x, 1), np.fmin.reduce(abs(x), 1)])
    # PTX orders the zeros, and NumPy does not.
    want[:2, 3] = -0.0, 0.0
    want = np.vstack([want, abs(x).max(1)])[:, :, None].repeat(16, axis=2)
    return Trial("float_reductions", (x, y), [Output(y, want)])


@case(BLACKWELL)
def async_releases(rng):
    words = np.zeros(4, np.uint32)
    outputs = [Output(words, np.array([7, 1, 7, 6]))]
    return Trial("async_releases", (words,), outputs, grid=2, block=1)
