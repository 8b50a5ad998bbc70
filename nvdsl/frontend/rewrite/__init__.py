"""The rewrite of a function's syntax tree, so that its control flow can be traced."""
