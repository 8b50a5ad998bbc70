"""Each form of `tcgen05.mma` against NumPy, with exact sums, over all of tensor memory."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from tests.sim import tcgen05
from tests.sim.tcgen05 import B_START, COLUMNS, SHARED_BYTES, SUB_BYTE, TYPES, codes, packed, place

pytestmark = pytest.mark.nvdsl_on("b200")

#: Columns of tensor memory. D starts at column 8.
D, A, METADATA, SCALE_A, SCALE_B = 8, 208, 224, 228, 236
BITS = {"f16": 16, "tf32": 32, "f8f6f4": 8, "i8": 8, "mxf8f6f4": 8, "mxf4": 4, "mxf4nvf4": 4}


@dataclass
class Case:
    kind: str = "f16"
    a: str = "f16"
    b: str = ""
    d: str = "f32"
    m: int = 128
    n: int = 32
    pair: bool = False
    ws: bool = False
    sparse: bool = False
    selector: int = 0
    a_in_tmem: bool = False
    #: The first lane, where only half of each quarter is used.
    lane: int = 0
    swizzle: object = 128
    transposes: str = ""
    negates: str = ""
    adds: bool = True
    halvings: int = 0
    disables: bool = False
    #: The modifier, the number along K, their type, and A's and B's scale factor IDs.
    scales: tuple = ()
    hints: str = ""

    def __post_init__(self):
        self.b = self.b or self.a
        self.bits, self.blocks = BITS[self.kind], 1 + self.pair
        self.k, self.rows = 256 // self.bits << self.sparse, self.m // self.blocks
        splits = self.ws or (self.pair and not self.sparse)
        self.parts = 128 // self.rows if splits else 1

    def lanes(self, part):
        """The lanes of a block's rows."""
        row = np.arange(self.rows)
        if self.rows * self.parts == 64:
            return row // 16 * 32 + row % 16 + self.lane
        return row + part * self.rows


def numbers(random, name, shape):
    choices = {"u8": range(256), "s8": range(-128, 128)}.get(name, (0, 0.5, 1, 1.5, -1, -2, 3))
    return random.choice(np.array(choices, float), shape)


def in_shared(case, shared, start, values, name, transposed):
    data = codes(values.T if transposed else values, name)
    if case.bits == 4:
        data = data[:, ::2] | data[:, 1::2] << 4
    elif name in SUB_BYTE:
        data = packed(data, SUB_BYTE[name])
    swizzle = "128/32" if transposed and name == "tf32" else case.swizzle
    return place(shared, start, data, swizzle, transposed)


def in_tmem(case, values):
    data = codes(values, case.a)
    if case.bits == 4:
        return data[:, ::2] | data[:, 1::2] << 4
    return data << 2 if case.a == "e2m1" else data


def sparse_a(case, random, kept):
    """The whole A, and a nibble of metadata for each piece of a row."""
    if case.bits == 32:
        nibbles = random.choice([0b0100, 0b1110], kept.shape)
        whole = np.stack((kept * (nibbles == 0b0100), kept * (nibbles == 0b1110)), axis=-1)
        return whole.reshape(case.m, -1), nibbles
    pieces = kept.reshape(case.m, -1, 2, 2 if case.bits == 4 else 1)
    nibbles = random.choice([0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110], pieces.shape[:2])
    whole = np.zeros((*pieces.shape[:2], 4, pieces.shape[3]))
    row, piece = np.indices(nibbles.shape)
    whole[row, piece, nibbles & 3], whole[row, piece, nibbles >> 2] = (
        pieces[:, :, 0],
        pieces[:, :, 1],
    )
    return whole.reshape(case.m, -1), nibbles


def place_metadata(case, data, lanes, nibbles):
    pairs = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    for lane, row in zip(lanes, pairs, strict=True):
        if case.bits < 16:
            data[lane, 4 * METADATA :][:8] = row
            continue
        for half in range(2):
            first = 4 * (METADATA + case.selector) + 2 * (lane >> 3 & 1)
            data[lane & ~8 | half << 3, first:][:2] = row[2 * half :][:2]


def place_scales(data, column, first_byte, scales, quarters):
    for quarter in quarters:
        for row, each in enumerate(scales):
            data[32 * quarter + row % 32, 4 * (column + row // 32) + first_byte :][: len(each)] = (
                each
            )


def cells_of(values, name):
    if name == "f16":
        return values.astype(np.float16).view(np.uint16)
    return values.astype(np.float32 if name == "f32" else np.int32).view(np.uint32)


def instruction(case, masks):
    fields = {"at2": case.sparse, "at0": case.selector}
    fields |= {"at13": "a" in case.negates, "at14": "b" in case.negates}
    fields |= {"at15": "a" in case.transposes, "at16": "b" in case.transposes}
    types = [1, 1] if case.bits == 4 else [TYPES[case.a][1], TYPES[case.b][1]]
    d, opcode, rest = ("f16", "f32", "s32").index(case.d), f"kind::{case.kind}{case.hints}", ""
    if case.scales:
        modifier, _, name, a_id, d = case.scales
        fields |= {"at23": name == "ue8m0", "at29": a_id}
        opcode += f".block_scale{modifier}"
        rest = f"[tmem+{SCALE_A}], [tmem+{SCALE_B}], "
    elif case.disables:
        rest = f"{tcgen05.vector(len(masks))}, "
    lane = case.lane << 16
    return "".join(f"mov.b32 v{at}, {mask}; @issuer " for at, mask in enumerate(masks)) + (
        f"tcgen05.mma{'.ws' * case.ws}{'.sp' * case.sparse}.GROUP.{opcode} [tmem+{D + lane}],"
        f" {f'[tmem+{A + lane}]' if case.a_in_tmem else 'a'}, b,"
        f" {f'[tmem+{METADATA + lane}], ' * case.sparse}"
        f"{tcgen05.descriptor(case.m, case.n, *types, d, **fields)},"
        f" {rest}{'yes' if case.adds else 'no'}{f', {case.halvings}' * bool(case.halvings)}"
    )


def check(case):
    random = np.random.default_rng(1)
    shared = random.integers(256, size=(case.blocks, SHARED_BYTES), dtype=np.uint8)
    tmem = random.integers(2**32, size=(case.blocks, 128, COLUMNS), dtype=np.uint32)
    a = kept = numbers(random, case.a, (case.m, case.k >> case.sparse))
    b, c = numbers(random, case.b, (case.n, case.k)), random.integers(-9, 9, (case.m, case.n))
    if case.sparse:
        a, nibbles = sparse_a(case, random, kept)
    scaled = [a, b]
    if case.scales:
        _, count, name, a_id, b_id = case.scales
        choices, dtype = (0.5, 1, 2, 4), ml_dtypes.float8_e8m0fnu
        if name == "ue4m3":
            choices, dtype = (0.75, 1, 2.5), ml_dtypes.float8_e4m3fn
        scales = [random.choice(choices, (len(each), count)) for each in scaled]
        scaled = [
            x * s.repeat(case.k // count, axis=1) for x, s in zip(scaled, scales, strict=True)
        ]
        scale_a, scale_b = (each.astype(dtype).view(np.uint8) for each in scales)
    d = scaled[0] @ scaled[1].T * (-1) ** len(case.negates) + case.adds * c / 2**case.halvings + 0.0

    width, share, places = case.n // case.parts, case.n // case.blocks, []
    for block in range(case.blocks):
        rows, data = slice(block * case.rows, (block + 1) * case.rows), tmem[block].view(np.uint8)
        a_tile = in_shared(case, shared[block], 0, kept[rows], case.a, "a" in case.transposes)
        own = b[block * share :][:share]
        b_tile = in_shared(case, shared[block], B_START, own, case.b, "b" in case.transposes)
        for part in range(case.parts):
            lanes, columns = case.lanes(part), slice(part * width, (part + 1) * width)
            tmem[block, lanes, D : D + width] = cells_of(c[rows, columns], case.d)
            places.append((block, lanes, cells_of(d[rows, columns], case.d)))
            if case.a_in_tmem:
                data[lanes, 4 * A : 4 * A + 32] = in_tmem(case, kept[rows])
            if case.sparse:
                place_metadata(case, data, lanes, nibbles[rows])
            if case.scales:
                place_scales(data, SCALE_A, a_id, scale_a[rows], range(4))
                place_scales(data, SCALE_B, b_id, scale_b[columns], set(lanes // 32))
    disabled = (random.random((case.blocks, 128)) < 0.3) & case.disables
    expected = tmem.copy()
    for block, lanes, cells in places:
        enabled = ~disabled[block, lanes]
        expected[block, lanes[enabled], D : D + width] = cells[enabled]
    text = instruction(case, np.packbits(disabled, bitorder="little").view(np.uint32))
    found = tcgen05.issue(text, shared, tmem, a_tile, b_tile, case.pair)
    if case.d != "s32":
        # The sign of a sum that is zero depends on the order.
        found[found == (0x8000 if case.d == "f16" else 0x80000000)] = 0
    np.testing.assert_array_equal(found, expected)


MX8 = {"kind": "mxf8f6f4", "a": "e4m3"}
NV4 = {"kind": "mxf4nvf4", "a": "e2m1"}
CASES = {
    "plain": Case(n=24, adds=False),
    "bf16 transposed": Case(a="bf16", n=128, transposes="ab", swizzle=64, negates="a"),
    "f16 sums": Case(d="f16", swizzle=32, negates="ab", hints=".collector::a::fill"),
    "tf32 transposed": Case("tf32", "tf32", n=64, transposes="ab", halvings=2),
    "64 rows": Case(m=64, lane=16, a_in_tmem=True, swizzle=16, transposes="b", disables=True),
    "fp4 and fp6": Case("f8f6f4", "e2m1", "e3m2", transposes="b"),
    "integers": Case("i8", "s8", "u8", "s32", n=48, transposes="a", swizzle=16),
    "pair": Case(m=256, n=48, pair=True, a_in_tmem=True, disables=True),
    "pair of 128 rows": Case(m=128, n=64, pair=True),
    "ws of 32 rows": Case(m=32, n=64, ws=True, hints=".collector::b2::fill"),
    "sparse": Case(sparse=True, selector=1),
    "sparse pair of 128 rows": Case("f8f6f4", "e5m2", m=128, pair=True, sparse=True, lane=16),
    "mxfp8": Case(**MX8, b="e2m3", n=72, scales=("", 1, "ue8m0", 3, 1)),
    "nvfp4 pair": Case(**NV4, m=128, n=128, pair=True, scales=(".block16", 4, "ue4m3", 0, 0)),
    "sparse mxfp4": Case("mxf4", "e2m1", sparse=True, scales=(".scale_vec::2X", 2, "ue8m0", 2, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_is_numpys(name):
    check(CASES[name])


def every_form():
    kinds = [("f16", "bf16", "f32"), ("tf32", "tf32", "f32"), ("i8", "u8", "s32")]
    kinds += [("f8f6f4", "e2m1", "f32"), ("f8f6f4", "e2m3", "f16")]
    layouts = [(64, False, False), (128, False, False), (128, True, False), (256, True, False)]
    layouts += [(m, False, True) for m in (32, 64, 128)]
    for sparse in False, True:
        for a_in_tmem in False, True:
            both = {"sparse": sparse, "a_in_tmem": a_in_tmem, "n": 64}
            for kind, a, d in kinds:
                for m, pair, ws in layouts:
                    yield Case(kind, a, d=d, m=m, pair=pair, ws=ws, **both)
            for m, pair in [(128, False), (256, True), (128, True)][: 3 - sparse]:
                both |= {"m": m, "pair": pair}
                yield Case(**MX8, scales=(".block32", 1, "ue8m0", 1, 2), **both)
                yield Case(**NV4, scales=(".scale_vec::2X", 2, "ue8m0", 0, 2), **both)
                yield Case(**NV4, scales=(".scale_vec::4X", 4, "ue8m0", 0, 0), **both)
    for swizzle in 16, 32, 64, 128:
        for transposes in "", "ab":
            for sparse in False, True:
                tile = {"swizzle": swizzle, "transposes": transposes, "sparse": sparse, "n": 128}
                yield Case(**tile)
                yield Case("f8f6f4", "e4m3", "e2m1", **tile)


@pytest.mark.sweep
@pytest.mark.parametrize("case", list(every_form()))
def test_every_form_is_numpys(case):
    check(case)


@pytest.mark.parametrize(("exact", "expected"), [("0", 1 + 2.0**-23), ("1", 1.0)])
def test_exact_sums_are_cut_toward_zero(exact, expected, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_EXACT", exact)
    shared, tmem = np.zeros((1, SHARED_BYTES), np.uint8), np.ones((1, 128, COLUMNS), np.float32)
    # The squares add up to three quarters of the last bit of 1.
    row = [2.0**-12, 2.0**-13, 2.0**-13, *[0] * 13]
    tile = place(shared[0], 0, codes(np.tile(row, (128, 1)), "f16"))
    text = f"tcgen05.mma.GROUP.kind::f16 [tmem], a, b, {tcgen05.descriptor(128, 8)}, yes"
    assert (tcgen05.issue(text, shared, tmem, tile, tile)[0, :, :8] == expected).all()
    check(CASES["pair of 128 rows"])


def test_integer_sums_saturate_or_wrap():
    shared, tmem = np.ones((1, SHARED_BYTES), np.uint8), np.full((1, 128, COLUMNS), 2**31 - 5, "u4")
    tile = place(shared[0], 0, np.ones((128, 32), np.uint8))
    for saturates, expected in (1, 2**31 - 1), (0, 2**31 + 27):
        fields = tcgen05.descriptor(128, 8, d=2, at3=saturates)
        text = f"tcgen05.mma.GROUP.kind::i8 [tmem], a, b, {fields}, yes"
        assert (tcgen05.issue(text, shared, tmem, tile, tile)[0, :, :8] == expected).all()


def test_a_zero_column_mask_is_the_manuals_fourth_example():
    random, shared = np.random.default_rng(2), np.zeros((1, SHARED_BYTES), np.uint8)
    a, b = random.integers(1, 4, (32, 16)), random.integers(1, 4, (72, 16))
    tiles = [place(shared[0], at, codes(each, "f16")) for at, each in ((0, a), (B_START, b))]
    mask = 0x01020100 | 0b0011 << 32 | 1 << 39 | 2 << 40 | 3 << 48 | 2 << 56
    text = f"""mov.b64 mask, {mask};
@issuer tcgen05.mma.ws.GROUP.kind::f16 [tmem], a, b, {tcgen05.descriptor(32, 64)}, no, mask"""
    found = tcgen05.issue(text, shared, None, *tiles)[0, :, :16].view(np.float32)
    # Each from its first column on.
    masks = "1110000111000011", "1100001110000111", "0011100001110000", "0001110000111000"
    expected = a @ b[2:66].T * [bit == "0" for bit in "".join(masks)]
    np.testing.assert_array_equal(np.hstack(np.split(found, 4)), expected)


def test_ashift_moves_a_after_the_product():
    random, shared = np.random.default_rng(3), np.zeros((1, SHARED_BYTES), np.uint8)
    a, b = random.integers(-4, 4, (128, 16)), random.integers(-4, 4, (8, 16))
    tmem = np.zeros((1, 128, COLUMNS), np.uint32)
    tmem[0, :, 8:16] = codes(a, "f16").view(np.uint32)
    text = (
        f"tcgen05.mma.GROUP.kind::f16.ashift [tmem], [tmem+8], b, {tcgen05.descriptor(128, 8)}, no"
    )
    (found,) = tcgen05.issue(text, shared, tmem, b=place(shared[0], 0, codes(b, "f16")))
    np.testing.assert_array_equal(found[:, :8].view(np.float32), a @ b.T)
    lanes = np.arange(128)
    np.testing.assert_array_equal(found[:, 8:16], tmem[0, lanes + (lanes % 32 < 31), 8:16])


def test_a_k_of_96_goes_on_in_the_next_tile_and_the_next_scales(monkeypatch):
    tcgen05.allow_sm_103(monkeypatch)
    random, case = np.random.default_rng(4), Case(**NV4)
    shared, tmem = np.zeros((1, SHARED_BYTES), np.uint8), np.zeros((1, 128, COLUMNS), np.uint32)
    a, b = numbers(random, "e2m1", (128, 96)), numbers(random, "e2m1", (32, 512))
    a_tile = in_shared(case, shared[0], 0, a, "e2m1", False)
    b_tile = in_shared(case, shared[0], B_START, b[:, :256], "e2m1", False)
    after = in_shared(case, shared[0], B_START + 8192, b[:, 256:], "e2m1", False)
    scales = [2.0 ** random.integers(-2, 3, (count, 3)) for count in (128, 32)]
    for column, each in zip((SCALE_A, SCALE_B), scales, strict=True):
        each = each.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
        place_scales(tmem[0].view(np.uint8), column, 3, each[:, :1], range(4))
        place_scales(tmem[0].view(np.uint8), column + 4, 0, each[:, 1:], range(4))
    # B starts 96 bytes into its rows, and LBO is the address of the tile after it.
    b_tile = b_tile + 6 & ~0x3FFF0000 | (after & 0x3FFF) << 16 | 1 << 52
    fields = tcgen05.descriptor(128, 32, 1, 1, 3, at23=1, at29=3, at31=1)
    text = f"""mad.lo.u64 b, tile, 65536, b;
@issuer tcgen05.mma.GROUP.kind::mxf4.block_scale.block32
[tmem], a, b, {fields}, [tmem+{SCALE_A}], [tmem+{SCALE_B}], no"""
    found = tcgen05.issue(text, shared, tmem, a_tile, b_tile, target="sm_103a")
    a, b = a * scales[0].repeat(32, axis=1), b[:, 192:288] * scales[1].repeat(32, axis=1)
    np.testing.assert_array_equal(found[0, :, :32].view(np.float32), a @ b.T)
