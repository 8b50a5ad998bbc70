"""A pipeline is a table of steps, each an MLIR pass or a pass of nvdsl's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import groupby
from typing import Any, NamedTuple

from nvdsl.ir.bindings import passmanager
from nvdsl.ir.diagnostics import as_compile_errors, error_at, errors_collected, place_of
from nvdsl.ir.rewriting import all_ops


class Step(NamedTuple):
    #: For one of MLIR's passes, its name with any options.
    name: str
    #: For a pass of our own, the function that changes a `builtin.module` in place.
    function: Callable[[Any], None] | None = None
    #: Prefixes of op names. If there are any, the step is skipped when the input has no such op.
    only_for: tuple[str, ...] = ()
    #: The op that MLIR's pass runs on, if not the module.
    anchor: str = ""

    @property
    def title(self) -> str:
        return self.name.partition("{")[0]


def needed(steps: Iterable[Step], op_names: set[str]) -> list[Step]:
    """The steps that have something to do in a module with these ops."""
    return [
        step
        for step in steps
        if not step.only_for or any(name.startswith(step.only_for) for name in op_names)
    ]


#: If set, it is shown each of MLIR's passes before that runs, with the module as it then is.
before_pass: ContextVar[Callable[[Any, Step], None] | None] = ContextVar("hook", default=None)


def run_steps(module: Any, steps: Iterable[Step]) -> None:
    """Runs steps on a `builtin.module` that has been verified."""
    location = module.operation.location
    with module.context, location, as_compile_errors(place_of(location)):
        for function, group in groupby(steps, key=lambda step: step.function):
            if function:
                function(module)
            elif hook := before_pass.get():
                for step in group:
                    hook(module, step)
                    run_passes(module, [step])
            else:
                run_passes(module, group)


def run_passes(module: Any, steps: Iterable[Step]) -> None:
    passes = (f"{step.anchor}({step.name})" if step.anchor else step.name for step in steps)
    manager = passmanager.PassManager.parse(f"builtin.module({','.join(passes)})")
    # Verifying after each pass would take longer than the passes do.
    manager.enable_verifier(False)
    with errors_collected(module.context):
        manager.run(module.operation)


def verify(module: Any) -> None:
    with as_compile_errors(place_of(module.operation.location)):
        module.operation.verify()


def tidy(module: Any) -> None:
    """Leaves out of a trace what is constant, repeated or unused. Its branches and loops stay."""
    verify(module)
    folds = Step("canonicalize{enable-patterns=none region-simplify=disabled}")
    run_passes(module, [folds, Step("cse")])


def refuse_unlowered(module: Any, lowered: tuple[str, ...], where: str) -> None:
    """Raises at the first op whose name does not start with one of `lowered`."""
    left = [op for op in all_ops(module) if not op.name.startswith((*lowered, "builtin.module"))]
    # A cast that is left over is only the symptom, if any other op is left.
    for op in sorted(left, key=lambda op: op.name == "builtin.unrealized_conversion_cast"):
        # So is the body of an op that is left.
        while op.parent in left and "sym_name" not in op.parent.attributes:
            op = op.parent
        types = ", ".join(dict.fromkeys(str(value.type) for value in (*op.operands, *op.results)))
        on_types = f" on {types}" if types else ""
        raise error_at(op, f"'{op.name}'{on_types} cannot be lowered for {where}")
