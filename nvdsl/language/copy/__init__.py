"""Copies between global memory, shared memory and registers."""
