"""A fused layer norm, forward and backward. A block takes a row."""

import numpy as np

import nvdsl as nv

THREADS = 128


def add_pairs(a, b):
    return a[0] + b[0], a[1] + b[1]


@nv.kernel
def forward(
    x: nv.Tensor, gain: nv.Tensor, bias: nv.Tensor, y: nv.Tensor, saved: nv.Tensor, eps: float
) -> None:
    row, width = nv.block_idx.x, x.shape[1]
    columns = range(nv.thread_idx.x, width, THREADS)
    total, squares = 0.0, 0.0
    for i in columns:
        total += x[row, i]
    mean = nv.block_reduce(total) / width
    for i in columns:
        squares += (x[row, i] - mean) ** 2
    scale = nv.rsqrt(nv.block_reduce(squares) / width + eps)
    for i in columns:
        y[row, i] = (x[row, i] - mean) * scale * gain[i] + bias[i]
    if nv.thread_idx.x == 0:
        saved[row, 0], saved[row, 1] = mean, scale


@nv.kernel
def backward(
    dy: nv.Tensor,
    x: nv.Tensor,
    gain: nv.Tensor,
    saved: nv.Tensor,
    dx: nv.Tensor,
    dgain: nv.Tensor,
    dbias: nv.Tensor,
) -> None:
    row, width = nv.block_idx.x, x.shape[1]
    columns = range(nv.thread_idx.x, width, THREADS)
    mean, scale = saved[row, 0], saved[row, 1]
    plain, weighted = 0.0, 0.0
    for i in columns:
        normed, upstream = (x[row, i] - mean) * scale, nv.f32(dy[row, i])
        plain += upstream * gain[i]
        weighted += upstream * gain[i] * normed
        nv.atomic_add(dgain, i, upstream * normed)
        nv.atomic_add(dbias, i, upstream)
    plain, weighted = nv.block_reduce((plain, weighted), add_pairs)
    for i in columns:
        normed = (x[row, i] - mean) * scale
        dx[row, i] = (dy[row, i] * gain[i] - (plain + normed * weighted) / width) * scale


def reference(x, gain, bias):
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * gain + bias


def main() -> None:
    rng = np.random.default_rng()
    x, dy = rng.standard_normal((2, 12, 333), np.float32)
    gain, bias = rng.standard_normal((2, 333), np.float32)
    y, dx, saved = np.empty_like(x), np.empty_like(x), np.empty((len(x), 2), np.float32)
    dgain, dbias = np.zeros_like(gain), np.zeros_like(bias)

    forward[len(x), THREADS](x, gain, bias, y, saved, 1e-5)
    backward[len(x), THREADS](dy, x, gain, saved, dx, dgain, dbias)

    inputs = [each.astype(np.float64) for each in (x, gain, bias)]
    np.testing.assert_allclose(y, reference(*inputs), atol=1e-4)
    # Each gradient must predict what a small random step does to the loss.
    for position, gradient in enumerate((dx, dgain, dbias)):
        step, moved = rng.standard_normal(gradient.shape), inputs.copy()
        moved[position] = inputs[position] + 1e-7 * step
        slope = np.sum(dy * (reference(*moved) - reference(*inputs))) / 1e-7
        np.testing.assert_allclose(np.sum(gradient * step), slope, atol=1e-2)
    print("the layer norm and its three gradients are right")


if __name__ == "__main__":
    main()
