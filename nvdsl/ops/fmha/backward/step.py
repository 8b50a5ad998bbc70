"""A step's arithmetic between its products, on fragments with a row for each key.

    P = exp2((S - reference) * scale - offset)        dS = P * (dP - delta)

The preprocess kernel writes those three terms of each query.
"""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward.config import Form, Scales
from nvdsl.ops.fmha.backward.schedule import KeyTile, Step

#: The rows of a tile of terms.
OFFSET, DELTA, REFERENCE = range(3)
TERMS = 3


def term(terms: nv.Tensor, which: int, like: nv.Fragment, first_query: Index = 0) -> nv.Fragment:
    """One of the terms, for the columns of `like`."""
    return nv.load_fragment(terms, (which, first_query), (1, like.shape[1]), like=like)


def has_references(terms: nv.Tensor) -> nv.Scalar:
    """Only huge scores have one. In a tile with any, the other queries' is -0."""
    return nv.bitcast(terms[REFERENCE, 0], nv.u32) != 0


@nv.func
def adjusted(
    scores: nv.Fragment,
    terms: nv.Tensor,
    tile: KeyTile,
    at: Step,
    origin: tuple[Index, Index],
    form: Form,
) -> nv.Fragment:
    """Less their reference, and masked. They start at `origin` in the tiles of keys and queries."""
    first_key, first_query = map(nv.i32, origin)
    scores = scores if form.prescale == 1 else scores * form.prescale
    if has_references(terms):
        scores -= term(terms, REFERENCE, scores, origin[1])
    if tile.needs_mask(at):
        first, end = tile.visible_queries(at, scores.row_indices + first_key)
        start = None if tile.mask.lower is None else first - first_query
        scores = scores.mask_columns(end - first_query, -math.inf, start=start)
    return scores


def probabilities(scores: nv.Fragment, offsets: nv.Fragment, scales: Scales) -> nv.Fragment:
    """P, from scores that are `adjusted`."""
    return nv.fast_exp2(nv.fma(scores, scales.exponent, -offsets))


def score_gradients(p: nv.Fragment, dp: nv.Fragment, deltas: nv.Fragment) -> nv.Fragment:
    """dS, but for the scale."""
    return p * (dp - deltas)
