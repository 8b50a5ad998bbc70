"""wmma, `mma.sync` and wgmma. Fragments are laid out here by the PTX manual's figures."""

import ml_dtypes
import numpy as np

from tests.compiler.mlir_text import launch
from tests.compiler.op_cases.case import SHARED, case, program, small_integers
from tests.compiler.op_cases.copies import BARRIERS, tensor_map

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "tf32": np.float32,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "si8": np.int8,
    "ui8": np.uint8,
    "i32": np.int32,
}


def matrix(shape, element, role):
    return '!gpu.mma_matrix<{}x{}x{}, "{}Op">'.format(*shape, element, role)


def operands(rng, element, *shapes):
    """An unsigned one has its top bit set, which a signed product would get wrong."""
    top = 2 ** (int(element[2:]) - 1) if element[0] == "u" else 0
    return [small_integers(rng, shape, np.int64, 0 if top else -3) + top for shape in shapes]


@case(
    ("f16", "f32", 32, 8, 16),
    ("ui8", "i32", 8, 32, 16),
    ("f64", "f64", 8, 8, 4),
    sweeps=[
        *[
            ("f16", sums, *shape)
            for sums in ("f16", "f32")
            for shape in [(16, 16, 16), (8, 32, 16)]
        ],
        *[("si8", "i32", *shape) for shape in [(16, 16, 16), (32, 8, 16), (8, 32, 16)]],
        ("f32", "f32", 16, 16, 8),
    ],
)
def wmma(rng, element, sums, m, n, k):
    """d = (a + 1) @ b + 2 c, with b stored transposed and rewritten element by element.

    MLIR has no constant matrix of f64, and no extract of 8 bits.
    """
    a, b = operands(rng, element, (m, k), (k, n))
    c = small_integers(rng, (m, n), DTYPES[sums])
    stored = np.int8 if "i8" in element else DTYPES[element]
    scalar, suffix = element.lstrip("su"), "i" if sums == "i32" else "f"
    aliases = f"""!A = {matrix((m, k), element, "A")} !B = {matrix((k, n), element, "B")}
        !C = {matrix((m, n), sums, "C")}"""
    is_f64 = element == "f64"
    addend = f"""%signless = arith.constant {"1" if suffix == "i" else "1.0"} : {scalar}
        %one = builtin.unrealized_conversion_cast %signless : {scalar} to {element}
        %ones = gpu.subgroup_mma_constant_matrix %one : !A""" * (not is_f64)
    rewrite = f"""%other = gpu.subgroup_mma_elementwise sub{suffix} %in_b, %in_b : (!B, !B) -> !B
        %right = scf.for %i = %c0 to %c{k * n // 32} step %c1 iter_args(%so_far = %other) -> !B {{
          %own = gpu.subgroup_mma_extract_thread_local %in_b[%i] : !B -> {element}
          %next = gpu.subgroup_mma_insert_thread_local %own, %so_far[%i] : {element}, !B -> !B
          scf.yield %next : !B
        }}"""
    if suffix == "i":
        rewrite = "%right = builtin.unrealized_conversion_cast %in_b : !B to !B"
    body = f"""%in_a = gpu.subgroup_mma_load_matrix %a[%c0, %c0] {{leadDimension = {k} : index}}
            : !a -> !A
        %in_b = gpu.subgroup_mma_load_matrix %b[%c0, %c0] {{leadDimension = {k} : index, transpose}}
            : !b -> !B
        %in_c = gpu.subgroup_mma_load_matrix %c[%c0, %c0] {{leadDimension = {n} : index}} : !c -> !C
        {addend}
        %left = gpu.subgroup_mma_elementwise add{suffix} %in_a, {"%in_a" if is_f64 else "%ones"}
            : (!A, !A) -> !A
        {rewrite}
        %twice = gpu.subgroup_mma_elementwise add{suffix} %in_c, %in_c : (!C, !C) -> !C
        %sum = gpu.subgroup_mma_compute %left, %right, %twice {{b_transpose}} : !A, !B -> !C
        gpu.subgroup_mma_store_matrix %sum, %d[%c0, %c0] {{leadDimension = {m} : index, transpose}}
            : !C, !d"""
    d = ((a + (a if is_f64 else 1)) @ b + 2 * c).astype(c.dtype).T.copy()
    inputs = {"a": a.astype(stored), "b": b.T.astype(stored, order="C"), "c": c}
    return program(launch(body, [32]), {"d": d}, aliases, **inputs)


@case(("f16",), sweeps=[("i32",), ("f32",)])
def wmma_elementwise(rng, element):
    x, y = rng.choice([-8, -4, -1, 1, 2, 4], (2, 16, 16)).astype(DTYPES[element])
    if element == "i32":
        unsigned = (x.view(np.uint32) // y.view(np.uint32)).view(np.int32)
        results = {"addi": x + y, "subi": x - y, "muli": x * y, "negates": -x}
        results |= {"divs": np.trunc(x / y).astype(np.int32), "divu": unsigned}
    else:
        x[0, 0] = y[1, 1] = np.nan
        results = {"addf": x + y, "subf": x - y, "mulf": x * y, "divf": x / y, "negatef": -x}
        results |= {"maxf": np.maximum(x, y), "minf": np.minimum(x, y)}
        results |= {"extf": x.astype(np.float32)} if element == "f16" else {}
    access = "[%c0, %c0] {leadDimension = 16 : index}"
    body = "".join(
        f"%in_{v} = gpu.subgroup_mma_load_matrix %{v}{access} : !x -> !C\n" for v in "xy"
    )
    for name in results:
        given = "%in_x : (!C)" if name.startswith(("neg", "ext")) else "%in_x, %in_y : (!C, !C)"
        kind = matrix((16, 16), "f32", "C") if name == "extf" else "!C"
        body += f"""%by_{name} = gpu.subgroup_mma_elementwise {name} {given} -> {kind}
            gpu.subgroup_mma_store_matrix %by_{name}, %{name}{access} : {kind}, !{name}\n"""
    aliases = f"!C = {matrix((16, 16), element, 'C')}"
    return program(launch(body, [32]), results, aliases, x=x, y=y)


def by_lane(values, per_register):
    """A quad shares a row of each tile of 8 rows, and registers go down before they go across."""
    tiles = values.reshape(len(values) // 8, 8, -1, 4, per_register)
    return tiles.transpose(1, 3, 2, 0, 4).reshape(32, -1, per_register)


def mma_sync_of(a, b, c, product, element, sums, op, **inputs):
    """`op` has the words around the attributes. Operands travel as 32- or 64-bit numbers."""
    per_register = max(32 // int(element.lstrip("subif")), 1)
    is_float = "f" in element
    wide = "f64" if is_float else "i32"
    fragments = {"a": by_lane(a, per_register), "b": by_lane(b.T, per_register), "c": by_lane(c, 2)}
    body, kinds = "", []
    for name, values in fragments.items():
        own = sums if name == "c" else element
        loaded, narrow, kind = (
            "vector<{}x{}x{}>".format(*values.shape[1:], each)
            for each in (wide, own.lstrip("su"), own)
        )
        convert = "builtin.unrealized_conversion_cast" if own == wide else f"arith.trunc{wide[0]}"
        body += f"""%wide_{name} = vector.load %{name}[%tx, %c0, %c0] : !{name}, {loaded}
            %narrow_{name} = {convert} %wide_{name} : {loaded} to {narrow}
            %in_{name} = builtin.unrealized_conversion_cast %narrow_{name} : {narrow} to {kind}\n"""
        kinds.append(kind)
    attributes = f"mmaShape = [{len(c)}, 8, {len(b)}]" + ", tf32Enabled" * (element == "f32")
    body += f"""{op[0]} {{{attributes}{op[1]}}} : ({", ".join(kinds)}) -> {kinds[2]}
        vector.store %sum, %d[%tx, %c0, %c0] : !d, {kinds[2]}"""
    inputs |= {name: each.astype("f8" if is_float else "i4") for name, each in fragments.items()}
    d = by_lane(product + c, 2).astype(DTYPES[sums])
    return program(launch(body, [32]), {"d": d}, **inputs)


@case(
    ("ui8", "i32", 16, 32),
    sweeps=[
        *[("f16", sums, 16, k) for sums in ("f16", "f32") for k in (8, 16)],
        *[("bf16", "f32", 16, k) for k in (8, 16)],
        *[("f32", "f32", 16, k) for k in (4, 8)],
        *[("f64", "f64", *sizes) for sizes in [(8, 4), (16, 4), (16, 8), (16, 16)]],
        *[("i8", "i32", *sizes) for sizes in [(8, 16), (16, 16), (16, 32)]],
        *[("i4", "i32", *sizes) for sizes in [(8, 32), (16, 32), (16, 64)]],
        *[("si8", "i32", 8, 16), ("ui4", "i32", 16, 32)],
    ],
)
def mma_sync(rng, element, sums, m, k):
    a, b = operands(rng, element, (m, k), (k, 8))
    op = "%sum = nvgpu.mma.sync(%in_a, %in_b, %in_c)", ""
    return mma_sync_of(a, b, small_integers(rng, (m, 8), int), a @ b, element, sums, op)


@case(
    ("bf16", "f32", 32, 1),
    sweeps=[
        *[("f16", sums, k, 0) for sums in ("f16", "f32") for k in (16, 32)],
        *[("f32", "f32", 8, 1), ("f32", "f32", 16, 0), ("i8", "i32", 32, 1), ("ui8", "i32", 64, 0)],
        *[("i4", "i32", 64, 1), ("i4", "i32", 128, 0)],
    ],
)
def mma_sp_sync(rng, element, sums, k, selector):
    """Every row keeps the second half of each group. Unselected lanes name the first half."""
    a, b = operands(rng, element, (16, k // 2), (k, 8))
    half = {"f32": 1, "i4": 4}.get(element, 2)
    kept = b.reshape(-1, 2, half, 8)[:, 1].reshape(-1, 8)
    # Four bits describe a group, and a quad describes two rows.
    lanes = k // (2 * half) * 4 * 2 // 32
    chosen = np.arange(32) % 4 // lanes == selector
    meta = np.where(chosen, 0xEEEE, 0x4444).astype(np.uint16).view(np.int16)
    words = """%word = memref.load %meta[%tx] : !meta
        %words = vector.broadcast %word : i16 to vector<2xi16>
        %sum = nvgpu.mma.sp.sync(%in_a, %in_b, %in_c) metadata(%words)"""
    op = words, f", sparsitySelector = {selector} : i32"
    c = small_integers(rng, (16, 8), int)
    return mma_sync_of(a, b, c, a @ kept, element, sums, op, meta=meta)


@case(
    ("f16", 128, 16, 128, "", 1),
    ("bf16", 64, 8, 16, "", 0, "affine"),
    sweeps=[
        ("f16", 128, 128, 64, "transposeB", 0),
        ("bf16", 64, 192, 32, "transposeB", 0),
        ("f16", 128, 72, 128, "transposeA, transposeB", 1),
        ("bf16", 64, 256, 16, "", 0),
        ("f8E4M3FN", 128, 24, 256, "", 0),
        ("tf32", 64, 8, 64, "", 0),
    ],
)
def warpgroup_mma(rng, element, m, n, k, transposes, warpgroup, dialect="scf"):
    """Adds the product twice, in a loop. The block has two axes, and no wait precedes the store."""
    a, b = operands(rng, element, (m, k), (k, n))
    stored = {"a": a.T if "A" in transposes else a, "b": b if "B" in transposes else b.T}
    width = 128 // (itemsize := np.dtype(DTYPES[element]).itemsize)
    aliases = f"""!group = {BARRIERS} !bytes = memref<?xi8, {SHARED}>
        !sums = !nvgpu.warpgroup.accumulator<fragmented = vector<{m}x{n}xf32>>\n"""
    maps = views = loads = ""
    offset, held = 0, element.replace("tf32", "f32")
    for (name, tile), shape in zip(stored.items(), [f"{m}x{k}", f"{k}x{n}"], strict=True):
        rows, columns = tile.shape
        aliases += f"""!box_{name} = memref<{rows}x{width}x{held}, {SHARED}>
            !map_{name} = {tensor_map(f"!box_{name}", "swizzle_128b")}
            !tile_{name} = memref<{shape}x{held}, {SHARED}>
            !in_{name} = !nvgpu.warpgroup.descriptor<tensor = memref<{shape}x{element}, 3>>\n"""
        maps += f"""%any_{name} = memref.cast %{name} : !{name} to memref<*xi{8 * itemsize}>
            %map_{name} = nvgpu.tma.create.descriptor %any_{name} box[%c{rows}, %c{width}]
                : memref<*xi{8 * itemsize}> -> !map_{name}\n"""
        views += f"""%tile_{name} = memref.view %bytes[%c{offset}][] : !bytes to !tile_{name}
            %in_{name} = nvgpu.warpgroup.generate.descriptor %tile_{name}, %map_{name}
                : !tile_{name}, !map_{name} -> !in_{name}\n"""
        for column in range(0, columns, width):
            loads += f"""%at{offset} = memref.view %bytes[%c{offset}][] : !bytes to !box_{name}
                nvgpu.tma.async.load %map_{name}[%c{column}, %c0], %full[%c0] to %at{offset}
                    : !map_{name}, !group -> !box_{name}\n"""
            offset += rows * 128
    turns = "0 to %ny" if dialect == "affine" else f"%c0 to %ny step %c{warpgroup + 1}"
    body = f"""%bytes = gpu.dynamic_shared_memory : !bytes
        %full = nvgpu.mbarrier.create -> !group
        %number = arith.addi %tx, %ty : index
        %leads = arith.cmpi eq, %number, %c0 : index
        scf.if %leads {{
          nvgpu.mbarrier.init %full[%c0], %c1 : !group
          nvgpu.mbarrier.arrive.expect_tx %full[%c0], %c{offset} : !group
          {loads}
        }}
        gpu.barrier
        %even = arith.constant false
        nvgpu.mbarrier.try_wait.parity %full[%c0], %even, %c1000 : !group
        %multiplies = arith.cmpi uge, %ty, %c{2 * warpgroup} : index
        scf.if %multiplies {{
          {views}
          %zeros = nvgpu.warpgroup.mma.init.accumulator -> !sums
          %total = {dialect}.for %turn = {turns} iter_args(%sum = %zeros) -> !sums {{
            %next = nvgpu.warpgroup.mma %in_a, %in_b, %sum {{{transposes}}}
                : !in_a, !in_b, !sums -> !sums
            {dialect}.yield %next : !sums
          }}
          nvgpu.warpgroup.mma.store %total, %d : !sums to !d
        }}"""
    text = f"{maps} %size = arith.constant {offset} : i32\n" + launch(
        body, (64, 2 * warpgroup + 2), extra="dynamic_shared_memory_size %size"
    )
    inputs = {
        name: tile.astype(DTYPES[element], order="C").view(f"i{itemsize}")
        for name, tile in stored.items()
    }
    return program(text, {"d": 2 * (a @ b).astype(np.float32)}, aliases, **inputs)


@case()
def wmma_from_registered_host_arrays(rng):
    """Neither a global nor the stack states an alignment, and bytes lie between the matrices."""
    x, kind = small_integers(rng, (16, 16), np.float32), matrix((16, 16), "f32", "C")
    aliases = """memref.global "private" @byte : memref<1xi8> = uninitialized
        memref.global "private" @m : !x = uninitialized"""
    body = "%byte = memref.get_global @byte : memref<1xi8> %from = memref.get_global @m : !x\n"
    body += "%other = memref.alloca() : memref<1xi8> %to = memref.alloca() : !x\n"
    for name in "byte", "from", "other", "to":
        ranked, element = ("!x", "f32") if name in ("from", "to") else ("memref<1xi8>", "i8")
        body += f"""%any_{name} = memref.cast %{name} : {ranked} to memref<*x{element}>
            gpu.host_register %any_{name} : memref<*x{element}>\n"""
    access = "[%c0, %c0] {leadDimension = 16 : index}"
    kernel = f"""%m = gpu.subgroup_mma_load_matrix %from{access} : !x -> {kind}
        gpu.subgroup_mma_store_matrix %m, %to{access} : {kind}, !x"""
    body += f"""memref.copy %x, %from : !x to !x
        {launch(kernel, [32])}
        memref.copy %to, %y : !x to !y"""
    return program(body, {"y": x}, aliases, x=x)
