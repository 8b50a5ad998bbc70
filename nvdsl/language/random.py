"""Counter-based random numbers: Philox4x32-10.

It is from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Each counter gives
four words, so number `n` of a sequence is word `n % 4` of counter `n // 4`, as in cuRAND.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, overload

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.builder import create
from nvdsl.language.core import maths
from nvdsl.language.core.arithmetic import make_vector, where
from nvdsl.language.core.conversion import convert, static_integer, unify
from nvdsl.language.core.signatures import Integer, V, from_template
from nvdsl.language.core.types import f32, i32, u32, u64
from nvdsl.language.core.values import Value, Vector, describe, multiple_of, raw, wrap
from nvdsl.language.target import device_target

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORDS = 4
_MAX_COUNT = 256


def _as_u64(number: Value | Integer, what: str) -> Value:
    """A negative number counts as its two's complement."""
    if isinstance(number, int | np.integer):
        number = static_integer(number, what, -(2**63), 2**64 - 1) % 2**64
    elif not (isinstance(number, Value) and number.dtype.is_integer):
        raise CompileError(
            f"{what} must be an integer, and is {describe(number)}",
            "Pass an integer of up to 64 bits, or a vector or fragment of them.",
        )
    return convert(number, u64)


def _halves(number: Value) -> list[Any]:
    return [convert(number, u32), convert(number >> 32, u32)]


def _wide_product(word: Value, multiplier: int) -> list[Any]:
    """Its low and high halves."""
    operands = list(map(raw, unify([word, multiplier], u32)))
    halves = create("arith.mului_extended", operands, [operands[0].type] * 2).results
    return [wrap(half, u32, word._layout) for half in halves]


def philox(
    seed: V | Integer, counter: V | Integer, subsequence: V | Integer = 0
) -> tuple[V, V, V, V]:
    """Four random u32 from Philox4x32-10: cuRAND's `curand4`, without its state.

    Each argument is an integer of up to 64 bits, or a vector or a fragment of them.

    Args:
        seed: The key.
        counter: The low half of the 128-bit counter.
        subsequence: Its high half.

    Returns:
        Numbers `4 * counter` to `4 * counter + 3` of `nv.randint`'s sequence.
    """
    device_target("a random number")
    key = _halves(_as_u64(seed, "the seed"))
    a, b = _halves(_as_u64(counter, "the counter"))
    c, d = _halves(_as_u64(subsequence, "the subsequence"))
    for _ in range(_ROUNDS):
        (a_low, a_high), (c_low, c_high) = map(_wide_product, (a, c), _MULTIPLIERS)
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
    return a, b, c, d


def _uniform(words: Sequence[Value]) -> list[Value]:
    """The top 24 bits, since an f32 could round more of them up to 1."""
    return [convert(word >> 8, f32) * 2.0**-24 for word in words]


def _normal(words: Sequence[Value]) -> list[Value]:
    """The Box-Muller transform, of each pair of words."""
    numbers = []
    for first, second in words[:2], words[2:]:
        radius = maths.sqrt(-2 * maths.log((convert(first, f32) + 0.5) * 2.0**-32))
        # From -pi to pi, sin.approx and cos.approx are at their most accurate.
        angle = convert(convert(second, i32), f32) * (math.pi * 2.0**-31)
        numbers += [radius * maths.fast_cos(angle), radius * maths.fast_sin(angle)]
    return numbers


class _Sampler(Protocol):
    """Random numbers from Philox4x32-10.

    There is no state, so a result does not depend on the launch's shape. `seed`, `offset` and
    `subsequence` are those of `curand_init`: integers of up to 64 bits, or vectors or fragments of
    them.

    Args:
        seed: Names the sequence. Pass one of 2**63 or more to a kernel as an `np.uint64`.
        offset: The number's place in it.
        count: How many numbers to give from there on: 1 to 256, known at compile time. It is
            cheapest from a multiple of 4.
        subsequence: Chooses among 2**64 independent sequences of one seed.

    Returns:
        A number for each element of the arguments. With `count`, a vector, or a tuple if an
        argument is itself a vector or a fragment.
    """

    @overload
    def __call__(
        self, seed: V | Integer, offset: V | Integer, *, subsequence: V | Integer = 0
    ) -> V: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, seed: Integer, offset: Integer, count: int, *, subsequence: Integer = 0
    ) -> Vector: ...
    @overload
    def __call__(
        self, seed: V | Integer, offset: V | Integer, count: int, *, subsequence: V | Integer = 0
    ) -> tuple[V, ...]: ...


def _sampler(
    name: str, summary: str, transform: Callable[[Sequence[Value]], list[Value]]
) -> _Sampler:
    def sample(
        seed: V | Integer,
        offset: V | Integer,
        count: int | None = None,
        *,
        subsequence: V | Integer = 0,
    ) -> Any:
        device_target(f"nv.{name}")
        length = 1 if count is None else static_integer(count, "count", 1, _MAX_COUNT)
        start = _as_u64(offset, "the offset")
        # How far into a counter's words the first number can be.
        slack = _WORDS - math.gcd(multiple_of(start), _WORDS)
        numbers: list[Any] = [
            number
            for step in range(0, length + slack, _WORDS)
            for number in transform(philox(seed, (start + step) // _WORDS, subsequence))
        ]
        for bit in (bit for bit in (2, 1) if slack & bit):
            skips = start & bit != 0
            numbers = [where(skips, *pair) for pair in zip(numbers[bit:], numbers, strict=False)]
        if count is None:
            return numbers[0]
        return tuple(numbers[:length]) if numbers[0]._layout else make_vector(numbers[:length])

    sample.__name__ = sample.__qualname__ = name
    sample.__doc__ = from_template(summary, _Sampler.__doc__)
    return sample


randint = _sampler(
    "randint", "A random u32, as cuRAND's `curand()` gives with Philox4x32-10.", list
)
rand = _sampler(
    "rand", "A uniform f32 in [0, 1), from the top 24 bits of `nv.randint`'s word.", _uniform
)
randn = _sampler(
    "randn", "A standard normal f32, by Box-Muller on two of `nv.randint`'s words.", _normal
)
