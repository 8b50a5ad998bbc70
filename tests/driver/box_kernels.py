"""Kernels in which each thread takes an element of a tensor map's first box."""

import nvdsl as nv


@nv.func
def _own_element(x):
    tile, loaded = nv.shared(x.tile), nv.mbarrier()
    if nv.thread_rank == 0:
        loaded.arrive(expect_bytes=x.tile.nbytes)
        x.load(tile, (0,), loaded)
    loaded.wait(phase=0)
    return tile[nv.thread_idx.x]


@nv.kernel
def copy_box(x: nv.TensorMap, y):
    y[nv.thread_idx.x] = _own_element(x)


@nv.kernel
def add_box(x: nv.TensorMap, y):
    y[nv.thread_idx.x] += _own_element(x)
