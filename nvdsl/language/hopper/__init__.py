"""Hopper's features, one to a file."""
