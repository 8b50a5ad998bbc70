"""From a gpu.module to PTX and a cubin, with the tools of the pip packages."""

import re
import subprocess
import sys
from importlib import metadata

import pytest

import nvdsl as nv
from nvdsl.compiler import Options, compile_gpu_module, toolchain
from nvdsl.compiler.infer_arch import infer_arch
from nvdsl.ir.rewriting import children
from nvdsl.runner.reading import Source, read_program
from tests.compiler.mlir_text import launch, line_of, main

SINE = """gpu.module @m {
  gpu.func @k(%x: memref<f32>) kernel {
    %v = memref.load %x[] : memref<f32>
    %s = math.sin %v : f32
    memref.store %s, %x[] : memref<f32>
    gpu.return
  }
}"""


def compiled(text, name="k.mlir", **options):
    module = read_program(Source(name, text.encode()))
    return compile_gpu_module(children(module, "gpu.module")[0], Options(**options))


def packaged(package, name):
    if not list(metadata.distributions(name=package)):
        pytest.skip(f"{package} is not installed")
    (file,) = [file for file in metadata.files(package) if file.name == name]
    return file.locate()


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Whatever is taken from it makes a compile fail."""
    for name in ("bin/ptxas", "bin/nvdisasm", "nvvm/libdevice/libdevice.10.bc", "include/cuda.h"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    for variable in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "NVDSL_PTXAS"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path


@pytest.mark.parametrize("way", ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "PATH", "default"])
def test_a_toolkit_serves_where_the_packages_are_missing(toolkit, monkeypatch, way):
    monkeypatch.setattr(toolchain, "_package_folders", lambda _: [])
    monkeypatch.setattr(toolchain, "_DEFAULT_TOOLKIT", toolkit / "absent")
    monkeypatch.setenv("PATH", str(toolkit / "absent"))
    with pytest.raises(nv.CompileError, match=r"(?s)libdevice.* not installed.*CUDA_HOME"):
        toolchain.libdevice()
    if way == "default":
        monkeypatch.setattr(toolchain, "_DEFAULT_TOOLKIT", toolkit)
    else:
        monkeypatch.setenv(way, str(toolkit / "bin" if way == "PATH" else toolkit))
    assert toolchain.ptxas().samefile(toolkit / "bin/ptxas")
    assert toolchain.libdevice().samefile(toolkit / "nvvm/libdevice/libdevice.10.bc")
    assert toolchain.cuda_include().samefile(toolkit / "include")


def test_the_packages_tools_win_over_a_toolkit(toolkit, monkeypatch):
    ptxas = packaged("nvidia-cuda-nvcc", "ptxas")
    libdevice = packaged("nvidia-nvvm", "libdevice.10.bc")
    for variable in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "NVDSL_CACHE_DIR"):
        monkeypatch.setenv(variable, str(toolkit))
    monkeypatch.setenv("PATH", str(toolkit / "bin"), prepend=":")
    binary = compiled(SINE, "with a toolkit.mlir")
    assert toolchain.ptxas().samefile(ptxas) and toolchain.libdevice().samefile(libdevice)
    release = metadata.version("nvidia-cuda-nvcc").partition(".post")[0]
    assert f"V{release}".encode() in binary.cubin
    assert "FFMA" in binary.sass and ".extern .func" not in binary.ptx


def test_a_setting_chooses_another_ptxas(tmp_path, monkeypatch):
    wrapper = tmp_path / "ptxas"
    wrapper.write_text(f'#!/bin/sh\necho mine\nexec "{toolchain.ptxas()}" "$@"\n')
    wrapper.chmod(0o755)
    assert not compiled(SINE).log.startswith("mine")
    monkeypatch.setenv("NVDSL_PTXAS", str(wrapper))
    assert compiled(SINE).log.startswith("mine")
    monkeypatch.setenv("NVDSL_PTXAS", str(tmp_path / "absent"))
    with pytest.raises(nv.CompileError, match=r"NVDSL_PTXAS is .*absent"):
        compiled(SINE)


def test_importing_nvdsl_loads_no_mlir():
    code = "import sys, nvdsl.cli; print([name for name in sys.modules if name == 'mlir'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("arch", "body", "version"),
    [("sm_75", "", "6.3"), ("sm_90", "", "7.8"), ("sm_90", "nvvm.fence.mbarrier.init", "8.0")],
)
def test_the_ptx_version_is_the_lowest_that_serves(arch, body, version):
    ptx = compiled(main(launch(body)), arch=arch).ptx
    assert re.findall(r"^\.(?:version|target) (.*)", ptx, re.MULTILINE) == [version, arch]


@pytest.mark.parametrize("name", ["plain.mlir", 'a "quoted" é.mlir', "back\\slash\\", "new\nline"])
def test_a_refusal_by_ptxas_is_at_the_source_line(name):
    text = main(launch('llvm.inline_asm has_side_effects "nonsense;", "" : () -> ()'))
    with pytest.raises(nv.CompileError, match=r"ptxas refuses this.*nonsense") as raised:
        compiled(text, name)
    assert raised.value.place[:2] == (name, line_of(text, "nonsense"))
    assert compiled(main(launch('gpu.printf "fine"')), name).cubin.startswith(b"\x7fELF")


def test_options_reach_ptxas():
    with pytest.raises(nv.CompileError, match="no-such-option"):
        compiled(SINE, ptxas_options=["--no-such-option"])


@pytest.mark.parametrize(
    ("body", "arch"),
    [
        ('gpu.printf "wgmma and bf16 are only words here"', "sm_75"),
        ("nvvm.cp.async.commit.group", "sm_80"),
        ("%p = nvvm.elect.sync -> i1", "sm_90"),
        ("%p = gpu.cluster_id x", "sm_90"),
        ("nvvm.wgmma.fence.aligned", "sm_90a"),
        ("nvvm.tcgen05.wait #nvvm.tcgen05_wait<load>", "sm_100a"),
    ],
)
def test_the_architecture_is_inferred_from_the_ops(body, arch):
    text = main(launch(body))
    assert infer_arch(read_program(Source("k.mlir", text.encode()))) == arch
    assert f".target {arch}" in compiled(text, arch=arch).ptx


@pytest.mark.parametrize(
    ("instruction", "device", "arch"),
    [
        ("setmaxnreg.inc.sync.aligned.u32 64;", "sm_100a", "sm_100a"),
        ("setmaxnreg.inc.sync.aligned.u32 64;", "sm_89", "sm_90a"),
        ("wgmma.fence.sync.aligned;", "sm_100a", "sm_90a"),
        ("tcgen05.mma.cta_group::1.kind::mxf4.block_scale", "sm_120a", "sm_100a"),
        ("mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale", "sm_100a", "sm_120a"),
    ],
)
def test_the_devices_architecture_is_taken_where_it_has_the_ops(instruction, device, arch):
    text = main(launch(f'llvm.inline_asm has_side_effects "{instruction}", "" : () -> ()'))
    assert infer_arch(read_program(Source("k.mlir", text.encode())), device) == arch
