"""The emitted host program: its trace, its lowering, and the engine that runs it."""
