"""`tcgen05.mma`, with its `.ws` and `.sp` forms (PTX manual, 9.7.16.10).

A lane of tensor memory holds one row of D, or a part of one, and gets its row of A, its sparsity
metadata and its scales from its own quarter. Matrices here are by issuing thread, block, part of N,
and row.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from nvdsl.sim.checks.non_finite import check_products
from nvdsl.sim.checks.ordering import TCGEN05
from nvdsl.sim.checks.undefined import ALL_BITS
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.isa import fragments, minifloats
from nvdsl.sim.isa.dot_products import DotProducts, block_scaled
from nvdsl.sim.isa.tcgen05 import instruction_descriptor
from nvdsl.sim.isa.tcgen05.copies import shift_rows
from nvdsl.sim.isa.tcgen05.instruction_descriptor import KINDS, BadDescriptor, Form, zero_columns
from nvdsl.sim.isa.tcgen05.mma_operands import Marked, Operands
from nvdsl.sim.isa.tcgen05.operands import address, cta_group
from nvdsl.sim.isa.tcgen05.pipeline import Issue, issues
from nvdsl.sim.memory.tensor_memory import STRIP, Window
from nvdsl.sim.ptx.scalars import B32, B64, PRED, Array
from nvdsl.sim.ptx.syntax import Address, Vector

#: By kind, the number of scales along K that each modifier stands for. "" is the default.
_SCALES = {
    "mxf8f6f4": {"": 1, "scale_vec::1X": 1, "block32": 1},
    "mxf4": {"": 2, "scale_vec::2X": 2, "block32": 2},
    "mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}
#: The tensor core may keep an operand for the next MMA, but may as well read it again.
_COLLECTORS = [
    f"collector::{buffer}::{use}"
    for buffer in ("a", "b0", "b1", "b2", "b3")
    for use in ("fill", "use", "lastuse", "discard")
]


class Arguments(NamedTuple):
    """The operands that are not shared memory descriptors. Absent ones are 0."""

    d: int
    descriptor: int
    accumulates: int
    a: int = 0
    metadata: int = 0
    scale_a: int = 0
    scale_b: int = 0
    zero_columns: int = 0


def _form(ins: Instruction) -> Form:
    kind = ins.choice(*(f"kind::{each}" for each in KINDS)).removeprefix("kind::")
    form = Form(kind, cta_group(ins), ins.flag("ws"), ins.flag("sp"), 0)
    if form.weight_stationary and (form.cta_group == 2 or kind in _SCALES):
        raise Unsupported("`.ws` has neither pairs nor block scales")
    ins.ignore(*_COLLECTORS)
    if kind not in _SCALES:
        return form
    ins.ignore("block_scale")
    known = _SCALES[kind]
    return form._replace(scales=known[ins.option(*known) if "" in known else ins.choice(*known)])


@instruction("tcgen05.mma")
def _multiply(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05)
    form, shifts_a = _form(ins), ins.flag("ashift")
    at = 3 + form.sparse
    readers: dict[str, Reader] = {"d": address(ins, 0), "descriptor": ins.read(at, B32)}
    a_descriptors = None if isinstance(ins.operand(1), Address) else ins.read(1, B64)
    b_descriptors, disabled = ins.read(2, B64), []
    if a_descriptors is None:
        readers["a"] = address(ins, 1)
    elif shifts_a:
        raise Unsupported("`.ashift` needs A in tensor memory")
    if form.sparse:
        readers["metadata"] = address(ins, 3)
    if form.scales:
        readers.update(scale_a=address(ins, at + 1), scale_b=address(ins, at + 2))
        at += 2
    elif isinstance(ins.operand(at + 1), Vector) and not form.weight_stationary:
        at += 1
        disabled = [ins.read(each, B32) for each in ins.items(at, 4 * form.cta_group)]
    readers["accumulates"] = ins.read(at + 1, PRED)
    ins.expect(at + 2, *[at + 3] * (form.weight_stationary or form.kind in ("f16", "tf32")))
    halvings = 0
    if len(ins.operands) > at + 2 and form.weight_stationary:
        readers["zero_columns"] = ins.read(at + 2, B64)
    elif len(ins.operands) > at + 2 and (halvings := ins.immediate(at + 2)) not in range(16):
        raise ins.error("scale-input-d must be from 0 to 15")

    def run(g: Group) -> None:
        values = [read(g) for read in (*readers.values(), *disabled)]
        for issue, positions, found in issues(g, form.cta_group, *values):
            given = Arguments(**dict(zip(readers, found, strict=False)))
            mma = _Mma(issue, form, given)
            if a_descriptors:
                a = mma.operands.a_in_shared_memory(g.spread(a_descriptors(g))[positions])
            else:
                mma.require_a_apart()
                a = mma.operands.a_in_tensor_memory(given.a)
            mma.run(a, g.spread(b_descriptors(g))[positions], found[len(readers) :], halvings)
            if shifts_a:
                mma.shift_a()

    ins.do(run)


class _Mma:
    def __init__(self, issue: Issue, form: Form, given: Arguments) -> None:
        try:
            self.shape = instruction_descriptor.decode(form, given.descriptor)
        except BadDescriptor as bad:
            cause = f"is given the instruction descriptor {given.descriptor:#010x}, in which"
            raise issue.error(f"{cause} {bad.args[0]}", bad.args[1]) from None
        if self.shape.k == 96:
            issue.needs_sm_103("an instruction descriptor whose bit 31 makes K 96")
        self.issue, self.form, self.given = issue, form, given
        self.operands = Operands(issue, self.shape, KINDS[form.kind].bits, given.d)

    def require_a_apart(self) -> None:
        a, d = self.given.a & 0xFFFF, self.given.d & 0xFFFF
        if d - self.operands.a_bytes // 4 < a < d + self.shape.n // self.shape.parts:
            raise self.issue.error(
                f"reads A from column {a} of tensor memory, while it writes D there",
                "Give A and the sum different columns.",
            )

    def run(
        self, a: Marked, b_descriptors: Array, disabled: tuple[int, ...], halvings: int
    ) -> None:
        issue, shape, given = self.issue, self.shape, self.given
        if self.form.sparse:
            a = self.operands.expand_sparse(a, given.metadata)
        b = self._b(b_descriptors)
        if shape.scales:
            a, b = self._scaled(a, given.scale_a, "A"), self._scaled(b, given.scale_b, "B")
        window = issue.window("D", given.d, shape.n // shape.parts, self.operands.strips)
        tiles = *np.broadcast_shapes(a.values.shape[:3], b.values.shape[:3]), a.values.shape[3], -1
        c, c_marks = (
            self._accumulator(window, tiles, halvings) if given.accumulates else (None,) * 2
        )
        left = -a.values if shape.negates else a.values
        sums = self._sums(left, b.values, c)
        marks = _undefined_sums(a.marks, b.marks, c_marks, sums.shape)
        if issue.batch.launch.traps and shape.d_type != "s32":
            ids, defined = issue.ids.reshape(-1, 1, 1, 1, 1), marks is None or marks[..., ::4] == 0
            check_products(issue.batch, sums, left, b.values, c, ids, defined)
        # An f16 has a whole cell.
        cells = sums.view(f"u{sums.itemsize}").astype(np.uint32, copy=False)
        by_strip = len(window.strips), STRIP, -1
        marks = None if marks is None else marks.reshape(by_strip)
        lanes = self._enabled_lanes(disabled)
        issue.memory.write(window, TCGEN05, cells.reshape(by_strip), marks, lanes)
        if (profile := issue.batch.launch.profile) and shape.d_type != "s32":
            profile.count_flops(issue.batch.site, 2 * shape.m * shape.n * shape.k * len(issue.ids))

    def _sums(self, a: Array, b: Array, c: Array | None) -> Array:
        shape, d_type = self.shape, fragments.ELEMENTS[self.shape.d_type]
        gpu, operands = self.issue.batch.launch.kernel.program.gpu, self.operands
        add = DotProducts(gpu, operands.a_type, operands.b_type, d_type, self.form.sparse)
        sums = add(a, b, c, scaled=bool(shape.scales))
        return fragments.to_result(sums, d_type, shape.saturates)

    def _b(self, descriptors: Array) -> Marked:
        """Each block of a pair holds half of B, and both use all of it."""
        shape, mask = self.shape, self.given.zero_columns
        shift, count = mask >> 56 & 63, shape.n // self.form.cta_group
        values, marks = self.operands.b(descriptors, count + shift)
        if mask:
            zeros = zero_columns(mask, shape.n, shape.parts)
            values = np.where(zeros[:, None], 0, values[:, :, shift : shift + count])
            marks = None if marks is None else marks[:, :, shift : shift + count] * ~zeros
        parts = len(values), 1, shape.parts, shape.n // shape.parts
        return Marked(values.reshape(*parts, -1), None if marks is None else marks.reshape(parts))

    def _scaled(self, matrix: Marked, start: int, which: str) -> Marked:
        """Each quarter has its own scales, so the result has a part for each quarter."""

        def by_quarter(table: Array) -> Array:
            if which == "B":
                return table.repeat(4 // table.shape[2], axis=2)
            table = table.repeat(self.shape.parts // table.shape[2], axis=2)
            return table.reshape(*table.shape[:2], 4, WARP, *table.shape[4:])

        codes, marks = self.operands.scales(start, which)
        if matrix.marks is not None:
            marks = np.maximum(by_quarter(matrix.marks), 0 if marks is None else marks)
        values = np.broadcast_to(by_quarter(matrix.values), (*codes.shape[:-1], self.shape.k))
        return Marked(block_scaled(values, minifloats.VALUES[self.shape.scale_type][codes]), marks)

    def _accumulator(
        self, window: Window, tiles: tuple[int, ...], halvings: int
    ) -> tuple[Array, Array | None]:
        cells, marks = self.issue.memory.peek(window)
        cells = cells.reshape(tiles)
        nbytes = 2 if self.shape.d_type == "f16" else 4
        if marks is not None:
            marks = reduce(np.maximum, (marks[..., byte::4] for byte in range(nbytes))).reshape(
                tiles
            )
        if self.shape.d_type == "s32":
            return cells.view(np.int32), marks
        values = cells.astype(np.uint16).view(np.float16) if nbytes == 2 else cells.view(np.float32)
        values = values.astype(np.float32, copy=False)
        return values * 2.0**-halvings if halvings else values, marks

    def _enabled_lanes(self, disabled: tuple[int, ...]) -> Array | None:
        if not any(disabled):
            return None
        bits = np.array(disabled)[:, None] >> np.arange(32) & 1
        by_strip = bits.reshape(self.form.cta_group, -1, STRIP)[:, self.operands.strips]
        return np.tile(by_strip.reshape(-1, STRIP) == 0, (len(self.issue.ids), 1))

    def shift_a(self) -> None:
        if self.shape.m < 128:
            raise self.issue.error(f"has an M of {self.shape.m}", "`.ashift` needs 128 or 256.")
        shift_rows(self.issue, self.issue.window("A", self.given.a & 0xFFFF, 8))


def _undefined_sums(
    a: Array | None, b: Array | None, c: Array | None, shape: tuple[int, ...]
) -> Array | None:
    """The marks of D's bytes. An undefined element spoils its whole row or column."""
    found = [] if c is None else [c]
    found += [] if a is None else [a[..., :, None]]
    found += [] if b is None else [b[..., None, :]]
    if not any(each.any() for each in found):
        return None
    marks = reduce(np.maximum, found)
    return np.broadcast_to(marks | (marks != 0) * ALL_BITS, shape).repeat(4, axis=-1)
