"""How threads cooperate: warps, barriers, reductions and clusters."""
