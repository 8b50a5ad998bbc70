"""From a Python function to MLIR: decorators, control flow, specialisation, host programs."""
