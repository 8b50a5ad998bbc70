"""Other libraries' CPU arrays are treated like NumPy's."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runtime.arrays import to_device
from tests.driver.kernels import INCREMENT

torch = pytest.importorskip("torch")
increment = nv.load_ptx(INCREMENT)["increment"][1, 4]
TYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self.dtype = array.dtype


@pytest.mark.parametrize("wrap", [torch.as_tensor, OnlyDlpack])
@pytest.mark.parametrize("name", TYPES)
def test_types_and_strides_arrive(name, wrap):
    values = np.array([[0, 1, 2, 3], [4, 6, 8, 0]])
    tensor = torch.tensor(values).to(getattr(torch, name)).T[1:]
    want = values.astype(getattr(ml_dtypes, name, name)).T[1:]
    got = to_device(wrap(tensor)).numpy()
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize("wrap", [torch.as_tensor, OnlyDlpack])
def test_a_view_is_written_in_place(wrap):
    x = torch.arange(8, dtype=torch.int32)
    increment(wrap(x[:4]), wrap(x[4:]))
    assert x.tolist() == [0, 1, 2, 3, 1, 2, 3, 4]


def test_a_parameter_is_read_as_it_is():
    assert_array_equal(to_device(torch.nn.Parameter(torch.ones(3))).numpy(), [1, 1, 1])


def test_a_read_only_export_is_not_written():
    y = np.zeros(4, np.int32)
    y.flags.writeable = False
    with pytest.raises(nv.ArgumentError, match="y is read-only"):
        increment(y.copy(), OnlyDlpack(y))
    assert not y.any()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: torch.ones(4, dtype=torch.complex64), "complex64"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch.ones(4, device="meta"), "it is on meta"),
        (lambda: torch.ones(4).to_sparse(), "cannot be reached"),
        (lambda: torch._efficientzerotensor(4), "memory"),
        (lambda: torch.ones(4).to(torch.float8_e4m3fnuz), "float8_e4m3fnuz"),
        (lambda: torch.frombuffer(bytearray(17), dtype=torch.int32, offset=1), "multiples of"),
    ],
)
def test_a_tensor_that_is_not_plain_memory_is_refused(make, complaint):
    with pytest.raises(nv.ArgumentError, match=f"^x .*{complaint}"):
        increment(make(), np.zeros(4, np.int32))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, to_device])
def test_a_result_has_the_kind_of_its_input(convert):
    x = convert(np.arange(4, dtype=np.int32))
    y = nv.empty_like(x)
    increment(x, y)
    assert type(nv.same_kind(y, x)) is type(x)
    assert_array_equal(y, [1, 2, 3, 4])
    for dtype in (ml_dtypes.bfloat16, torch.bfloat16):
        other = nv.empty_like(x, (2, 3), dtype)
        assert other.shape == (2, 3) and "bfloat16" in str(other.dtype)


def test_jax_arrays_are_read_and_returned_but_never_written():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(4, dtype=jnp.int32, device=sys.modules["jax"].devices("cpu")[0])
    y = nv.empty_like(x)
    increment(x, y)
    result = nv.same_kind(y, x)
    assert type(result) is type(x) and result.tolist() == [1, 2, 3, 4]
    with pytest.raises(nv.ArgumentError, match="y is read-only"):
        increment(x, x + 5)
    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn):
        assert_array_equal(
            to_device(x.astype(dtype)).numpy(), np.arange(4).astype(dtype), strict=True
        )


def test_no_framework_is_imported():
    code = "import sys, nvdsl; print({'torch', 'jax', 'cupy', 'cuda.core'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
