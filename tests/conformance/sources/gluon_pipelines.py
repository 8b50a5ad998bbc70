"""A warp-specialised GEMM for Gluon to compile for the B200, in clusters of two pairs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tests.conformance.sources.build import Build
from tests.conformance.sources.gluon_kernels import descriptor


@gluon.jit
def load(a, b, left, right, full, empty, tiles, steps):
    for turn in range(tiles * steps):
        slot, row, start = turn % 2, turn // steps * a.block_shape[0], turn % steps * 32
        mbarrier.wait(empty.index(slot), 1 - turn // 2 % 2)
        mbarrier.expect(full.index(slot), a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [row, start], full.index(slot), left.index(slot), multicast=True)
        tma.async_load(b, [start, 0], full.index(slot), right.index(slot), multicast=True)


@gluon.jit
def multiply(left, right, sums, full, empty, summed, drained, tiles, steps):
    for tile in range(tiles):
        mbarrier.wait(drained.index(tile % 2), 1 - tile // 2 % 2)
        for step in range(steps):
            turn = tile * steps + step
            slot = turn % 2
            mbarrier.wait(full.index(slot), turn // 2 % 2)
            a, b, acc = left.index(slot), right.index(slot), sums.index(tile % 2)
            blackwell.tcgen05_mma(
                a, b, acc, use_acc=step > 0, multicast=True, mbarriers=[empty.index(slot)]
            )
        blackwell.tcgen05_commit(summed.index(tile % 2), descs=[left.index(0), right.index(0)])


@gluon.jit
def store(c, sums, summed, drained, tiles):
    staging = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout)
    for tile in range(tiles):
        mbarrier.wait(summed.index(tile % 2), tile // 2 % 2)
        values = sums.index(tile % 2).load()
        mbarrier.arrive(drained.index(tile % 2))
        tma.store_wait(0)
        staging.store(blackwell.add2(values, values).to(c.dtype))
        hopper.fence_async_shared()
        tma.async_store(c, [tile * c.block_shape[0], 0], staging)
    tma.store_wait(0)


@gluon.jit
def two_pairs(a, b, c, tiles, steps):
    """c = 2 a @ b, with two stages of operands and two accumulators. The pairs share A."""
    left = gl.allocate_shared_memory(a.dtype, [2, 256, 32], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, 32, 64], b.layout)
    layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (128, 32), 1, c.layout.cga_layout, two_ctas=True
    )
    sums = blackwell.allocate_tensor_memory(gl.float32, [2, 256, 64], layout)
    full, empty = mbarrier.allocate_mbarrier(2, two_ctas=True), mbarrier.allocate_mbarrier(2)
    summed, drained = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2, two_ctas=True)
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 2)
        mbarrier.init(summed.index(stage), 2)
        mbarrier.init(drained.index(stage), 1)
    gl.warp_specialize(
        [
            (store, (c, sums, summed, drained, tiles)),
            (load, (a, b, left, right, full, empty, tiles, steps)),
            (multiply, (left, right, sums, full, empty, summed, drained, tiles, steps)),
        ],
        worker_num_warps=[1, 1],
        worker_num_regs=[24, 24],
    )


_MAPS = [
    descriptor(256, 32, 64, cga_layout=[[1, 0], [0, 0]]),
    descriptor(32, 64, 32, cga_layout=[[0, 1], [0, 2]]),
    descriptor(256, 64, 32, cga_layout=[[1, 0], [0, 1]]),
]
BUILDS = {
    "two_pairs": Build(
        two_pairs, " ".join([*_MAPS, "i32 i32"]), {}, {"num_ctas": 4, "maxnreg": 128}, 100
    )
}
