"""The runtime interface that every lowered host program calls.

In C each function is `int32_t nvdslrt_NAME(const char *site, PARAMETERS..., int64_t *result)`,
with the last parameter only if it has a result. `site` is the `file:line` of the op. A status
other than zero makes the program return at once; the runtime knows why, and frees what the
program held. `engine/runtime.py` implements it on a `Device`, and `aot/runtime.c` on the driver.
"""

from __future__ import annotations

from typing import NamedTuple

PREFIX = "nvdslrt_"
#: Takes nothing, and tells whether a call has failed. It is asked after calling a function of the
#: program's own, which returns no status.
STATUS = f"{PREFIX}status"


class Function(NamedTuple):
    #: Names, separated by spaces. Each is an `int64_t`, or a `const char *` if it ends in `$`.
    parameters: str = ""
    has_result: bool = False

    @property
    def is_text(self) -> list[bool]:
        return [name.endswith("$") for name in self.parameters.split()]

    @property
    def mlir_types(self) -> list[str]:
        own = ["!llvm.ptr" if text else "i64" for text in self.is_text]
        return ["!llvm.ptr", *own, *["!llvm.ptr"] * self.has_result]


FUNCTIONS = {
    "caller_stream": Function(has_result=True),
    "begin_chain": Function(has_result=True),
    "order": Function("stream after"),
    "wait": Function("stream"),
    "wait_all": Function(),
    "alloc": Function("nbytes managed buffer name$", has_result=True),
    "free": Function("address"),
    "copy": Function("destination source nbytes stream"),
    "fill": Function("address pattern width count stream"),
    "register_host": Function("address nbytes"),
    "unregister_host": Function("address"),
    "encode_tensor_map": Function(
        "out data_type address rank axes interleave swizzle l2_promotion oob_fill"
    ),
    "launch": Function(
        "kernel grid_x grid_y grid_z block_x block_y block_z cluster_x cluster_y cluster_z "
        "shared_bytes parameters stream"
    ),
    "fail": Function("message$"),
}
