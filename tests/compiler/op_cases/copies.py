"""`cp.async`, `ldmatrix`, mbarriers and TMA."""

import numpy as np

from tests.compiler.mlir_text import launch
from tests.compiler.op_cases.case import SHARED, case, program

BARRIERS = f"!nvgpu.mbarrier.group<memorySpace = {SHARED}, num_barriers = 2>"


def tensor_map(tile, swizzle="none", oob="zero"):
    modes = f"swizzle = {swizzle}, l2promo = l2promo_128b, oob = {oob}, interleave = none"
    return f"!nvgpu.tensormap.descriptor<tensor = {tile}, {modes}>"


@case()
def async_copies_and_ldmatrix(rng):
    """Each thread copies a row, of which it reads its number modulo 9 elements."""
    x = rng.integers(1, 999, (32, 8)).astype(np.float16)
    tile = f"memref<32x8xf16, {SHARED}>"
    body = f"""%count = arith.remui %tx, %c9 : index
        %copy = nvgpu.device_async_copy %x[%tx, %c0], %tile[%tx, %c0], 8, %count {{bypassL1}}
            : !x to {tile}
        %group = nvgpu.device_async_create_group %copy
        %empty = nvgpu.device_async_create_group
        nvgpu.device_async_wait %group {{numGroups = 1 : i32}}
        gpu.barrier\n"""
    matrices = (x * (np.arange(8) < np.arange(32)[:, None] % 9)).reshape(4, 8, 8)
    expected = {}
    for name, count, transpose in ("one", 1, False), ("two", 2, True), ("four", 4, False):
        kind = f"vector<{count}x2xf16>"
        body += f"""%m{count} = nvgpu.ldmatrix %tile[%tx, %c0]
                {{numTiles = {count} : i32, transpose = {str(transpose).lower()}}}
                : {tile} -> {kind}
            vector.store %m{count}, %{name}[%tx, %c0, %c0] : !{name}, {kind}\n"""
        read = (matrices.swapaxes(1, 2) if transpose else matrices)[:count]
        expected[name] = read.reshape(count, 32, 2).swapaxes(0, 1).copy()
    return program(launch(body, [32], extra=f"workgroup(%tile: {tile})"), expected, x=x)


@case()
def mbarriers(rng):
    """The group is one of two, chosen at run time, and goes to a helper."""
    helper = """func.func @prepare(%group: !group, %number: index, %count: index) -> !group {
          nvgpu.mbarrier.init %group[%number], %count : !group
          return %group : !group
        }"""
    body = """%one = nvgpu.mbarrier.create -> !group
        %other = nvgpu.mbarrier.create -> !group
        %given = memref.load %y[%c0] : !y
        %which = arith.trunci %given : i32 to i1
        %chosen = arith.select %which, %one, %other : !group
        %group = func.call @prepare(%chosen, %c1, %c4) : (!group, index, index) -> !group
        %early = nvgpu.mbarrier.arrive.nocomplete %group[%c1], %c3
            : !group -> !nvgpu.mbarrier.token
        %before = nvgpu.mbarrier.test.wait %group[%c1], %early : !group, !nvgpu.mbarrier.token
        %last = nvgpu.mbarrier.arrive %group[%c1] : !group -> !nvgpu.mbarrier.token
        %after = nvgpu.mbarrier.test.wait %group[%c1], %last : !group, !nvgpu.mbarrier.token
        %first = nvgpu.mbarrier.get %other[%c0] : !group -> i32
        %second = nvgpu.mbarrier.get %group[%c1] : !group -> i32
        %r0 = arith.extui %before : i1 to i32
        %r1 = arith.extui %after : i1 to i32
        %r2 = arith.subi %second, %first : i32\n"""
    body += "".join(f"memref.store %r{n}, %y[%c{n}] : !y\n" for n in range(3))
    return program(
        launch(body), {"y": np.array([0, 1, 8], np.int32)}, f"!group = {BARRIERS} {helper}"
    )


@case()
def tma(rng):
    """One block loads a box that overhangs into both blocks of a cluster, and each stores it."""
    x = rng.random((6, 8), np.float32)
    aliases = f"""!group = {BARRIERS} !tile = memref<4x8xf32, 3> !map = {tensor_map("!tile")}
        memref.global "private" @tile : !tile"""
    maps = "".join(
        f"""%any_{name} = memref.cast %{name} : !{name} to memref<*xf32>
        %map_{name} = nvgpu.tma.create.descriptor %any_{name} box[%c4, %c8] : memref<*xf32> -> !map
        """
        for name in "xy"
    )
    body = """%tile = memref.get_global @tile : !tile
        %group = nvgpu.mbarrier.create -> !group
        %leads = arith.cmpi eq, %tx, %c0 : index
        %issues = arith.cmpi eq, %bx, %c0 : index
        %both = arith.constant 3 : i16
        %even = arith.constant false
        nvgpu.tma.fence.descriptor %map_x : !map
        nvgpu.tma.prefetch.descriptor %map_x : !map
        nvgpu.tma.prefetch.descriptor %map_y, predicate = %issues : !map
        nvgpu.mbarrier.init %group[%c0], %c1, predicate = %leads : !group
        nvgpu.mbarrier.arrive.expect_tx %group[%c0], %c128, predicate = %leads : !group
        nvvm.fence.mbarrier.init
        nvvm.cluster.arrive
        nvvm.cluster.wait
        nvgpu.tma.async.load %map_x[%c0, %c4], %group[%c0] to %tile multicast_mask = %both,
            predicate = %issues : !map, !group -> !tile
        nvgpu.mbarrier.try_wait.parity %group[%c0], %even, %c1000 : !group
        %row = arith.muli %bx, %c4 : index
        nvgpu.tma.async.store %tile to %map_y[%c0, %row], predicate = %leads : !tile -> !map
        nvvm.cp.async.bulk.commit.group
        nvvm.cp.async.bulk.wait_group 0
        nvvm.cluster.arrive
        nvvm.cluster.wait"""
    clusters = "clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c1, %kz = %c1) blocks("
    text = maps + launch(body, blocks=2).replace("blocks(", clusters)
    box = np.pad(x[4:], [(0, 2), (0, 0)])
    return program(text, {"y": np.tile(box, (2, 1))}, aliases, x=x, y=np.ones((8, 8), np.float32))


@case(
    ("attribution", "cp.async"),
    ("attribution", "tma"),
    ("global", "tma"),
    sweeps=[("global", "cp.async")],
)
def a_tile_after_an_odd_array(rng, home, copy):
    """Neither states an alignment. The tile's 48 bytes are no multiple of what TMA needs."""
    x = rng.random((3, 4), np.float32)
    aliases = f"""!odd = memref<3xf32, {SHARED}> !tile = memref<3x4xf32, {SHARED}>
        !group = {BARRIERS} !map = {tensor_map("!tile")}\n"""
    host = body = extra = ""
    if home == "global":
        for name in "odd", "tile":
            aliases += f'memref.global "private" @{name} : !{name}\n'
            body += f"%{name} = memref.get_global @{name} : !{name}\n"
    else:
        extra = "workgroup(%odd: !odd, %tile: !tile)"
    if copy == "tma":
        host = """%any = memref.cast %x : !x to memref<*xf32>
            %map = nvgpu.tma.create.descriptor %any box[%c3, %c4] : memref<*xf32> -> !map\n"""
        body += """%full = nvgpu.mbarrier.create -> !group
            %even = arith.constant false
            nvgpu.mbarrier.init %full[%c0], %c1 : !group
            nvgpu.mbarrier.arrive.expect_tx %full[%c0], %c48 : !group
            nvgpu.tma.async.load %map[%c0, %c0], %full[%c0] to %tile : !map, !group -> !tile
            nvgpu.mbarrier.try_wait.parity %full[%c0], %even, %c1000 : !group\n"""
    else:
        body += """scf.for %i = %c0 to %c3 step %c1 {
              %copy = nvgpu.device_async_copy %x[%i, %c0], %tile[%i, %c0], 4 : !x to !tile
            }
            %group = nvgpu.device_async_create_group
            nvgpu.device_async_wait %group\n"""
    body += """linalg.copy ins(%z : !z) outs(%odd : !odd)
        linalg.copy ins(%tile : !tile) outs(%y : !y)"""
    text = host + launch(body, extra=extra)
    return program(text, {"y": x}, aliases, x=x, z=np.ones(3, np.float32))
