"""Names each warp by what it does, as a programmer would."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from nvdsl.estimator.results import PRODUCERS
from nvdsl.estimator.sass.tcgen05 import MMAS
from nvdsl.estimator.trace.paths import Visit

WARPS, CONSUMERS, OTHERS, IDLE = "warps", "consumers", "other warps", "idle warps"
#: With tcgen05, these issue the MMAs, and the consumers are those that read the results.
MMA_WARPS = "MMA warps"


def roles_of(paths: Sequence[array[int]], visits: Sequence[Visit]) -> tuple[list[str], str | None]:
    """Each path's role, and the role that issues MMAs."""
    deeds = [_deeds(visit) for visit in visits]
    warps = [set[str]().union(*(deeds[at] for at in set(path))) for path in paths]
    has_mma = any("mma" in done for done in warps)
    produces = ["copy" in x and "mma" not in x and (has_mma or "access" not in x) for x in warps]
    main = CONSUMERS if any(produces) else WARPS
    issuers = MMA_WARPS if any("tcgen05" in done for done in warps) else main

    def name(done: set[str], is_producer: bool) -> str:
        if is_producer:
            return PRODUCERS
        if "tcgen05" in done:
            return MMA_WARPS
        if has_mma and not done & {"mma", "tmem"}:
            return OTHERS if done else IDLE
        return main if done or main == WARPS else IDLE

    return list(map(name, warps, produces)), issuers if has_mma else None


def _deeds(visit: Visit) -> set[str]:
    opcodes = {step.instruction.opcode for step in visit.block.steps}
    done = {"mma" for each in opcodes.difference(MMAS) if each.endswith("MMA")}
    done |= {"tmem"} if opcodes & {"LDTM", "STTM"} else set()
    for step, _ in visit.details:
        assert step.effect
        copies = step.effect.kind == "tma" or step.instruction.opcode == "LDGSTS"
        if step.instruction.opcode in MMAS:
            done |= {"mma", "tcgen05"}
        elif copies and not step.effect.writes:
            done.add("copy")
        elif step.effect.kind in ("global", "shared", "tma"):
            done.add("access")
    return done
