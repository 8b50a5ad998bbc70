"""What a kernel does with its tensor maps before it uses them."""

import nvdsl as nv


@nv.func
def prefetch(*tensor_maps: nv.TensorMap) -> None:
    if nv.thread_idx.x == 0:
        for tensor_map in tensor_maps:
            tensor_map.prefetch()
