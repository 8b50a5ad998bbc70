"""CUB's block-wide algorithms, from nvcc."""

import numpy as np

from tests.conformance.arrays import any_bits, blank, normal
from tests.conformance.case import Output, Trial, case

ALGORITHMS = {
    "radix_sort": ("f32", np.sort),
    "merge_sort": ("s16", np.sort),
    "raking_scan": ("s64", np.cumsum),
    "warp_transpose": ("s32", lambda x: np.where(np.arange(256) < 200, x, -1)),
    "reduce": ("f64", lambda x: x[:50].max(keepdims=True)),
}


@case("cuda/cub", kernel=ALGORITHMS)
def cub(rng, kernel):
    kind, reference = ALGORITHMS[kernel]
    x = (normal if "f" in kind else any_bits)(rng, 256, kind)
    want = reference(x)
    y = blank(want.shape, kind)
    return Trial(kernel, (x, y), [Output(y, want)], block=64)
