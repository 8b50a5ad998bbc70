"""Tensors in users' files: sparsified, bufferised, and passed to and from an entry function."""
