"""Rebuilds ptx/ from sources/. It needs the `corpus` extra and a C++ compiler, but no GPU.

python -m tests.conformance.regenerate [PATTERN ...]        such as "triton/*" or cuda/copies
"""

import argparse
import fnmatch
import functools
import json
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from tests.conformance.case import LAUNCH_NOTE, PTX_FOLDER
from tests.conformance.ptx_text import target_of
from tests.conformance.sources import (
    gluon_blackwell,
    gluon_kernels,
    gluon_pipelines,
    triton_kernels,
    triton_targets,
)

SOURCES = Path(__file__).parent / "sources"


def tidy(ptx):
    """Drops comments, padding and debug information, which holds paths."""
    ptx = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.M)[0]
    lines = (" ".join(line.partition("//")[0].split()) for line in ptx.splitlines())
    debug = re.compile(r"\.loc |\.file |\$L__(tmp|func_begin|func_end)\d+:")
    return "".join(f"{line}\n" for line in lines if line and not debug.match(line))


def from_triton(build):
    ptx, launch = build.compile()
    return f"// Triton {metadata.version('triton')}\n{LAUNCH_NOTE}{json.dumps(launch)}\n{tidy(ptx)}"


def nvcc(source, output, *flags):
    cutlass = metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source")
    # A source is for sm_90a unless its name ends in another target.
    target = named[1] if (named := re.search(r"_sm(\d+a?)$", source.stem)) else "90a"
    common = [
        f"-gencode=arch=compute_{target},code=sm_{target}",
        "-std=c++17",
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        "-w",
    ]
    includes = f"-I{cutlass}/include", f"-I{cutlass}/tools/util/include"
    command = [find_nvidia_binary_utility("nvcc"), *common, *flags, *includes, source]
    subprocess.run([*command, "-o", output], check=True)
    return output


def described_launch(source, folder):
    """Runs the host half of a CUTLASS program, which works out the kernels' parameters."""
    libraries = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/lib")
    flags = ["-DDESCRIBE_LAUNCH", "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL", f"-L{libraries}"]
    # Otherwise the parameters' padding holds whatever was on the stack.
    flags.append("-Xcompiler=-ftrivial-auto-var-init=zero")
    program = nvcc(source, folder / "describe", *flags)
    launches = map(json.loads, subprocess.check_output(program, text=True).splitlines())
    return f"{LAUNCH_NOTE}{json.dumps({each['kernel']: each for each in launches})}\n"


def from_nvcc(source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ptx = tidy(nvcc(source, folder / "out.ptx", "-ptx").read_text())
        note = described_launch(source, folder) if "DESCRIBE_LAUNCH" in source.read_text() else ""
    # nvcc states its newest version whatever it uses; ptxas refuses a file that needs more.
    ptx = re.sub(r"^\.version .*", ".version 9.0", ptx, flags=re.M)
    return f"// nvcc {metadata.version('nvidia-cuda-nvcc')}\n{note}{ptx}"


def recipes():
    for module in triton_kernels, triton_targets, gluon_kernels, gluon_blackwell, gluon_pipelines:
        for name, build in module.BUILDS.items():
            compiler = "gluon" if build.kernel.is_gluon() else "triton"
            yield f"{compiler}/{name}", functools.partial(from_triton, build)
    for source in sorted(SOURCES.glob("*.cu")):
        yield f"cuda/{source.stem}", functools.partial(from_nvcc, source)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    for program, make in recipes():
        if any(fnmatch.fnmatch(program, pattern) for pattern in patterns):
            path = PTX_FOLDER / f"{program}.ptx"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(make())
            ptxas = find_nvidia_binary_utility("ptxas")
            subprocess.run(
                [ptxas, f"-arch={target_of(path.read_text())}", path, "-o", "/dev/null"],
                check=True,
            )
            print(f"{program}: {path.stat().st_size // 1024} KiB", flush=True)


if __name__ == "__main__":
    main()
