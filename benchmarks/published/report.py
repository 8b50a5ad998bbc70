"""The benchmark's result, in Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.published import scores
from benchmarks.published.points import Family, Point, Source
from benchmarks.published.scores import PAIRINGS, PREDICTORS, Order, Row
from nvdsl.estimator.gpus import GPUS

_MEAN_TARGET, _WORST_TARGET, _ORDER_TARGET = 0.10, 0.25, 0.90

_METHOD = f"""\
An error is the predicted time over the published one, less 1. Means and worsts drop the sign.

- The roofline is the longer of the FLOPs at the peak rate, at the estimate's clock, and of the
  compulsory bytes at the data sheet's bandwidth.
- The baseline is {scores.BASELINE_MS * 1e3:g} µs, and the compulsory bytes at the GPU's
  streaming rate.
- A pair counts if it was published a tenth or more apart, and a predicted tie is wrong. *All pairs*
  compares any two times, which is easy. *Same family* compares throughputs: bytes a second for
  memory-bound kernels, and FLOP/s for the others. *Same problem* compares kernels that do the same.
- Parameters may be fitted on the first, fourth, seventh and so on of each family's kernels."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _points(rows: Sequence[Row]) -> str:
    header = ["Kernel", "Problem", "Part", "Code", "Timing", "MHz", "Published ms", "Estimated ms"]
    header += [*(f"Error of {name}" for name in PREDICTORS), "Estimated limit", "CPU s"]

    def cells(row: Row) -> list[str]:
        point, prediction = row.point, row.prediction
        return [
            point.kernel,
            point.problem,
            "fitted" if row.fitted else "held out",
            "rewrite" if point.rewrite else "original",
            point.timing,
            f"{prediction.clock_mhz:.0f} {'stated' if point.clock_mhz else 'assumed'}",
            f"{point.published_ms:.4g}",
            f"{prediction.ms:.4g}",
            *(f"{scores.error(row, predictor):+.1%}" for predictor in PREDICTORS.values()),
            prediction.limit,
            f"{prediction.cpu_seconds:.1f}",
        ]

    return _table(header, map(cells, rows))


def _share(order: Order) -> str:
    return f"{order.right / order.pairs:.1%} of {order.pairs}" if order.pairs else "none"


def _summary(groups: dict[str, list[Row]]) -> str:
    def lines() -> Iterator[list[str]]:
        for group, rows in groups.items():
            for name, predictor in PREDICTORS.items():
                mean, worst, orders = scores.score(rows, predictor)
                errors = f"{mean:.1%}", f"{worst:.1%}"
                yield [f"{group} ({len(rows)})", name, *errors, *map(_share, orders.values())]

    header = ["Points", "By", "Mean error", "Worst error", *(f"In order: {x}" for x in PAIRINGS)]
    return _table(header, lines())


def _targets(rows: Sequence[Row], complete: bool) -> str:
    mean, worst, orders = scores.score(rows, scores.estimate_ms)
    lines = [
        (f"Mean error at most {_MEAN_TARGET:.0%}", f"{mean:.1%}", mean <= _MEAN_TARGET),
        (f"Worst error at most {_WORST_TARGET:.0%}", f"{worst:.1%}", worst <= _WORST_TARGET),
        *(
            (
                f"{_ORDER_TARGET:.0%} in order: {name}",
                _share(order),
                order.right / order.pairs >= _ORDER_TARGET,
            )
            for name, order in orders.items()
            if order.pairs
        ),
    ]
    met = "yes" if complete else "no: not every point has an estimate"
    cells = [(target, figure, met if holds else "no") for target, figure, holds in lines]
    return _table(["Target", f"On {len(rows)} held-out points", "Met"], cells)


def _sources(points: Iterable[Point]) -> str:
    kernels: defaultdict[Source, list[str]] = defaultdict(list)
    for source, kernel in dict.fromkeys((point.source, point.kernel) for point in points):
        kernels[source].append(kernel)
    return "\n".join(
        f"- [{name}](https://github.com/{name}/blob/{commit}/{file}): {', '.join(names)}"
        for (name, file, commit), names in kernels.items()
    )


def markdown(gpu: str, rows: Sequence[Row], failures: Sequence[tuple[Point, str]] = ()) -> str:
    """`failures` are the points that have no estimate, with the reasons."""
    families = {f"{x}": [row for row in rows if row.point.family is x] for x in Family}
    held_out = [row for row in rows if not row.fitted]
    parts = {"fitted": [row for row in rows if row.fitted], "held out": held_out, "all": [*rows]}
    groups = {name: group for name, group in (families | parts).items() if group}
    caveats = {row.point.kernel: row.point.caveat for row in rows if row.point.caveat}
    sections = {
        **{name: _points(group) for name, group in families.items() if group},
        "No estimate": "\n".join(f"- {point.name}: {reason}" for point, reason in failures),
        "Summary": groups and f"{_summary(groups)}\n\n{_METHOD}",
        "Targets": held_out and _targets(held_out, complete=not failures),
        "What an estimate says of itself": f"The model is {GPUS[gpu].trust}.",
        "Caveats": "\n".join(f"- {kernel}: {caveat}" for kernel, caveat in caveats.items()),
        "Sources": _sources(row.point for row in rows),
    }
    body = (f"## {title}\n\n{text}" for title, text in sections.items() if text)
    title = f"# Estimates beside times that others measured on the {GPUS[gpu].name}"
    return "\n\n".join([title, *body])
