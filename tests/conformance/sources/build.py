"""Compiles a Triton or Gluon kernel for any target, with no GPU."""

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
    #: 100 is sm_100a.
    capability: int = 90

    def compile(self):
        """Returns the PTX, and what a launch must know."""
        types = re.findall(r"tensordesc\w*<.*?>|\S+", self.signature)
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
        # Triton checks older targets with an older ptxas.
        version = 90 if self.capability >= 90 else 88
        compiled = triton.compile(
            source, GPUTarget("cuda", self.capability, 32), {"ptx_version": version, **self.options}
        )
        metadata = compiled.metadata
        return compiled.asm["ptx"], {
            "kernel": metadata.name,
            "threads": 32 * metadata.num_warps,
            "cluster": metadata.num_ctas,
            "shared_bytes": metadata.shared,
            "scratch_bytes": metadata.global_scratch_size,
            "signature": [re.sub(r"\].*", "]>", kind) for kind in signature if kind != "constexpr"],
            "constants": self.constants,
            "tensor_maps": [
                {"box": entry["block_size"], "swizzle": SWIZZLE_BYTES[entry["swizzle"]]}
                | ({"padded": True} if entry["fp4_padded"] else {})
                for entry in metadata.tensordesc_meta or ()
            ],
        }
