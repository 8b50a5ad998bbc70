"""Calls `sys.breakpointhook` from frames that look like the kernel's, with NumPy values in them."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nvdsl.device import Stop
from nvdsl.frontend.debugger import arrays
from nvdsl.frontend.debugger.breakpoints import Breakpoint, Call
from nvdsl.ir.trace import WARP, WARPGROUP, is_own_file
from nvdsl.language.core import indices

_STEPPING = ("s", "step", "n", "next", "unt", "until", "r", "return", "j", "jump")
# Before Python 3.13, pdb stops at the next line. Going round a loop counts as one.
_BODY = "def function():\n global _nvdsl_call\n for _nvdsl_call in _nvdsl_calls: _nvdsl_call()"


class Index3(NamedTuple):
    x: Any
    y: Any
    z: Any


def show(kernel: str, site: Breakpoint, stop: Stop) -> None:
    replace = _index_values(stop)
    args, kwargs = site.arguments(stop, stop.threads)
    inner = functools.partial(sys.breakpointhook, *args, **kwargs)
    for call in site.calls:
        variables = {name: replace(value) for name, value in call.variables(stop).items()}
        names = {name: replace(value) for name, value in call.globals.items()}
        inner = _frame(call, variables, names, inner)
    threads = f"{stop.threads.sum()} of {len(stop.threads)} threads"
    header = f"`{kernel}` stopped in block {stop.block}, with {threads} here"
    with _adapted_pdb(header, [call.code for call in site.calls]):
        inner()


def _index_values(stop: Stop) -> Callable[[Any], Any]:
    """Gives what stands for an object at the prompt, where `nv.thread_idx` is to have a value."""
    (grid, block, cluster, _), ranks = stop.shape, np.arange(len(stop.threads))

    def each(numbers: Any) -> Any:
        return arrays.by_thread(numbers, ~stop.threads, stop)

    outer, inner = (tuple(part.tolist()) for part in np.divmod(stop.block, cluster))
    known = {
        "thread_idx": Index3(*map(each, np.unravel_index(ranks, block, order="F"))),
        "block_idx": Index3(*stop.block),
        "block_dim": Index3(*block),
        "grid_dim": Index3(*grid),
        "cluster_idx": Index3(*outer),
        "cluster_dim": Index3(*cluster),
        "block_idx_in_cluster": Index3(*inner),
        "cluster_rank": int(np.ravel_multi_index(inner, cluster, order="F")),
        "thread_rank": each(ranks),
        "lane_idx": each(ranks % WARP),
        "warp_idx": each(ranks // WARP),
        "warpgroup_idx": each(ranks // WARPGROUP),
    }
    package, stand_in = sys.modules["nvdsl"], ModuleType("nvdsl")
    vars(stand_in).update(vars(package), **known)
    by_id = {id(getattr(indices, name)): value for name, value in known.items()}
    by_id[id(package)] = stand_in
    return lambda value: by_id.get(id(value), value)


def _frame(
    call: Call, variables: dict[str, Any], names: dict[str, Any], inner: Callable[[], Any]
) -> functools.partial[Any]:
    """A function with the user's name, line and variables, which only calls `inner`."""
    given = inspect.getargs(call.code)
    parameters = tuple(n for n in (*given.args, given.varargs, given.varkw) if n in variables)
    others = tuple(name for name in variables if name not in parameters)
    code = _code(call.code, call.code.co_filename, call.line, parameters, others)
    # As globals too, since a comprehension at the prompt sees no locals before Python 3.12.
    names = names | variables | {"_nvdsl_calls": [inner]}
    names["_nvdsl_values"] = [variables[name] for name in others]
    return functools.partial(FunctionType(code, names), *map(variables.get, parameters))


@functools.lru_cache(maxsize=256)
def _code(
    like: CodeType, file: str, line: int, parameters: tuple[str, ...], others: tuple[str, ...]
) -> CodeType:
    module = ast.parse(_BODY)
    function = module.body[0]
    assert isinstance(function, ast.FunctionDef)
    function.args.args = [ast.arg(name) for name in parameters]
    targets = ast.List([ast.Name(name, ast.Store()) for name in others], ast.Store())
    function.body.insert(1, ast.Assign([targets], ast.Name("_nvdsl_values", ast.Load())))
    for node in ast.walk(function):
        at = like.co_firstlineno if node is function else line
        vars(node).update(lineno=at, end_lineno=line, col_offset=0, end_col_offset=0)
    constants = compile(module, file, "exec", dont_inherit=True).co_consts
    return next(c for c in constants if isinstance(c, CodeType)).replace(co_name=like.co_name)


@contextlib.contextmanager
def _adapted_pdb(header: str, traced: list[CodeType]) -> Iterator[None]:
    """Keeps pdb out of nvdsl's code. The hook makes the instance, so this changes the class."""
    import pdb  # Slow to import.

    interaction, get_stack, set_break = pdb.Pdb.interaction, pdb.Pdb.get_stack, pdb.Pdb.set_break
    headers = [header]

    def introduced(self: pdb.Pdb, *args: Any) -> None:
        while headers:
            self.message(headers.pop())
        interaction(self, *args)

    def users_stack(self: pdb.Pdb, *args: Any) -> Any:
        stack, position = get_stack(self, *args)
        kept = [each for each in stack[:position] if not is_own_file(each[0].f_code.co_filename)]
        return kept + stack[position:], len(kept)

    def refuse(self: pdb.Pdb, argument: str) -> None:
        """A kernel cannot be stepped. `continue` runs to the next breakpoint()."""
        self.error(refuse.__doc__ or "")

    def break_on_the_host(self: pdb.Pdb, file: str, line: int, *args: Any, **kwargs: Any) -> Any:
        """What it returns is an error's text."""
        for code in traced:
            last = max(each or 0 for *_, each in code.co_lines())
            is_same_file = self.canonic(code.co_filename) == self.canonic(file)
            if is_same_file and code.co_firstlineno <= line <= last:
                return "A kernel stops only at a breakpoint() in its source. Write one there."
        return set_break(self, file, line, *args, **kwargs)

    changes: dict[str, Any] = {"interaction": introduced, "get_stack": users_stack}
    changes["set_break"] = break_on_the_host
    changes |= {f"do_{command}": refuse for command in _STEPPING}
    with contextlib.ExitStack() as undo:
        for name, method in changes.items():
            undo.callback(setattr, pdb.Pdb, name, getattr(pdb.Pdb, name))
            setattr(pdb.Pdb, name, method)
        yield
