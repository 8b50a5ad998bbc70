"""Runs a program on the simulator, and holds the outcome to the model's verdict."""

import os
import random
from contextlib import suppress
from unittest import mock

import nvdsl as nv
from nvdsl.device import Image, LaunchShape
from nvdsl.runtime.abi import PackedParameters
from nvdsl.sim import Simulator
from tests.race_fuzz.emit import emit
from tests.race_fuzz.mistakes import with_a_mistake
from tests.race_fuzz.model import Hang, judge
from tests.race_fuzz.programs import correct_program
from tests.sim.support import upload


def report_on(program, seed):
    """The simulator's error, if any, and the statements that it names."""
    kernel, simulator, shape = emit(program), Simulator(), program.shape
    packed = PackedParameters([upload(simulator, kernel.data).to_bytes(8, "little")])
    launch = LaunchShape((shape.blocks, 1, 1), (32 * shape.warps, 1, 1), (shape.cluster, 1, 1))
    try:
        with mock.patch.dict(os.environ, NVDSL_SIM_SEED=str(seed) if seed % 2 else ""):
            simulator.launch(simulator.load(Image(kernel.text), "k"), launch, packed.address, 0)
    except nv.KernelError as error:
        places = error.place, *(place for _, place in error.related)
        return error, frozenset(kernel.numbers.get(each.line) for each in places)
    return None, None


def disagreement(program, verdict, seed):
    error, named = report_on(program, seed)
    if error is None:
        pairs = sorted(map(sorted, verdict.possible))
        return ("a race is missed", f"statements {pairs}") if verdict.certain else None
    if error.kind != "race":
        return f"the report is `{error.kind}`", str(error)
    if named not in verdict.possible:
        if None in named or not error.related:
            return "the report is about no pair of accesses", str(error)
        return "the report is no race", f"statements {set(named)}: {error.cause}"
    return None


def _simplifications(statements):
    for link in sorted({each.link for each in statements} - {None}):
        yield [each for each in statements if each.link != link]
    for length in (4, 2, 1):
        for start in range(len(statements)):
            if all(each.link is None or each.optional for each in statements[start:][:length]):
                yield statements[:start] + statements[start + length :]


def shrunk(program, seed):
    """A program with the same kind of disagreement, and nothing that can be taken out."""
    found = disagreement(program, judge(program), seed)
    for statements in _simplifications(program.statements):
        smaller = program._replace(statements=statements)
        with suppress(Hang):
            if (other := disagreement(smaller, judge(smaller), seed)) and other[0] == found[0]:
                return shrunk(smaller, seed)
    return f"seed {seed}: {found[0]}: {found[1]}\n{program}"


def generated(seed):
    rng = random.Random(seed)
    program = correct_program(rng)
    verdict = judge(program)
    assert not verdict.possible, f"seed {seed}: the model finds {verdict.possible} in\n{program}"
    for _ in range(rng.choice((0, 1, 2, 4, 6, 8))):
        broken = with_a_mistake(rng, program)
        try:
            program, verdict = broken, judge(broken)
        except Hang:
            continue
        if verdict.certain:
            break
    return program, verdict
