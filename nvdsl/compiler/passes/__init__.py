"""nvdsl's own MLIR passes."""
