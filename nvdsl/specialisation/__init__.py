"""From a call's arguments to one traced and compiled kernel, and the ABI of its parameters."""
