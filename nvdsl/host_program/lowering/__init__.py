"""The host's part of a module: lowered to calls of one runtime interface, then run or exported."""
