import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.common import arrays
from nvdsl.ops.paged import interface, main_loop
from tests.ops.accuracy import as_tensor, assert_as_accurate
from tests.ops.support import poisoned, wide
from tests.sweeps import sweep


def normal(rng, *shape, dtype=nv.f16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def places(table, length, page_size, window=None):
    keys = np.arange(max(length - (window or length), 0), length)
    return table[keys // page_size], keys % page_size


def problem(
    rng, lengths, heads=(4, 2), widths=(64, 64), page_size=16, dtype=nv.f16, index=np.int32,
    window=None,
):  # fmt: skip
    """Shuffled pages. All that no query sees is NaN or inf, and garbage in the table."""
    pages = [nv.ceil_div(length, page_size) for length in lengths]
    k, v = (poisoned((sum(pages) + 1, page_size, heads[1], width), dtype) for width in widths)
    k[::2] = v[::2] = np.inf
    table = rng.choice([-1, len(k), np.iinfo(index).max], (len(lengths), max(pages) + 2))
    free = iter(rng.permutation(len(k)))
    for row, length, count in zip(table, lengths, pages, strict=True):
        for page in range(max(length - (window or length), 0) // page_size, count):
            row[page] = next(free)
        at = places(row, length, page_size, window)
        k[at], v[at] = (normal(rng, *x[at].shape, dtype=dtype) for x in (k, v))
    q = normal(rng, len(lengths), heads[0], widths[0], dtype=dtype)
    return [q, k, v, table.astype(index), np.array(lengths, index)]


def sequences(q, k, v, table, lengths, window=None):
    """Each one's query, keys and values, as (heads, length, width)."""
    for query, row, length in zip(q, table, lengths.tolist(), strict=True):
        at = places(row, length, k.shape[1], window)
        group = len(query) // k.shape[2]
        yield query[:, None], *(x[at].repeat(group, 1).transpose(1, 0, 2) for x in (k, v))


def reference(*arguments, scale=None, window=None):
    results = []
    for q, k, v in sequences(*arguments, window):
        scores = wide(q) @ wide(k).mT * (q.shape[2] ** -0.5 if scale is None else scale)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        results.append((weights / weights.sum(-1, keepdims=True) @ wide(v))[:, 0])
    return np.stack(results)


def check(arguments, out=None, **options):
    want, dtype = reference(*arguments, **options), arguments[0].dtype
    out = poisoned(want.shape, dtype) if out is None else out
    assert ops.paged_attention(*arguments, out=out, **options) is out
    tolerance = 2e-3 if dtype == np.float16 else 1.6e-2
    assert_allclose(wide(out), want, rtol=tolerance, atol=tolerance)
    return out


@pytest.fixture
def use_sms(monkeypatch):
    """With few SMs, a block takes several units, and splits only those at its edges."""
    launch = interface._launch
    return lambda sms: monkeypatch.setattr(
        interface, "_launch", lambda *args: launch(*args[:-1], sms)
    )


RAGGED = [5, 0, 333, 64, 1, 65, 0]


@pytest.mark.parametrize("sms", [1, 132])
@pytest.mark.parametrize("page_size", [17, sweep(16), sweep(100)])
def test_ragged_sequences(rng, use_sms, page_size, sms):
    use_sms(sms)
    out = check(problem(rng, RAGGED, page_size=page_size))
    assert not out[[1, 6]].any()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("heads", "widths", "dtype"),
    [
        ((6, 2), (80, 128), nv.bf16),
        ((3, 3), (256, 256), nv.f16),
        ((130, 1), (128, 128), nv.f16),
        ((113, 1), (255, 3), nv.bf16),
        ((2, 1), (1, 1), nv.f16),
    ],
    ids=str,
)
def test_each_width_and_group(rng, use_sms, heads, widths, dtype):
    use_sms(3)
    check(problem(rng, [5, 0, 290], heads, widths, 21, dtype))


@pytest.mark.parametrize("window", [1, 70, 2**70])
def test_a_window_ignores_earlier_keys_and_their_pages(rng, window):
    check(problem(rng, RAGGED, window=window), window=window)


@pytest.mark.parametrize("length", [64 * 9, sweep(64 * 140 + 1)])
def test_one_sequence_in_many_parts_is_the_same_each_time(rng, length):
    arguments = problem(rng, [length], heads=(3, 1))
    assert_array_equal(check(arguments), check(arguments))


@pytest.mark.parametrize("batch", [40, sweep(1100)])
def test_a_batch_that_takes_several_rounds_to_search(rng, batch):
    check(problem(rng, rng.choice([0, 3, 70], batch).tolist(), heads=(2, 1)))


def test_views_are_used_in_place(rng, monkeypatch):
    monkeypatch.setattr(arrays, "copy", lambda *views: pytest.fail("a cache was copied"))
    q, k, v, table, lengths = problem(rng, [70, 9], widths=(56, 56))
    halves = np.stack([k, v], axis=1)
    check([q, halves[:, 0], halves[:, 1], table, lengths])
    k, v = (x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3) for x in (k, v))
    check([q, k, v, table, lengths])
    check([q, k[::-1], v[::-1], len(k) - 1 - table, lengths])


@pytest.mark.nvdsl_on("a100")
def test_any_strides_in_bf16_with_int64_indices_and_two_warps_of_heads(rng):
    arguments = problem(rng, [140, 9], (19, 1), (20, 13), 24, nv.bf16, np.int64)
    q, k, v, table, lengths = map(np.asfortranarray, arguments)
    out = poisoned((2, 19, 26), nv.bf16)
    check([q, k, v, table, lengths.repeat(2)[::2]], out[..., ::2])
    assert np.isnan(wide(out[..., 1::2])).all()


@pytest.mark.parametrize("width", [13, sweep(1)])
def test_rows_that_end_within_a_vector(rng, width):
    q, k, v, *rest = problem(rng, [70, 9])
    q[..., 21:] = k[..., 21:] = v[..., width:] = np.nan
    out = poisoned(q.shape, nv.f16)
    check([q[..., :21], k[..., :21], v[..., :width], *rest], out[..., :width])
    assert np.isnan(out[..., width:]).all()


def test_out_may_be_q(rng):
    arguments = problem(rng, [200, 9])
    check(arguments, out=arguments[0])


@pytest.mark.parametrize("pages", [5, sweep(2**31)])
def test_a_page_may_serve_many_times(rng, pages):
    """The wider table could hold more tiles than 32 bits count."""
    q, k, v, _, _ = problem(rng, [16] * 40)
    k[:], v[:] = normal(rng, 2, *k.shape)
    table = np.broadcast_to(np.int32(1), (40, pages))
    check([q, k, v, table, np.arange(40, dtype=np.int32) * 2])


@pytest.mark.sweep
def test_a_cache_past_32_bits(rng, monkeypatch):
    """Only the pages in use are touched. With checks compiled in, no trial copies the cache."""
    monkeypatch.setenv("NVDSL_CHECK_BOUNDS", "1")
    q, k, _, table, lengths = problem(rng, [40])
    pages = 2**32 // k[0].size + len(k)
    cache = nv.empty((pages, *k.shape[1:]), nv.f16)
    cache[pages - len(k) :].copy_from(k)
    far = np.where((table >= 0) & (table < len(k)), table + (pages - len(k)), -1)
    q_there, far, lengths_there = map(nv.to_device, (q, far, lengths))
    got = ops.paged_attention(q_there, cache, cache, far, lengths_there)
    assert_allclose(got.numpy(), reference(q, k, k, table, lengths), atol=2e-3)


@pytest.mark.sweep
def test_nothing_to_attend_to(rng):
    q, k, v, table, lengths = problem(rng, [0, 0])
    assert_array_equal(ops.paged_attention(q, k[:0], v[:0], table[:, :0], lengths), 0 * q)
    assert ops.paged_attention(q[:0], k, v, table[:0], lengths[:0]).shape == (0, 4, 64)


def test_a_nan_in_use_reaches_only_its_own_heads(rng, use_sms):
    use_sms(1)
    arguments = _, k, v, table, _ = problem(rng, [300, 70, 5])
    k[table[0, 17], 3, 0, 0] = v[table[1, 0], 0, 1] = np.nan
    assert np.isnan(check(arguments)).any(2).tolist() == [[1, 1, 0, 0], [0, 0, 1, 1], [0] * 4]


#: Factors of q, k and v, a number that is added to v, and the scale.
EXTREMES = {
    "ordinary": (1, 1, 1, 0, None),
    "huge scores": (200, 200, 1, 0, None),
    "huge scale": (1, 1, 1, 0, 1e30),
    "huge values": (1, 1, 1e4, 0, None),
    "tiny": (1e-4, 1e-4, 1e-6, 0, None),
    "constant rows": (0, 1, 0, 3.3, None),
    "no scale": (1, 1, 1, 100, 0.0),
}


@pytest.mark.parametrize("dtype", [nv.f16, sweep(nv.bf16)], ids=str)
@pytest.mark.parametrize(
    ("extreme", "length"),
    [
        *((each, 300) for each in EXTREMES.values()),
        sweep((1, 1, 1, 0, -0.3), 300),
        sweep((0.3, 1, 1, 5, None), 20000),
    ],
    ids=[*EXTREMES, "negative scale", "long sum"],
)
def test_it_is_as_accurate_as_pytorch(rng, extreme, length, dtype):
    torch = pytest.importorskip("torch")
    *factors, offset, scale = extreme
    arguments = problem(rng, [length, 37], (4, 1), dtype=dtype)
    with np.errstate(invalid="ignore"):
        for x, factor, term in zip(arguments, factors, (0, 0, offset), strict=False):
            x[:] = wide(x) * factor + term
    theirs = [
        torch.nn.functional.scaled_dot_product_attention(
            *(as_tensor(x[None]) for x in each), scale=scale
        )[0, :, 0]
        for each in sequences(*arguments)
    ]
    ours = ops.paged_attention(*arguments, scale)
    assert_as_accurate(ours, torch.stack(theirs), reference(*arguments, scale=scale))


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("index", [np.int32, sweep(np.int64)])
@pytest.mark.parametrize(
    ("argument", "place", "value", "message"),
    [
        (3, (1, 4), -1, "block_table has a page"),
        (3, (0, 0), 7, "block_table has a page"),
        (4, 0, -1, "lengths has a negative"),
        (4, 1, 7 * 16 + 1, "lengths has an entry past"),
    ],
)
def test_what_only_the_device_knows(rng, index, argument, place, value, message):
    arguments = problem(rng, [5, 65], index=index)
    arguments[3][:] = 0
    # The low half of an int64 is in range.
    arguments[argument][place] = value if index is np.int32 else int(np.sign(value)) * 2**32
    with pytest.raises(nv.KernelError, match=message):
        ops.paged_attention(*arguments)


def half(*shape):
    return np.broadcast_to(np.float16(0), shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 4, 8))}, "q has elements of float64"),
        ({"v_cache": np.zeros((3, 16, 2, 8), nv.bf16)}, "v_cache are float16, float16 and bfloat"),
        ({"q": half(2, 4, 1, 8)}, r"Give q as \(batch, heads, width\)"),
        ({"k_cache": half(4, 16, 2, 8)}, "Give k_cache the pages"),
        ({"q": half(2, 3, 8)}, "heads of q a multiple"),
        ({"v_cache": half(3, 16, 2, 257)}, "width from 1 to 256"),
        ({"k_cache": half(3, 0, 2, 8), "v_cache": half(3, 0, 2, 8)}, "page size from 1"),
        ({"block_table": np.zeros((2, 1), np.int16)}, "block_table has elements of int16"),
        ({"block_table": np.zeros((3, 1), np.int32)}, r"block_table has shape \(3, 1\)"),
        ({"lengths": np.zeros((2, 1), np.int32)}, r"lengths has shape \(2, 1\)"),
        ({"lengths": [1, 2]}, "lengths"),
        ({"scale": np.inf}, "scale is inf"),
        ({"window": 0}, "window is 0"),
        ({"window": 2.5}, "window is"),
        ({"out": np.zeros((2, 4, 9), np.float16)}, "out is"),
    ],
)
def test_what_the_host_knows(change, message):
    arguments = {"q": half(2, 4, 8), "k_cache": half(3, 16, 2, 8), "v_cache": half(3, 16, 2, 8)}
    arguments |= {"block_table": np.zeros((2, 1), np.int32), "lengths": np.ones(2, np.int32)}
    with pytest.raises(nv.ArgumentError, match=message):
        ops.paged_attention(**arguments | change)


def test_turing_is_refused():
    with pytest.raises(nv.CompileError, match="Use sm_80 or later"):
        main_loop.config_for(nv.Architecture.of("sm_75"), 128, 128)


def test_a_planned_call_follows_the_lengths_on_the_device(rng):
    q, k, v, table, lengths = problem(rng, [300, 70])
    there = [nv.to_device(x) for x in (q, k, v, table, lengths)]
    for divisor in 50, 3, 2, 1:
        there[4].copy_from(lengths // divisor)
        want = reference(q, k, v, table, lengths // divisor)
        assert_allclose(ops.paged_attention(*there).numpy(), want, atol=2e-3)
