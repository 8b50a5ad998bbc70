"""Overloads of Python's built-in functions and operators for run-time values."""
