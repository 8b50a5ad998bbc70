"""Kernels for Gluon to compile for the B200.

Threads write the tiles that the tensor cores read, and tensor memory is read in other shapes than
it was written in, so that a wrong layout cannot cancel out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, clc, tma
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tests.conformance.sources.build import Build
from tests.conformance.sources.gluon_kernels import descriptor, new_barrier, offsets


@gluon.constexpr_function
def split(blocks, axis):
    """How a cluster of one block or a pair shares a matrix: by rows, by columns, or not at all."""
    return [[int(axis == 0), int(axis == 1)]] * (blocks - 1)


@gluon.jit
def read(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPLIT: gl.constexpr):
    width: gl.constexpr = min(128 // x.dtype.element_ty.primitive_bitwidth, COLUMNS // 2)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, width], [16, 2], [gl.num_warps(), 1], [1, 0], split(gl.num_ctas(), SPLIT)
    )
    return gl.load(x + offsets(ROWS, COLUMNS, layout))


@gluon.jit
def tile_of(
    x,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    SWIZZLE: gl.constexpr,
    SPLIT: gl.constexpr,
    PADDED: gl.constexpr = False,
):
    bits: gl.constexpr = x.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(
        SWIZZLE, bits, fp4_padded=PADDED, cga_layout=split(gl.num_ctas(), SPLIT)
    )
    values = read(x, ROWS, COLUMNS, SPLIT)
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], layout, values)


@gluon.jit
def tensor_memory(
    dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, STRIDE: gl.constexpr = 1
):
    blocks: gl.constexpr = gl.num_ctas()
    layout: gl.constexpr = TensorMemoryLayout(
        (min(ROWS // blocks, 128), COLUMNS), STRIDE, split(blocks, 0), two_ctas=blocks == 2
    )
    return blackwell.allocate_tensor_memory(dtype, [ROWS, COLUMNS], layout)


@gluon.jit
def fill(memory, x, SHAPE: gl.constexpr = "32x32b"):
    layout: gl.constexpr = memory.get_reg_layout(instr_variant=SHAPE)
    memory.store(gl.load(x + offsets(memory.shape[0], memory.shape[1], layout)))


@gluon.jit
def write(out, memory, SHAPE: gl.constexpr = "32x32b"):
    layout: gl.constexpr = memory.get_reg_layout(instr_variant=SHAPE)
    gl.store(out + offsets(memory.shape[0], memory.shape[1], layout), memory.load(layout))


@gluon.jit
def round_trip(
    x,
    y,
    M: gl.constexpr,
    N: gl.constexpr,
    STRIDE: gl.constexpr,
    STORE: gl.constexpr,
    LOAD: gl.constexpr,
):
    memory = tensor_memory(x.dtype.element_ty, M, N, STRIDE)
    fill(memory, x, STORE)
    write(y, memory, LOAD)


@gluon.jit
def copy_in(x, y, M: gl.constexpr, N: gl.constexpr, SWIZZLE: gl.constexpr):
    tile, done = tile_of(x, M, N, SWIZZLE, 0), new_barrier(1)
    memory = tensor_memory(x.dtype.element_ty, M, N)
    hopper.fence_async_shared(cluster=gl.num_ctas() > 1)
    blackwell.tcgen05_copy(tile, memory)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    write(y, memory)


@gluon.jit
def product(
    a,
    b,
    c,
    M: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
    SWIZZLE: gl.constexpr,
    LOAD: gl.constexpr,
):
    """c += a @ b. `A` and `B` say how each is stored, and "tmem" is as "MK" in tensor memory."""
    if A == "tmem":
        left = tensor_memory(a.dtype.element_ty, M, K)
        fill(left, a)
    elif A == "MK":
        left = tile_of(a, M, K, SWIZZLE, 0)
    else:
        left = tile_of(a, K, M, SWIZZLE, 1).permute((1, 0))
    if B == "KN":
        right = tile_of(b, K, N, SWIZZLE, 1)
    else:
        right = tile_of(b, N, K, SWIZZLE, 0).permute((1, 0))
    stride: gl.constexpr = 32 // c.dtype.element_ty.primitive_bitwidth
    acc, done = tensor_memory(c.dtype.element_ty, M, N, stride), new_barrier(1)
    fill(acc, c)
    hopper.fence_async_shared(cluster=gl.num_ctas() > 1)
    blackwell.tcgen05_mma(left, right, acc, mbarriers=[done])
    mbarrier.wait(done, 0)
    write(c, acc, LOAD)


@gluon.jit
def scales_of(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPLIT: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(split(gl.num_ctas(), SPLIT))
    memory = blackwell.allocate_tensor_memory(x.dtype.element_ty, [ROWS, COLUMNS], layout)
    fill(memory, x)
    return memory


@gluon.jit
def scaled_product(
    a,
    b,
    a_scales,
    b_scales,
    c,
    M: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
    BLOCK: gl.constexpr,
):
    """c = a @ b.T. Beside an 8-bit operand, a 4-bit one is padded."""
    left = tile_of(a, M, K // (1 + (A == "e2m1")), 128, 0, A == "e2m1" and A != B)
    right = tile_of(b, N, K // (1 + (B == "e2m1")), 128, 0, B == "e2m1" and A != B)
    left_scales = scales_of(a_scales, M, K // BLOCK, 0)
    right_scales = scales_of(b_scales, N, K // BLOCK, None)
    acc, done = tensor_memory(gl.float32, M, N), new_barrier(1)
    hopper.fence_async_shared(cluster=gl.num_ctas() > 1)
    blackwell.tcgen05_mma_scaled(
        left,
        right.permute((1, 0)),
        acc,
        left_scales,
        right_scales,
        A,
        B,
        use_acc=False,
        mbarriers=[done],
    )
    mbarrier.wait(done, 0)
    write(c, acc)


@gluon.jit
def stealing_matmul(a, b, c, steps):
    """A block or a pair takes tiles of rows until none is left, through a ring of two stages."""
    blocks: gl.constexpr = gl.num_ctas()
    M: gl.constexpr = a.block_shape[0]
    K: gl.constexpr = b.block_shape[0]
    N: gl.constexpr = b.block_shape[1]
    left = gl.allocate_shared_memory(a.dtype, [2, M, K], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, K, N], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2, two_ctas=blocks == 2), mbarrier.allocate_mbarrier(2)
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0], [[0]] * (blocks - 1))
    answer = gl.allocate_shared_memory(gl.int64, [2], plain)
    answered, done, acc = new_barrier(1), new_barrier(1), tensor_memory(gl.float32, M, N)
    tile, turn, phase, more = gl.program_id(0), 0, 0, True
    while more:
        mbarrier.expect(answered, 16)
        clc.try_cancel(answer, answered)
        for step in range(steps):
            slot, lap = turn % 2, turn // 2 % 2
            mbarrier.wait(empty.index(slot), 1 - lap)
            mbarrier.expect(full.index(slot), a.nbytes_per_cta + b.nbytes_per_cta)
            tma.async_load(a, [tile * M, step * K], full.index(slot), left.index(slot))
            tma.async_load(b, [step * K, 0], full.index(slot), right.index(slot))
            mbarrier.wait(full.index(slot), lap)
            blackwell.tcgen05_mma(
                left.index(slot),
                right.index(slot),
                acc,
                use_acc=step > 0,
                mbarriers=[empty.index(slot)],
            )
            turn += 1
        blackwell.tcgen05_commit(done)
        mbarrier.wait(done, phase)
        write(c + tile * M * N, acc)
        mbarrier.wait(answered, phase)
        result = clc.load_result(answer)
        tile, more, phase = result.program_id(0), result.is_canceled(), 1 - phase


@gluon.jit
def gather_scatter(source, target, sources, targets, out, column):
    """Threads see the gathered rows, and then the rows go to other places."""
    ROWS: gl.constexpr = 32
    COLUMNS: gl.constexpr = source.block_shape[1]
    by_fours: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [1, gl.num_warps()], [1, 0])
    row = gl.arange(0, ROWS, gl.SliceLayout(0, by_fours))
    tile = gl.allocate_shared_memory(source.dtype, [ROWS, COLUMNS], source.layout)
    full = new_barrier(1)
    mbarrier.expect(full, ROWS * source.block_type.nbytes)
    tma.async_gather(source, gl.load(sources + row), column, full, tile)
    mbarrier.wait(full, 0)
    at = offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0]))
    gl.store(out + at, tile.load(at.type.layout))
    tma.async_scatter(target, gl.load(targets + row), 0, tile)
    tma.store_wait(0)


def _build(kernel, signature, *constants, **options):
    names = kernel.arg_names[len(kernel.arg_names) - len(constants) :]
    return Build(kernel, signature, dict(zip(names, constants, strict=True)), options, 100)


def round_trip_of(kind, m, n, store, load, stride=1, **options):
    return _build(round_trip, f"*{kind} *{kind}", m, n, stride, store, load, **options)


def copy_of(kind, m, n, swizzle, **options):
    return _build(copy_in, f"*{kind} *{kind}", m, n, swizzle, **options)


def product_of(kinds, sizes, a, b, swizzle, load="32x32b", **options):
    signature = " ".join(f"*{kind}" for kind in kinds.split())
    return _build(product, signature, *sizes, a, b, swizzle, load, **options)


def scaled_of(a, b, block, sizes, **options):
    types = {"e2m1": "*u8", "e4m3": "*fp8e4nv", "e5m2": "*fp8e5", 16: "*fp8e4nv", 32: "*u8"}
    signature = " ".join([*(types[each] for each in (a, b, block, block)), "*fp32"])
    return _build(scaled_product, signature, *sizes, a, b, block, **options)


def stealing_of(m, n, blocks):
    left = descriptor(m, 32, 64, cga_layout=split(blocks, 0))
    right = descriptor(32, n, 32, cga_layout=split(blocks, 1))
    return _build(stealing_matmul, f"{left} {right} *fp32 i32", num_ctas=blocks)


def gather_of(columns, swizzle):
    rows = descriptor(1, columns, swizzle)
    return _build(gather_scatter, f"{rows} {rows} *i32 *i32 *fp16 i32")


BUILDS = {
    "round_trip_16x64b": round_trip_of("i32", 128, 16, "16x64b", "16x256b"),
    "round_trip_16x128b": round_trip_of("i32", 128, 16, "32x32b", "16x128b"),
    "round_trip_unpacked": round_trip_of("fp16", 64, 32, "16x256b", "32x32b", stride=2),
    "copy_in": copy_of("i32", 128, 16, 64),
    "product_transposed": product_of("fp16 fp16 fp32", (128, 32, 32), "KM", "KN", 64, "16x256b"),
    "product_m64": product_of("i8 i8 i32", (64, 16, 64), "MK", "NK", 32),
    "product_tmem": product_of("bf16 bf16 fp32", (128, 16, 32), "tmem", "NK", 64),
    "product_pair": product_of("fp8e4nv fp8e5 fp16", (256, 32, 64), "MK", "NK", 64, num_ctas=2),
    "product_pair_m128": product_of("fp32 fp32 fp32", (128, 32, 16), "MK", "NK", 64, num_ctas=2),
    "scaled_nvfp4": scaled_of("e2m1", "e2m1", 16, (128, 16, 256)),
    "scaled_mixed": scaled_of("e5m2", "e2m1", 32, (128, 16, 128)),
    "stealing_pair": stealing_of(256, 32, blocks=2),
    "gather_scatter": gather_of(64, 128),
}
