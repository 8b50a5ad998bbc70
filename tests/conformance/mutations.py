"""Takes the synchronisation out of a kernel, one instruction at a time."""

import re
from collections import Counter
from typing import NamedTuple

_OPERANDS = r"[^;]*;"
_FIRST_OPERAND = r"\S*\s+([\w%$]+)\s*,"

# What to look for, and what takes its place. A wait succeeds at once, and an access that also
# orders others keeps its value but orders nothing. bar.red is left alone: its result is needed.
_REMOVALS = [
    (rf"mbarrier\.(?:try|test)_wait{_FIRST_OPERAND}{_OPERANDS}", r"setp.eq.u32 \1, 0, 0;"),
    (rf"mbarrier\.arrive\S*\s+(?!_)([\w%$]+)\s*,{_OPERANDS}", r"mov.b64 \1, 0;"),
    (rf"mbarrier\.(?:init|arrive|expect_tx|complete_tx){_OPERANDS}", ""),
    (rf"(?:bar|barrier)(?:\.cta|\.warp|\.cluster)?\.(?:sync|arrive|wait){_OPERANDS}", ""),
    (rf"(?:fence|membar)\.{_OPERANDS}", ""),
    (rf"wgmma\.(?:fence|commit_group|wait_group){_OPERANDS}", ""),
    (rf"tcgen05\.(?:fence|commit|wait|dealloc){_OPERANDS}", ""),
    (rf"cp\.async(?:\.bulk)?\.(?:commit_group|wait_group|wait_all|mbarrier){_OPERANDS}", ""),
    (
        rf"((?:ld|st|atom|red)\b(?!\.async)\S*)\.(?:acquire|release|acq_rel)({_OPERANDS})",
        r"\1.relaxed\2",
    ),
]
_STATEMENT = re.compile(r"(?<![\w.%$])(@!?[\w%$]+\s+)?((?:[a-z][a-z0-9]*\.[\w.:]+)[^;{}\n]*;)")
_FAMILY = re.compile(
    r"fence\.proxy\.\w+|fence\.mbarrier_init|fence|membar|mbarrier\.\w+|wgmma\.\w+|bar\.warp"
    r"|tcgen05\.(wait::\w+|\w+)|barrier\.cluster\.\w+|cp\.async(\.bulk)?\.\w+|bar(rier)?(\.cta)?\.\w+|[a-z]+"
)


class Mutant(NamedTuple):
    #: The kind of instruction and which of that kind it is, as in "bar.sync 2".
    label: str
    line: int
    ptx: str


def mutants(ptx):
    seen = Counter()
    for statement in _STATEMENT.finditer(ptx):
        guard, instruction = statement[1] or "", statement[2]
        for pattern, replacement in _REMOVALS:
            if match := re.fullmatch(pattern, instruction):
                family = _FAMILY.match(instruction)[0]
                seen[family] += 1
                rest = match.expand(replacement)
                text = ptx[: statement.start()] + (rest and guard + rest) + ptx[statement.end() :]
                line = ptx.count("\n", 0, statement.start()) + 1
                yield Mutant(f"{family} {seen[family]}", line, text)
                break
