"""Integer, logic and bit instructions. Results are reduced to their type afterwards."""

import operator

from tests.conformance.instructions.form import Form, bits

INTEGERS = ["u16", "s16", "u32", "s32", "u64", "s64"]
COUNTS = [*range(67), 200, 255]
SHIFTS = [*COUNTS, 256, 2**31, 2**32 - 1]
ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
UNSIGNED_ORDERS = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def field(value, start, length, signed=False):
    value = value >> start & 2**length - 1
    return value - 2**length if signed and length and value >> length - 1 else value


def clamp(value, kind):
    low = -(2 ** (bits(kind) - 1)) if kind[0] == "s" else 0
    return min(max(value, low), low + 2 ** bits(kind) - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def arithmetic(t):
    n, signed = bits(t), t[0] == "s"
    two, three = f"{t} {t} {t}", f"{t} {t} {t} {t}"

    def divisible(a, b):
        return b != 0 and (a, b) != (-(2 ** (n - 1)), -1)

    for op, reference in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> n,
        "div": lambda a, b: quotient(a, b) if divisible(a, b) else None,
        "rem": lambda a, b: a - b * quotient(a, b) if divisible(a, b) else None,
        "min": min,
        "max": max,
    }.items():
        yield Form(f"{op}.{t}", two, reference)
    yield Form(f"mad.lo.{t}", three, lambda a, b, c: a * b + c)
    yield Form(f"mad.hi.{t}", three, lambda a, b, c: (a * b >> n) + c)
    yield Form(f"sad.{t}", three, lambda a, b, c: abs(a - b) + c)
    yield Form(f"shr.{t}", f"{t} {t} u32", lambda a, b: a >> min(b, n), pools={"b": SHIFTS})
    yield Form(f"selp.{t}", f"{two} pred", lambda a, b, c: a if c else b)
    for name, reference in (ORDERS if signed else ORDERS | UNSIGNED_ORDERS).items():
        yield Form(f"setp.{name}.{t}", f"pred {t} {t}", reference)
    if signed:
        yield Form(f"abs.{t}", f"{t} {t}", abs)
        yield Form(f"neg.{t}", f"{t} {t}", operator.neg)
    if n < 64:
        wide = f"{t[0]}{2 * n}"
        yield Form(f"mul.wide.{t}", f"{wide} {t} {t}", operator.mul)
        yield Form(f"mad.wide.{t}", f"{wide} {t} {t} {wide}", lambda a, b, c: a * b + c)
    if n == 16:
        for op, reference in {"add": operator.add, "min": min, "max": max}.items():
            yield Form(f"{op}.{t}x2", f"{t}x2 {t}x2 {t}x2", reference)
    if n == 32:
        yield from narrow_products(t)
    if n > 16:
        yield from bit_fields(t)


def narrow_products(t):
    signed = t[0] == "s"

    def product(a, b):
        return field(a, 0, 24, signed) * field(b, 0, 24, signed)

    def dot(width, first, other):
        return lambda a, b, c: (
            c
            + sum(
                field(a, width * i, width, signed) * field(b, 8 * (first + i), 8, other == "s32")
                for i in range(32 // width)
            )
        )

    yield Form(f"mul24.lo.{t}", f"{t} {t} {t}", product)
    yield Form(f"mul24.hi.{t}", f"{t} {t} {t}", lambda a, b: product(a, b) >> 16)
    yield Form(f"mad24.lo.{t}", f"{t} {t} {t} {t}", lambda a, b, c: product(a, b) + c)
    yield Form(f"mad24.hi.{t}", f"{t} {t} {t} {t}", lambda a, b, c: (product(a, b) >> 16) + c)
    for other in ("u32", "s32"):
        for op, width, first in [("dp4a", 8, 0), ("dp2a.lo", 16, 0), ("dp2a.hi", 16, 2)]:
            yield Form(f"{op}.{t}.{other}", "u32 u32 u32 u32", dot(width, first, other))
    for mode, length in {"clamp": lambda b: min(b, 32), "wrap": lambda b: b % 32}.items():
        yield Form(
            f"szext.{mode}.{t}",
            f"{t} {t} u32",
            lambda a, b, length=length: field(a, 0, length(b), signed),
            pools={"b": SHIFTS},
        )


def bit_fields(t):
    n, signed = bits(t), t[0] == "s"

    def highest(a):
        return (~a if a < 0 else a).bit_length() - 1

    # Python's integers extend their sign for ever, which is just what bfe does past the top.
    yield Form(
        f"bfe.{t}",
        f"{t} {t} u32 u32",
        lambda a, b, c: field(a, b, c, signed),
        pools={"b": COUNTS, "c": COUNTS},
    )
    yield Form(f"bfind.{t}", f"u32 {t}", highest)
    yield Form(
        f"bfind.shiftamt.{t}", f"u32 {t}", lambda a: -1 if a in (0, -1) else n - 1 - highest(a)
    )


def carries(t):
    n, four = bits(t), f"{t} {t} {t} {t} {t}"
    for text, reference in {
        f"add.cc.{t} d, a, b; addc.{t} d, c, e": lambda a, b, c, e: c + e + (a + b >> n),
        f"sub.cc.{t} d, a, b; subc.{t} d, c, e": lambda a, b, c, e: c - e - (a < b),
        f"add.cc.{t} d, a, b; addc.cc.{t} d, c, e; addc.{t} d, 0, 0": (
            lambda a, b, c, e: c + e + (a + b >> n) >> n
        ),
        f"sub.cc.{t} d, a, b; subc.cc.{t} d, c, e; subc.{t} d, 0, 0": (
            lambda a, b, c, e: c - e - (a < b) >> n
        ),
        f"mad.lo.cc.{t} d, a, b, c; madc.hi.{t} d, a, b, e": (
            lambda a, b, c, e: (a * b + c >> n) + e
        ),
    }.items():
        yield Form(text, four, reference)


def logic(t):
    n = bits(t)
    for op, reference in LOGIC.items():
        yield Form(f"{op}.{t}", f"{t} {t} {t}", reference)
    yield Form(f"not.{t}", f"{t} {t}", operator.not_ if t == "pred" else operator.invert)
    if t == "pred":
        return
    yield Form(f"cnot.{t}", f"{t} {t}", operator.not_)
    yield Form(f"shl.{t}", f"{t} {t} u32", lambda a, b: a << min(b, n), pools={"b": SHIFTS})
    if n == 16:
        return
    yield Form(f"popc.{t}", f"u32 {t}", int.bit_count)
    yield Form(f"clz.{t}", f"u32 {t}", lambda a: n - a.bit_length())
    yield Form(f"brev.{t}", f"{t} {t}", lambda a: int(f"{a:0{n}b}"[::-1], 2))
    yield Form(
        f"bfi.{t}",
        f"{t} {t} {t} u32 u32",
        lambda a, b, c, e: b & ~(2**e - 1 << c) | field(a, 0, e) << c,
        pools={"c": COUNTS, "e": COUNTS},
    )


def funnels(mode):
    def amount(c):
        return min(c, 32) if mode == "clamp" else c % 32

    kinds, pools = "b32 b32 b32 u32", {"c": SHIFTS}
    for side, reference in {
        "l": lambda a, b, c: (b << 32 | a) << amount(c) >> 32,
        "r": lambda a, b, c: (b << 32 | a) >> amount(c),
    }.items():
        yield Form(f"shf.{side}.{mode}.b32", kinds, reference, pools=pools)
    yield Form(
        f"bmsk.{mode}.b32",
        "b32 u32 u32",
        lambda a, b: 2 ** amount(b) - 1 << amount(a),
        pools={"a": SHIFTS, "b": SHIFTS},
    )


def permute(a, b, selectors):
    def byte(selector):
        chosen = field(b << 32 | a, 8 * (selector & 7), 8)
        return 255 * (chosen >> 7) if selector & 8 else chosen

    return sum(byte(field(selectors, 4 * i, 4)) << 8 * i for i in range(4))


# Each mode of prmt is a table of four ordinary selectors.
PERMUTE_MODES = {
    "f4e": [0x3210, 0x4321, 0x5432, 0x6543],
    "b4e": [0x5670, 0x6701, 0x7012, 0x0123],
    "rc8": [0x0000, 0x1111, 0x2222, 0x3333],
    "ecl": [0x3210, 0x3211, 0x3222, 0x3333],
    "ecr": [0x0000, 0x1110, 0x2210, 0x3210],
    "rc16": [0x1010, 0x3232, 0x1010, 0x3232],
}


def truth_table(table):
    def reference(a, b, c):
        terms = [
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)
        ]
        return sum(term for i, term in enumerate(terms) if table >> i & 1)

    return Form(f"lop3.b32 d, a, b, c, {table:#x}", "b32 b32 b32 b32", reference)


def nth_set_bit(mask, base, offset):
    if offset == 0:
        return base if mask >> base & 1 else -1
    found = [i for i in (range(base, 32) if offset > 0 else range(base, -1, -1)) if mask >> i & 1]
    return found[abs(offset) - 1] if abs(offset) <= len(found) else -1


def forms():
    for t in INTEGERS:
        yield from arithmetic(t)
    for t in ("u32", "u64"):
        yield from carries(t)
    for t in ("pred", "b16", "b32", "b64"):
        yield from logic(t)
    for mode in ("clamp", "wrap"):
        yield from funnels(mode)
    yield from map(truth_table, [0x80, 0xE8, 0x96, 0x1A, 0xCA])
    yield Form("prmt.b32", "b32 b32 b32 b32", permute)
    for mode, table in PERMUTE_MODES.items():
        yield Form(
            f"prmt.b32.{mode}", "b32 b32 b32 b32", lambda a, b, c, t=table: permute(a, b, t[c & 3])
        )
    yield Form("fns.b32", "b32 b32 u32 s32", nth_set_bit, pools={"b": range(32), "c": range(-5, 6)})

    yield Form("add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, "s32"))
    yield Form("sub.sat.s32", "s32 s32 s32", lambda a, b: clamp(a - b, "s32"))
    yield Form("mad.hi.sat.s32", "s32 s32 s32 s32", lambda a, b, c: clamp((a * b >> 32) + c, "s32"))
    for t in ("s32", "s16x2"):
        yield Form(f"min.relu.{t}", f"{t} {t} {t}", lambda a, b: max(min(a, b), 0))
        yield Form(f"max.relu.{t}", f"{t} {t} {t}", lambda a, b: max(a, b, 0))
    for name, join in LOGIC.items():
        kinds = "pred s32 s32 pred"
        yield Form(f"setp.lt.{name}.s32", kinds, lambda a, b, c, f=join: f(a < b, c))
        yield Form(
            f"setp.gt.{name}.s32 p|d, a, b, !c", kinds, lambda a, b, c, f=join: f(a <= b, not c)
        )
    yield Form("set.lt.u32.s64", "u32 s64 s64", lambda a, b: -(a < b))
    yield Form("set.ge.f32.u16", "f32 u16 u16", lambda a, b: float(a >= b))
    yield Form("set.ne.or.s32.b32", "s32 b32 b32 pred", lambda a, b, c: -(a != b or c))
    yield Form("slct.b64.s32", "b64 b64 b64 s32", lambda a, b, c: a if c >= 0 else b)
    yield Form("slct.b32.f32", "b32 b32 b32 f32", lambda a, b, c: a if c >= 0 else b)
    yield Form("mov.b64 d, {a, b}", "b64 b32 b32", lambda a, b: b << 32 | a)
    yield Form("mov.b64 {_, d}, a", "b32 b64", lambda a: a >> 32)
    yield Form("mov.b64 {_, _, d, _}, a", "b16 b64", lambda a: a >> 32)
    yield Form("mov.b32 d, a; @!c mov.b32 d, b", "b32 b32 b32 pred", lambda a, b, c: a if c else b)
