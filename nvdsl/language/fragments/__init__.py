"""Matrices in the registers of cooperating threads."""
