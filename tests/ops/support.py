import re

import numpy as np


def exact(rng, shape, dtype):
    """Small integers, whose products sum exactly in any order."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def poisoned(shape, dtype):
    return np.full(shape, np.nan, np.float32).astype(dtype)


def opcodes(binary):
    return re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", binary.sass)
