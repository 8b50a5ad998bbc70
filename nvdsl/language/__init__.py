"""What a kernel can say. Each operation checks its operands in Python, then builds MLIR."""
