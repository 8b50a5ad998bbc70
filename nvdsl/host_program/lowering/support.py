"""Functions that host code needs, and that the C library lacks."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.rewriting import children, symbol_name

# LLVM calls these to round to 16 bits, and libgcc has them only from version 13.
_BF16 = """
llvm.func @__truncsfbf2(%x: f32) -> bf16 {
  %one = llvm.mlir.constant(1 : i32) : i32
  %sixteen = llvm.mlir.constant(16 : i32) : i32
  %almost_half = llvm.mlir.constant(0x7fff : i32) : i32
  %quiet = llvm.mlir.constant(0x400000 : i32) : i32
  %bits = llvm.bitcast %x : f32 to i32
  %high = llvm.lshr %bits, %sixteen : i32
  %odd = llvm.and %high, %one : i32
  %bias = llvm.add %odd, %almost_half : i32
  %rounded = llvm.add %bits, %bias : i32
  %nan = llvm.or %bits, %quiet : i32
  %is_nan = llvm.fcmp "uno" %x, %x : f32
  %chosen = llvm.select %is_nan, %nan, %rounded : i1, i32
  %shifted = llvm.lshr %chosen, %sixteen : i32
  %narrow = llvm.trunc %shifted : i32 to i16
  %result = llvm.bitcast %narrow : i16 to bf16
  llvm.return %result : bf16
}
"""
# It first rounds to odd, so that rounding twice is as good as rounding once.
_FROM_F64 = """
llvm.func @{name}(%x: f64) -> {kind} {{
  %nearest = llvm.fptrunc %x : f64 to f32
  %back = llvm.fpext %nearest : f32 to f64
  %size = llvm.intr.fabs(%x) : (f64) -> f64
  %size_back = llvm.intr.fabs(%back) : (f64) -> f64
  %grew = llvm.fcmp "ogt" %size_back, %size : f64
  %changed = llvm.fcmp "one" %size_back, %size : f64
  %step = llvm.zext %grew : i1 to i32
  %sticky = llvm.zext %changed : i1 to i32
  %bits = llvm.bitcast %nearest : f32 to i32
  %cut = llvm.sub %bits, %step : i32
  %odd = llvm.or %cut, %sticky : i32
  %single = llvm.bitcast %odd : i32 to f32
  %result = llvm.fptrunc %single : f32 to {kind}
  llvm.return %result : {kind}
}}
"""
# The clock of MLIR's runner, in seconds. 1 is CLOCK_MONOTONIC.
_CLOCK = """
llvm.func @clock_gettime(i32, !llvm.ptr) -> i32
llvm.func internal @rtclock() -> f64 {
  %one = llvm.mlir.constant(1 : i32) : i32
  %billion = llvm.mlir.constant(1.0e9 : f64) : f64
  %time = llvm.alloca %one x !llvm.array<2 x i64> : (i32) -> !llvm.ptr
  %status = llvm.call @clock_gettime(%one, %time) : (i32, !llvm.ptr) -> i32
  %both = llvm.load %time : !llvm.ptr -> !llvm.array<2 x i64>
  %whole = llvm.extractvalue %both[0] : !llvm.array<2 x i64>
  %part = llvm.extractvalue %both[1] : !llvm.array<2 x i64>
  %seconds = llvm.sitofp %whole : i64 to f64
  %nanoseconds = llvm.sitofp %part : i64 to f64
  %fraction = llvm.fdiv %nanoseconds, %billion : f64
  %now = llvm.fadd %seconds, %fraction : f64
  llvm.return %now : f64
}
"""


def define_support(module: Any) -> None:
    functions = {symbol_name(op): op for op in children(module, "llvm.func")}
    wants_clock = "rtclock" in functions and not functions["rtclock"].regions[0].blocks
    text = str(module)
    wants_bf16 = "__truncsfbf2" not in functions and "bf16" in text
    wants_f16 = "__truncdfhf2" not in functions and "f16" in text and "f64" in text
    bf16 = _BF16 + _FROM_F64.format(name="__truncdfbf2", kind="bf16")
    f16 = _FROM_F64.format(name="__truncdfhf2", kind="f16")
    define(module, _CLOCK * wants_clock + bf16 * wants_bf16 + f16 * wants_f16)


def define(module: Any, text: str) -> None:
    """Adds the symbols in `text` to a module, in the place of any that it has of the same name."""
    known = {symbol_name(op): op for op in children(module) if "sym_name" in op.attributes}
    definitions = ir.Module.parse(text)
    for op in children(definitions):
        if (name := symbol_name(op)) in known:
            known[name].erase()
        module.body.append(op)
