"""The little that the tests need to know about PTX as text, kept apart from the simulator."""

import re


def kernel_names(ptx):
    return re.findall(r"\.entry\s+([\w$]+)", ptx)
