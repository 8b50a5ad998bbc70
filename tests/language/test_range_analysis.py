"""The range analysis, held to NumPy's values of random expressions under random conditions."""

import operator
import random
import warnings

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.ir.trace import current
from nvdsl.language.core import affine
from nvdsl.language.core.indices import index_bounds
from nvdsl.language.core.range_analysis import Bounds
from nvdsl.language.core.values import expr_of, raw, wrap

THREADS, SAMPLES = 96, 4000
INTEGERS = nv.i8, nv.u8, nv.i32, nv.u32, nv.i64, nv.i64, nv.u64
COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul) * 2),
    *((f, f) for f in (operator.and_, operator.or_, operator.xor, operator.floordiv, operator.mod)),
    *((f, f) for f in (operator.lshift, operator.rshift)),
    *[(nv.minimum, np.minimum), (nv.maximum, np.maximum)] * 2,
]


class Walk:
    """Each integer is a pair: the traced value, and its values in many samples."""

    def __init__(self, seed, size, free):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        edges = [-(2**63), -(2**31), -3, -1, 0, 1, 2, 7, 50, 2**31 - 1, 2**32, 2**63 - 1]
        self.pool = [
            (nv.thread_idx.x, self.rng.integers(0, THREADS, SAMPLES)),
            (size, self.rng.choice([0, 1, 5, 8, 64, 100, 2**33], SAMPLES)),
            (free, self.rng.choice(edges, SAMPLES)),
        ]
        self.known = Bounds(index_bounds(current().target), chain=1 + seed % 2)
        self.reached, self.tests = np.ones(SAMPLES, bool), []

    def operands(self):
        a, samples = self.random.choice(self.pool[-4:] + self.pool)
        if self.random.random() < 0.5:
            constant = self.random.choice([1, 2, 3, 4, 7, 32, 100] + [-1, -5] * a.dtype.is_signed)
            return (a, samples), (constant, np.full(SAMPLES, constant, samples.dtype))
        b, others = self.random.choice(self.pool)
        return (a, samples), (a.dtype(b), others.astype(samples.dtype))

    def condition(self):
        (a, left), (b, right) = self.operands()
        compare = self.random.choice(COMPARISONS)
        test, holds = compare(a, b), compare(left, right)
        if self.tests and self.random.random() < 0.4:
            other, also = self.random.choice(self.tests)
            test, holds = self.random.choice(
                [
                    (test & other, holds & also),
                    (test | other, holds | also),
                    (nv.where(test, other, test), holds & also),
                    (nv.where(test, True, other) ^ True, ~(holds | also)),
                ]
            )
        self.tests.append((test, holds))
        return test, holds

    def branch(self):
        test, holds = self.condition()
        taken = self.random.choice(holds[self.reached])
        assert self.known.truth(expr_of(test)) in (None, taken)
        self.known = self.known.given(expr_of(test), bool(taken))
        self.reached &= holds == taken

    def loop(self):
        (start, first), (stop, last) = ((nv.i64(v), s.astype(np.int64)) for v, s in self.operands())
        step = self.random.choice([1, 3, 8, -1, -4])
        rounds = [range(*ends, step) for ends in zip(first.tolist(), last.tolist(), strict=True)]
        if (runs := self.reached & list(map(bool, rounds))).any():
            self.reached, end = runs, self.random.choice([0, -1])
            expr = affine.counter(expr_of(start), expr_of(stop), expr_of(step))
            counts = np.array([each[end] if each else 0 for each in rounds])
            self.pool.append((wrap(raw(start), nv.i64, expr=expr), counts))

    def compute(self):
        (a, left), (b, right) = self.operands()
        if (kind := self.random.random()) < 0.2:
            dtype = self.random.choice(INTEGERS)
            result = dtype(a), left.astype(dtype.dtype)
        elif kind < 0.35:
            test, holds = self.condition()
            result = nv.where(test, a, b), np.where(holds, left, right)
        else:
            ours, numpys = self.random.choice(OPERATIONS)
            # Python raises for these, so the analysis may take it that they never happen.
            if ours in (operator.floordiv, operator.mod) and not right[self.reached].all():
                return
            if ours in (operator.lshift, operator.rshift) and (right < 0).any():
                return
            result = ours(a, b), numpys(left, right)
        self.pool.append(result)

    def verify(self, value, samples):
        low, high = self.known.interval(self.known.exact(expr_of(value), value.dtype))
        assert low <= int(samples[self.reached].min()) and int(samples[self.reached].max()) <= high


def walk_from(seed, x, free):
    walk = Walk(seed, x.shape[0], free)
    for _ in range(30):
        walk.random.choices([walk.compute, walk.branch, walk.loop], [12, 4, 1])[0]()
        walk.verify(*walk.random.choice(walk.pool))
    for pair in walk.pool:
        walk.verify(*pair)


def test_every_value_lies_within_its_bounds(seeds=range(60)):
    def kernel(x, free, seed: nv.Const[int]):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            walk_from(seed, x, free)
        raise Traced

    for seed in seeds:
        with pytest.raises(nv.CompileError, match="Traced"):
            nv.kernel(kernel).compile(nv.zeros(1, nv.i8), 0, seed, block=THREADS)


class Traced(Exception):
    """There is no need to compile."""
