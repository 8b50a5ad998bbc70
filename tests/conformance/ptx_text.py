"""The little that the tests need to know about PTX as text, kept apart from the simulator."""

import re

_ENTRY = re.compile(r"(?:\.visible\s+)?\.entry\s+([\w$]+)[^{]*")
_TARGET = re.compile(r"^[ \t]*\.target\s+(\w+)", re.M)


def target_of(ptx):
    return _TARGET.search(ptx)[1]


def retargeted(ptx, target):
    return _TARGET.sub(f".target {target}", ptx)


def kernel_names(ptx):
    return _ENTRY.findall(ptx)


def _end_of_block(ptx, start):
    depth = 0
    for brace in re.compile("[{}]").finditer(ptx, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise ValueError("a brace is never closed")


def only_kernel(ptx, name):
    """The module less its other kernels, with every line keeping its number."""
    for entry in reversed(list(_ENTRY.finditer(ptx))):
        if entry[1] != name:
            start, end = entry.start(), _end_of_block(ptx, entry.end())
            ptx = ptx[:start] + "\n" * ptx.count("\n", start, end) + ptx[end:]
    return ptx
