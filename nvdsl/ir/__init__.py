"""MLIR's bindings, the one builder, and the trace that it builds into."""
