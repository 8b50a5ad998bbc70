"""Builds small MLIR programs, and runs them in this process, which is quicker than a child."""

import re
from pathlib import Path

from nvdsl.runner.reading import Source
from nvdsl.runner.running import Program

PROGRAMS = Path(__file__).with_name("programs")
MLIR_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"} | {
    f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)
}


def memref(array):
    return "memref<" + "x".join([*map(str, array.shape), MLIR_TYPES[array.dtype.name]]) + ">"


def main(body, before="", returns="", **arrays):
    """A program whose @main takes the arrays. In it `%c7` is the index 7, and `!x` x's type."""
    numbers = sorted(set(re.findall(r"%c(\d+)\b", body)))
    aliases = "".join(f"!{name} = {memref(array)} " for name, array in arrays.items())
    parameters = ", ".join(f"%{name}: !{name}" for name in arrays)
    constants = "".join(f"%c{number} = arith.constant {number} : index " for number in numbers)
    signature = f"({parameters}) -> ({returns})"
    end = "" if returns else "return"
    return f"{aliases}{before}\nfunc.func @main{signature} {{ {constants}\n{body}\n{end}\n}}"


def launch(body, threads=(1,), blocks=1, extra=""):
    x, y, z = (*threads, 1, 1)[:3]
    return f"""gpu.launch blocks(%bx, %by, %bz) in (%gx = %c{blocks}, %gy = %c1, %gz = %c1)
        threads(%tx, %ty, %tz) in (%nx = %c{x}, %ny = %c{y}, %nz = %c{z}) {extra} {{
      {body}
      gpu.terminator
    }}"""


def source_of(program):
    return Source.read(program) if isinstance(program, Path) else Source("t.mlir", program.encode())


def run(program, *args, on_fault=None, **options):
    """Runs text or a file, strictly unless there is an `on_fault`. Returns its results."""
    outcome = Program(source_of(program), **options).run(args, on_fault)
    for position, (_, values) in outcome.changed.items():
        args[position][...] = values
    return outcome.results


def run_main(body, before="", returns="", **arrays):
    return run(main(body, before, returns, **arrays), *arrays.values())


def line_of(text, part):
    (number,) = [n for n, line in enumerate(text.splitlines(), 1) if part in line]
    return number
