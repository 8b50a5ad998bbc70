"""`grouped_matmul`, on the kernels of `matmul`."""
