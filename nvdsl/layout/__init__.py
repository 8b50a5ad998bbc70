"""The layout algebra: where each element of a tile lies. It knows nothing of MLIR."""
