"""Tensor memory, where Blackwell's tensor cores keep their sums."""
