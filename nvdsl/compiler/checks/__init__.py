"""What MLIR's verifier lets through of the `gpu` and `nvgpu` ops. docs/mlir-ops.md lists it."""
