"""`nvdsl run` and `nv.run_mlir`, through their child process."""

import codecs
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler.pipeline import Step
from nvdsl.runner.isolation import Job, isolated
from nvdsl.runner.reading import FILE_STEPS, Source, parse, read_program
from tests.compiler.mlir_text import PROGRAMS, launch, line_of, main, run, source_of
from tests.driver import stand_in

X = np.arange(4, dtype=np.int32)
PAST_THE_END = main(
    launch(
        """%next = arith.addi %tx, %c1 : index
        %v = memref.load %x[%next] : !x
        gpu.barrier
        memref.store %v, %x[%tx] : !x""",
        [4],
    )
    + '\nvector.print str "done\\n" return %c7 : index',
    returns="index",
    x=X,
)


def saved(text, name="t.mlir"):
    Path(name).write_text(text)
    return name


def test_the_command_itself():
    command = [sys.executable, "-m", "nvdsl", "run", PROGRAMS / "squares.mlir"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [lines[0], lines[-1]] == ["the sum is 55", "[25,  16,  9,  4,  1,  0]"]


@pytest.mark.nvdsl_sim
def test_a_latent_fault_is_a_warning_or_an_error(nvdsl):
    np.save("x.npy", X)
    where = f"t.mlir:{line_of(PAST_THE_END, 'memref.load')}"
    lenient = nvdsl("run", saved(PAST_THE_END), "x.npy")
    assert (lenient.status, lenient.out) == (0, "done\narg0 =\n[1 2 3 0]\n7\n")
    assert lenient.err.startswith(f"{where}: warning: out of bounds")
    assert "%v = memref.load %x[%next]" in lenient.err
    strict = nvdsl("run", "--strict", "t.mlir", "x.npy")
    assert (strict.status, strict.out) == (1, "")
    assert strict.err.startswith(f"{where}: error: out of bounds")


@pytest.mark.nvdsl_sim
def test_from_python(tmp_path, capsys):
    path, x = saved(PAST_THE_END, tmp_path / "t.mlir"), X.copy()
    with pytest.warns(nv.FaultWarning) as warned:
        assert nv.run_mlir(path, x) == 7
    assert x.tolist() == [1, 2, 3, 0]
    assert capsys.readouterr().out == "done\n"
    (warning,) = warned
    assert warning.message.fault.kind == "out-of-bounds"
    assert (warning.filename, warning.lineno) == (str(path), line_of(PAST_THE_END, "memref.load"))
    with pytest.raises(nv.ArgumentError, match="arguments 0 and 1 overlap"):
        nv.run_mlir(path, x, x[::-1])


@pytest.mark.parametrize(
    ("text", "culprit", "message"),
    [
        (main("%a = arith.addi %c1, %b : index"), "addi", "use of undeclared SSA value"),
        (
            main(
                launch("""%a = arith.constant 1 : i32
                %r, %p = gpu.rotate %a, 1, 64 : i32
                gpu.printf "%d", %r : i32""")
            ),
            "rotate",
            "'gpu.rotate' spans 64 lanes",
        ),
    ],
    ids=["parse", "lowering"],
)
@pytest.mark.nvdsl_sim
def test_an_error_has_its_file_and_line(nvdsl, text, culprit, message):
    status, out, err = nvdsl("run", saved(text))
    assert (status, out) == (1, "")
    assert err.startswith(f"t.mlir:{line_of(text, culprit)}: error: {message}")
    assert "Traceback" not in err


@pytest.mark.nvdsl_sim
def test_an_abort_in_llvm_is_traced_to_its_op(nvdsl):
    body = """%before = arith.addi %tx, %tx : index
        gpu.barrier
        %one = nvvm.elect.sync -> i1
        %wide = arith.extui %one : i1 to i32
        memref.store %wide, %x[%before] : !x"""
    text = main(launch(body), x=X)
    status, _, err = nvdsl("run", saved(text), "--arch", "sm_80")
    assert status == 1
    assert err.startswith(
        f"t.mlir:{line_of(text, 'elect')}: error: LLVM cannot compile 'nvvm.elect.sync' for sm_80"
    )


def test_an_abort_in_a_pass_is_traced_to_its_op():
    """The stock pass aborts on this op, which nvdsl's pipeline lowers before it."""
    body = """%m = gpu.subgroup_mma_load_matrix %x[%c0] {leadDimension = 16 : index} : !x -> !m
        %n = gpu.subgroup_mma_elementwise addi %m, %m : (!m, !m) -> !m
        gpu.subgroup_mma_store_matrix %n, %x[%c0] {leadDimension = 16 : index} : !m, !x"""
    text = main(launch(body), '!m = !gpu.mma_matrix<16x16xi32, "COp">', x=X)
    steps = (*FILE_STEPS, Step("convert-gpu-to-nvvm", anchor="gpu.module"))
    with pytest.raises(nv.CompileError) as raised:
        isolated("t.mlir", Job(partial(read_program, source_of(text), steps)))
    assert str(raised.value).startswith(
        f"t.mlir:{line_of(text, 'addi')}: MLIR's pass convert-gpu-to-nvvm cannot lower "
        "'gpu.subgroup_mma_elementwise'"
    )


def test_an_abort_in_the_verifier_is_traced_to_its_op(nvdsl):
    body = """gpu.barrier
        %sums = nvgpu.warpgroup.mma.init.accumulator
            -> !nvgpu.warpgroup.accumulator<fragmented = vector<64xf32>>
        gpu.barrier"""
    text = main(launch(body))
    status, _, err = nvdsl("compile", saved(text))
    assert status == 1
    assert err.startswith(
        f"t.mlir:{line_of(text, '%sums')}: error: MLIR's verifier cannot check "
        "'nvgpu.warpgroup.mma.init.accumulator'"
    )


def test_a_host_program_that_crashes(nvdsl):
    body = """vector.print str "so far"
        %eight = arith.constant 8 : i64
        %stray = llvm.inttoptr %eight : i64 to !llvm.ptr
        llvm.store %eight, %stray : i64, !llvm.ptr"""
    status, out, err = nvdsl("run", saved(main(body)))
    assert (status, out) == (1, "so far")
    assert "nvdsl: error: t.mlir: the host program ended with SIGSEGV" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.mlir"], "absent.mlir cannot be read: No such file"),
        (["."], ". cannot be read: Is a directory"),
        ([PROGRAMS / "squares.mlir", "x.npy"], "x.npy is neither a number nor a .npy array"),
    ],
)
def test_what_cannot_be_read(nvdsl, words, message):
    status, _, err = nvdsl("run", *words)
    assert status == 1 and message in err


def test_bytecode_and_windows_text(tmp_path):
    text = main("// größe\nreturn %c7 : index", returns="index")
    with (tmp_path / "bytecode").open("wb") as file:
        parse(Source("t.mlir", text.encode())).operation.write_bytecode(file)
    (tmp_path / "windows").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert run(tmp_path / "bytecode") == run(tmp_path / "windows") == (7,)
    (tmp_path / "wide").write_text(text, "utf-16")
    with pytest.raises(nv.CompileError, match="wide is UTF-16"):
        run(tmp_path / "wide")


def test_the_entry_is_main_or_the_only_function_or_named():
    first, second = (main(f"return %c{n} : index", returns="index") for n in (1, 2))
    first, second = first.replace("@main", "@first"), second.replace("@main", "@second")
    assert run(first) == (1,)
    assert run(first + second, entry="second") == (2,)
    with pytest.raises(
        nv.CompileError, match=r"no public function @main\nChoose one of @first, @s"
    ):
        run(first + second)


@stand_in.on_stand_in(gpus=(80,))
def test_on_a_gpu_that_fits_one_program_and_not_another(driver):
    x = X.copy()
    body = "%v = arith.index_cast %tx : index to i32 memref.store %v, %x[%tx] : !x"
    run(main(launch(body, [4]), x=X), x[::-1])
    assert x.tolist() == [3, 2, 1, 0] and "cuLaunchKernelEx" in driver.calls
    with pytest.raises(nv.DeviceError, match=r"needs sm_90a, and the Stand-in GPU 0 is sm_80"):
        run(PROGRAMS / "gemm_hopper.mlir")


def aliases(count, form):
    return "#a0 = 1\n" + "".join(f"#a{i + 1} = {form.format(f'#a{i}')}\n" for i in range(count))


@pytest.mark.usefixtures("no_child")
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("// (((\n" + "module {" * 100_000, ":2: error: this nests more than 128"),
        ("#m = affine_map<(d) -> (" + "-" * 100_000, ":1: error: this nests"),
        (aliases(1000, "[{}]"), ":130: error: this nests"),
        (aliases(60, "[{0}, {0}]"), ":25: error: this expands"),
    ],
    ids=["regions", "signs", "aliases", "doubling"],
)
def test_absurd_nesting_is_refused(nvdsl, text, words):
    Path("deep.mlir").write_text(text)
    status, _, errors = nvdsl("compile", "deep.mlir")
    assert status == 1 and f"deep.mlir{words}" in errors and len(errors) < 400
