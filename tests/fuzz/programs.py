"""A Hypothesis strategy for the source of whole kernels that Python and NumPy can run too.

It keeps clear of the differences that docs/language.md lists: each variable keeps one type, a
product goes through `rounded` so that it cannot fuse, and no float is too large for its integer.
"""

from hypothesis import strategies as st

import nvdsl as nv

INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
NUMPY_FLOATS = ["f16", "f32", "f64"]
FLOATS = [*NUMPY_FLOATS, "bf16", "f8e4m3", "f8e5m2"]
TYPES = [*INTEGERS, *FLOATS, "bool_"]
COMPARISONS = ["<", "<=", "==", "!=", ">", ">="]


def indented(lines):
    return [f"    {line}" for line in lines]


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.types = draw(st.lists(st.sampled_from(TYPES), min_size=2, max_size=5))
        self.names = [f"v{number}" for number in range(len(self.types))]
        self.counters = []
        self.helpers = []
        self.leave = ""
        self.loops = 0

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def variable(self):
        number = self.draw(st.integers(0, len(self.names) - 1))
        return self.names[number], self.types[number]

    # Expressions

    def converted(self, text, source, target):
        if source == target:
            return text
        if source in FLOATS and target in INTEGERS:
            wide = f"nv.f64({text})"
            return f"({wide}.astype(nv.{target}) if 0 <= {wide} < 99 else nv.{target}(7))"
        if source not in NUMPY_FLOATS + INTEGERS or target not in NUMPY_FLOATS + INTEGERS:
            # ml_dtypes converts by way of f32, and so rounds twice.
            text += ".astype(nv.f32)"
        return f"{text}.astype(nv.{target})"

    def literal(self, kind):
        if kind == "bool_":
            return self.pick("False", "True")
        if kind in FLOATS:
            return self.pick("0.0", "1.0", "-2.5", "0.1", "3", "-0.0", "96.0")
        signed = ["-1", "-3", "-128"] if kind[0] == "i" else ["255"]
        return self.pick("1", "2", "3", "7", "8", "64", "127", *signed)

    def operand(self, kind, depth):
        """The other side of an operator: a value of that type, or a bare literal."""
        if kind in INTEGERS + NUMPY_FLOATS and self.pick(False, False, True):
            return f"({self.literal(kind)})"
        return self.value(kind, depth)

    def value(self, kind, depth):
        form = (
            self.pick("variable", "constant")
            if depth <= 0
            else self.pick(
                "variable", "operator", "operator", "operator", "choice", "mixed", "counter", "call"
            )
        )
        depth -= 1
        if form == "constant":
            return f"nv.{kind}({self.literal(kind)})"
        if form == "operator":
            return self.operation(kind, depth)
        if form == "choice":
            first, test = self.value(kind, depth), self.condition(depth)
            return f"({first} if {test} else {self.value(kind, depth)})"
        if form == "mixed":
            family = self.pick(INTEGERS[:-1], NUMPY_FLOATS)
            left, right = (self.value(self.pick(*family), depth) for _ in "lr")
            wide = family[3 if family[0] == "i8" else 2]
            return self.converted(
                f"({left} {self.pick('+', '-')} {right}).astype(nv.{wide})", wide, kind
            )
        if form == "counter" and self.counters:
            return self.converted(f"nv.i64({self.pick(*self.counters)})", "i64", kind)
        if form == "call" and self.helpers:
            name, result = self.pick(*self.helpers)
            return self.converted(f"{name}({', '.join(self.names)})", result, kind)
        return self.converted(*self.variable(), kind)

    def operation(self, kind, depth):
        if kind == "bool_":
            return f"nv.bool_({self.condition(depth)})"
        a = self.value(kind, depth)
        shared = ["+", "-", "*", "//", "%", "neg", "abs", "minimum", "maximum", "and", "or"]
        name = self.pick(
            *shared, *(["/"] if kind in FLOATS else ["&", "|", "^", "<<", ">>", "~", "**"])
        )
        if name in ("neg", "abs", "~"):
            return f"({name.replace('neg', '-')}({a}))"
        if name == "**":
            return f"({a} ** {self.pick(0, 2, 5)})"
        if name in ("minimum", "maximum"):
            # Which of two zeros is the smaller is not defined, and adding 0 makes them alike.
            return f"(np.{name}({a}, {self.value(kind, depth)}) + nv.{kind}(0))"
        if name in ("and", "or"):
            return f"({a} {name} {self.value(kind, depth)})"
        if name in ("<<", ">>"):
            return f"({a} {name} ({self.operand(kind, depth)} & 71))"
        b = self.operand(kind, depth)
        if kind in INTEGERS and name in ("//", "%"):
            return f"({a} {name} ({b} or nv.{kind}(5)))"
        if name in ("+", "-") and self.pick(False, True):
            a, b = b, a
        return f"rounded({a} {name} {b})" if kind in FLOATS else f"({a} {name} {b})"

    def condition(self, depth):
        form = (
            self.pick("compare", "truth")
            if depth <= 0
            else self.pick("compare", "compare", "chain", "and", "or", "not")
        )
        kind = self.variable()[1]
        if form == "truth":
            return f"bool({self.value(kind, 0)})"
        if form == "not":
            return f"(not {self.condition(depth - 1)})"
        if form in ("and", "or"):
            return f"({self.condition(depth - 1)} {form} {self.condition(depth - 1)})"
        text = self.value(kind, depth - 1)
        for _ in range(2 if form == "chain" else 1):
            text += f" {self.pick(*COMPARISONS)} {self.value(kind, depth - 1)}"
        return f"({text})"

    def small(self, modulus):
        return f"int({self.value('i32', 1)} % {modulus})"

    # Statements

    def block(self, depth, in_loop):
        count = self.draw(st.integers(1, 3))
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        simple = ["assign", "assign", "swap", "jump", "table"]
        form = self.pick(*simple, *(["if", "if", "for", "for", "while"] if depth else []))
        name, kind = self.variable()
        if form == "assign":
            return [f"{name} = {self.value(kind, 2)}"]
        if form == "swap":
            other, other_kind = self.variable()
            return [
                f"{name}, {other} = {self.value(kind, 1)}, {self.converted(name, kind, other_kind)}"
            ]
        if form == "table":
            return [
                f"table[{self.small(4)}] += {self.value('i32', 1)}",
                f"{name} = {self.converted(f'table[{self.small(4)}]', 'i32', kind)}",
            ]
        if form == "jump":
            jump = self.pick(*(["break", "continue"] * 2 if in_loop else []), self.leave)
            return [f"if {self.condition(1)}:", f"    {jump}"] if self.pick(1, 1, 1, 0) else [jump]
        if form == "if":
            lines = []
            for keyword in self.pick(
                ["if"], ["if", "else"], ["if", "elif"], ["if", "elif", "else"]
            ):
                test = "" if keyword == "else" else f" {self.condition(1)}"
                lines += [f"{keyword}{test}:", *indented(self.block(depth - 1, in_loop))]
            return lines
        return self.loop(form, depth, in_loop)

    def loop(self, form, depth, in_loop):
        self.loops += 1
        counter, first = f"i{self.loops}", []
        if form == "while":
            head = [f"{counter} = 0", f"while {counter} < 4 and {self.condition(1)}:"]
            first = [f"{counter} += 1"]
        else:
            steps = self.pick(
                lambda: f"range({self.small(5)})",
                lambda: f"range({self.small(7)}, {self.small(7)}, {self.small(5)} - 2 or 3)",
                lambda: f"range(4, {self.small(4)}, -1)",
                lambda: "range(3)",
                lambda: "nv.unroll(range(2))",
                lambda: "(5, -1)",
            )()
            head = [f"for {counter} in {steps}:"]
        self.counters.append(counter)
        lines = head + indented(first + self.block(depth - 1, True))
        self.counters.pop()
        if self.pick(False, False, True):
            lines += ["else:", *indented(self.block(depth - 1, in_loop))]
        return lines

    def function(self, head, depth):
        body = ["table = local_zeros()", *self.block(depth, False), self.leave]
        return [*head, *indented(body), ""]

    def source(self):
        lines, names = [], ", ".join(self.names)
        if self.pick(False, True):
            name, kind = self.variable()
            self.leave = f"return {name}"
            lines += self.function(["@nv.func", f"def helper({names}):"], 1)
            self.helpers.append(("helper", kind))
        self.leave = f"return keep(outputs, t, {names})"
        loads = f"    {names} = [column[t] for column in inputs]"
        return "\n".join(
            lines + self.function(["def program(inputs, outputs):", "    t = thread()", loads], 3)
        )


@st.composite
def programs(draw):
    """The source, and the type of each input and output."""
    writer = Writer(draw)
    return writer.source(), [getattr(nv, name) for name in writer.types]
