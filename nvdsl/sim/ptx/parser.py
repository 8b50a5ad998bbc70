"""PTX text to syntax. Whatever the text, the outcome is a module or a `CompileError`."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from typing import Any, TypeVar

from nvdsl.errors import CompileError
from nvdsl.sim.ptx.scalars import SCALARS
from nvdsl.sim.ptx.syntax import (
    Address,
    Function,
    Label,
    Location,
    Module,
    Name,
    Number,
    Operand,
    Pair,
    Pointer,
    Register,
    Scope,
    Statement,
    Variable,
    Vector,
)

T = TypeVar("T")

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(
    rf"""{_STRING}
    | \d+\.\d*(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ | \d\w*
    | \.\w+(?:::\w+)*
    | [\w$%][\w$.]*(?:::[\w.]+)*
    | << | >> | \S""",
    re.VERBOSE | re.ASCII,
)
_USED_BYTES = re.compile(r'"used_bytes_mask +(0[xX][0-9a-fA-F]{1,8}|[1-9][0-9]{0,9}) *"')
#: A comment that the simulator runs as an instruction: see `isa/lifetimes.py`, `float_results.py`.
_MARKER = re.compile(r"^[ \t]*// (?=nvdsl\.(?:free \[|(?:trap|debug)\.\w[\w.]*[ ;]))", re.MULTILINE)
_IDENTIFIER = re.compile(r"[A-Za-z_$%]")
_NUMBERS: list[tuple[re.Pattern[str], Callable[[str], Number]]] = [
    (re.compile(r"([1-9][0-9]{0,19}|0)U?"), lambda digits: Number(int(digits))),
    (re.compile(r"0[fF]([0-9a-fA-F]{8})"), lambda digits: Number(int(digits, 16), 4)),
    (re.compile(r"0[dD]([0-9a-fA-F]{16})"), lambda digits: Number(int(digits, 16), 8)),
    (re.compile(r"0[xX]([0-9a-fA-F]{1,16})U?"), lambda digits: Number(int(digits, 16))),
    (re.compile(r"0[bB]([01]{1,64})U?"), lambda digits: Number(int(digits, 2))),
    (re.compile(r"0([0-7]{1,22})U?"), lambda digits: Number(int(digits, 8))),
    (re.compile(r"([0-9]+[.eE][-+0-9eE]*)"), lambda digits: Number(float(digits))),
]
_BINARY: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << (b & 63)),
    ">>": (4, lambda a, b: a >> (b & 63)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, lambda a, b: a / b if float in (type(a), type(b)) else int(a / b)),
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": lambda value: int(not value),
}
_LINKAGE = {".visible", ".extern", ".weak", ".common"}
_SPACES = {".reg", ".global", ".const", ".shared", ".local", ".param"}
_END = ""
_MAX_VARIABLE_BYTES = 1 << 36


def parse(text: str) -> Module:
    parser = _Parser(text)
    try:
        parser.parse_module()
    except RecursionError:
        raise parser.error("this is nested too deeply") from None
    return parser.module


class _Parser:
    def __init__(self, text: str) -> None:
        self.module = Module(text.split("\n"))
        text = _MARKER.sub("", text)
        bare = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
        self.tokens: list[str] = []
        self.lines: list[int] = []
        for number, line in enumerate(bare.rstrip("\0").split("\n"), 1):
            tokens = _TOKEN.findall(line)
            self.tokens += tokens
            self.lines += [number] * len(tokens)
        self.tokens += [_END] * 2
        self.lines += [self.lines[-1] if self.lines else 1] * 2
        self.at = 0
        self.location: Location | None = None
        self.used_bytes = 0
        self.locations: dict[tuple[int, ...], Location] = {}

    @property
    def next(self) -> str:
        return self.tokens[self.at]

    @property
    def line(self) -> int:
        return self.lines[self.at]

    def error(self, cause: str) -> CompileError:
        return self.module.error(self.line, cause)

    def expected(self, what: str) -> CompileError:
        found = f"`{self.next[:40]}`" if self.next else "the end of the text"
        return self.error(f"expected {what}, but found {found}")

    def take(self) -> str:
        token = self.tokens[self.at]
        if token == _END:
            raise self.error("the text ends too early")
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.tokens[self.at] == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"`{token}`")

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def identifier(self) -> str:
        if not _IDENTIFIER.match(self.next):
            raise self.expected("a name")
        return self.take()

    def listed(self, item: Callable[[], T], closer: str) -> list[T]:
        if self.accept(closer):
            return []
        items = [item()]
        while self.accept(","):
            items.append(item())
        self.expect(closer)
        return items

    def literal(self) -> Number:
        for pattern, convert in _NUMBERS:
            if found := pattern.fullmatch(self.next):
                self.at += 1
                return convert(found[1])
        raise self.expected("a number")

    def count(self) -> int:
        return self.whole(self.literal())

    def whole(self, number: Number) -> int:
        if number.float_bytes or not isinstance(number.value, int):
            raise self.error("expected an integer, but found a float")
        return number.value

    def constant(self, floor: int = 0) -> Number:
        """A constant expression whose operators all bind more tightly than `floor`."""
        if self.next in _UNARY:
            sign = self.take()
            left = self.constant(floor=9)
            if left.float_bytes and sign == "-":
                left = left._replace(value=int(left.value) ^ 1 << 8 * left.float_bytes - 1)
            else:
                left = self.apply(_UNARY[sign], left)
        elif self.accept("("):
            left = self.constant()
            self.expect(")")
        else:
            left = Number(32) if self.accept("WARP_SZ") else self.literal()
        while self.next in _BINARY and _BINARY[self.next][0] > floor:
            precedence, function = _BINARY[self.take()]
            left = self.apply(function, left, self.constant(precedence))
        return left

    def apply(self, function: Callable[..., Any], *numbers: Number) -> Number:
        try:
            value = function(*(number.value for number in numbers))
        except (TypeError, ArithmeticError):
            value = None
        if value is None or any(number.float_bytes for number in numbers):
            raise self.error("this constant expression has no value")
        return Number((value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value)

    def parse_module(self) -> None:
        self.expect(".version")
        self.literal()
        while self.next != _END:
            extern = False
            while self.next in _LINKAGE:
                extern |= self.take() == ".extern"
            if self.next in (".entry", ".func"):
                self.function()
            elif self.next in _SPACES - {".reg", ".param", ".local"}:
                self.declaration(self.module.scope, extern)
            elif not self.directive():
                raise self.expected("a directive, a variable or a function")

    def directive(self) -> bool:
        """Reads a directive that declares nothing, if one is next."""
        line = self.line
        if self.accept(".loc"):
            self.loc()
        elif self.accept(".file"):
            index = self.count()
            parts = []
            while self.next.startswith('"'):
                parts.append(_unescape(self.take()[1:-1]))
            self.module.files[index] = "/".join(parts)
            while self.accept(","):
                self.count()
        elif self.accept(".target"):
            self.module.target.append(self.identifier())
            while self.accept(","):
                self.module.target.append(self.identifier())
        elif self.accept(".address_size"):
            if self.count() != 64:
                raise self.module.error(line, "only 64-bit addresses are supported")
        elif self.accept(".section"):
            self.skip_past("}")
        elif self.accept(".pragma"):
            for text in self.listed(self.take, ";"):
                if found := _USED_BYTES.fullmatch(text):
                    self.used_bytes = int(found[1], 0)
        elif self.accept(".alias"):
            alias = self.identifier()
            self.expect(",")
            if (target := self.module.scope.find(self.identifier())) is None:
                raise self.error(f"`{alias}` is an alias of something not declared")
            self.module.scope.names[alias] = target
            self.expect(";")
        else:
            return False
        return True

    def loc(self) -> None:
        key = self.count(), self.count(), self.count()
        caller = None
        while self.accept(","):
            if self.identifier() == "inlined_at":
                outer = self.count(), self.count(), self.count()
                caller = self.locations.get(outer) or Location(*outer[:2])
            else:
                self.take()
                if self.accept("+"):
                    self.count()
        if key[1] == 0 and self.location:
            self.location = self.location._replace(merged=True)
        else:
            self.location = self.locations[key] = Location(key[0], key[1], caller)

    def function(self) -> None:
        line, is_kernel = self.line, self.take() == ".entry"
        scope = Scope(self.module.scope, [])
        self.attribute()
        results = self.parameters(scope)
        function = Function(self.identifier(), is_kernel, line, scope, results=results)
        function.parameters = self.parameters(scope)
        while self.next.startswith("."):
            if not self.directive():
                name, values = self.take()[1:], []
                while self.next[:1].isdigit():
                    values.append(self.count())
                    self.accept(",")
                function.directives[name] = tuple(values)
        known = self.module.scope.names.setdefault(function.name, function)
        if self.accept(";"):
            return
        if known is not function and (not isinstance(known, Function) or known.body is not None):
            raise self.module.error(line, f"`{function.name}` is defined twice")
        self.module.scope.names[function.name] = function
        self.location = None
        function.body = []
        self.expect("{")
        self.block(function, function.body, scope)

    def attribute(self) -> None:
        if self.accept(".attribute"):
            self.expect("(")
            self.skip_past(")")

    def parameters(self, scope: Scope) -> list[Variable | Register]:
        def parameter() -> Variable | Register:
            if self.next not in (".param", ".reg"):
                raise self.expected("`.param`")
            kind, _ = self.variable_kind()
            kind.name = self.identifier()
            if kind.space == "reg":
                return scope.declare_register(kind.name, kind.type)
            scope.names[kind.name] = variable = self.variable(kind)
            return variable

        return self.listed(parameter, ")") if self.accept("(") else []

    def variable_kind(self) -> tuple[Variable, int]:
        """What precedes the names in a declaration, and the length of its vector type."""
        line, space = self.line, self.take()[1:]
        type_, align, width, pointer = None, 0, 1, False
        while self.next.startswith("."):
            if self.next == ".attribute":
                self.attribute()
            elif self.accept(".align"):
                value = self.count()
                if value.bit_count() != 1 or value > 1 << 16:
                    raise self.error(f"an alignment of {value} is not a small power of two")
                align = align if pointer else value
            elif self.next in (".v2", ".v4"):
                width = int(self.take()[2:])
            elif self.next[1:] in SCALARS and type_ is None:
                type_ = SCALARS[self.take()[1:]]
            elif self.accept(".ptr") or (pointer and self.next in _SPACES and self.take()):
                pointer = True
            else:
                raise self.expected("a type")
        if type_ is None:
            raise self.expected("a type")
        nbytes = type_.nbytes * width
        return Variable("", space, type_, nbytes, max(align, nbytes), line), width

    def variable(self, kind: Variable) -> Variable:
        variable = Variable(**vars(kind))
        sizes = []
        while self.accept("["):
            sizes.append(0 if self.next == "]" else self.whole(self.constant()))
            self.expect("]")
        variable.nbytes *= math.prod(sizes)
        if not 0 <= variable.nbytes <= _MAX_VARIABLE_BYTES:
            raise self.error(f"`{variable.name}` cannot have {variable.nbytes} bytes")
        if self.accept("="):
            variable.initial = self.initialiser()
            given = len(variable.initial) * variable.type.nbytes
            if given > variable.nbytes > 0:
                raise self.error(f"`{variable.name}` has more initial values than elements")
            variable.nbytes = variable.nbytes or given
        return variable

    def initialiser(self) -> list[Number | Pointer]:
        if self.accept("{"):
            return [value for part in self.listed(self.initialiser, "}") for value in part]
        if self.next != _END and self.tokens[self.at + 1] == "(" and self.next[0].isdigit():
            mask = self.count()
            self.expect("(")
            pointer = self.pointer()._replace(mask=mask)
            self.expect(")")
            return [pointer]
        return [self.pointer() if _IDENTIFIER.match(self.next) else self.constant()]

    def pointer(self) -> Pointer:
        if not self.accept("generic"):
            return Pointer(self.name())
        self.expect("(")
        name = self.identifier()
        self.expect(")")
        return Pointer(Name(name, offset=self.offset()), generic=True)

    def declaration(self, scope: Scope, extern: bool = False) -> list[Variable]:
        kind, width = self.variable_kind()
        kind.extern = extern
        variables = []

        def declare() -> None:
            kind.name = name = self.identifier()
            if kind.space != "reg":
                scope.names[name] = variable = self.variable(kind)
                variables.append(variable)
            elif self.accept("<"):
                scope.families[name] = kind.type, self.count()
                self.expect(">")
            elif width > 1:
                scope.names[name] = Vector(tuple(Name(f"{name}.{x}") for x in "xyzw"[:width]))
                for axis, colour in zip("xyzw"[:width], "rgba", strict=False):
                    element = scope.declare_register(f"{name}.{axis}", kind.type)
                    scope.names[f"{name}.{colour}"] = element
            else:
                scope.declare_register(name, kind.type)

        self.listed(declare, ";")
        return variables

    def block(self, function: Function, body: list[Statement], scope: Scope) -> None:
        while not self.accept("}"):
            if self.accept("{"):
                self.block(function, body, Scope(scope, scope.registers))
            elif self.accept(";"):
                continue
            elif self.next in _SPACES or self.next == ".extern":
                extern = self.accept(".extern")
                function.variables += self.declaration(scope, extern)
            elif self.next.startswith("."):
                if not self.directive():
                    raise self.expected("an instruction or a declaration")
            elif self.tokens[self.at + 1] == ":":
                self.label(scope, len(body))
            else:
                body.append(self.statement(scope))

    def label(self, scope: Scope, position: int) -> None:
        name = self.identifier()
        if name in scope.names:
            raise self.error(f"`{name}` is defined twice")
        self.expect(":")
        targets = []
        if self.accept(".branchtargets"):
            targets = self.listed(self.identifier, ";")
        elif self.accept(".callprototype") or self.accept(".calltargets"):
            self.skip_past(";")
        scope.names[name] = Label(position, tuple(targets))

    def statement(self, scope: Scope) -> Statement:
        line, guard = self.line, None
        if self.accept("@"):
            negated = self.accept("!")
            guard = Name(self.identifier(), negated)
        if not self.next[:1].isalpha():
            raise self.expected("an instruction")
        words = self.take().split(".")
        while self.next.startswith("."):
            words.append(self.take()[1:])
        operands = self.listed(self.call_operand if words[0] == "call" else self.operand, ";")
        used, self.used_bytes = self.used_bytes, 0
        return Statement(tuple(words), tuple(operands), guard, scope, line, self.location, used)

    def call_operand(self) -> Operand:
        return Vector(tuple(self.listed(self.operand, ")"))) if self.accept("(") else self.operand()

    def operand(self) -> Operand:
        result: Operand
        if self.accept("{"):
            result = Vector(tuple(self.listed(self.operand, "}")))
        elif self.accept("["):
            base, *rest = self.listed(self.operand, "]") or [Vector(())]
            if not isinstance(base, Name | Number):
                raise self.error("an address must start with a name or a number")
            return Address(base, tuple(rest))
        elif (
            self.next in ("!", "-")
            and self.tokens[self.at + 1] != "WARP_SZ"
            and _IDENTIFIER.match(self.tokens[self.at + 1])
        ):
            self.take()
            return Name(self.take(), negated=True)
        elif _IDENTIFIER.match(self.next) and self.next != "WARP_SZ":
            result = self.name()
        else:
            return self.constant()
        return Pair(result, self.name()) if self.accept("|") else result

    def name(self) -> Name:
        return Name(self.identifier(), offset=self.offset())

    def offset(self) -> int:
        return self.whole(self.constant()) if self.next in ("+", "-") else 0


def _unescape(text: str) -> str:
    """Compilers write a file name's bytes with C's escapes."""
    octal = re.sub(
        rb"\\([0-3][0-7]{2}|.)",
        lambda found: bytes([int(found[1], 8)]) if len(found[1]) == 3 else found[1],
        text.encode(errors="replace"),
    )
    return octal.decode(errors="replace")
