"""Sets the estimated rate at which `paged_attention` reads its cache beside a copy's bandwidth.

    python -m benchmarks.paged_estimates [GPU ...]    (no GPU)

Every figure is an estimate, and includes the launches. The copy is of as many bytes as the keys and
values in use, and its bandwidth counts both what it reads and what it writes.
"""

import argparse
import sys
from functools import partial
from typing import NamedTuple

import numpy as np

import nvdsl as nv
from benchmarks.attention_estimates import kernel_us
from benchmarks.row_estimates import copy_us
from nvdsl import ops

_GPUS = "a100", "rtx4090", "h100", "b200", "rtx5090"
#: Every table has room for so many keys, as a server's would.
_CAPACITY = 32768


class Case(NamedTuple):
    lengths: list[int]
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    page_size: int = 16

    @property
    def elements(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.width


CASES = {
    "1 of 4096": Case([4096]),
    "1 of 32768": Case([32768]),
    "16 of 1024": Case([1024] * 16),
    "256 of 128": Case([128] * 256),
    "256 of 512": Case([512] * 256),
    "1 of 16384 and 255 of 64": Case([16384] + [64] * 255),
    "32 of 1000, pages of 17": Case([1000] * 32, page_size=17),
    "32 of 1024, 16 heads of 64, ungrouped": Case([1024] * 32, 16, 16, 64),
    "8 of 2048, 16 heads of 256": Case([2048] * 8, 16, 8, 256),
    "32 of 8192, 64 heads in one group": Case([8192] * 32, 64, 1),
}


def share_of_copy(case: Case, gpu: str) -> str:
    lengths = np.array(case.lengths, np.int32)
    pages = nv.ceil_div(lengths, case.page_size)
    table = np.full((len(lengths), nv.ceil_div(_CAPACITY, case.page_size)), -1, np.int32)
    in_use = np.arange(table.shape[1]) < pages[:, None]
    table[in_use] = np.random.default_rng(0).permutation(pages.sum())
    shape = int(pages.sum()), case.page_size, case.kv_heads, case.width
    k, v = (nv.empty(shape, nv.bf16) for _ in range(2))
    q, out = (nv.empty((len(lengths), case.heads, case.width), nv.bf16) for _ in range(2))
    call = partial(ops.paged_attention, q, k, v, *map(nv.to_device, (table, lengths)), out=out)
    try:
        return f"{copy_us(case.elements, gpu) / 2 / kernel_us(call, gpu=gpu):.2f}"
    except nv.EstimateError as error:
        print(error, file=sys.stderr)
        return "no estimate"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("gpus", nargs="*", default=_GPUS, help="by default, all five")
    gpus = parser.parse_args().gpus
    print("Estimated share of a copy's bandwidth, in bf16. Unless a row says otherwise, there are")
    print("32 heads of 128 on 8 KV heads, and shuffled pages of 16.\n")
    print(f"| Batch and length | MB | {' | '.join(gpus)} |\n|---|--:|{'--:|' * len(gpus)}")
    for name, case in CASES.items():
        cells = " | ".join(share_of_copy(case, gpu) for gpu in gpus)
        print(f"| {name} | {2 * case.elements / 1e6:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
