"""What a binder's source says for each kind of array. `{x}` is the argument's variable."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from nvdsl.jit.fast_path.plans import Unsupported
from nvdsl.runtime.arrays import DeviceArray
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import is_plain_tensor
from nvdsl.runtime.views import ArrayView


class ArrayKind(NamedTuple):
    #: Sets `{x}_at` to its address.
    read: str
    #: Its part of the cache key.
    layout: str
    #: What a plan takes it as.
    array: str
    owner: str = ""
    is_refused: str = ""
    #: Whether autograd may want the gradient of an op on it, and how it is told of a write.
    is_differentiated: str = ""
    note_write: str = ""


# A tensor's layout can change in place, so each call reads all of it. No view is made.
TENSOR = ArrayKind(
    read="{x}_at = {x}.data_ptr()",
    layout="{x}.dtype, {x}.shape, {x}.stride(), {x}.get_device()",
    array="{x}",
    is_refused="{x}.is_neg()",
    is_differentiated="{x}.requires_grad and torch.is_grad_enabled()",
    note_write="increment_version(({x},))",
)
IN_FORWARD_MODE = "forward_ad._current_level >= 0"
#: The parts of `is_watched` that a tensor's type, memory and layout do not show.
IS_WATCHED = f"{IN_FORWARD_MODE} or is_autocast_enabled() or modes._is_in_torch_dispatch_mode"
#: The rest of `TorchView.note_write`. An op that autograd follows takes the general path instead.
INVALIDATE_GRAD_FN = "if {x}.requires_grad or " + IN_FORWARD_MODE + ": invalidate_grad_fn({x})"


def _by_view(view: str, element: str = "{x}_view.dtype", array: str = "{x}_view") -> ArrayKind:
    return ArrayKind(
        read="{x}_view = " + view + "; {x}_at = {x}_view.address",
        layout=element + ", {x}_view.shape, {x}_view.strides, {x}_view.device, "
        "{x}_view.writable, type({x}_view.owner)",
        array=array,
        owner="{x}_view.owner",
        is_differentiated="{x}_view.is_differentiated",
        note_write="{x}_view.note_write()",
    )


def kind_of(value: Any) -> ArrayKind | None:
    """None if it is no array."""
    if isinstance(value, np.ndarray):
        raise Unsupported
    if is_plain_tensor(value):
        return TENSOR
    if isinstance(value, MappedArray):
        return _by_view("{x}._source", element="{x}._layout", array="{x}")
    if isinstance(value, ArrayView):
        return _by_view("{x}")
    if type(value) is DeviceArray:
        return _by_view("{x}._view")._replace(is_differentiated="", note_write="")
    exports = hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)
    if exports or hasattr(type(value), "__cuda_array_interface__"):
        return _by_view("require_view({x})")
    return None


def torch_names() -> dict[str, Any]:
    """What the source for a tensor uses."""
    torch = sys.modules["torch"]
    # The public `increment_version` calls this one, at twice its cost.
    increment, forward_ad = torch._C._increment_version, torch.autograd.forward_ad
    return {"torch": torch, "forward_ad": forward_ad, "increment_version": increment}


def watch_names() -> dict[str, Any]:
    """What `IS_WATCHED` uses besides."""
    torch = sys.modules["torch"]
    is_enabled, modes = torch._C._is_any_autocast_enabled, torch.utils._python_dispatch
    return {"is_autocast_enabled": is_enabled, "modes": modes}
