"""What the command-line tests compile and export."""

import nvdsl as nv

WIDTH = 4


@nv.kernel
def saxpy(alpha, x, y):
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    if i < y.shape[0]:
        y[i] += alpha * x[i]


@nv.kernel
def fill(pair, value: nv.Const[int], dtype: nv.Const[type]):
    matrix, row = pair
    matrix[row, nv.thread_idx.x] = dtype(value)


@nv.host
def twice(alpha, x, y):
    """y += alpha * alpha * x, through a temporary. Returns the length and the last element."""
    scaled = nv.zeros(x.shape, nv.f32)
    blocks = nv.ceil_div(x.shape[0], 32)
    saxpy[blocks, 32](alpha, x, scaled)
    saxpy[blocks, 32](alpha, scaled, y)
    return x.shape[0], y[-1]


@nv.host
def queued(alpha, x, y):
    """The same, with nothing that waits."""
    scaled = nv.zeros(x.shape, nv.f32)
    saxpy[1, 32](alpha, x, scaled)
    saxpy[1, 32](alpha, scaled, y)
