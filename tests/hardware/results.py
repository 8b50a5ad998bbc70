"""A stage's results: a file of JSON lines that only grows, so that no run loses another's.

A run adds a line with its `machine` and the cases that it `plans`, then one for each `case`.
"""

import contextlib
import json

FORMAT = 1
NOT_REACHED = "not reached"


class Refused(Exception):
    """The folder holds results that new ones must not be mixed with."""


class Results:
    def __init__(self, folder, stage):
        self.stage, self.path = stage, folder / f"{stage}.jsonl"
        #: The latest run's machine, and each case's latest result.
        self.machine, self.cases = None, {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            # A run that was killed may have left half a line.
            with contextlib.suppress(ValueError):
                self._take(json.loads(line))

    def _take(self, record):
        if "case" in record:
            self.cases[record["case"]] = record
        elif record["format"] != FORMAT:
            raise Refused(f"{self.path} is from a later version. Choose another folder.")
        else:
            self.machine = record["machine"]
            self.cases = {name: each for name, each in self.cases.items() if not is_file(name)}
            self.cases |= {name: {"case": name, "outcome": NOT_REACHED} for name in record["plans"]}

    def add(self, record):
        self._take(record)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            # The break comes first, which ends any half line.
            file.write("\n" * bool(file.tell()) + json.dumps(record))

    def plan(self, machine, names):
        self.add({"format": FORMAT, "machine": machine, "plans": names})

    def require_like(self, machine):
        if self.machine and title(self.machine) != title(machine):
            raise Refused(
                f"{self.path} is from {title(self.machine)}, and this run is on {title(machine)}. "
                "Choose another folder."
            )

    def is_done(self, case):
        outcome = self.cases.get(case, {}).get("outcome", NOT_REACHED)
        return outcome != NOT_REACHED and not is_file(case)

    def with_outcome(self, outcome):
        return [result for result in self.cases.values() if result["outcome"] == outcome]


def is_file(case):
    """A file is a case only while it cannot be imported, so each run looks at it anew."""
    return "::" not in case


def is_stand_in(gpu):
    return gpu.startswith("Stand-in")


def title(machine):
    if is_stand_in(machine["gpu"]):
        name = f"the stand-in driver as {machine['arch']}, which is not hardware"
    else:
        name = f"the {machine['gpu']}"
    return name + ", at small sizes" * machine["small"]
