"""The back end: MLIR to PTX and cubins."""

from nvdsl.compiler.binary import Binary, Resources
from nvdsl.compiler.dump import dump
from nvdsl.compiler.kernels import compile_gpu_module
from nvdsl.compiler.options import Options, compile_target

__all__ = ["Binary", "Options", "Resources", "compile_gpu_module", "compile_target", "dump"]
