"""The files that are made from the results: a summary, a chart, and the GPU's small outputs."""

import textwrap
from collections import Counter

from tests.conformance import hardware
from tests.hardware import estimate_tables, figures
from tests.hardware.results import NOT_REACHED, Results, title
from tests.hardware.stages import STAGES

OUTCOMES = ("passed", "failed", "skipped", NOT_REACHED)


def tally(results):
    counts = Counter(result["outcome"] for result in results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)


def parameter(case):
    return case.partition("[")[2].removesuffix("]")


def verdicts(results):
    counts = Counter(
        result.get("verdict", "failed on the GPU")
        for result in results
        if result["outcome"] in ("passed", "failed")
    )
    return "\n".join(f"{count:6} {verdict}" for verdict, count in counts.most_common())


def recording(compared):
    cases = {
        parameter(name): (result["fingerprint"], [*map(hardware.from_text, result["outputs"])])
        for name, result in compared.cases.items()
        if "outputs" in result
    }
    return hardware.Recording(compared.machine["gpu"], cases)


def block(*lines):
    return textwrap.indent("\n".join(lines).strip("\n"), "    ")


def failure(result):
    return block(result["case"], "", result["detail"], "", result["output"])


def section(results):
    every = results.cases.values()
    seconds = sum(result.get("seconds", 0) for result in every)
    yield f"## {results.stage}"
    yield f"{tally(every)}. The cases took {seconds:.0f} s in all."
    yield block(", ".join(f"{key} {value}" for key, value in results.machine.items()))
    if rows := figures.rows_of(every):
        yield figures.table(rows)
    yield from estimate_tables.tables(every)
    if results.stage == "compare":
        yield block(verdicts(every))
    yield from (block(each["case"], each["printed"]) for each in every if "printed" in each)
    for result in results.with_outcome("failed"):
        yield from ("### Failed", failure(result))
    if reasons := Counter(result["detail"] for result in results.with_outcome("skipped")):
        yield from ("### Skipped", block(*(f"{n:6} {why}" for why, n in reasons.most_common())))
    if left := results.with_outcome(NOT_REACHED):
        yield from ("### Not reached", block(*(result["case"] for result in left)))


def write(folder, stage):
    """Brings the folder's files up to date, after a run of `stage`."""
    stages = {name: results for name in STAGES if (results := Results(folder, name)).machine}
    if stage not in stages:
        return
    results = stages[stage]
    parts = [part for each in stages.values() for part in section(each)]
    text = "\n\n".join([f"# nvdsl on {title(results.machine)}", *parts])
    (folder / "summary.md").write_text(f"{text}\n", "utf-8")
    if figures.rows_of(results.cases.values()):
        rows = figures.rows_of(case for each in stages.values() for case in each.cases.values())
        figures.plot(rows, title(results.machine), folder / "benchmark.png")
    if stage == "compare":
        outputs = recording(results)
        outputs.path(folder).unlink(missing_ok=True)
        outputs.save(folder)
