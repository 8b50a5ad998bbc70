"""Users' MLIR files: read, brought into the form that nvdsl traces, and run in a child process."""
