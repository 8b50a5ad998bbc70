"""`print` and f-strings on run-time values."""
