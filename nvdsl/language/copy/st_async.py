"""`st.async`: a thread stores to another block's shared memory, and does not wait."""

from __future__ import annotations

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import bitcast, convert, for_store
from nvdsl.language.core.values import Scalar, Vector, VectorLayout, raw
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.memory.vector_access import chunks
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import cluster_size, remote
from nvdsl.language.threads.mbarriers import MBarrier, require_barrier

_WORD_BYTES = 4


def store_async(
    destination: Tensor, value: float | Scalar | Vector, barrier: MBarrier, *, block: int | Scalar
) -> None:
    """Starts a store to another block's shared memory, which signals an mbarrier: `st.async`.

    Args:
        destination: An element or a short row of a shared tensor. That block's copy is written.
        value: A number, or a vector of the row's length.
        barrier: The bytes count at that block's copy of it, which must expect them, and is waited
            for with `scope="cluster"`.
        block: That block's `nv.cluster_rank`, which may be a run-time value.

    Limits:
        The launch has a cluster of several blocks. The destination is whole, aligned words of 4
        bytes.

    GPUs:
        sm_90 and later.
    """
    device_target("nv.store_async", "st.async")
    require_barrier(barrier)
    if cluster_size() == 1:
        raise CompileError(
            "nv.store_async needs a cluster of blocks", "Launch with configure(..., cluster=2)."
        )
    row = remote(require_tensor(destination, "the destination"), block)
    row = (row if row.ndim else row.at(None))._tile()._as_usually_aligned()
    runs, size, number = chunks(row), row.dtype.itemsize, for_store(value, row.dtype)
    if any(count * size < _WORD_BYTES for _, count in runs):
        raise CompileError(
            f"st.async moves 4, 8 or 16 aligned bytes, which {destination!r} does not allow",
            "Store whole words; nv.assume_multiple states what the compiler cannot see.",
        )
    if number._layout not in (None, layout := VectorLayout(row.shape[0])):
        raise CompileError(
            f"this stores {values.describe(value)} in {destination!r}", "Give both one length."
        )
    vector = convert(values.broadcast(number, layout), types.storage_dtype(row.dtype))
    for first, count in runs:
        words = values.elements(bitcast(vector[first : first + count], types.u32))
        address = row._memory.shared_address(row._byte_offset([first]))
        # Inline PTX, since neither nvvm nor LLVM has this instruction.
        name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        source = ", ".join(f"${i + 2}" for i in range(len(words)))
        shape, source = (f".v{len(words)}", f"{{{source}}}") if len(words) > 1 else ("", source)
        operands = [raw(address), barrier._address(block), *map(raw, words)]
        assembly(
            f"{name}{shape}.b32 [$0], {source}, [$1];", ",".join("r" * len(operands)), operands, []
        )
