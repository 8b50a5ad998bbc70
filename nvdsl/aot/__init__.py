"""Ahead-of-time builds, which need only the NVIDIA driver."""
