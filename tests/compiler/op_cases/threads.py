"""IDs and sizes, and the ops that move values between threads."""

import numpy as np

from tests.compiler.mlir_text import launch
from tests.compiler.op_cases.case import SHARED, case, per_thread, program

AXES = list(enumerate("xyz"))


def as_i32(*numbers):
    return "".join(f"%i{n} = arith.constant {n} : i32\n".replace("i-", "im") for n in numbers)


@case()
def ids_and_sizes(rng):
    grid, block, cluster = np.array([4, 3, 2]), np.array([5, 4, 2]), np.array([2, 1, 2])
    position = np.indices(grid * block).reshape(3, -1).T
    block_id, thread_id = np.divmod(position, block)
    number = thread_id @ [1, 5, 20]
    by_axis = {
        "thread_id": thread_id,
        "block_id": block_id,
        "global_id": position,
        "cluster_id": block_id // cluster,
        "cluster_block_id": block_id % cluster,
        "block_dim": block,
        "grid_dim": grid,
        "cluster_dim": grid // cluster,
        "cluster_dim_blocks": cluster,
    }
    queries = {
        **{f"gpu.{op} {axis}": all_[..., n] for op, all_ in by_axis.items() for n, axis in AXES},
        **{f"arith.addi %k{axis}, %c0 : index": cluster[n] for n, axis in AXES},
        **{f"arith.addi %c{axis}, %c0 : index": by_axis["cluster_id"][:, n] for n, axis in AXES},
        "gpu.thread_id x upper_bound 5": thread_id[:, 0],
        "gpu.grid_dim x upper_bound 4294967295": 4,
        "gpu.lane_id": number % 32,
        "gpu.subgroup_id : index": number // 32,
        "gpu.num_subgroups : index": 2,
        "gpu.subgroup_size : index": 32,
    }
    body = "".join(
        f"%{a} = affine.apply affine_map<()[b, t] -> (b * {block[n]} + t)>()[%b{a}, %t{a}]\n"
        for n, a in AXES
    ) + "".join(
        f"""%q{n} = {query}
        %w{n} = arith.index_cast %q{n} : index to i32
        memref.store %w{n}, %out[%c{n}, %x, %y, %z] : !out\n"""
        for n, query in enumerate(queries)
    )
    text = f"""gpu.launch clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c1, %kz = %c2)
        blocks(%bx, %by, %bz) in (%gx = %c4, %gy = %c3, %gz = %c2)
        threads(%tx, %ty, %tz) in (%nx = %c5, %ny = %c4, %nz = %c2) {{ {body} gpu.terminator }}"""
    out = np.array([np.broadcast_to(each, len(position)) for each in queries.values()], np.int32)
    return program(text, {"out": out.reshape(-1, *grid * block)})


@case(("int32",), sweeps=[("float16",), ("float64",), ("int8",)])
def broadcasts(rng, dtype):
    """The second warp is partial."""
    x, thread = rng.permutation(100)[:43].astype(dtype), np.arange(43)
    first, odd = thread & 32, thread % 2 == 1

    def where_odd(kind):
        return f"""%r = scf.if %odd -> !t {{
              {as_i32(5)} %b = gpu.subgroup_broadcast %v, {kind} : !t
              scf.yield %b : !t
            }} else {{
              %b = gpu.subgroup_broadcast %v, first_active_lane : !t
              scf.yield %b : !t
            }}"""

    # Lane n leaves after n + 1 turns, in the last of which it is the first that is active.
    in_a_loop = """%turns = arith.addi %lane, %c1 : index
        %r = scf.for %turn = %c0 to %turns step %c1 iter_args(%last = %v) -> !t {
          %b = gpu.subgroup_broadcast %v, first_active_lane : !t
          scf.yield %b : !t
        }"""
    by_warp = """%warp = gpu.subgroup_id : index
        %n = arith.index_cast %warp : index to i32
        %r = gpu.subgroup_broadcast %v, specific_lane %n : !t"""
    rows = [
        ("%r = gpu.subgroup_broadcast %v, first_active_lane : !t", x[first]),
        (where_odd("first_active_lane"), x[first + odd]),
        (where_odd("specific_lane %i5"), x[first + 5 * odd]),
        (in_a_loop, x),
        (by_warp, x[first + thread // 32]),
    ]
    return per_thread(x, rows)


@case()
def broadcasts_of_any_type(rng):
    x = rng.integers(0, 2**62, 35)
    chosen = x[np.arange(35) & 32 | 2]
    view = "memref<i64, strided<[], offset: ?>>"
    cube = "vector<2x2x2xi8>"
    # For each type: from %v to %a, and from %b to %r; and the bits that it keeps.
    trips = {
        "index": ("arith.index_cast %v : i64 to T", "arith.index_cast %b : T to i64", 64),
        "i1": ("arith.trunci %v : i64 to T", "arith.extui %b : T to i64", 1),
        "i45": ("arith.trunci %v : i64 to T", "arith.extui %b : T to i64", 45),
        "i128": ("arith.extui %v : i64 to T", "arith.trunci %b : T to i64", 64),
        "vector<4xbf16>": ("llvm.bitcast %v : i64 to T", "llvm.bitcast %b : T to i64", 64),
        "vector<64xi1>": ("llvm.bitcast %v : i64 to T", "llvm.bitcast %b : T to i64", 64),
        "vector<i64>": ("vector.broadcast %v : i64 to T", "vector.extract %b[] : i64 from T", 64),
        "!llvm.ptr": ("llvm.inttoptr %v : i64 to T", "llvm.ptrtoint %b : T to i64", 64),
        view: ("memref.subview %x[%i] [1] [1] : !x to T", "memref.load %b[] : T", 64),
        "f8E5M2": (
            "arith.trunci %v : i64 to i8; arith.bitcast %_ : i8 to T",
            "arith.bitcast %b : T to i8; arith.extui %_ : i8 to i64",
            8,
        ),
        cube: (
            "llvm.bitcast %v : i64 to vector<8xi8>; vector.shape_cast %_ : vector<8xi8> to T",
            "vector.shape_cast %b : T to vector<8xi8>; llvm.bitcast %_ : vector<8xi8> to i64",
            64,
        ),
        "complex<f64>": (
            "arith.bitcast %v : i64 to f64; complex.create %_, %_ : T",
            "complex.im %b : T; arith.bitcast %_ : f64 to i64",
            64,
        ),
    }

    def chain(name, steps):
        *first, last = steps.replace("%_", f"%{name}0").split("; ")
        return "".join(f"%{name}0 = {step}\n" for step in first) + f"%{name} = {last}\n"

    middle = f"{as_i32(2)} %b = gpu.subgroup_broadcast %a, specific_lane %i2 : T\n"
    rows = [
        ((chain("a", to) + middle + chain("r", back)).replace("T", kind), chosen & mask)
        for kind, (to, back, bits) in trips.items()
        for mask in [2 ** min(bits, 63) - 1]
    ]
    return per_thread(x, rows)


@case(("float16",), sweeps=[("float32",), ("int64",), ("int8",)])
def shuffles_and_rotations(rng, dtype):
    x, lane = rng.permutation(32).astype(dtype) + 1, np.arange(32)
    x = x << 33 | x if dtype == "int64" else x
    sources = {"xor": np.bitwise_xor, "up": np.subtract, "down": np.add, "idx": lambda _, n: n}
    zero = "0.0" if "float" in dtype else "0"

    def row(op, source, width):
        text = f"""%moved, %valid = {op} : !t
            %zero = arith.constant {zero} : !t
            %r = arith.select %valid, %moved, %zero : !t"""
        return text, x[source % 32] * ((lane < width) & (source >= 0) & (source < width))

    rows = [
        (as_i32(offset, width) + text, expected)
        for mode, source in sources.items()
        for offset, width in [(3, 32), (3, 12), (33, 32), (-2, 32)]
        for op in [f"gpu.shuffle {mode} %v, %i{offset}, %i{width}".replace("i-", "im")]
        for text, expected in [row(op, source(lane, offset), width)]
    ]
    rows += [row(f"gpu.rotate %v, 3, {width}", (lane + 3) % width, width) for width in (8, 32)]
    return per_thread(x, rows)


@case()
def reductions(rng):
    x, thread = rng.integers(0, 99, 40, np.int32), np.arange(40)

    def sums(groups):
        return np.bincount(groups, x)[groups]

    divergent = """%r = scf.if %odd -> i32 {
          %s = gpu.subgroup_reduce add %v cluster(size = 8) : (i32) -> i32
          scf.yield %s : i32
        } else {
          %s = gpu.subgroup_reduce add %v cluster(size = 8) : (i32) -> i32
          scf.yield %s : i32
        }"""
    of_vectors = """%pair = vector.broadcast %v : i32 to vector<3xi32>
        %s = gpu.subgroup_reduce add %pair : (vector<3xi32>) -> vector<3xi32>
        %r = vector.extract %s[2] : i32 from vector<3xi32>"""
    of_bits = """%s = gpu.all_reduce or %odd {} : (i1) -> i1
        %r = arith.extui %s : i1 to i32"""
    by_region = """%r = gpu.all_reduce %v {
        ^bb0(%a: i32, %b: i32):
          %s = arith.xori %a, %b : i32
          gpu.yield %s : i32
        } : (i32) -> i32"""
    strided = "%r = gpu.subgroup_reduce add %v cluster(size = 4, stride = 4) : (i32) -> i32"
    rows = [
        (divergent, sums(thread & ~6)),
        (of_vectors, sums(thread // 32)),
        (strided, sums(thread & ~12)),
        (of_bits, 1),
        (by_region, np.bitwise_xor.reduce(x)),
    ]
    return per_thread(x, rows, (8, 5))


@case((4,), sweeps=[(32,)])
def on_lane_0(rng, size):
    """Two warps, whose lanes number themselves backwards."""
    x = rng.integers(0, 999, (64, 2), np.int32)
    by_id = x.reshape(-1, size, 2)[:, ::-1]
    square, own = f"vector<4x{size // 2}xi32>", "vector<2x1xi32>"
    flat, pair = f"vector<{2 * size}xi32>", "vector<2xi32>"
    body = f"""%id = affine.apply affine_map<()[t] -> ({size - 1} - t mod {size})>()[%tx]
        %group = arith.divui %tx, %c{size} : index
        %v = vector.load %x[%tx, %c0] : !x, {pair}
        %r:2 = gpu.warp_execute_on_lane_0(%id)[{size}] args(%v, %tx : {pair}, index)
            -> ({own}, index) {{
        ^bb0(%all: {flat}, %leader: index):
          %sum = vector.reduction <add>, %all : {flat} into i32
          memref.store %sum, %sums[%group] : !sums
          %square = vector.shape_cast %all : {flat} to {square}
          gpu.yield %square, %leader : {square}, index
        }}
        %block = vector.shape_cast %r#0 : {own} to {pair}
        vector.store %block, %blocks[%tx, %c0] : !blocks, {pair}
        %sum = memref.load %sums[%group] : !sums
        memref.store %sum, %seen[%tx, %c0] : !seen
        %leader = arith.index_cast %r#1 : index to i32
        memref.store %leader, %seen[%tx, %c1] : !seen"""
    sums = by_id.sum(axis=(1, 2), dtype=np.int32)
    blocks = by_id.reshape(-1, 2, 2, size // 2).swapaxes(2, 3).reshape(-1, size, 2)[:, ::-1]
    seen = np.stack([sums.repeat(size), np.arange(64, dtype=np.int32) | size - 1], axis=1)
    expected = {"sums": sums, "blocks": blocks.reshape(64, 2), "seen": seen}
    return program(launch(body, [64]), expected, x=x)


@case()
def shared_and_private_memory(rng):
    """A public helper with a kernel's op, and printf with conversions of other sizes."""
    x = rng.integers(0, 999, 40, np.int32)
    tile, own = f"memref<40xi32, {SHARED}>", "memref<2xi32, #gpu.address_space<private>>"
    helper = """func.func @mirror() -> index {
          %t = gpu.thread_id x
          %last = arith.constant 39 : index
          %r = arith.subi %last, %t : index
          return %r : index
        }"""
    body = rf"""%bytes = gpu.dynamic_shared_memory : memref<?xi8, {SHARED}>
        %dynamic = memref.view %bytes[%c16][] : memref<?xi8, {SHARED}> to {tile}
        %v = memref.load %x[%tx] : !x
        %slot = arith.remui %tx, %c2 : index
        memref.store %v, %static[%tx] : {tile}
        memref.store %v, %dynamic[%tx] : {tile}
        memref.store %v, %own[%slot] : {own}
        gpu.barrier
        %other = func.call @mirror() : () -> index
        %a = memref.load %static[%other] : {tile}
        %b = memref.load %dynamic[%other] : {tile}
        %c = memref.load %own[%slot] : {own}
        %ab = arith.muli %a, %b : i32
        %size = memref.dim %bytes, %c0 : memref<?xi8, {SHARED}>
        %d = arith.index_cast %size : index to i32
        %cd = arith.addi %c, %d : i32
        %r = arith.addi %ab, %cd : i32
        memref.store %r, %y[%tx] : !y
        %leads = arith.cmpi eq, %tx, %c0 : index
        scf.if %leads {{
          %short = arith.constant -7 : i16
          %half = arith.constant 1.5 : bf16
          gpu.printf "%d %lld %u%% %*d|%.1f\n", %c5000000000, %short, %leads, %c3, %tx, %half
            : index, i16, i1, index, index, bf16
        }}"""
    extra = f"dynamic_shared_memory_size %i176 workgroup(%static: {tile}) private(%own: {own})"
    text = as_i32(176) + launch(body, [40], extra=extra)
    return program(text, {"y": x[::-1] ** 2 + x + 176}, helper, "5000000000 -7 1%   0|1.5\n", x=x)


@case()
def reciprocals(rng):
    x = 2.0 ** rng.integers(-9, 9, 4).astype(np.float32)
    rows = [
        (
            f"""%all = vector.broadcast %v : f32 to {kind}
            %inverse = nvgpu.rcp %all {{rounding = approx, ftz}} : {kind}
            %r = vector.extract %inverse[{at}] : f32 from {kind}""",
            1 / x,
        )
        for kind, at in [("vector<3xf32>", "2"), ("vector<2x3xf32>", "1, 2")]
    ]
    return per_thread(x, rows)
