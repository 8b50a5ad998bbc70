"""The table of architectures, held to ptxas and to NVIDIA's occupancy calculator."""

import dataclasses
import itertools
import re
import subprocess

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.arch import ARCHITECTURES, FEATURES, native_target, occupancy
from nvdsl.compiler import toolchain
from tests.driver.stand_in import on_stand_in
from tests.language.support import refused, run

MMA = "{r,r,r,r}, {r,r,r,r}, {r,r}, {r,r,r,r}"
TRY_CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
INSTRUCTIONS = {
    "cp.async": "cp.async.ca.shared.global [r], [d], 16",
    "mbarrier": "mbarrier.init.shared.b64 [r], 1",
    "redux": "redux.sync.add.s32 r, r, -1",
    "mma.sync": f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {MMA}",
    "bf16": "cvt.rn.bf16.f32 h, r",
    "fp8": "cvt.rn.satfinite.e4m3x2.f32 h, r, r",
    "clusters": "barrier.cluster.arrive",
    "tma": "cp.async.bulk.commit_group",
    "mbarrier.try_wait": "mbarrier.try_wait.parity.shared.b64 p, [r], 0",
    "mbarrier.expect_tx": "mbarrier.arrive.expect_tx.shared.b64 d, [r], 16",
    "st.async": "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [r], r, [r]",
    "elect": "elect.sync r|p, -1",
    "stmatrix": "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r}",
    "mma.f64": "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {d,d,d,d}, {d,d}, {d}, {d,d,d,d}",
    "atom.bf16": "red.global.add.noftz.bf16 [d], h",
    "atom.vector": "red.global.add.v2.f32 [d], {r, r}",
    "griddepcontrol": "griddepcontrol.wait",
    "wgmma": "wgmma.fence.sync.aligned",
    "setmaxnreg": "setmaxnreg.inc.sync.aligned.u32 64",
    "tensormap.replace": "tensormap.replace.tile.global_address.global.b1024.b64 [d], d",
    "clusterlaunchcontrol": f"{TRY_CANCEL}.b128 [r], [r]",
    "clusterlaunchcontrol.multicast": f"{TRY_CANCEL}.multicast::cluster::all.b128 [r], [r]",
    "st.bulk": "st.bulk.weak.shared::cta [r], 64, 0",
    "tma.gather": "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4"
    ".mbarrier::complete_tx::bytes [r], [d, {r,r,r,r,r}], [r]",
    "tma.scatter": "cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group"
    " [d, {r,r,r,r,r}], [r]",
    "fp4": "cvt.rn.satfinite.e2m1x2.f32 b, r, r",
    "tcgen05": "tcgen05.fence::before_thread_sync",
    "tcgen05.i8": "tcgen05.mma.cta_group::1.kind::i8 [r], d, d, r, p",
    "mma.block_scale": "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale"
    f".f32.e2m1.e2m1.f32.ue8m0 {MMA}, r, {{0,0}}, r, {{0,0}}",
}
X = np.zeros(128, np.int64)


def ptxas_log(folder, name, body, version=(9, 0)):
    """`body` starts on the first line."""
    header = ".version {}.{} .target {} .address_size 64 ".format(*version, name)
    (folder / "k.ptx").write_text(header + body)
    return toolchain.run(toolchain.ptxas(), f"-arch={name}", "k.ptx", folder=folder)[1]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ptxas_has_the_same_features_limits_and_first_version(name, tmp_path):
    arch = ARCHITECTURES[name]
    registers = ".reg .b64 d; .reg .b32 r; .reg .b16 h; .reg .b8 b; .reg .pred p;"
    lines = "".join(f"{INSTRUCTIONS[feature]};\n" for feature in FEATURES)
    log = ptxas_log(tmp_path, name, f".entry k() {{ {registers} {lines} }}")
    lacking = {FEATURES[int(line) - 1] for line in re.findall(r"line (\d+); error", log)}
    assert arch.features == set(FEATURES) - lacking

    most = arch.max_threads_per_sm // 256
    bounds = [(256, most), (256, most + 1), (32, arch.max_blocks_per_sm)]
    bounds.append((32, arch.max_blocks_per_sm + 1))
    entries = "".join(
        f".entry k{at}() .maxntid {threads} .minnctapersm {blocks} {{}}\n"
        for at, (threads, blocks) in enumerate(bounds)
    )
    log = ptxas_log(tmp_path, name, entries, arch.ptx_version)
    assert set(re.findall(r"entry '?(k\d)", log)) == {"k1", "k3"}, log


def test_occupancy_is_that_of_nvidias_calculator(tmp_path):
    chips = [arch for arch in ARCHITECTURES.values() if not arch.suffix]
    cases = list(itertools.product(chips, (32, 160, 1024), (24, 41, 64), (0, 5000, 33000)))
    rows = ",".join(
        "{{{},{},{},{},{},{},{},{}}}".format(
            *arch.compute_capability,
            *(arch.max_threads_per_sm, arch.shared_bytes_per_sm, arch.reserved_shared_bytes),
            *kernel,
        )
        for arch, *kernel in cases
    )
    (tmp_path / "occupancy.c").write_text(f"""
      #include <stdio.h>
      #include <cuda_occupancy.h>
      static const int rows[][8] = {{{rows}}};
      int main(void) {{
        for (int i = 0; i < {len(cases)}; i++) {{
          const int *r = rows[i];
          cudaOccDeviceProp gpu = {{
            .computeMajor = r[0], .computeMinor = r[1], .maxThreadsPerBlock = 1024,
            .maxThreadsPerMultiprocessor = r[2], .regsPerBlock = 65536,
            .regsPerMultiprocessor = 65536, .warpSize = 32, .sharedMemPerBlock = 49152,
            .sharedMemPerMultiprocessor = r[3], .numSms = 1,
            .sharedMemPerBlockOptin = r[3] - r[4], .reservedSharedMemPerBlock = r[4]}};
          cudaOccFuncAttributes kernel = {{.maxThreadsPerBlock = 1024, .numRegs = r[6]}};
          cudaOccDeviceState state = {{.carveoutConfig = SHAREDMEM_CARVEOUT_DEFAULT}};
          cudaOccResult result;
          if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, r[5], r[7]))
            return 1;
          printf("%d\\n", result.activeBlocksPerMultiprocessor);
        }}
      }}""")
    build = ["cc", f"-I{toolchain.cuda_include()}", "occupancy.c"]
    subprocess.run(build, cwd=tmp_path, check=True)
    theirs = map(int, subprocess.check_output(tmp_path / "a.out").split())
    assert [occupancy(*kernel, arch)[0] for arch, *kernel in cases] == list(theirs)


@pytest.mark.parametrize(
    ("device", "target"),
    [((8, 9), "sm_89"), ((12, 1), "sm_121a"), ((10, 7), "sm_103f"), ((13, 0), "sm_121")],
)
def test_a_gpu_gets_the_most_specific_target_that_it_runs(device, target):
    assert native_target(device) == target


@nv.kernel
def limits(out):
    target = nv.target()
    if target.has("setmaxnreg"):
        nv.set_registers(64)
    out[0], out[1] = target.max_threads_per_sm, target.name.endswith("a")


def launched_limits():
    out = X.copy()
    limits[1, 128](out)
    return out[:2].tolist()


@on_stand_in(gpus=(100,))
def test_a_launch_on_a_b200_compiles_for_sm_100a(driver):
    assert launched_limits() == [2048, True]


@on_stand_in(gpus=(120,))
def test_a_launch_on_an_rtx_5090_compiles_for_sm_120a(driver):
    assert launched_limits() == [1536, True]


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103f", "sm_120a"])
def test_blackwell_sets_registers(arch):
    assert "USETMAXREG" in limits.compile(X, arch=arch).sass


def test_a_missing_feature_names_the_targets_that_have_it():
    @nv.kernel
    def shrink(out):
        nv.set_registers(64)

    with refused(r"needs sm_90a, sm_100a, .* or sm_121a, and the target is sm_100\n", "set_reg"):
        shrink.compile(X, arch="sm_100")


@pytest.mark.parametrize(
    ("block", "blocks", "fits", "message"),
    [
        (1024, 2, "sm_80", "2 blocks have 2048 threads, and an SM holds 1536 on sm_86"),
        (32, 24, "sm_89", "an SM holds 16 blocks on sm_86"),
    ],
)
def test_launch_bounds_are_held_to_the_targets_sm(block, blocks, fits, message):
    @nv.kernel(blocks_per_sm=blocks)
    def fill(out):
        out[0] = 1

    assert f".minnctapersm {blocks}" in fill.compile(X, block=block, arch=fits).ptx
    with pytest.raises(nv.ArgumentError, match=message):
        fill.compile(X, block=block, arch="sm_86")


def width(target):
    return 4 if target.has("tma") else 2


@nv.func
def stages():
    return nv.target().max_shared_bytes_per_block // 32768


@pytest.mark.nvdsl_sim
def test_the_target_is_a_compile_time_value_in_helpers_loops_and_branches():
    def report(out):
        target = nv.target()
        for i in range(out.shape[0]):
            if i % 2:
                target = nv.target()
                out[i] = width(target) + len(target.features & {"wgmma"})
            else:
                out[i] = sum(1 for _ in nv.unroll(range(stages())))

    out = np.zeros(4, np.int64)
    run(report, out)
    assert out.tolist() == [7, 5, 7, 5]


def test_a_misspelt_feature_is_refused_and_the_target_cannot_change():
    @nv.kernel
    def misspelt(out):
        if nv.target().has("wgma"):
            out[0] = 1

    with refused("'wgma' is not a feature(?s:.*)Did you mean 'wgmma'", "wgma", nv.Error):
        misspelt.compile(X)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ARCHITECTURES["sm_80"].max_threads_per_sm = 1
    with pytest.raises(nv.CompileError, match="belongs in a kernel"):
        nv.target()


def test_a_host_program_sizes_its_launch_by_the_target():
    @nv.host
    def program(out):
        limits[1, 256 if nv.target() == "sm_89" else 128](out)

    for arch, threads in (nv.Architecture.of((8, 9)), 256), (nv.Architecture.of("sm_80"), 128):
        (kernel,) = program.compile(X, arch=arch).kernels
        assert kernel.arch == arch.name and re.search(rf"ntid {threads}\b", kernel.ptx)
    with pytest.raises(nv.ArgumentError, match=r"9\.0 is not an architecture"):
        nv.Architecture.of(9.0)
