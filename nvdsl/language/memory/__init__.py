"""Tensors: their allocation, indexing, loads, stores and atomics."""
