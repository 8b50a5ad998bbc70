"""Run-time branches and loops, as `scf`, and the variables that cross their edges."""
