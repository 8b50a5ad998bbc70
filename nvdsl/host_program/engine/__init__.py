"""Runs a lowered host program in this process."""
