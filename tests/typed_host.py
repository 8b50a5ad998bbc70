"""Host code that both mypy and the simulator run over: see test_types.py."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import nvdsl as nv


@nv.kernel
def double(x: nv.Tensor, out: nv.Tensor) -> None:
    out[nv.thread_idx.x] = 2 * x[nv.thread_idx.x]


@nv.host
def second_doubled(x: nv.Tensor) -> float:
    scratch = nv.zeros(len(x), x.dtype)
    scratch[0] = 1
    double[1, 64](x, scratch[:])
    return float(scratch[1])


@nv.autotune(block=[64])
def doubled(x: nv.DeviceArray, block: int = 64) -> nv.DeviceArray:
    out = assert_type(nv.empty_like(x), nv.DeviceArray)
    double[(1, 1), block](x, out)
    return out


def doubled_and_total(values: NDArray[np.float32]) -> tuple[NDArray[Any], float]:
    stream = nv.Stream()
    x = assert_type(nv.to_device(values, stream), nv.DeviceArray)
    assert_type(stream.record(), nv.Event).synchronize()
    assert_type(x.reshape(8, 8).T[1:, 0] > 0, NDArray[np.bool_])
    assert_type(nv.empty_like(values, (2, 3), nv.f16), NDArray[Any])
    assert_type(double.compile(x, x, block=(64, 1)).resources.registers, int)
    out: nv.DeviceArray = nv.empty(x.shape, np.float32)
    out.copy_from(assert_type(doubled(x), nv.DeviceArray))
    total = assert_type(second_doubled.configure(stream=stream)(out), float)
    return assert_type(out[:].numpy(), NDArray[Any]), total


def mistakes(x: nv.DeviceArray) -> None:
    """mypy reports an `ignore` that is not needed, so each of these must be found."""
    nv.zeros(4, nv.f32)[1:].numpi()  # type: ignore[attr-defined]
    nv.to_device([1, 2])  # type: ignore[arg-type]
    double[1.0, 64](x, x)  # type: ignore[index]
    double.configure(grid=1, block=64, stream="mine")  # type: ignore[arg-type]
    second_doubled(x).shape  # type: ignore[attr-defined]  # noqa: B018
