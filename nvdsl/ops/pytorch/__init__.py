"""The ops as PyTorch's own. Importing this registers `torch.ops.nvdsl`, and needs PyTorch."""

from nvdsl.ops.pytorch.calls import call

__all__ = ["call"]
