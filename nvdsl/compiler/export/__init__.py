"""Shared libraries, object files and executables that need only the NVIDIA driver."""
