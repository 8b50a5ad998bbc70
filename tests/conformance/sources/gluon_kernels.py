"""Kernels for Gluon to compile.

In most, threads stand on one side of a swizzled tile and the hardware on the other, so that a
wrong swizzle or layout cannot cancel out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tests.conformance.sources.build import Build


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return row[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def row_major(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


@gluon.jit
def new_barrier(COUNT: gl.constexpr):
    barrier = mbarrier.allocate_mbarrier()
    mbarrier.init(barrier, COUNT)
    return barrier


@gluon.jit
def tma_to_threads(source, out, row, column):
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = new_barrier(1)
    mbarrier.expect(full, source.block_type.nbytes)
    tma.async_load(source, [row, column], full, tile)
    mbarrier.wait(full, 0)
    at = row_major(32, 64)
    gl.store(out + at, tile.load(at.type.layout))


@gluon.jit
def threads_to_tma(x, target, row, column, ADD: gl.constexpr):
    tile = gl.allocate_shared_memory(target.dtype, target.block_shape, target.layout)
    tile.store(gl.load(x + row_major(32, 64)))
    hopper.fence_async_shared()
    if ADD:
        tma.async_atomic_add(target, [row, column], tile)
    else:
        tma.async_store(target, [row, column], tile)
    tma.store_wait(0)


@gluon.jit
def operand(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16)
    values = gl.load(x + row_major(ROWS, COLUMNS))
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], layout, values)


@gluon.jit
def threads_to_wgmma(a, b, c, SWIZZLE: gl.constexpr):
    """c = a.T @ b: both operands are transposed, and b is wider than its swizzle."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    left, right = operand(a, 32, 64, SWIZZLE), operand(b, 32, 128, SWIZZLE)
    hopper.fence_async_shared()
    acc = gl.zeros((64, 128), gl.float32, layout)
    acc = hopper.warpgroup_mma(left.permute((1, 0)), right, acc, use_acc=False)
    gl.store(c + offsets(64, 128, layout), acc)


@gluon.jit
def copy_with_barrier(x, y):
    """cp.async reports to an mbarrier, and other threads read what it brought."""
    tile = gl.allocate_shared_memory(gl.float16, [32, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))
    full = new_barrier(128)
    async_copy.async_load(tile, x + row_major(32, 32))
    async_copy.mbarrier_arrive(full, increment_count=False)
    mbarrier.wait(full, 0)
    columns: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
    gl.store(y + offsets(32, 32, columns), tile.load(columns))


@gluon.jit
def produce(a, b, left, right, full, empty, steps):
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(empty.index(slot), (step // 2 + 1) % 2)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [gl.program_id(0) * 64, step * 32], full.index(slot), left.index(slot))
        tma.async_load(b, [step * 32, 0], full.index(slot), right.index(slot))


@gluon.jit
def consume(c, left, right, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16])
    acc = hopper.warpgroup_mma_init(gl.zeros((64, 32), gl.float32, layout))
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 % 2)
        acc = hopper.warpgroup_mma(left.index(slot), right.index(slot), acc, is_async=True)
        # The newest group stays in flight; the slot of the one before it is free.
        hopper.warpgroup_mma_wait(1, [acc])
        mbarrier.arrive(empty.index(1 - slot), pred=step > 0)
    result = hopper.warpgroup_mma_wait(0, [acc])
    gl.store(c + gl.program_id(0) * 64 * 32 + offsets(64, 32, layout), result)


@gluon.jit
def specialized_matmul(a, b, c, steps):
    left = gl.allocate_shared_memory(a.dtype, [2, 64, 32], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, 32, 32], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    gl.warp_specialize(
        [
            (consume, (c, left, right, full, empty, steps)),
            (produce, (a, b, left, right, full, empty, steps)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


@gluon.jit
def multicast(source, out):
    """Both blocks of a cluster get the whole tile, and each writes out its half."""
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = new_barrier(1)
    mbarrier.expect(full, source.nbytes_per_cta)
    tma.async_load(source, [0, 0], full, tile, multicast=True)
    mbarrier.wait(full, 0)
    halves: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[1, 0]])
    gl.store(out + offsets(32, 64, halves), tile.load(halves))


@gluon.jit
def im2col(images, out, h, w, offset_h, offset_w):
    tile = gl.allocate_shared_memory(images.dtype, images.block_shape, images.layout)
    full = new_barrier(1)
    mbarrier.expect(full, images.block_type.nbytes)
    shift = offset_h.to(gl.int16), offset_w.to(gl.int16)
    tma.async_load_im2col(images, [0, h, w, 0], shift, full, tile)
    mbarrier.wait(full, 0)
    at = row_major(32, 64)
    gl.store(out + at, tile.load(at.type.layout))


def descriptor(rows, columns, swizzle, **layout):
    return f"tensordesc<fp16[{rows},{columns}],{gl.NVMMASharedLayout(swizzle, 16, **layout)!r}>"


BUILDS = {
    **{
        f"tma_to_threads_{swizzle}": Build(
            tma_to_threads, f"{descriptor(32, 64, swizzle)} *fp16 i32 i32"
        )
        for swizzle in (0, 32, 64, 128)
    },
    **{
        f"threads_to_tma_{swizzle}": Build(
            threads_to_tma, f"*fp16 {descriptor(32, 64, swizzle)} i32 i32", {"ADD": swizzle == 64}
        )
        for swizzle in (32, 64, 128)
    },
    **{
        f"threads_to_wgmma_{swizzle}": Build(
            threads_to_wgmma, "*fp16 *fp16 *fp32", {"SWIZZLE": swizzle}
        )
        for swizzle in (32, 64, 128)
    },
    "copy_with_barrier": Build(copy_with_barrier, "*fp16 *fp16"),
    "specialized_matmul": Build(
        specialized_matmul,
        f"{descriptor(64, 32, 64)} {descriptor(32, 32, 64)} *fp32 i32",
        options={"maxnreg": 128},
    ),
    "im2col": Build(
        im2col,
        f"tensordesc_im2col<fp16[32,64],input_rank=4,{gl.NVMMASharedLayout(128, 16)!r}>"
        " *fp16 i32 i32 i32 i32",
    ),
    "multicast": Build(
        multicast, f"{descriptor(32, 64, 128, cga_layout=[[0, 0]])} *fp16", options={"num_ctas": 2}
    ),
}
