"""Timing work on a GPU, and choosing among configurations by it."""
