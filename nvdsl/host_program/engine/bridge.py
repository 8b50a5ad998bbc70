"""Connects JIT-compiled code to the `Runtime` of the thread that runs it.

A `ctypes` callback swallows exceptions, and an interrupt can arrive before its `try` begins. So
each function of the interface is a few lines of IR that call Python through its C API. An
exception stays pending as the failed status, and `ctypes` raises it when the program returns.
"""

from __future__ import annotations

import threading
from typing import Any

from nvdsl.host_program.lowering import interface
from nvdsl.host_program.lowering.checks import POLL
from nvdsl.host_program.lowering.support import define
from nvdsl.ir.rewriting import children, symbol_name

DISPATCH = "nvdsl.dispatch"

#: Has `runtime` while a program runs on this thread.
current = threading.local()

_COMMON = f"""
llvm.mlir.global external @{DISPATCH}() : i8
llvm.func @PyObject_CallFunction(!llvm.ptr, !llvm.ptr, ...) -> !llvm.ptr
llvm.func @PyLong_AsUnsignedLongLongMask(!llvm.ptr) -> i64
llvm.func @Py_DecRef(!llvm.ptr)
llvm.func @PyErr_Occurred() -> !llvm.ptr
llvm.func internal @{interface.STATUS}() -> i32 {{
  %error = llvm.call @PyErr_Occurred() : () -> !llvm.ptr
  %none = llvm.mlir.zero : !llvm.ptr
  %failed = llvm.icmp "ne" %error, %none : !llvm.ptr
  %status = llvm.zext %failed : i1 to i32
  llvm.return %status : i32
}}
"""

_FORWARD = """
llvm.mlir.global private constant @nvdsl.name.{name}("{name}\\00")
llvm.mlir.global private constant @nvdsl.format.{name}("s{codes}\\00")
llvm.func internal @{symbol}({parameters}) -> i32 {{
  %dispatch = llvm.mlir.addressof @{dispatch} : !llvm.ptr
  %format = llvm.mlir.addressof @nvdsl.format.{name} : !llvm.ptr
  %name = llvm.mlir.addressof @nvdsl.name.{name} : !llvm.ptr
  %object = llvm.call @PyObject_CallFunction(%dispatch, %format, %name, {values})
      vararg(!llvm.func<ptr (ptr, ptr, ...)>)
      : (!llvm.ptr, !llvm.ptr, !llvm.ptr, {types}) -> !llvm.ptr
  %none = llvm.mlir.zero : !llvm.ptr
  %failed = llvm.icmp "eq" %object, %none : !llvm.ptr
  llvm.cond_br %failed, ^done, ^succeeded
^succeeded:
  {store_result}
  llvm.call @Py_DecRef(%object) : (!llvm.ptr) -> ()
  llvm.br ^done
^done:
  %status = llvm.zext %failed : i1 to i32
  llvm.return %status : i32
}}
"""
_STORE_RESULT = """
  %number = llvm.call @PyLong_AsUnsignedLongLongMask(%object) : (!llvm.ptr) -> i64
  llvm.store %number, %p{} : i64, !llvm.ptr
"""

# C's stdout is not `sys.stdout`. A `va_list` has at most 32 bytes on x86-64 and Arm.
_PRINTF = f"""
llvm.func @vasprintf(!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
llvm.func @free(!llvm.ptr)
llvm.func internal @printf(%format: !llvm.ptr, ...) -> i32 {{
  %one = llvm.mlir.constant(1 : i32) : i32
  %zero = llvm.mlir.constant(0 : i32) : i32
  %rest = llvm.alloca %one x !llvm.array<4 x i64> : (i32) -> !llvm.ptr
  %out = llvm.alloca %one x !llvm.ptr : (i32) -> !llvm.ptr
  llvm.intr.vastart %rest : !llvm.ptr
  %length = llvm.call @vasprintf(%out, %format, %rest) : (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.intr.vaend %rest : !llvm.ptr
  %failed = llvm.icmp "slt" %length, %zero : i32
  llvm.cond_br %failed, ^done, ^write
^write:
  %text = llvm.load %out : !llvm.ptr -> !llvm.ptr
  %site = llvm.mlir.zero : !llvm.ptr
  %status = llvm.call @{interface.PREFIX}write(%site, %text) : (!llvm.ptr, !llvm.ptr) -> i32
  llvm.call @free(%text) : (!llvm.ptr) -> ()
  llvm.br ^done
^done:
  llvm.return %length : i32
}}
"""

# A call of Python is slow, so it is made only when a 16-bit count wraps. The GIL guards the count.
_POLL = f"""
llvm.mlir.global internal @nvdsl.turns(0 : i16) : i16
llvm.func internal @{POLL}() -> i32 {{
  %turns = llvm.mlir.addressof @nvdsl.turns : !llvm.ptr
  %one = llvm.mlir.constant(1 : i16) : i16
  %before = llvm.load %turns : !llvm.ptr -> i16
  %count = llvm.add %before, %one : i16
  llvm.store %count, %turns : i16, !llvm.ptr
  %due = llvm.icmp "ult" %count, %one : i16
  llvm.cond_br %due, ^ask, ^done
^ask:
  %site = llvm.mlir.zero : !llvm.ptr
  %status = llvm.call @{interface.PREFIX}pause(%site) : (!llvm.ptr) -> i32
  llvm.return %status : i32
^done:
  %success = llvm.mlir.zero : i32
  llvm.return %success : i32
}}
"""


def dispatch(name: str, site: bytes | None, *arguments: Any) -> Any:
    runtime = current.runtime
    runtime.site = site or b""
    return getattr(runtime, name)(*arguments)


def define_runtime(host: Any) -> None:
    """Gives a body to each function of the interface that a lowered program declares."""
    declared = {symbol_name(op) for op in children(host, "llvm.func")}
    parts = [_COMMON]
    parts += [
        _forward(name, function)
        for name, function in interface.FUNCTIONS.items()
        if interface.PREFIX + name in declared
    ]
    if POLL in declared:
        parts += [_POLL, _forward("pause", interface.Function())]
    if "printf" in declared:
        parts += [_PRINTF, _forward("write", interface.Function("text$"))]
    define(host, "".join(parts))


def _forward(name: str, function: interface.Function) -> str:
    types = function.mlir_types
    passed = types[: len(types) - function.has_result]
    return _FORWARD.format(
        name=name,
        symbol=interface.PREFIX + name,
        dispatch=DISPATCH,
        codes="".join("L" if kind == "i64" else "y" for kind in passed),
        parameters=", ".join(f"%p{i}: {kind}" for i, kind in enumerate(types)),
        values=", ".join(f"%p{i}" for i in range(len(passed))),
        types=", ".join(passed),
        store_result=_STORE_RESULT.format(len(passed)) if function.has_result else "",
    )
