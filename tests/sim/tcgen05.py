"""A kernel round a few tcgen05 instructions, and the layouts that the tests hold them to."""

import ml_dtypes
import numpy as np

import nvdsl as nv

COLUMNS, SHARED_BYTES, B_START = 256, 32768, 16384
TYPES = {
    "f16": (np.float16, 0),
    "bf16": (ml_dtypes.bfloat16, 1),
    "tf32": (np.float32, 2),
    "e4m3": (ml_dtypes.float8_e4m3fn, 0),
    "e5m2": (ml_dtypes.float8_e5m2, 1),
    "e2m3": (ml_dtypes.float6_e2m3fn, 3),
    "e3m2": (ml_dtypes.float6_e3m2fn, 4),
    "e2m1": (ml_dtypes.float4_e2m1fn, 5),
    "u8": (np.uint8, 0),
    "s8": (np.int8, 1),
}
SUB_BYTE = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
#: By swizzle width, with "128/32" for 32-byte atoms: the mode, and CuTe's `Swizzle<B, M, S>`.
SWIZZLES = {
    16: (0, 0, 4, 3),
    32: (6, 1, 4, 3),
    64: (4, 2, 4, 3),
    128: (2, 3, 4, 3),
    "128/32": (1, 2, 5, 2),
}


def vector(count, first=0):
    return "{" + ", ".join(f"v{first + index}" for index in range(count)) + "}"


def kernel(body, pair=False, target="sm_100a", changes=()):
    """`tmem` is the allocation, and `own` the warp's lanes of it. `tile` starts a descriptor.

    `changes` are pairs of old and new text.
    """
    group = f"cta_group::{1 + pair}"
    sync = "barrier.cluster.arrive; barrier.cluster.wait;" if pair else "bar.sync 0;"
    text = f""".version 9.0
.target {target}
.address_size 64
.visible .entry k(.param .u64 shared_image, .param .u64 tmem_image)
{{
.shared .align 1024 .b8 tiles[{SHARED_BYTES}];
.shared .align 8 .b64 done, free;
.shared .align 4 .b32 slot;
.reg .pred p, first_warp, issuer, yes, no;
.reg .b32 t, block, rank, tmem, own, at, i, v<33>;
.reg .b64 tile, source, row, cursor, a, b, mask;
.reg .b16 both; mov.b16 both, 3;
mov.u32 t, %tid.x; mov.u32 block, %ctaid.x; mov.u32 rank, %cluster_ctarank;
setp.lt.u32 first_warp, t, 32; or.b32 i, t, rank; setp.eq.u32 issuer, i, 0;
setp.eq.u32 yes, t, t; setp.ne.u32 no, t, t; setp.eq.u32 p, t, 0;
ld.param.u64 source, [shared_image]; mad.wide.u32 source, block, {SHARED_BYTES}, source;
ld.param.u64 row, [tmem_image];
mad.lo.u32 i, block, 128, t; mad.wide.u32 row, i, {COLUMNS * 4}, row;
mov.u32 at, tiles; and.b32 i, at, 0x3ffff; shr.u32 i, i, 4; cvt.u64.u32 tile, i;
@p mbarrier.init.shared.b64 [done], 1;
@p mbarrier.init.shared.b64 [free], {128 << pair};
@first_warp tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [slot], {COLUMNS};
@first_warp tcgen05.relinquish_alloc_permit.{group}.sync.aligned;
{sync}
ld.shared.b32 tmem, [slot]; and.b32 i, t, 96; mad.lo.u32 own, i, 65536, tmem;
{body}
@first_warp tcgen05.dealloc.{group}.sync.aligned.b32 tmem, {COLUMNS};
ret;
}}
"""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    commit = f"tcgen05.commit.{group}.mbarrier::arrive::one"
    commit += ".multicast::cluster.b64 [done], both;" if pair else ".b64 [done];"
    return text.replace("GROUP", group).replace("SYNC", sync).replace("COMMIT", commit)


def fill_shared(nbytes=SHARED_BYTES):
    return f"""{{ mov.u32 at, tiles; mad.lo.u32 at, t, 16, at; mad.wide.u32 cursor, t, 16, source;
mov.u32 i, 0;
fill: ld.global.v4.b32 {vector(4)}, [cursor];
st.shared.v4.b32 [at], {vector(4)};
add.u32 at, at, 2048; add.u64 cursor, cursor, 2048; add.u32 i, i, 2048;
setp.lt.u32 p, i, {nbytes}; @p bra fill; }}
fence.proxy.async;
"""


def by_columns(body, columns):
    return f"""{{ mov.u32 i, 0;
next: add.u32 at, own, i; mad.wide.u32 cursor, i, 4, row;
{body}
add.u32 i, i, 32; setp.lt.u32 p, i, {columns}; @p bra next; }}
"""


def fill_tmem(columns=COLUMNS):
    loads = "".join(
        f"ld.global.v4.b32 {vector(4, at)}, [cursor+{4 * at}];" for at in range(0, 32, 4)
    )
    store = f"tcgen05.st.sync.aligned.32x32b.x32.b32 [at], {vector(32)};"
    return by_columns(f"{loads}\n{store}", columns) + "tcgen05.wait::st.sync.aligned;\n"


def store_row(count=32):
    return "".join(f"st.global.b32 [cursor+{4 * at}], v{at};" for at in range(count)) + "\n"


def dump_tmem(columns=COLUMNS):
    load = f"tcgen05.ld.sync.aligned.32x32b.x32.b32 {vector(32)}, [at];"
    stores = "".join(
        f"st.global.v4.b32 [cursor+{4 * at}], {vector(4, at)};" for at in range(0, 32, 4)
    )
    return by_columns(f"{load}\ntcgen05.wait::ld.sync.aligned;\n{stores}", columns)


def wait(barrier, parity=0):
    return (
        f"{{ spin: mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra spin; }}\n"
    )


def launch(text, shared=None, tmem=None, blocks=1, pair=False):
    shared = np.zeros((blocks, SHARED_BYTES), np.uint8) if shared is None else shared
    tmem = np.zeros((len(shared), 128, COLUMNS), np.uint32) if tmem is None else tmem.copy()
    nv.load_ptx(text)["k"].configure(grid=len(shared), block=128, cluster=1 + pair)(shared, tmem)
    return tmem


def issue(instruction, shared, tmem, a=0, b=0, pair=False, target="sm_100a"):
    """Tensor memory after one thread's instruction. `a` and `b` are from `place`."""
    body = f"""{fill_shared()}{fill_tmem()}SYNC
add.u64 a, tile, {a}; add.u64 b, tile, {b};
@issuer {instruction};
@issuer COMMIT
{wait("done")}{dump_tmem()}SYNC"""
    return launch(kernel(body, pair, target), shared, tmem, pair=pair)


def place(shared, start, lines, swizzle=128, mn_major=False):
    """Writes lines of bytes in the manual's canonical layout, and gives the tile's descriptor."""
    mode, bits, base, shift = SWIZZLES[swizzle]
    width, height = (128, 4) if swizzle == "128/32" else (swizzle, 8)
    line, byte = np.indices(lines.shape)
    down = width * height
    along = down * -(-len(lines) // height)
    offsets = start + line // height * down + line % height * width
    offsets += byte // width * along + byte % width
    shared[offsets ^ offsets >> shift & (2**bits - 1) << base] = lines
    lbo, sbo = (down, along) if mn_major and width == 16 else (along, down)
    return start >> 4 | lbo >> 4 << 16 | sbo >> 4 << 32 | 1 << 46 | mode << 61


def codes(values, name):
    return np.ascontiguousarray(values.astype(TYPES[name][0])).view(np.uint8)


def packed(fields, bits):
    """Each 16 fields of a row, at the start of 16 bytes. The padding is noise."""
    chunks = np.full((len(fields), fields.shape[1] // 16, 16), 0xA5, np.uint8)
    stream = (fields[..., None] >> np.arange(bits) & 1).reshape(*chunks.shape[:2], -1)
    chunks[..., : 2 * bits] = np.packbits(stream, axis=-1, bitorder="little")
    return chunks.reshape(len(fields), -1)


def descriptor(m, n, a=0, b=0, d=1, **bits):
    """An instruction descriptor. A keyword such as `at13=1` sets a field at that bit."""
    extra = sum(int(value) << int(name[2:]) for name, value in bits.items())
    return d << 4 | a << 7 | b << 10 | n >> 3 << 17 | m >> 4 << 24 | extra


def allow_sm_103(monkeypatch):
    """No simulated GPU has that target, so the B200 stands in."""
    monkeypatch.setattr("nvdsl.sim.hardware.Gpu.runs", lambda gpu, target: True)
