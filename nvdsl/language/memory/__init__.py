"""Tensors: their allocation, indexing, loads and stores."""
