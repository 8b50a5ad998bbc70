"""A printed fragment or tensor shows what NumPy shows for the same array."""

import contextlib
import io
import re

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl.cli import main
from nvdsl.runtime import matrix_records
from nvdsl.runtime.element_types import ELEMENT_TYPES, PACKED_FP4
from tests.language.support import refused, run, small_integers

sweep = pytest.mark.sweep


def output(function, *arguments, **launch):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        run(function, *arguments, **launch) if launch else function(*arguments)
    return text.getvalue()


def lines(*values):
    return "".join(f"{value}\n" for value in values)


def assert_in_any_order(text, wanted):
    for part in wanted:
        assert f"{part}\n" in text
        text = text.replace(f"{part}\n", "", 1)
    assert not text


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def views(f):
    print(f, f.T, f[2:7, ::2], sep="\n")
    print(f[3], f.max(axis=0, keepdims=True), f.reshape(2, -1, 4)[:, :2], f[:, :1] > 0, sep="\n")


@pytest.mark.parametrize(
    ("scope", "threads", "shape"),
    [
        ("warp", 32, (16, 8)),
        pytest.param("warpgroup", 128, (64, 8), marks=sweep),
        pytest.param("warpgroup", 128, (64, 64), marks=sweep),
        pytest.param("block", 96, (12, 20), marks=sweep),
    ],
)
def test_a_fragment_shows_once_in_any_layout(rng, scope, threads, shape):
    helper = nv.func(views)

    def kernel(x):
        helper(nv.load_fragment(x, (0, 0), shape, scope=scope))

    x = normal(rng, *shape)
    assert output(kernel, x, block=threads) == output(views, x)


@pytest.mark.parametrize("swizzle", [128, *(pytest.param(s, marks=sweep) for s in (0, 32, 64))])
def test_a_tile_and_its_views_show_once_and_unswizzled(rng, swizzle):
    def show(tile, i):
        print(tile, tile.T[8:16], tile[i], tile[i, 3], tile[i, :, 40:48], sep="\n")

    helper = nv.func(show)

    def kernel(x, i):
        tile = nv.shared((2, 8, 64), nv.f16, swizzle=swizzle)
        for stage in range(2):
            nv.copy(tile[stage], x[stage, :8, :64])
        helper(tile, i)

    x = normal(rng, 2, 8, 64).astype(np.float16)
    assert output(kernel, x, 1, block=64) == output(show, x, 1)


def test_a_tensor_shows_the_shape_that_it_has_at_run_time(rng):
    def show(x, n):
        print(x, x[n:, 1::2].T, x[0], x[n : n + 4, :2], sep="\n")

    kernel = nv.kernel(show)
    for shape, n in ((5, 7), 3), ((5, 7), 5), ((300, 77), 1), ((3, 1001), 0), ((1, 1), 0):
        x = normal(rng, *shape)
        assert output(kernel, x, n, block=40) == output(show, x, n)


@sweep
def test_a_host_program_prints_a_tensor(rng):
    def show(x):
        print("x:", x, [x[0, :3]])

    for x in normal(rng, 3, 4), normal(rng, 50, 40):
        assert output(nv.host(show), x) == output(show, x)


DEFAULT_TYPES = ml_dtypes.bfloat16, np.uint64


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, id=str(dtype), marks=() if dtype in DEFAULT_TYPES else sweep)
        for dtype in sorted(ELEMENT_TYPES, key=str)
    ],
)
def test_every_element_type(rng, dtype):
    def kernel(x):
        print(x, repr_of(x), nv.load_fragment(x, (0, 0), (16, 16), scope="warp"), sep="\n")

    @nv.func
    def repr_of(x):
        return f"{x!r}"

    x = rng.integers(0, 256, 256 * dtype.itemsize, np.uint8)
    if dtype.itemsize == 1:
        is_float = dtype.kind not in "biu" and dtype != PACKED_FP4
        bits = ml_dtypes.finfo(dtype).bits if is_float else 1 if dtype.kind == "b" else 8
        x = np.uint8(np.arange(256) % (1 << bits))
    x = x.view(dtype).reshape(16, 16)
    if dtype.kind not in "iu" and dtype.itemsize > 1:
        x[0, :5] = np.nan, np.inf, -np.inf, -0.0, ml_dtypes.finfo(dtype).smallest_subnormal
    with np.errstate(invalid="ignore"):
        assert output(kernel, x, block=32) == lines(x, repr(x), x)


def test_a_matrix_goes_among_other_text(rng):
    def show(x, f):
        for k in range(len(x) // 8):
            print("acc", k, f + nv.f32(k), x[k, :3], sep=" | ", end="%s\n")
            print(f"{k}: {f=} and {x[:2]}", [f[0], k], (x[k],), str(f) + str(x[1]) + format(x[2]))

    helper = nv.func(show)

    def kernel(x):
        helper(x, nv.load_fragment(x, (0, 0), (2, 4), scope="warp"))

    x = normal(rng, 16, 4)
    assert output(kernel, x, block=32) == output(show, x, x[:2])


def test_a_format_applies_to_each_element(rng):
    x = normal(rng, 40, 40)
    wanted = np.array2string(x, formatter={"float": "{:7.2f}".format})
    assert output(lambda x: print(f"{x:7.2f}"), x, block=32) == lines(wanted)


def test_text_has_the_elements_of_when_it_was_made():
    def show(x):
        before = f"{x}"
        x[0, 0] = 7
        print(before, x, before)

    assert output(show, np.eye(2), block=1) == output(show, np.eye(2))


def test_print_options_apply_at_each_launch(rng):
    @nv.kernel
    def kernel(x):
        print(f"{nv.load_fragment(x, (0, 0), (32, 32), scope='warp')!r}", x)

    x = normal(rng, 32, 32)
    styles = {"precision": 2, "linewidth": 40}, {"formatter": {"float": "{:+.1e}".format}}
    for options in {}, *styles, {"threshold": np.inf}, {"edgeitems": 5}:
        with np.printoptions(**options):
            assert output(kernel, x, block=32) == lines(f"{x!r} {x}")


def test_print_options_apply_inside_a_kernel(rng):
    def show(x):
        with np.printoptions(precision=2, threshold=5, edgeitems=1):
            print(x)
        print(x)

    x = normal(rng, 4, 4)
    with np.printoptions(formatter={"float": "{:+.1e}".format}):
        assert output(show, x, block=32) == output(show, x)


def test_blocks_and_warps_print_their_own_without_interleaving(rng):
    def kernel(x):
        b, w = nv.block_idx.x + 2 * nv.block_idx.y, nv.warp_idx
        print("fragment", b, w, nv.load_fragment(x[b, w, :4, :8], scope="warp"))
        print("view", x[b, w])
        print("block", b, x[b])

    x = normal(rng, 4, 3, 4, 8)
    x[:, 1] = x[:, 0]
    wanted = [f"block {b} {x[b]}" for b in range(4)]
    for b, w in np.ndindex(4, 3):
        wanted += f"fragment {b} {w} {x[b, w]}", f"view {x[b, w]}"
    assert_in_any_order(output(kernel, x, grid=(2, 2), block=96), wanted)


def test_a_tile_prints_under_any_condition_and_each_time_round_a_loop(rng):
    def kernel(x, flags):
        t = nv.thread_idx.x
        for _ in range(len(x)):
            print("all", x)
        if flags[t]:
            print("some", x)
        if t == 45:
            print("one", t, x)
        if t % 20 == 0:
            own = nv.local((2, 2), nv.i64)
            own[1, 0] = t
            print(own, x[t // 20 % 2])

    x, flags = normal(rng, 2, 3), np.arange(64) % 7 == 3
    wanted = [f"all {x}", f"all {x}", f"some {x}", f"one 45 {x}"]
    wanted += [f"{np.array([[0, 0], [t, 0]])} {x[t // 20 % 2]}" for t in (0, 20, 40, 60)]
    assert_in_any_order(output(kernel, x, flags, block=64), wanted)


def test_a_fragment_needs_all_its_threads():
    def kernel():
        f = nv.fragment((64, 8), nv.f32)
        if nv.thread_idx.x == 0:
            print(f)

    with refused("64x8 fragment takes all of its 128 threads", "print(f)"):
        run(kernel, block=128)


@pytest.mark.nvdsl_on("h100", "a100")
def test_an_accumulator_shows_its_sum_so_far(rng):
    def kernel(x, out, steps):
        tile = nv.shared((64, 16), nv.f16, swizzle=32)
        nv.copy(tile, x[:64, :16])
        acc = nv.accumulator((64, 8))
        for k in range(steps):
            acc += tile @ tile[:8].T
            print("acc", k, acc)
        acc.wait().store(out, (0, 0))

    x, out = small_integers(rng, (64, 16), np.float16), np.zeros((64, 8), np.float32)
    product = np.float32(x @ x[:8].T) + 0
    text = output(kernel, x, out, 2, block=128)
    assert text == lines(f"acc 0 {product}", f"acc 1 {2 * product}")
    assert (out == 2 * product).all()


@sweep
@pytest.mark.nvdsl_on("h100")
def test_the_roles_of_a_pipeline_print_its_tiles_and_sums(rng):
    def kernel(x: nv.TensorMap):
        ring = nv.pipeline(2, x.tile, consumers=2)
        steps = x.shape[0] // 64
        if nv.warpgroup_idx == 2:
            nv.set_registers(40)
            if nv.thread_idx.x == 256:
                for k in range(steps):
                    with ring.produce() as (tile, full):
                        x.load(tile, (64 * k, 0), full)
        else:
            nv.set_registers(232)
            acc = nv.accumulator((64, 64))
            for k in range(steps):
                with ring.consume() as (tile,):
                    acc += tile @ tile.T
                    print("tile", k, tile)
                    print("acc", nv.warpgroup_idx, k, acc)
            acc.wait()

    x = small_integers(rng, (4, 64, 64), np.float16)
    sums = np.cumsum(x @ x.mT, axis=0, dtype=np.float32) + 0
    wanted = [f"tile {k} {x[k]}" for k in range(4)]
    wanted += [f"acc {group} {k} {sums[k]}" for group, k in np.ndindex(2, 4)]
    text = output(kernel, nv.TensorMap(nv.to_device(x.reshape(-1, 64)), box=(64, 64)), block=384)
    assert_in_any_order(text, wanted)


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((128, 40), np.float32),
        pytest.param((64, 8), np.float32, marks=sweep),
        pytest.param((64, 80), np.float16, marks=sweep),
        pytest.param((128, 256), np.float32, marks=sweep),
    ],
)
def test_tensor_memory_shows_once_for_a_block(rng, shape, dtype):
    def kernel(x):
        t = nv.tensor_memory(shape, dtype, stages=2)
        t[nv.warpgroup_idx].store(nv.load_fragment(x[nv.warpgroup_idx], (0, 0), shape))
        nv.sync_threads()
        print(t, t[1][:, :8])

    x = normal(rng, 2, *shape).astype(dtype)
    assert output(kernel, x, block=256) == lines(f"{x} {x[1, :, :8]}")


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(
    "dtype",
    [
        nv.f32,
        *(
            pytest.param(t, marks=sweep)
            for t in (nv.i8, nv.bf16, nv.f8e4m3, nv.f8e8m0, nv.f4e2m1, nv.bool_)
        ),
    ],
)
def test_elements_that_nothing_has_written_show_as_masked(dtype):
    def kernel():
        tile, unused = nv.shared((2, 2), dtype), nv.shared(2, dtype)
        if nv.thread_idx.x < 2:
            tile[nv.thread_idx.x, 0] = 1
        nv.sync_threads()
        print(tile, nv.load_fragment(tile, scope="warp"), unused)

    one = str(np.ones(1, dtype))[1:-1].rjust(2)
    gap = "--".rjust(len(one))
    matrix = f"[[{one} {gap}]\n [{one} {gap}]]"
    assert output(kernel, block=32) == f"{matrix} {matrix} [-- --]\n"


@pytest.mark.nvdsl_sim
def test_a_print_hides_no_race():
    def kernel(x):
        t = nv.thread_idx.x
        tile = nv.shared(64, nv.f32)
        tile[t] = t
        print(x, nv.fragment((4, 16), nv.f32, scope="block"))
        x[0, 0] = tile[t ^ 1]

    with refused("shared `tile`", error=nv.KernelError) as caught:
        run(kernel, np.zeros((2, 2)), block=64)
    assert caught.value.kind == "race"


@pytest.mark.nvdsl_sim
def test_a_tile_that_is_still_being_written_is_a_race():
    def kernel():
        tile = nv.shared((2, 32), nv.f32)
        tile[nv.warp_idx, nv.lane_idx] = 1
        print(tile)

    with refused("race", "print(tile)", nv.KernelError):
        run(kernel, block=64)


def test_a_print_takes_no_shared_memory_and_has_no_barrier():
    def kernel(x):
        print(x, nv.load_fragment(x, (0, 0), (64, 8)).T)

    compiled = nv.kernel(kernel).compile(np.zeros((2, 2)), block=256)
    assert not any(word in compiled.ptx for word in (".shared", "bar.", "barrier.", "fence"))


@sweep
def test_a_kernel_that_has_all_the_shared_memory_can_print(nvdsl_device):
    size = nvdsl_device.max_shared_bytes_per_block

    def kernel():
        tile = nv.shared((size // 1024, 1024), nv.u8)
        nv.fill(tile, 3)
        print(tile, nv.fragment((64, 8), nv.i32, fill=2).T)

    wanted = f"{np.full((size // 1024, 1024), 3)} {np.full((8, 64), 2)}"
    assert output(kernel, block=128) == lines(wanted)


@pytest.mark.nvdsl_sim
def test_a_fragment_that_data_keeps_some_threads_from_says_so():
    def kernel(flags):
        f = nv.fragment((2, 32), nv.i32, fill=7, scope="block")
        if flags[nv.thread_idx.x]:
            print(f)

    *matrix, note = output(kernel, np.arange(64) < 40, block=64).splitlines()
    assert sorted(re.findall(r"7|\?\?", "".join(matrix))) == ["7"] * 40 + ["??"] * 24
    assert "only some of the threads" in note


def test_warps_that_take_turns_show_what_each_saw():
    def kernel(x):
        if nv.warp_idx == 1:
            nv.barrier_sync(1, 64)
            x[0, nv.lane_idx] = 5
            nv.sync_warp()
        print(x)
        if nv.warp_idx == 0:
            nv.barrier_arrive(1, 64)

    x = np.zeros((1, 32), np.int8)
    assert output(kernel, x.copy(), block=64) == lines(x, x + 5)


@sweep
@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_warps_does_not_matter(rng, monkeypatch, seed):
    def kernel(x):
        for k in range(len(x)):
            print(k, nv.load_fragment(x[k, :64, :8]), x[k, :2])

    monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
    x = normal(rng, 3, 64, 8)
    assert output(kernel, x, block=128) == lines(*(f"{k} {m} {m[:2]}" for k, m in enumerate(x)))


def test_text_that_looks_like_a_record_stays_text():
    mark = matrix_records.MARK
    record = f"{mark}matrix 0 of block 0 thread 0"
    forged = f"{record} has 0=9 1=9\n{mark}<matrix 0 of thread 0>{matrix_records.END}{mark}"

    def show(x, code):
        print(forged)
        print(forged, x, f"{code[0]:c}; {code[0]:c}", end=forged)
        print(f"{code[0]:c}{record[1:]} has 0=9")

    arguments = np.eye(2), np.array([ord(mark)])
    assert output(show, *arguments, block=1) == output(show, *arguments)


@sweep
def test_a_dumped_kernel_prints_the_same_when_it_is_run_again(rng, tmp_path, monkeypatch, capfd):
    def dumped(x):
        print("x", x, nv.load_fragment(x, (0, 0), (4, 8), scope="warp").T)

    monkeypatch.setenv("NVDSL_DUMP", str(tmp_path))
    np.save(tmp_path / "x.npy", x := normal(rng, 4, 8))
    run(dumped, x, block=32)
    monkeypatch.delenv("NVDSL_DUMP")
    (file,) = tmp_path.glob("dumped.*.mlir")
    assert main(["run", str(file), "1", "1", "1", str(tmp_path / "x.npy")]) == 0
    assert capfd.readouterr().out == 2 * f"x {x} {x.T}\n"
