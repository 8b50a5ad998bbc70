"""Builds small programs on tensors."""

import ctypes

import numpy as np

from nvdsl.runner.running import Program
from tests.compiler.mlir_text import main, source_of

BLOCKS = "i floordiv 2 : dense, j floordiv 2 : compressed, i mod 2 : dense, j mod 2 : dense"
FORMATS = {
    "CSR": "(i : dense, j : compressed)",
    "CSR32": "(i : dense, j : compressed), posWidth = 32, crdWidth = 32",
    "CSC": "(j : dense, i : compressed)",
    "DCSR": "(i : compressed, j : compressed)",
    "DCSC": "(j : compressed, i : compressed), posWidth = 16, crdWidth = 8",
    "COO": "(i : compressed(nonunique), j : singleton)",
    "SOA": "(i : compressed(nonunique), j : singleton(soa)), posWidth = 32, crdWidth = 32",
    "BSR": f"({BLOCKS})",
    "BSC": "(j floordiv 2 : dense, i floordiv 2 : compressed, j mod 2 : dense, i mod 2 : dense)",
}
ENCODINGS = " ".join(
    f"#{name} = #sparse_tensor.encoding<{{map = (i, j) -> {text}}}>"
    for name, text in FORMATS.items()
)


def function(parameters, returns, body, before="", **aliases):
    """A program with `#CSR` and the like, `%c7` as the index 7, and `!x` for the keyword `x`."""
    types = "".join(f" !{name} = {kind}" for name, kind in aliases.items())
    text = main(body, f"{ENCODINGS}{types} {before}", returns)
    return text.replace("@main()", f"@main({parameters})")


def generic(indices, ins, out, body, result="%r"):
    """As in `generic("ij,j->i", "%a, %x : !a, !x", "%y : !y", ...)`. `body` makes `%new`."""
    operands = indices.replace("->", ",").strip(",").split(",") + [""] * indices.endswith(">")
    loops = list(dict.fromkeys(operands[-1] + "".join(operands)))
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(o)})>" for o in operands)
    kinds = ", ".join('"parallel"' if each in operands[-1] else '"reduction"' for each in loops)
    names = [*(f"%e{n}" for n in range(len(operands) - 1)), "%old"]
    return f"""{result} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
        {f"ins({ins})" if ins else ""} outs({out}) {{
      ^bb0({", ".join(f"{name}: !e" for name in names)}):
        {body}
        linalg.yield %new : !e
      }} -> {out.partition(":")[2]}
    """


def compiled(text):
    """A function that runs the program strictly, and checks that it leaves its arrays alone."""
    program = Program(source_of(text))

    def call(*args):
        outcome = program.run(args)
        assert not outcome.changed
        return outcome.results[0] if len(outcome.results) == 1 else outcome.results

    return call


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes():
    """What malloc has handed out, from the heap and in mappings."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counts = mallinfo().counts
    return counts[4] + counts[7]


def numbers(*shape, dtype=np.float64, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(1, 9, shape).astype(dtype)


def matrices(rows, columns, dtype=np.float64):
    """One with empty rows and columns, one of zeros, and a full one."""
    full = numbers(rows, columns, dtype=dtype, seed=1)
    sparse = full * (numbers(rows, columns, seed=2) > 3)
    sparse[:2] = sparse[-1] = sparse[:, 1] = 0
    return sparse, full * 0, full
