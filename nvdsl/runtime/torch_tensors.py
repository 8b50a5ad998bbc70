"""What is particular to PyTorch's tensors: their storage may move, and autograd follows them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nvdsl.errors import ArgumentError
from nvdsl.runtime.observers import is_intercepted
from nvdsl.runtime.views import ArrayView


class TorchView(ArrayView):
    """It keeps an offset into its storage, the `owner`, since `resize_` can move that."""

    __slots__ = ("offset", "tensor")
    #: In bytes, from the storage's start.
    offset: int
    tensor: Any

    @property
    def address(self) -> int:
        storage, end = self.owner, self.byte_bounds[1]
        if end and self.offset + end > storage.nbytes():
            raise ArgumentError(
                f"a view of shape {self.shape} has no memory behind it: "
                f"its tensor's storage has shrunk to {storage.nbytes()} bytes",
                "Make the view or the tensor map again.",
            )
        address: int = storage.data_ptr() + self.offset
        return address

    @address.setter
    def address(self, address: int) -> None:
        # A tensor of no elements gives 0 as its address.
        self.offset = address and address - self.owner.data_ptr()

    def moved_to(self, tensor: Any, storage: Any, offset: int) -> TorchView:
        """The same layout over other memory."""
        view = object.__new__(TorchView)
        view.tensor, view.owner, view.offset = tensor, storage, offset
        view.dtype, view.device, view.writable = self.dtype, self.device, self.writable
        view.shape, view.strides, view.byte_bounds = self.shape, self.strides, self.byte_bounds
        view.current_stream = self.current_stream
        return view

    def _copy(self) -> ArrayView:
        return self.moved_to(self.tensor, self.owner, self.offset)

    @property
    def is_differentiated(self) -> bool:
        in_reverse = self.tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
        return in_reverse or _is_in_forward_mode()

    def note_write(self) -> None:
        sys.modules["torch"].autograd.graph.increment_version(self.tensor)
        invalidate_grad_fn(self.tensor)


def _is_in_forward_mode() -> bool:
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether an op on these has to go through PyTorch's dispatcher."""
    torch = sys.modules["torch"]
    return bool(
        any(each.requires_grad and torch.is_grad_enabled() for each in tensors)
        or _is_in_forward_mode()
        or torch._C._is_any_autocast_enabled()
        or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or any(not is_plain_tensor(each) or each.is_meta for each in tensors)
    )


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a Tensor or a Parameter. A subclass may misreport its memory."""
    kind, torch = type(value), sys.modules.get("torch")
    return kind is getattr(torch, "Tensor", None) or kind.__module__ == "torch.nn.parameter"


def leaves(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        found += leaves(value) if isinstance(value, (tuple, list)) else [value]
    return found


def tensors_in(values: Iterable[Any]) -> list[Any]:
    """Those in tuples and behind views too."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    found = [each.tensor if type(each) is TorchView else each for each in leaves(values)]
    return [each for each in found if isinstance(each, tensor)]


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def invalidate_grad_fn(tensor: Any) -> None:
    """After a kernel's write, a tensor's grad_fn is wrong, so a backward pass must raise."""
    if differentiated([tensor], "an nvdsl kernel") and not (base := _base(tensor)).is_leaf:
        _no_gradient().apply(
            "an nvdsl kernel wrote this tensor, and autograd cannot differentiate that. "
            "Use nv.torch_op with a backward pass, or pass tensor.data to hide the write.",
            base,
        )


def differentiated(tensors: Sequence[Any], name: str) -> list[Any]:
    """The inputs of the op `name` that autograd would differentiate with respect to."""
    torch = sys.modules["torch"]
    for tensor in tensors if _is_in_forward_mode() else ():
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative")
    return [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]


def without_gradient(name: str, op: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Calls an op. If it is differentiated, its results get a grad_fn that raises."""
    tensors = tensors_in([*args, *kwargs.values()])
    if not (inputs := tensors and differentiated(tensors, name)):
        return op(*args, **kwargs)
    if any(map(is_parameter, tensors_in([kwargs.get("out")]))):
        raise ArgumentError(
            "out is a leaf that requires a gradient, or a view of one",
            "Call the op under torch.no_grad(), or pass out.detach().",
        )
    with sys.modules["torch"].no_grad():
        result = op(*args, **kwargs)
    for written in tensors_in([result]):
        tie_without_gradient(name, written, inputs)
    return result


def tie_without_gradient(name: str, written: Any, inputs: Sequence[Any]) -> None:
    message = f"{name} has no backward pass. Call it under torch.no_grad(), or on detached tensors."
    if not is_intercepted():
        _no_gradient().apply(message, _base(written), *inputs)


def is_parameter(tensor: Any) -> bool:
    """Whether it is a leaf that requires a gradient, or a view of one."""
    return bool(_base(tensor).is_leaf and _base(tensor).requires_grad)


@functools.cache
def _no_gradient() -> Any:
    def forward(context: Any, message: str, tensor: Any, *inputs: Any) -> Any:
        context.message = message
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: Any) -> Any:
        raise NotImplementedError(context.message)

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("NvdslNoGradient", (sys.modules["torch"].autograd.Function,), passes)
