"""`softmax` and `rms_norm`, which reduce each row and then rewrite it."""
