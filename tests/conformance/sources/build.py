"""Compiles a Triton or Gluon kernel for an H100, with no GPU."""

import re
from dataclasses import dataclass, field

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

SWIZZLE_BYTES = [None, 32, 64, 128]


@dataclass(frozen=True)
class Build:
    kernel: triton.JITFunction
    #: Types of the run-time parameters. Pointers, and integers marked `:16`, are multiples of 16.
    signature: str
    constants: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def compile(self):
        """Returns the PTX, and what a launch must know."""
        types = re.findall(r"tensordesc<.*?>|\S+", self.signature)
        signature = [kind.removesuffix(":16") for kind in types]
        signature += ["constexpr"] * len(self.constants)
        aligned = {
            (position,): [["tt.divisibility", 16]]
            for position, kind in enumerate(types)
            if kind.startswith("*") or kind.endswith(":16")
        }
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(
            self.kernel,
            dict(zip(self.kernel.arg_names, signature, strict=True)),
            self.constants,
            aligned,
        )
        compiled = triton.compile(
            source, GPUTarget("cuda", 90, 32), {"ptx_version": 90, **self.options}
        )
        metadata = compiled.metadata
        return compiled.asm["ptx"], {
            "kernel": metadata.name,
            "threads": 32 * metadata.num_warps,
            "cluster": metadata.num_ctas,
            "shared_bytes": metadata.shared,
            "scratch_bytes": metadata.global_scratch_size,
            "tensor_maps": [
                {"box": entry["block_size"], "swizzle": SWIZZLE_BYTES[entry["swizzle"]]}
                for entry in metadata.tensordesc_meta or ()
            ],
        }
