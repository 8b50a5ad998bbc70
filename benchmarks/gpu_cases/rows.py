"""The cases of `softmax` and `rms_norm`."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from benchmarks.gpu_cases.case import Case, Setup, backward
from nvdsl import ops


def softmax(x, _):
    return x.softmax(1)


def rms_norm(x, w):
    return functional.rms_norm(x, w.shape, w, 1e-6)


_OURS = {
    softmax: lambda x, _, out=None: ops.softmax(x, out=out),
    rms_norm: lambda x, w, out=None: ops.rms_norm(x, w, out=out),
}


def rows_forward(setup: Setup, rows: int, width: int) -> Iterator[Case]:
    for function, ours in _OURS.items():
        compiled = _compiled(setup, function)
        yield Case(
            *(function.__name__, f"bfloat16 {rows}x{width}", _arrays(setup, rows, width)),
            *(function, ours),
            peers={
                "copy": lambda x, _, out: out.copy_(x),
                "torch.compile": lambda x, w, _, compiled=compiled: compiled(x, w),
            },
            targets={"copy": 0.9, "torch.compile": 1.0},
        )


def rows_backward(setup: Setup, rows: int, width: int) -> Iterator[Case]:
    """Each reads two arrays and writes one, so an elementwise add stands for the copy."""
    for function, places in (softmax, [0]), (rms_norm, [0, 1]):
        yield Case(
            *(f"{function.__name__}_backward", f"bfloat16 {rows}x{width}"),
            arrays=_arrays(setup, rows, width),
            reference=backward(function, *places),
            ours=backward(_OURS[function], *places),
            peers={
                "add": lambda x, _, grad: x + grad,
                "torch.compile": backward(_compiled(setup, function), *places),
            },
            targets={"add": 0.9, "torch.compile": 1.0},
            nbytes=3 * rows * width * 2,
        )


def _arrays(setup: Setup, rows: int, width: int) -> Callable[[], tuple[torch.Tensor, ...]]:
    return lambda: (setup.random(rows, width), setup.random(width), setup.random(rows, width))


def _compiled(setup: Setup, function: Callable) -> Callable:
    backend = "inductor" if setup.device == "cuda" else "aot_eager"
    return torch.compile(function, dynamic=False, backend=backend)
