"""Whole CUTLASS kernels, with the parameters that CUTLASS's own host code made."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import nvdsl as nv
from tests.conformance.arrays import blank, block_scaled, product, scale_tiles, summable
from tests.conformance.case import Output, Trial, case, launch_note

#: By kernel, the types of A, of B and of the scales.
SCALED = {
    "nvfp4_gemm": ("e2m1", "e2m1", "e4m3"),
    "mxfp4_mxfp6": ("e2m1", "e3m2", "e8m0"),
    "mxfp8_mxfp6": ("e4m3", "e3m2", "e8m0"),
}


def launch(note, arrays, output):
    parameters = {0: bytes.fromhex(note["bytes"])}
    for offset, field in note["fields"].items():
        array = arrays[field.pop("array")]
        parameters[int(offset)] = nv.CUtensorMap(array, **field) if field else array
    shape = tuple(note["grid"]), note["threads"], tuple(note["cluster"]), note["shared_bytes"]
    return Trial(note["kernel"], (parameters,), [output], *shape)


def gemm(rng, program, kernel):
    note = launch_note(program)[kernel]
    m, n, k = note["sizes"]
    c, d = summable(rng, (m, n), "f16"), blank((m, n), "f16")
    if kernel in SCALED:
        *kinds, scale_kind = SCALED[kernel]
        stored, scales, (a, b) = zip(
            block_scaled(rng, (m, k), kinds[0], scale_kind),
            block_scaled(rng, (n, k), kinds[1], scale_kind),
            strict=True,
        )
    else:
        a, b = stored = summable(rng, (m, k), "f16"), summable(rng, (n, k), "f16")
        scales = ()
    arrays = *stored, c, d, *map(scale_tiles, scales)
    return launch(note, arrays, Output(d, 2 * product(a, b.T) - c))


@case("cuda/cutlass", schedule=["cooperative", "pingpong"])
def cutlass(rng, schedule):
    return gemm(rng, "cuda/cutlass", schedule)


@case("cuda/cutlass_sm80")
def cutlass_sm80(rng):
    return gemm(rng, "cuda/cutlass_sm80", "multistage")


@case("cuda/cutlass_sm100a", kernel=["paired", "nvfp4_gemm", "mxfp4_mxfp6"])
def cutlass_sm100a(rng, kernel):
    return gemm(rng, "cuda/cutlass_sm100a", kernel)


@case("cuda/cutlass_sm120a")
def cutlass_sm120a(rng):
    return gemm(rng, "cuda/cutlass_sm120a", "mxfp8_mxfp6")


@case("cuda/cutlass_sm100a")
def cutlass_sm100a_convolution(rng):
    """The filter's rows are two apart, and it moves two pixels at a time along W."""
    images, filters = summable(rng, (2, 9, 11, 32), "f16"), summable(rng, (24, 2, 3, 32), "f16")
    padded = np.pad(images.astype(np.float64), [(0, 0), (1, 0), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, :, ::2, :, ::2]
    want = np.einsum("nhwcrs,krsc->nhwk", windows, filters.astype(np.float64)) + 0.0
    out = blank(want.shape, "f16")
    note = launch_note("cuda/cutlass_sm100a")["convolution"]
    return launch(note, (images, filters, out), Output(out, want))
