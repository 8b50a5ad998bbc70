"""The error for an attribute that a run-time value, a tensor or nvdsl itself lacks.

It is made from Python's AttributeError, since a `__getattr__` would hide misspellings from editors.
"""

from __future__ import annotations

import difflib
from types import ModuleType

from nvdsl.errors import CompileError
from nvdsl.language.core.values import Scalar, Value, describe
from nvdsl.language.memory.tensors import Tensor

#: NumPy's and PyTorch's methods, and what a kernel writes for each.
_SPELLINGS = {
    "abs": "abs(v)",
    "bit_count": "nv.popcount(v)",
    "clamp": "nv.minimum(nv.maximum(v, least), most)",
    "clip": "nv.minimum(nv.maximum(v, least), most)",
    "float": "nv.f32(v)",
    "half": "nv.f16(v)",
    "pow": "v ** n",
    "round": "nv.rint(v)",
    "to": "v.astype(dtype)",
    "view": "nv.bitcast(v, dtype)",
    "where": "nv.where(condition, v, other)",
    **{name: f"nv.{name}(v)" for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh")},
}


def missing_attribute(owner: Value | Tensor, name: str) -> CompileError:
    what = "a tensor" if isinstance(owner, Tensor) else f"a run-time value ({describe(owner)})"
    return CompileError(f"{what} has no attribute `{name}`", _remedy(owner, name))


def missing_name(package: ModuleType, name: str) -> CompileError:
    close = difflib.get_close_matches(name, package.__all__, 1, cutoff=0.75)
    guess = f"Did you mean `nv.{close[0]}`? " if close else ""
    remedy = f'{guess}The manual\'s "From CUDA C++" and "From Triton" have the counterparts.'
    return CompileError(f"nvdsl has no attribute `{name}`", remedy)


def _remedy(owner: Value | Tensor, name: str) -> str:
    if isinstance(owner, Tensor):
        if name in ("sum", "min", "max", "any", "all"):
            return f"A tensor is a view of memory. Write {name}(x[a:b]) for its elements."
        if name in _SPELLINGS or name == "astype":
            return "A tensor is a view of memory. Read it first, as x[i] or x[i : i + 4].load()."
    elif name in _SPELLINGS:
        return f"Write {_SPELLINGS[name]}."
    elif isinstance(owner, Scalar) and name == "item":
        return "It is one number already, so leave .item() out."
    present = _public(owner)
    if close := difflib.get_close_matches(name, present, 1, cutoff=0.75):
        return f"Did you mean `{close[0]}`?"
    return f"It has {', '.join(present)}."


def _public(owner: Value | Tensor) -> list[str]:
    return sorted(name for name in {*dir(type(owner)), *vars(owner)} if name[0] != "_")
