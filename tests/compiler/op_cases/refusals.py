"""Programs that are refused. Each has its culprit on the line that ends in `// here`."""

import re
from typing import NamedTuple

from tests.compiler.mlir_text import launch, main
from tests.compiler.op_cases.case import SHARED
from tests.compiler.op_cases.copies import BARRIERS, tensor_map
from tests.compiler.op_cases.host import ONE_THREAD, ptx_object
from tests.compiler.op_cases.tensor_cores import matrix

OPAQUE = "builtin.unrealized_conversion_cast"
ALIASES = f"""!group = {BARRIERS} !tile = memref<64x64xf16, {SHARED}> !row = memref<64xf32>
    !map = {tensor_map("!tile", "swizzle_128b")} !plain = {tensor_map("!tile")}
    !A = {matrix((16, 16), "f16", "A")} !C = {matrix((16, 16), "f32", "C")}
    !sp = !gpu.sparse.spmat_handle !dn = !gpu.sparse.dntensor_handle
    !gemm = !gpu.sparse.spgemmop_handle !token = !nvgpu.device.async.token\n"""


class Refusal(NamedTuple):
    op: str
    text: str
    message: str
    arch: str | None = None


def _marked(op):
    """`%{T}` is some value of the type T."""
    kinds = list(dict.fromkeys(re.findall(r"%\{(.*?)\}", op)))
    given = "".join(f"%v{n} = {OPAQUE} to {kind}\n" for n, kind in enumerate(kinds))
    line = " ".join(re.sub(r"%\{(.*?)\}", lambda kind: f"%v{kinds.index(kind[1])}", op).split())
    return re.findall(r"(?<![!#])\b(?:nv)?gpu\.[\w.]+", line)[0], f"{given}{line} // here\n"


def on_host(op, message, symbols=""):
    name, body = _marked(op)
    text = main(body).replace("func.func", "module attributes {gpu.container_module} { func.func")
    return Refusal(name, f"{ALIASES}{text}{symbols}}}", message)


def in_kernel(op, message, arch=None, setup=""):
    name, body = _marked(op)
    if op.startswith("%r ="):
        kind = re.split(r"-> | : ", op)[-1]
        body += f'%used = {OPAQUE} %r : {kind} to i1 cf.assert %used, "so that no pass drops it"'
    return Refusal(name, ALIASES + main(launch(setup + body)), message, arch)


def _generic(name, operands, results, attributes=""):
    values = ", ".join(f"%{{{kind}}}" for kind in operands.split())
    kinds = ", ".join(operands.split())
    return f'"gpu.{name}"({values}) {attributes} : ({kinds}) -> ({results})'


_SIZES, _ARRAYS, _F32 = "index index index", "!row !row !row", "computeType = f32"
_CUSPARSE = [
    ("create_2to4_spmat", "index index !row", "!sp"),
    ("create_bsr", f"{_SIZES} index index {_ARRAYS}", "!sp"),
    ("create_coo", f"{_SIZES} {_ARRAYS}", "!sp"),
    ("create_coo_aos", f"{_SIZES} !row !row", "!sp"),
    ("create_csc", f"{_SIZES} {_ARRAYS}", "!sp"),
    ("create_csr", f"{_SIZES} {_ARRAYS}", "!sp"),
    ("create_dn_tensor", "!row index", "!dn", "{operandSegmentSizes = array<i32: 0, 1, 1>}"),
    ("destroy_dn_tensor", "!dn", ""),
    ("destroy_sp_mat", "!sp", ""),
    ("sddmm", "!dn !dn !sp !row", "", f"{{{_F32}}}"),
    ("sddmm_buffer_size", "!dn !dn !sp", "index", f"{{{_F32}}}"),
    ("set_csr_pointers", f"!sp {_ARRAYS}", ""),
    ("spgemm_copy", "!gemm !sp !sp !sp", "", f"{{{_F32}}}"),
    ("spgemm_create_descr", "", "!gemm"),
    ("spgemm_destroy_descr", "!gemm", ""),
    (
        *("spgemm_work_estimation_or_compute", "!gemm !sp !sp !sp index !row", "index"),
        f"{{{_F32}, kind = #gpu<spgemm_work_estimation_or_compute_kind COMPUTE>}}",
    ),
    ("spmat_get_size", "!sp", "index, index, index"),
    (
        *("spmm", "!sp !dn !dn !row", ""),
        f"{{{_F32}, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1>}}",
    ),
    (
        *("spmm_buffer_size", "!sp !dn !dn", "index"),
        f"{{{_F32}, resultSegmentSizes = array<i32: 1, 0>}}",
    ),
    ("spmv", "!sp !dn !dn !row", "", f"{{{_F32}}}"),
    ("spmv_buffer_size", "!sp !dn !dn", "index", f"{{{_F32}}}"),
]
#: The ops that are refused in every form.
WHOLE_OPS = [on_host(_generic(*row), "cuSPARSE.*sparse_tensor") for row in _CUSPARSE]

_ANY = "%{memref<*xf16>}"
WRONG_SIDES = [
    *(
        in_kernel(op, "runs only on the host")
        for op in [
            "%d = gpu.alloc() : !row",
            "gpu.dealloc %{!row} : !row",
            "gpu.memcpy %{!row}, %{!row} : !row, !row",
            "gpu.memset %{!row}, %{f32} : !row, f32",
            f"gpu.host_register {_ANY} : memref<*xf16>",
            f"gpu.host_unregister {_ANY} : memref<*xf16>",
            "gpu.set_default_device %{i32}",
            "gpu.wait",
            launch("")
            .replace("%t", "%u")
            .replace("%b", "%a")
            .replace("%g", "%h")
            .replace("%n", "%m"),
            f"%d = nvgpu.tma.create.descriptor {_ANY} box[%c64, %c64] : memref<*xf16> -> !map",
        ]
    ),
    *(
        on_host(op, "runs only in a kernel")
        for op in [
            "%t = gpu.thread_id x",
            "gpu.barrier",
            'gpu.printf "a"',
            "%b = gpu.subgroup_broadcast %c1, first_active_lane : index",
            "%s = gpu.all_reduce add %{f32} {} : (f32) -> f32",
            "gpu.warp_execute_on_lane_0(%c0)[32] {}",
            "%g = nvgpu.mbarrier.create -> !group",
            "nvgpu.tma.prefetch.descriptor %{!map} : !map",
        ]
    ),
]


def _mma_sync(a, b, c, attributes, op="nvgpu.mma.sync", result=None):
    a, b, c, d = (f"vector<{each}>" for each in (a, b, c, result or c))
    metadata = "metadata(%{vector<2xi16>})" * ("sp" in op)
    operands = f"(%{{{a}}}, %{{{b}}}, %{{{c}}}) {metadata}"
    return f"%r = {op} {operands} {{mmaShape = {attributes}}} : ({a}, {b}, {c}) -> {d}"


def _wmma(a, b, c):
    return f"%r = gpu.subgroup_mma_compute %{{{a}}}, %{{{b}}}, %{{{c}}} : {a}, {b} -> {c}"


def _wmma_load(kind, indices="%c0", leading=16):
    place = f"%{{!row}}[{indices}] {{leadDimension = {leading} : index}}"
    return f"%r = gpu.subgroup_mma_load_matrix {place} : !row -> {kind}"


def _descriptor(shape):
    return f"!nvgpu.warpgroup.descriptor<tensor = memref<{shape}, 3>>"


def _sums(shape):
    return f"!nvgpu.warpgroup.accumulator<fragmented = vector<{shape}>>"


def _wgmma(a, b, c, attributes="", left=None):
    a, b, c = _descriptor(a), _descriptor(b), _sums(c)
    operands = f"{left or f'%{{{a}}}'}, %{{{b}}}, %{{{c}}}"
    return f"%r = nvgpu.warpgroup.mma {operands} {{{attributes}}} : {a}, {b}, {c} -> {c}"


def _launch_of_ptx(kernel, arguments, message, objects=ptx_object("0")):  # noqa: B008
    op = f"gpu.launch_func @built::@{kernel} {ONE_THREAD} args({arguments})"
    return on_host(op, message, f"gpu.binary @built [{objects}]")


_I32 = "%n = arith.constant 64 : i32\n"
_GAPS = f"memref<64x64xf16, strided<[128, 1]>, {SHARED}>"
_LDMATRIX = "%r = nvgpu.ldmatrix %{{!tile}}[{}] {{numTiles = {n} : i32, transpose = false}}"
_LDMATRIX += " : !tile -> vector<{n}x2xf16>"
_DESCRIBED = f"""%tile = {OPAQUE} to !tile %map = {OPAQUE} to !map
    %a = nvgpu.warpgroup.generate.descriptor %tile, %map
    : !tile, !map -> {_descriptor("128x128xf16")}
"""
FORMS = [
    on_host(f"%d = gpu.alloc() : memref<4xf32, {SHARED}>", "another space"),
    on_host("%d = gpu.alloc() : memref<4xf32, strided<[2]>>", "layout"),
    on_host("%d = gpu.alloc() : memref<4xf32, affine_map<(i) -> (i mod 2)>>", "layout"),
    on_host(
        "gpu.memset %{memref<4xi128>}, %{i128} : memref<4xi128>, i128", "fills with up to 8 bytes"
    ),
    on_host("gpu.host_register %{memref<*xf32>} : memref<*xf32>", "needs the rank"),
    on_host("%one = arith.constant 1 : i32 gpu.set_default_device %one", "only device 0"),
    Refusal(
        "cf.cond_br",
        ALIASES
        + main(
            launch("""%one = nvgpu.mbarrier.create -> !group
            %other = nvgpu.mbarrier.create -> !group
            %leads = arith.cmpi eq, %bx, %c0 : index
            cf.cond_br %leads, ^wait, ^join(%one : !group) // here
            ^wait: gpu.barrier cf.br ^join(%other : !group)
            ^join(%group: !group): nvgpu.mbarrier.init %group[%c0], %c1 : !group""")
        ),
        "cannot pass on !nvgpu.mbarrier.group",
    ),
    _launch_of_ptx("absent", "%c1 : index", "does not have.*store"),
    _launch_of_ptx("store", "%c1 : index", r"\[8\] bytes, and store takes \[8, 4\]"),
    _launch_of_ptx("store", "%c1 : index, %c1 : index", r"\[8, 8\] bytes"),
    on_host(launch("", extra="private(%p: memref<4xf32, 5>)"), "as a private attribution"),
    on_host(launch("", extra="workgroup(%w: memref<4xf32>)"), "as a workgroup attribution"),
    on_host(launch("", extra=f"workgroup(%w: memref<?xf32, {SHARED}>)"), "a static shape"),
    Refusal(
        "gpu.func",
        "gpu.module @m { gpu.func @k() kernel attributes {known_grid_size = array<i32: 0, 1, 1>}"
        " { gpu.return } } // here",
        r"known_grid_size of \[0, 1, 1\]",
    ),
    on_host(
        f"gpu.launch_func <%{{!llvm.ptr}} : !llvm.ptr> @m::@k {ONE_THREAD}",
        "stream object",
        "gpu.module @m { gpu.func @k() kernel { gpu.return } }",
    ),
    Refusal(
        "gpu.binary",
        'gpu.binary @b [#gpu.object<#nvvm.target, bin = "\\7FELF">] // here\n' + main(""),
        "not PTX",
    ),
    in_kernel('gpu.printf "%d %d", %c1 : index', "no argument for '%d'"),
    in_kernel('gpu.printf "%f", %c1 : index', "cannot print index with '%f'"),
    in_kernel('gpu.printf "%d", %{f32} : f32', "cannot print f32 with '%d'"),
    in_kernel('gpu.printf "%f", %{f8E5M2} : f8E5M2', "cannot print f8E5M2"),
    in_kernel("%r = gpu.subgroup_broadcast %tx, specific_lane %n : index", "lane 64", setup=_I32),
    in_kernel(
        '%s, %p = gpu.shuffle xor %{f32}, %n, %n : f32 cf.assert %p, "used"',
        "spans 64 lanes",
        setup=_I32,
    ),
    in_kernel('%s, %p = gpu.rotate %{i32}, 1, 64 : i32 cf.assert %p, "used"', "spans 64 lanes"),
    in_kernel("gpu.warp_execute_on_lane_0(%tx)[64] { nvvm.barrier0 }", "warp size of 64"),
    in_kernel(
        "%r = gpu.subgroup_reduce add %{f32} cluster(size = 8, stride = 8) : (f32) -> f32",
        "spans 64 lanes",
    ),
    in_kernel("%r = gpu.all_reduce add %{i128} {} : (i128) -> i128", "up to 64 bits"),
    in_kernel("%r = gpu.subgroup_reduce add %{f8E5M2} : (f8E5M2) -> f8E5M2", "no arithmetic"),
    in_kernel(_wmma_load(matrix((16, 32), "f32", "C")), "C of 16x32xf32, and wmma has not"),
    in_kernel(_wmma_load("!A"), "matrix of f16 and a memref of f32"),
    in_kernel(_wmma_load("!C", "%c0, %c0"), "2 indices"),
    in_kernel(_wmma_load("!C", leading=-16), "leadDimension of -16"),
    in_kernel(
        _wmma(*(matrix((16, 16), *each) for each in [("si8", "A"), ("ui8", "B"), ("i32", "C")])),
        "wmma has not",
    ),
    in_kernel("%r = gpu.subgroup_mma_elementwise addi %{!C}, %{!C} : (!C, !C) -> !C", "by addi"),
    in_kernel("%r = gpu.subgroup_mma_elementwise addf %{!C} : (!C) -> !C", "addf takes 2"),
    in_kernel("%r = gpu.subgroup_mma_elementwise extf %{!A} : (!A) -> !C", "by extf"),
    in_kernel("%r = gpu.subgroup_mma_extract_thread_local %{!C}[%c8] : !C -> f32", "the 8 elem"),
    in_kernel(
        "%r = gpu.subgroup_mma_insert_thread_local %{f32}, %{!C}[%c0, %c0] : f32, !C -> !C",
        "one index",
    ),
    in_kernel(
        "%t = nvgpu.device_async_copy %{!tile}[%c0, %c0], %{!tile}[%c1, %c0], 8 : !tile to !tile",
        "only global memory",
    ),
    in_kernel(
        "%t = nvgpu.device_async_copy %{memref<8xi4>}[%c0], %{memref<8xi4, 3>}[%c0], 8"
        " : memref<8xi4> to memref<8xi4, 3>",
        "packed elements",
    ),
    in_kernel("nvgpu.device_async_wait %{!token} {numGroups = -1 : i32}", "numGroups of -1"),
    in_kernel(_LDMATRIX.format("%c0, %c0", n=3), "3 tiles"),
    in_kernel(_LDMATRIX.format("%c0", n=4), "1 indices"),
    in_kernel(
        "%g = nvgpu.mbarrier.create -> !nvgpu.mbarrier.group<memorySpace = 1>", "in shared memory"
    ),
    in_kernel(
        f"nvgpu.tma.async.store %{{{_GAPS}}} to %{{!plain}}[%c0, %c0] : {_GAPS} -> !plain",
        "one dense box",
    ),
    in_kernel(_mma_sync("2x2xf16", "2x2xf16", "1x2xf16", "[8, 8, 16]"), "no GPU has for f16"),
    in_kernel(_mma_sync("2x1xf32", "1x1xf32", "2x2xf32", "[16, 8, 4]"), "tf32Enabled"),
    in_kernel(_mma_sync("2x2xbf16", "1x2xbf16", "2x2xf16", "[16, 8, 8]"), "of f32"),
    in_kernel(
        _mma_sync("2x2xf16", "1x2xf16", "2x2xf16", "[16, 8, 8]", result="2x2xf32"), "one type"
    ),
    in_kernel(
        _mma_sync(
            *("4x4xi8", "4x4xi8", "2x2xi32"),
            *("[16, 8, 64], sparsitySelector = 1 : i32", "nvgpu.mma.sp.sync"),
        ),
        "from all lanes",
    ),
    in_kernel("%r = nvgpu.rcp %{vector<2xf32>} {rounding = rn} : vector<2xf32>", "not supported"),
    in_kernel(
        "%d = nvgpu.warpgroup.generate.descriptor %{!tile}, %{!plain} : !tile, !plain -> "
        + _descriptor("64x64xf16"),
        "only swizzle_128b",
    ),
    in_kernel(
        "%d = nvgpu.warpgroup.generate.descriptor %{!row}, %{!map} : !row, !map -> "
        + _descriptor("64x64xf16"),
        "only shared memory",
    ),
    in_kernel(f"%r = nvgpu.warpgroup.mma.init.accumulator -> {_sums('64x8xf16')}", "Sum in f32"),
    in_kernel(_wgmma("64x24xf16", "24x8xf16", "64x8xf32"), "K of 24"),
    in_kernel(_wgmma("64x32xf8E5M2", "32x8xf8E5M2", "64x8xf32", "transposeB"), "cannot transpose"),
    in_kernel(_wgmma("64x16xf16", "16x8xf16", "64x8xf32", "waitGroup = -1"), "waitGroup of -1"),
    in_kernel(
        _wgmma("128x128xf16", "128x8xf16", "128x8xf32", left="%a"), "all 128 rows", setup=_DESCRIBED
    ),
    in_kernel(
        f"nvgpu.warpgroup.mma.store %{{{_sums('64x64xf32')}}}, %{{!tile}}"
        f" : {_sums('64x64xf32')} to !tile",
        "memref of f32",
    ),
]

TARGETS = [
    in_kernel(op, f"needs {needed}.*, and the target is {arch}", arch)
    for op, needed, arch in [
        ("%t = gpu.cluster_id x", "sm_90", "sm_89"),
        ("%t = nvgpu.device_async_create_group", "sm_80", "sm_75"),
        ("nvgpu.mbarrier.init %{!group}[%c0], %c1 : !group", "sm_80", "sm_75"),
        ("nvgpu.mbarrier.arrive.expect_tx %{!group}[%c0], %c1 : !group", "sm_90", "sm_80"),
        ("nvgpu.mbarrier.try_wait.parity %{!group}[%c0], %{i1}, %c1 : !group", "sm_90", "sm_80"),
        ("nvgpu.tma.prefetch.descriptor %{!map} : !map", "sm_90", "sm_80"),
        (_mma_sync("4x2xf16", "2x2xf16", "2x2xf16", "[16, 8, 16]"), "sm_80", "sm_75"),
        (_mma_sync("2x1xf64", "1x1xf64", "2x2xf64", "[16, 8, 4]"), "sm_90", "sm_80"),
        (_wmma_load(matrix((16, 8), "f32", "A")), "sm_80", "sm_75"),
        (_wgmma("64x16xf16", "16x8xf16", "64x8xf32"), "sm_90a", "sm_100a"),
    ]
]
REFUSALS = [*WHOLE_OPS, *WRONG_SIDES, *FORMS, *TARGETS]
