"""The benchmark's figures as a table and as a chart."""

import statistics

from tests.hardware.results import is_stand_in

_OPS = ("matmul", "grouped_matmul", "attention", "softmax", "rms_norm")
#: The groups that each stage times.
STAGE_GROUPS = {
    "benchmark": ("chapter5", "transformer", *_OPS, "paged_attention"),
    "training": tuple(f"{op}_backward" for op in _OPS),
}
GROUPS = tuple(group for groups in STAGE_GROUPS.values() for group in groups)
TRANSFORMER_TARGET = 0.95
OURS = "nvdsl"


def rows_of(results):
    rows = [result["figures"] for result in results if "figures" in result]
    return sorted(rows, key=lambda row: GROUPS.index(row["group"]))


def caveat(row):
    """It goes with each figure, since a line may be quoted alone."""
    return " (stand-in driver: not a measurement)" * is_stand_in(row["gpu"])


def line(row):
    ratios = [
        f"{ratio:.2f} x {peer}" + " (below target)" * (ratio < row["targets"].get(peer, 0))
        for peer, ratio in row["ratios"].items()
    ]
    ratios += [f"{peer} did not run" for peer in row["missing"]]
    speed = f"{row['speeds'][OURS]:.0f} {row['unit']}{caveat(row)}"
    return f"| {row['group']} | {row['name']} | {speed} | {', '.join(ratios)} |"


def transformer_means(rows):
    for label, is_tuned in ("Transformer shapes", False), ("Transformer shapes, tuned", True):
        layers = [
            row
            for row in rows
            if row["group"] == "transformer"
            and row["ratios"]
            and ("tuned" in row["name"]) == is_tuned
        ]
        if layers:
            mean = statistics.geometric_mean(row["ratios"]["cuBLAS"] for row in layers)
            yield (
                f"\n{label}: geometric mean {mean:.2f} of {len(layers)}, "
                f"target {TRANSFORMER_TARGET}{caveat(layers[0])}"
            )


def table(rows):
    heading = "| Kernel | Case | Speed | Ratio |", "|---|---|---|---|"
    return "\n".join([*heading, *map(line, rows), *transformer_means(rows)])


def plot(rows, title, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"There is no {path.name}, as matplotlib is not installed.")
        return
    bars = [(row, peer) for row in rows for peer in row["ratios"]]
    figure = Figure((9, 1.5 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for position, (row, peer) in enumerate(bars):
        axes.barh(position, row["ratios"][peer], color=f"C{GROUPS.index(row['group'])}")
        if peer in row["targets"]:
            axes.plot(row["targets"][peer], position, "k|", markersize=12)
    axes.set_yticks(range(len(bars)), [f"{r['group']} {r['name']} / {peer}" for r, peer in bars])
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(xlabel="our speed over the peer's; a tick marks the target", ylim=(len(bars), -1))
    figure.suptitle(f"On {title}")
    figure.savefig(path, dpi=110)
