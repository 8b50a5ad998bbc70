"""Deals a grid's clusters to the SMs, and picks those of the SM that ends last to replay."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

#: More clusters than this are taken to spread evenly.
_MAX_DEALT = 20_000
#: Short blocks are replayed for more rounds, up to about this much of their cost.
_REPLAY_COST = 400_000
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 8
#: In multiples of the mean cost.
_STRAGGLER = 8


class Share(NamedTuple):
    #: The surveyed clusters to replay, in order.
    clusters: list[int]
    #: The rest is so many times their work, and runs at the pace between these two's starts.
    repeated: tuple[int, int, float]
    #: How many such shares make up the grid.
    parts: float
    #: A cluster with far more work than the others, which may run on after them all.
    straggler: int | None


def busiest_share(costs: Mapping[int, float], clusters: int, places: int, resident: int) -> Share:
    """`costs` has the surveyed clusters, each of which stands for the others that are nearest."""
    known = np.array(sorted(costs))
    length = -(-clusters // places)
    slowest = max(costs, key=costs.__getitem__)
    most = _STRAGGLER * fmean(costs.values())
    is_uneven = costs[slowest] > most and length > 1
    straggler = slowest if is_uneven else None
    spread = np.linspace(0, clusters - 1, min(length, _MAX_DEALT))
    numbers = np.arange(clusters) if clusters <= _MAX_DEALT else spread
    queue: list[int] = known[np.searchsorted((known[1:] + known[:-1]) / 2, numbers)].tolist()
    parts = clusters / length
    if clusters > _MAX_DEALT and is_uneven:
        # Every SM is taken to run this queue, so it must hold no block that only one does.
        usual = sorted(queue, key=costs.__getitem__)[len(queue) // 2]
        queue = [each if costs[each] <= most else usual for each in queue]
    elif clusters <= _MAX_DEALT:
        total, queues = sum(costs[each] for each in queue), _dealt(queue, costs, places)
        queue = queues[len(queues) // 2 if is_uneven else 0]
        length, parts = len(queue), total / sum(costs[each] for each in queue)

    # The first and the last round are replayed, and a sample of those between.
    mean = sum(costs[each] for each in queue) / len(queue)
    if len(costs) == clusters > _MAX_DEALT:
        mean = fmean(costs.values())
    last = (length - 1) % resident + 1
    rounds = int(np.clip(_REPLAY_COST / mean / resident, _LEAST_ROUNDS, _MOST_ROUNDS))
    if length <= (rounds + 1) * resident + last:
        return Share(queue, (0, 0, 0), parts, straggler)
    size, middle = rounds * resident, queue[resident:-last]
    ranked = sorted(range(len(middle)), key=lambda at: costs[middle[at]])
    chosen = sorted(ranked[int((at + 0.5) * len(middle) / size)] for at in range(size))
    replayed = [*queue[:resident], *(middle[at] for at in chosen), *queue[-last:]]
    more = mean * length / sum(costs[each] for each in replayed) - 1
    # The first rounds run in step, unlike the later.
    return Share(replayed, ((1 + rounds // 3) * resident, resident + size, more), parts, straggler)


def _dealt(clusters: list[int], costs: Mapping[int, float], places: int) -> list[list[int]]:
    """Each cluster goes to the SMs that have had the least. The longest queue comes first."""
    queues: list[tuple[float, int, list[int]]] = [(0.0, at, []) for at in range(places)]
    for cluster in clusters:
        total, at, queue = queues[0]
        queue.append(cluster)
        heapq.heapreplace(queues, (total + costs[cluster], at, queue))
    return [queue for *_, queue in sorted(queues, key=lambda each: (-each[0], each[1]))]
