"""Blackwell's instructions on 64-bit integers, each of which lies in a pair of registers."""

from __future__ import annotations

import operator

from nvdsl.estimator.sass.integers import comparison, selection, split_operands, summed
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import COMPARISONS, Meaning, decodes
from nvdsl.estimator.sass.operands import (
    WORD,
    Source,
    Value,
    apply,
    following,
    literal,
    select,
    signed,
    word,
)

#: Upper words that are further apart count as this far, so that a difference fits in an int64.
_FAR = 1 << 29


def _words(text: str) -> tuple[Source, Source]:
    """The lower and the upper."""
    if text.lstrip("-")[0].isdigit():
        return literal(int(text, 0) & WORD), literal(int(text, 0) >> 32 & WORD)
    return word(text), word(following(text, 1).replace("-", "~"))


def _difference(i: Instruction, a: str, b: str) -> Source:
    """Exact in its sign, and in its size unless that is huge."""
    is_signed = i.has("S64")

    def subtract(a_low: Value, a_high: Value, b_low: Value, b_high: Value) -> Value:
        high = signed(a_high) - signed(b_high) if is_signed else a_high - b_high
        high = select(high > _FAR, _FAR, select(high < -_FAR, -_FAR, high))
        return (high << 32) + a_low - b_low

    return apply(subtract, *_words(a), *_words(b))


@decodes("MOV.64", "64")
def _move(i: Instruction) -> Meaning:
    result, source = i.operands[:2]
    return Meaning({following(result, at): x for at, x in enumerate(_words(source))})


@decodes("IADD.64 IADD3.64", "64 X")
def _add(i: Instruction) -> Meaning:
    result, carries, sources, more = split_operands(i)
    lows, highs = zip(*map(_words, sources), strict=True)
    low = apply(lambda *values: sum(values), *lows, *more)
    high = apply(lambda low, *values: sum(values, low >> 32), low, *highs)
    upper = summed(following(result, 1), carries, high)
    return Meaning(summed(result, [], low).results | upper.results)


@decodes("ISETP.64", "EQ NE LT LE GT GE AND OR XOR U64 S64")
def _compare(i: Instruction) -> Meaning:
    margin, test = _difference(i, *i.operands[2:4]), COMPARISONS[i.modifiers[0]]
    return comparison(i, apply(lambda x: test(x, 0), margin), margin)


@decodes("SEL.64", "64")
def _select(i: Instruction) -> Meaning:
    result, a, b, flag = i.operands
    return selection([result, following(result, 1)], _words(a), _words(b), flag)


@decodes("IMNMX.64", "U64 S64")
def _min_max(i: Instruction) -> Meaning:
    *flags, result, a, b, is_min, _ = i.operands
    margin, wants_less = _difference(i, a, b), not is_min.startswith("!")
    if not is_min.endswith("PT"):
        raise ValueError(is_min)
    keeps_first = apply(operator.lt if wants_less else operator.gt, margin, literal(0))
    pairs = enumerate(zip(_words(a), _words(b), strict=True))
    chosen = {following(result, at): apply(select, keeps_first, *pair) for at, pair in pairs}
    return Meaning({**chosen, **dict.fromkeys(flags)}, margin)
