"""The instructions on integers, bits and predicates, and those that steer a warp."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.estimator.sass.effects import size_of
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import COMPARISONS, Meaning, compared, decodes, unknown
from nvdsl.estimator.sass.operands import (
    SIGN,
    WORD,
    Source,
    Value,
    address,
    apply,
    extend,
    following,
    is_predicate,
    literal,
    narrow,
    plain,
    predicate,
    register,
    select,
    signed,
    word,
)

if TYPE_CHECKING:
    from nvdsl.estimator.trace.groups import Group


def split_operands(i: Instruction) -> tuple[str, list[str], list[str], list[Source]]:
    """The result, the predicates that take carries, the sources, and the carries in."""
    result, *rest = i.operands
    first = next(at for at, text in enumerate(rest) if not is_predicate(text))
    sources = [text for text in rest[first:] if not is_predicate(text)]
    return result, rest[:first], sources, [*map(predicate, rest[first + len(sources) :])]


def summed(result: str, carries: list[str], total: Source) -> Meaning:
    flags = {name: apply(lambda x, at=at: x >> 32 > at, total) for at, name in enumerate(carries)}
    return Meaning({result: apply(lambda x: x & WORD, total), **flags})


def _integer(i: Instruction, text: str) -> Source:
    """An operand as the instruction's type has it."""
    convert = (lambda x: x & WORD) if i.has("U32") else (lambda x: signed(x & WORD))
    return apply(convert, word(text))


@decodes("MOV S2R S2UR CS2R CS2UR LDC LDCU", "32 64 128 U8 S8 U16 S16 SPILL")
def _move(i: Instruction) -> Meaning:
    result, source = i.operands[:2]
    if narrower := next((each for each in i.modifiers if each[1:] in ("8", "16")), None):
        bits = int(narrower[1:])
        value = apply(extend, word(source, bits // 8), literal(bits), literal(narrower[0] == "S"))
        return Meaning({result: value})
    words = 2 if i.opcode.startswith("CS2") and not i.has("32") else size_of(i) // 4
    return Meaning({following(result, at): word(following(source, at)) for at in range(words)})


@decodes("RPCMOV", "32")
def _move_through_return_address(i: Instruction) -> Meaning:
    """ptxas parks a register there when it has none to spare."""
    result, source = i.operands
    return Meaning({result: register(source) if source.startswith("Rpc") else word(source)})


@decodes("IADD IADD3 VIADD", "X S32 ISAT")
def _add(i: Instruction) -> Meaning:
    result, carries, sources, more = split_operands(i)
    if i.has("ISAT"):
        # A negated operand is negated after its sign is extended.
        a, b = (apply(signed, word(text.lstrip("-") if "R" in text else text)) for text in sources)
        signs = [-1 if text[0] == "-" and "R" in text else 1 for text in sources]
        exact = apply(lambda a, b: a * signs[0] + b * signs[1], a, b)
        held = apply(lambda x: plain(np.clip(x, -SIGN, SIGN - 1)) & WORD, exact)
        return Meaning({result: held})
    terms = [word(text) for text in sources if not text.endswith("RZ") or text[0] in "-~"]
    return summed(result, carries, apply(lambda *values: sum(values), *terms, *more))


@decodes("IMAD", "MOV SHL IADD U32 WIDE HI X")
def _multiply_add(i: Instruction) -> Meaning:
    result, carries, (a, b, c), more = split_operands(i)
    carry = more[0] if more else literal(0)
    if not i.has("WIDE", "HI"):
        if a.endswith("RZ") and not more:
            return summed(result, carries, word(c))
        total = apply(lambda a, b, c, p: (a * b & WORD) + c + p, word(a), word(b), word(c), carry)
        return summed(result, carries, total)
    product = apply(operator.mul, _integer(i, a), _integer(i, b))
    low = apply(lambda x, c, p: (x & WORD) + c + p, product, word(c), carry)
    upper = word(following(c, 1).replace("-", "~"))
    high = apply(lambda x, c, low: (x >> 32 & WORD) + c + (low >> 32), product, upper, low)
    if i.has("HI"):
        return summed(result, carries, high)
    both = summed(result, [], low).results | summed(following(result, 1), carries, high).results
    return Meaning(both)


@decodes("LEA", "HI SX32 X")
def _shift_add(i: Instruction) -> Meaning:
    result, carries, (a, b, *rest, count), more = split_operands(i)
    shift, negation = int(count, 0), a[0] if a[0] in "-~" else ""
    low = word(a.removeprefix(negation))
    if i.has("SX32"):
        term = apply(lambda x: signed(x) >> 32 - shift & WORD, low)
    elif i.has("HI"):
        term = apply(lambda x, y: (y << shift | x >> 32 - shift) & WORD, low, word(rest[0]))
    else:
        term = apply(lambda x: x << shift & WORD, low)
    if negation:
        term = apply(lambda x: WORD + (negation == "-") - x, term)
    return summed(result, carries, apply(lambda *values: sum(values), term, word(b), *more))


@decodes("SHF", "L R W HI U32 S32 U64 S64")
def _funnel_shift(i: Instruction) -> Meaning:
    result, *sources = i.operands
    most, wraps = 64 if i.has("U64", "S64") else 32, i.has("W")
    left, upper, arithmetic = i.has("L"), i.has("HI"), i.has("S32", "S64")

    def shift(low: Value, count: Value, high: Value) -> Value:
        count = count & most - 1 if wraps else select(count > most, most, count)
        # The result is the 32 bits from `start` up.
        start = 32 * upper + (-count if left else count)
        high = signed(high) if arithmetic else high
        return (_shifted(low, start) | _shifted(high, start - 32)) & WORD

    return Meaning({result: apply(shift, *map(word, sources))})


def _shifted(x: Value, right: Value) -> Value:
    if isinstance(right, np.ndarray):
        return np.where(right >= 0, x >> right.clip(0, 63), x << (-right).clip(0, 32))
    return x >> min(right, 63) if right >= 0 else x << min(-right, 32)


@functools.cache
def _lookup(table: int, ones: Value) -> Callable[..., Value]:
    """A function of three inputs, in its algebraic normal form, which is short for the usual."""
    terms = [table >> row & 1 for row in range(8)]
    for bit in (1, 2, 4):
        terms = [term ^ (terms[row ^ bit] if row & bit else 0) for row, term in enumerate(terms)]
    products = [[at for at in range(3) if row & 4 >> at] for row in range(8) if terms[row]]

    def evaluate(*inputs: Value) -> Value:
        total = ones ^ ones
        for factors in products:
            total = total ^ functools.reduce(
                operator.and_, [inputs[at] for at in factors] or [ones]
            )
        return total

    return evaluate


@decodes("LOP3", "LUT PAND")
def _logic(i: Instruction) -> Meaning:
    *flag, result, a, b, c, table, other = i.operands
    value = apply(_lookup(int(table, 0), WORD), word(a), word(b), word(c))
    connect = operator.and_ if i.has("PAND") else operator.or_
    flags = dict.fromkeys(flag, apply(lambda x, p: connect(x != 0, p), value, predicate(other)))
    return Meaning({result: value, **flags}, value if flag else None)


@decodes("PLOP3", "LUT")
def _predicate_logic(i: Instruction) -> Meaning:
    *inputs, _, _ = i.operands[2:]
    sources = [
        predicate(text) if is_predicate(text) else apply(lambda x: x >= SIGN, word(text[:-5]))
        for text in inputs
    ]
    pairs = zip(i.operands[:2], i.operands[-2:], strict=True)
    return Meaning({name: apply(_lookup(int(table, 0), True), *sources) for name, table in pairs})


@decodes("ISETP", "EQ NE LT LE GT GE AND OR XOR U32 EX")
def _compare(i: Instruction) -> Meaning:
    _, _, a, b, _, *low = i.operands
    margin, test = apply(operator.sub, _integer(i, a), _integer(i, b)), COMPARISONS[i.modifiers[0]]
    holds = apply(lambda x: test(x, 0), margin)
    if low:
        holds = apply(lambda x, p: select(x == 0, p, test(x, 0)), margin, predicate(low[0]))
    return comparison(i, holds, margin)


def comparison(i: Instruction, holds: Source, margin: Source) -> Meaning:
    first, second, _, _, other = i.operands[:5]
    fails = apply(lambda p: p ^ True, holds)
    results = {first: compared(i, holds, other), second: compared(i, fails, other)}
    if other.endswith("PT") or not second.endswith("PT") or i.has("XOR"):
        return Meaning({**results}, margin)
    sides, decisive = (holds, predicate(other)), i.has("OR")

    def hidden(g: Group) -> Value:
        """A known side may decide, as a bounds test does for a value from past the end."""
        x, y = (g.hidden(each.registers) for each in sides)
        if x is False and y is False:
            return False
        by_x, by_y = (each.read(g) == decisive for each in sides)
        return narrow(x & y | x & (by_y ^ True) | y & (by_x ^ True))

    return Meaning({**results}, margin, hidden)


@decodes("SEL")
def _select(i: Instruction) -> Meaning:
    result, first, second, flag = i.operands
    return selection([result], [word(first)], [word(second)], flag)


def selection(results: list[str], a: Sequence[Source], b: Sequence[Source], flag: str) -> Meaning:
    """Of one operand's words or the other's."""
    condition = predicate(flag)
    first, second = ([name for each in words for name in each.registers] for words in (a, b))

    def hidden(g: Group) -> Value:
        chosen = select(condition.read(g), g.hidden(first), g.hidden(second))
        return chosen | g.hidden(condition.registers)

    rows = zip(results, a, b, strict=True)
    return Meaning({name: apply(select, condition, x, y) for name, x, y in rows}, hidden=hidden)


@decodes("IMNMX VIMNMX VIMNMX3 VIADDMNMX", "U32 S32 RELU S16x2 U16x2")
def _min_max(i: Instruction) -> Meaning:
    result, flags, sources, (is_min,) = split_operands(i)
    is_pair, floor = i.has("S16x2", "U16x2"), i.has("RELU")
    if any(not each.endswith("PT") for each in flags) or (is_pair and len(sources) > 2):
        return unknown(i)
    values = [_integer(i, text) for text in sources]
    if i.opcode == "VIADDMNMX":
        total = apply(lambda a, b: a + b & WORD, *values[:2])
        values[:2] = [total if i.has("U32") else apply(signed, total)]

    def choose(is_min: Value, *values: Value) -> Value:
        best = functools.reduce(lambda a, b: select((a < b) == is_min, a, b), values)
        return (best * (best > 0) if floor else best) & WORD

    def choose_each(is_min: Value, *pairs: Value) -> Value:
        low, high = (
            choose(is_min, *(signed(extend(x >> at, 16, i.has("S16x2"))) for x in pairs)) & 0xFFFF
            for at in (0, 16)
        )
        return low | high << 16

    if is_pair:
        return Meaning({result: apply(choose_each, is_min, *values)})
    return Meaning({result: apply(choose, is_min, *values)}, apply(operator.sub, *values[:2]))


@decodes("PRMT")
def _permute(i: Instruction) -> Meaning:
    def permute(a: Value, selector: Value, b: Value) -> Value:
        result = 0
        for at in range(4):
            choice = selector >> 4 * at
            byte = select(choice & 4 != 0, b, a) >> 8 * (choice & 3) & 255
            result = result | select(choice & 8 != 0, (byte >> 7) * 255, byte) << 8 * at
        return result

    result, *sources = i.operands
    return Meaning({result: apply(permute, *map(word, sources))})


def _highest_bit(x: Value) -> Value:
    return plain(np.frexp(np.asarray(x, np.float64))[1].astype(np.int64) - 1)


@decodes("IABS POPC BREV FLO SGXT BMSK", "U32 SH W")
def _bits(i: Instruction) -> Meaning:
    def count(x: Value) -> Value:
        return x & 31 if i.has("W") else select(x > 32, 32, x)

    def find(x: Value) -> Value:
        position = _highest_bit(x if i.has("U32") else select(x >= SIGN, x ^ WORD, x))
        return select(position >= 0, 31 - position if i.has("SH") else position, WORD)

    functions: dict[str, Callable[..., Value]] = {
        "IABS": lambda x: abs(signed(x)),
        "POPC": lambda x: plain(np.bitwise_count(x).astype(np.int64)),
        "BREV": lambda x: sum((x >> at & 1) << 31 - at for at in range(32)),
        "FLO": find,
        "SGXT": lambda x, bits: extend(x, count(bits), not i.has("U32")),
        "BMSK": lambda at, bits: (1 << count(bits)) - 1 << count(at) & WORD,
    }
    result, *sources = i.operands
    values = [apply(lambda x: x & WORD, word(text)) for text in sources]
    return Meaning({result: apply(functions[i.opcode], *values)})


@decodes("R2P P2R UR2UP UP2UR", "B1 B2 B3")
def _packed_predicates(i: Instruction) -> Meaning:
    """These read or write a byte of a register, with a bit for each predicate."""
    packed, _, byte = "".join((i.operands[-2], *i.modifiers)).replace(".", "").partition("B")
    shift, mask = 8 * int(byte or 0), int(i.operands[-1], 0)
    bits = [at for at in range(7) if mask >> at & 1]
    kind = "UP" if i.opcode[0] == "U" else "P"
    if i.opcode.endswith("P"):
        test = functools.partial(lambda at, x: x >> shift + at & 1 != 0)
        return Meaning(
            {f"{kind}{at}": apply(functools.partial(test, at), word(packed)) for at in bits}
        )

    def pack(x: Value, *flags: Value) -> Value:
        return x & ~(mask << shift) | sum(
            p * (1 << shift + at) for at, p in zip(bits, flags, strict=True)
        )

    return Meaning(
        {i.operands[0]: apply(pack, word(packed), *(predicate(f"{kind}{at}") for at in bits))}
    )


@decodes("USETMAXREG SYNCS ATOMS ATOM", None)
def _succeeds(i: Instruction) -> Meaning:
    """A trace has one try for each wait, and the replay makes the warp wait there."""
    if not i.has("TRY_ALLOC", "PHASECHK", "SPIN"):
        return unknown(i)
    result = next(text for text in i.operands if text != "PT")
    return Meaning({result: literal(True if is_predicate(result) else 1)})


@decodes("UTCATOMSWS", None)
def _allocate_tensor_memory(i: Instruction) -> Meaning:
    """The replay makes the warp wait for room. Which columns it gets changes no time."""
    flag, first = i.operands[:2]
    return Meaning({flag: literal(True), first: literal(0)} if i.has("FIND_AND_SET") else {})


@decodes("QSPC", "E S L G")
def _query_space(i: Instruction) -> Meaning:
    wanted = {"S": "shared", "L": "local", "G": "global"}[i.modifiers[-1]]
    pointer = address(i.operands[-1], is_wide=True)
    test = Source(pointer.registers, lambda g: g.inputs.is_in(wanted, pointer.read(g)))
    return Meaning(unknown(i).results | {i.operands[0]: test})


@decodes("BPT BRA BRX BRXU BREAK EXIT NANOSLEEP RET WARPSYNC", None)
def _no_result(i: Instruction) -> Meaning:
    return Meaning({})


@decodes("CALL", None)
def _call(i: Instruction) -> Meaning:
    """A call through a register is not followed. The ABI returns values from R4 up."""
    return Meaning(dict.fromkeys(["R4", "R5", "R6", "R7"] if i.operands else []))
