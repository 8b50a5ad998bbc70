"""How near three ways to predict a time come to the published one."""

import itertools
import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.published.points import DATA_SHEETS, Family, Point, Timing
from nvdsl.estimator.gpus import GPUS, Gpu
from nvdsl.tuning.estimates import estimate_call

#: Of a straight line through Liger's published times on an H100.
BASELINE_MS = 6.2e-3
#: Nearer times say little about an order.
_DISTINCT = 1.1


class Prediction(NamedTuple):
    """The estimate of a point, timed as its source timed it."""

    ms: float
    #: Those of the longest launch.
    clock_mhz: float
    limit: str
    #: To make the estimate, with compiling where the cache lacks the kernel.
    cpu_seconds: float


class Row(NamedTuple):
    point: Point
    fitted: bool
    prediction: Prediction


def cpu_seconds() -> float:
    """With that of ptxas and nvdisasm."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _model(point: Point) -> Gpu:
    gpu, share = GPUS[point.gpu], point.dram_share
    reads, copies = share * gpu.dram_read_tb_per_s, share * gpu.dram_copy_tb_per_s
    return replace(gpu, dram_read_tb_per_s=reads, dram_copy_tb_per_s=copies)


def predict(point: Point) -> Prediction:
    """On the simulator of the point's GPU."""
    work = point.prepare()
    calls = 2 if point.timing is Timing.BACK_TO_BACK else 1
    start = cpu_seconds()
    estimate = estimate_call(lambda: [work() for _ in range(calls)], point.clock_mhz, _model(point))
    # The first of two calls is there for what it leaves in L2.
    launches = estimate.launches[-len(estimate.launches) // calls :]
    ms = estimate.ms if point.timing is Timing.EVENTS else sum(each.ms for each in launches)
    longest = max(launches, key=lambda each: each.ms)
    return Prediction(ms, longest.clock_mhz, longest.limit, cpu_seconds() - start)


def estimate_ms(row: Row) -> float:
    return row.prediction.ms


def roofline_ms(row: Row) -> float:
    """At the estimate's own clock, so that the clock is no advantage of the estimate."""
    point, sheet = row.point, DATA_SHEETS[row.point.gpu]
    flops_per_ms = sheet.flops[point.peak] * sheet.sms * row.prediction.clock_mhz * 1e3
    bytes_per_ms = sheet.dram_bytes_per_ms * point.dram_share
    return max(point.flops / flops_per_ms, point.compulsory_bytes / bytes_per_ms)


def baseline_ms(row: Row) -> float:
    rate = DATA_SHEETS[row.point.gpu].streaming_bytes_per_ms * row.point.dram_share
    return BASELINE_MS + row.point.compulsory_bytes / rate


Predictor = Callable[[Row], float]
PREDICTORS: dict[str, Predictor] = {
    "estimate": estimate_ms,
    "roofline": roofline_ms,
    "baseline": baseline_ms,
}


def error(row: Row, predictor: Predictor) -> float:
    return predictor(row) / row.point.published_ms - 1


class Pairing(NamedTuple):
    #: Points form a pair if this is the same for both.
    group: Callable[[Point], object]
    #: Times are compared for each unit of this.
    work: Callable[[Point], float]


PAIRINGS = {
    "all pairs": Pairing(lambda point: None, lambda point: 1),
    "same family": Pairing(
        lambda point: point.family,
        lambda point: (
            point.compulsory_bytes if point.family is Family.MEMORY_BOUND else point.flops
        ),
    ),
    "same problem": Pairing(lambda point: point.problem, lambda point: 1),
}


class Order(NamedTuple):
    right: int
    pairs: int


def order(rows: Sequence[Row], predictor: Predictor, pairing: Pairing) -> Order:
    """Of the pairs that were published a tenth or more apart. A predicted tie is wrong."""

    def cost(row: Row, ms: float) -> float:
        return ms / pairing.work(row.point)

    published = [
        (cost(row, row.point.published_ms), cost(row, predictor(row)), row) for row in rows
    ]
    published.sort(key=lambda each: each[0])
    verdicts = [
        low < high and not math.isclose(low, high)
        for (fast, low, first), (slow, high, second) in itertools.combinations(published, 2)
        if pairing.group(first.point) == pairing.group(second.point) and slow / fast >= _DISTINCT
    ]
    return Order(sum(verdicts), len(verdicts))


class Score(NamedTuple):
    mean_error: float
    worst_error: float
    orders: dict[str, Order]


def score(rows: Sequence[Row], predictor: Predictor) -> Score:
    errors = [abs(error(row, predictor)) for row in rows]
    orders = {name: order(rows, predictor, pairing) for name, pairing in PAIRINGS.items()}
    return Score(statistics.fmean(errors), max(errors), orders)
