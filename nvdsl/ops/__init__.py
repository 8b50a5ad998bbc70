"""Tuned kernels for the H100, written on nvdsl's public interface alone."""

from nvdsl.ops._attention import attention
from nvdsl.ops._matmul import matmul
from nvdsl.ops._norms import rms_norm, softmax

__all__ = ["attention", "matmul", "rms_norm", "softmax"]
