"""`breakpoint()` in a kernel: from the trace's variables to NumPy values in pdb."""
