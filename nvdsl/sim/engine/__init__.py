"""Decodes a kernel, and runs its lanes."""
