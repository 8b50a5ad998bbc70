"""The decorators, and the launch."""
