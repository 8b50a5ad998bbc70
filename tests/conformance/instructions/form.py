"""Turns one form of an instruction into a kernel, operands for it, and the results to expect."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.conformance.arrays import DTYPES, any_bits, blank
from tests.conformance.case import Case, Output, Trial
from tests.conformance.ptx_text import retargeted

HEADER = ".version 9.0\n.target sm_90a\n.address_size 64\n"
RANDOM_ROWS = 128


def element(kind):
    return np.dtype(np.bool_) if kind == "pred" else DTYPES[kind.removesuffix("x2")]


def bits(kind):
    return 8 * element(kind).itemsize * (2 if kind.endswith("x2") else 1)


def edge_values(kind):
    dtype = element(kind)
    if kind == "pred":
        return np.array([False, True])
    if dtype.kind in "iu":
        top = 2 ** (8 * dtype.itemsize - 1)
        values = [0, 1, 2, 7, top // 2, top - 1, top, top + 1, 2 * top - 7, 2 * top - 1]
        return np.array(values, f"u{dtype.itemsize}").view(dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 1, info.max, info.smallest_normal, info.smallest_subnormal, np.inf]
    values = [sign * float(size) for size in sizes for sign in (1, -1)]
    return np.array([*values, np.nan]).astype(dtype)


def random_values(rng, count, kind):
    """A third each: any bits, moderate values, and values of a few bits, which make ties."""
    dtype = element(kind)
    if kind == "pred":
        return rng.random(count) < 0.5
    wild = any_bits(rng, count, kind.removesuffix("x2"))
    if dtype.kind in "iu":
        moderate = wild >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
        short = rng.integers(-40, 70, count)
    else:
        moderate = rng.standard_normal(count)
        short = rng.integers(-(2**12), 2**12, count) * 2.0 ** rng.integers(-14, 3, count)
    pools = np.stack([wild, moderate.astype(dtype), short.astype(dtype)])
    return pools[rng.integers(0, 3, count), np.arange(count)]


@dataclass(frozen=True)
class Form:
    #: An opcode, or whole statements that compute `d` from `a`, `b`, `c` and `e`.
    text: str
    #: The result's type, then each source's.
    kinds: str
    #: From Python numbers to a Python number, or to None where PTX leaves the result open. If all
    #: the types are pairs it sees one half at a time, and otherwise it takes or gives a pair.
    reference: Callable
    rtol: float = 0
    atol: float = 0
    #: By source, values to draw it from instead, such as shift amounts.
    pools: dict | None = None
    target: str = "sm_90a"

    @property
    def name(self):
        return re.sub(r"\W+", "_", self.text).strip("_")

    def entry(self):
        kinds = self.kinds.split()
        registers = dict(zip("dabce", kinds, strict=False))
        before, after = [], []
        for register, kind in registers.items():
            width = bits(kind)
            holder = "pred" if kind == "pred" else f"b{max(width, 16)}"
            before += [
                f".reg .{holder} {register}; .reg .b64 at_{register};",
                f"ld.param.u64 at_{register}, [array_{register}];",
                f"mad.wide.u32 at_{register}, i, {width // 8}, at_{register};",
            ]
            value = "flag" if kind == "pred" else register
            if register == "d":
                after += ["selp.b16 flag, 1, 0, d;"] * (kind == "pred")
                after.append(f"st.global.b{width} [at_d], {value};")
            else:
                before.append(f"ld.global.b{width} {value}, [at_{register}];")
                before += [f"setp.ne.b16 {register}, flag, 0;"] * (kind == "pred")
        statements = self.text if " " in self.text else f"{self.text} {', '.join(registers)}"
        parameters = ", ".join(f".param .u64 array_{register}" for register in registers)
        start = ".reg .b32 i, t; .reg .b16 flag; .reg .pred p;\nmov.u32 i, %tid.x;"
        body = "\n".join([start, *before, f"{statements};", *after, "ret;"])
        return f".visible .entry {self.name}({parameters})\n{{\n{body}\n}}\n"

    def operands(self, rng):
        """Every pair of edge values in the first two sources, and then random rows."""
        sources = self.kinds.split()[1:]
        edges = [edge_values(kind) for kind in sources]
        pairs = np.array(list(itertools.product(*(range(len(edge)) for edge in edges[:2]))))
        columns = []
        for number, (kind, edge) in enumerate(zip(sources, edges, strict=True)):
            chosen = edge[pairs[:, number]] if number < 2 else rng.choice(edge, len(pairs))
            column = np.concatenate([chosen, random_values(rng, RANDOM_ROWS, kind)])
            if (pool := (self.pools or {}).get("abce"[number])) is not None:
                column = rng.choice(np.asarray(pool).astype(column.dtype), len(column))
            paired = kind.endswith("x2")
            columns.append(np.column_stack([column, rng.permutation(column)]) if paired else column)
        return columns

    def evaluate(self, *row):
        if not all(kind.endswith("x2") for kind in self.kinds.split()):
            result = self.reference(*row)
        else:
            result = list(map(self.reference, *row))
        return None if isinstance(result, list) and None in result else result

    def trial(self, rng):
        columns, result = self.operands(rng), self.kinds.split()[0]
        numbers = [
            c.tolist() if c.dtype.kind in "iub" else c.astype(float).tolist() for c in columns
        ]
        results = list(map(self.evaluate, *numbers))
        defined = [row for row, value in enumerate(results) if value is not None]
        assert len(defined) >= len(results) // 5, "too few operands have a defined result"
        columns = [column[defined] for column in columns]
        want = np.array([results[row] for row in defined], object)
        if element(result).kind in "iub":
            want = (want % 2**64).astype(np.uint64).astype(element(result))
        else:
            want = want.astype(np.float64)
        out = blank(want.shape, "u8" if result == "pred" else result.removesuffix("x2"))
        output = Output(out, want, self.rtol, self.atol)
        return Trial(self.name, (out, *columns), [output], block=len(want), operands=tuple(columns))

    def case(self):
        return Case(
            f"ptx-{self.name}", lambda: retargeted(HEADER, self.target) + self.entry(), self.trial
        )
