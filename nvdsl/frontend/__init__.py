"""From a Python function to MLIR: control flow, built-ins and captured state."""
