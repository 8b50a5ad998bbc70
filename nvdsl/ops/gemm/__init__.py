"""`matmul`: its interface, then a main loop for each architecture."""
