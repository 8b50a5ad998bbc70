"""Kernels as PyTorch custom ops, which `torch.compile` and autograd can work with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.errors import ArgumentError, Error, with_article
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.frontend.signatures import signature_of
from nvdsl.jit.hosts import Host
from nvdsl.jit.kernels import Kernel
from nvdsl.runtime import torch_tensors
from nvdsl.runtime.arrays import require_view
from nvdsl.runtime.frameworks import is_torch
from nvdsl.runtime.signatures import Dims

if TYPE_CHECKING:
    from torch.library import CustomOpDef

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", type(None): "Tensor?"}


class _Op:
    """One op's schema, and what it does with real tensors and with fake ones."""

    def __init__(
        self,
        function: Kernel | Host,
        example: Sequence[Any],
        outputs: Mapping[str, Callable[..., Any]],
        grid: Any,
        shape: dict[str, Any],
    ) -> None:
        self._function, self._outputs, self._grid, self._shape = function, outputs, grid, shape
        self._signature = signature_of(function.__wrapped__)
        self._inputs = self._input_names(len(example))
        types = list(map(_schema_type, self._inputs, example))
        self.mutated = self._written(example) - set(outputs)
        self.mutated_positions = [self._inputs.index(name) for name in self.mutated]
        declared = [
            f"Tensor(a{at}!) {name}" if name in self.mutated else f"{kind} {name}"
            for at, (name, kind) in enumerate(zip(self._inputs, types, strict=True))
        ]
        self.schema = f"({', '.join(declared)}) -> ({', '.join(['Tensor'] * len(outputs))})"

    def _input_names(self, count: int) -> list[str]:
        parameters = self._signature.parameters
        if unknown := set(self._outputs) - set(parameters):
            raise ArgumentError(
                f"{self._function.__name__} has no parameter {min(unknown)!r}",
                f"Name the outputs among ({', '.join(parameters)}).",
            )
        names = [name for name in parameters if name not in self._outputs]
        if count > len(names):
            raise ArgumentError(
                f"the example has {count} arguments, and the op takes {len(names)}",
                f"Give one for each of ({', '.join(names)}), and none for the outputs.",
            )
        return names[:count]

    def _bound(self, inputs: Sequence[Any], outputs: dict[str, Any]) -> inspect.BoundArguments:
        given: Any = dict(zip(self._inputs, inputs, strict=True)) | outputs
        return inspect.BoundArguments(self._signature, given)

    def _new_outputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {name: make(*inputs) for name, make in self._outputs.items()}

    def _written(self, example: Sequence[Any]) -> set[str]:
        function, bound = self._function, self._bound(example, self._new_outputs(example))
        if isinstance(function, Kernel):
            compiled = function.compile(*bound.args, **self._shape, **bound.kwargs)
            positions = compiled._build.traced.written
        else:
            traced = function.compile(*bound.args, **bound.kwargs)._program.traced
            positions = traced.written
            if traced.result is not None:
                raise ArgumentError(
                    f"{function.__name__} returns a value, and an op returns only its outputs",
                    "Store it in an array, and name that in `outputs`.",
                )
        names = function._bind(bound.args, bound.kwargs).names
        return {names[position] for position in positions}

    def _protected(self, name: str, value: Any) -> Any:
        """PyTorch builds on the schema, so a write that it does not declare must be refused."""
        if name in self.mutated or not is_torch(value):
            return value
        view = require_view(value, name)
        view.writable = False
        return view

    def run(self, *inputs: Any) -> Any:
        outputs = self._new_outputs(inputs)
        bound = self._bound(list(map(self._protected, self._inputs, inputs)), outputs)
        call: Callable[..., Any] = self._function
        if isinstance(self._function, Kernel):
            grid = self._grid(*inputs) if callable(self._grid) else self._grid
            call = self._function.configure(grid=grid, **self._shape)
        try:
            call(*bound.args, **bound.kwargs)
        except ArgumentError as error:
            if "is read-only" in error.cause:
                error.remedy = "The op's example did not write it. Register with one that does."
            raise
        return _returned(outputs)

    def run_fake(self, *inputs: Any) -> Any:
        return _returned(self._new_outputs(inputs))


def _returned(outputs: dict[str, Any]) -> Any:
    tensors = tuple(outputs.values())
    return tensors[0] if len(tensors) == 1 else tensors or None


def _schema_type(name: str, value: Any) -> str:
    if kind := "Tensor" if is_torch(value) else _SCHEMA_TYPES.get(type(value)):
        return kind
    raise ArgumentError(
        f"the example's {name} is {with_article(type(value).__name__)}, which an op cannot take",
        "Use tensors, numbers and strings. Make anything else, such as a TensorMap, "
        "in an @nv.host program, and register that.",
    )


def torch_op(
    name: str,
    function: Kernel | Host,
    example: Sequence[object],
    *,
    outputs: Mapping[str, Callable[..., Any]] | None = None,
    grid: Dims | Callable[..., Dims] | None = None,
    block: Dims | None = None,
    cluster: Dims | None = None,
) -> CustomOpDef:
    """Registers a kernel or a host program as a PyTorch custom op, for `torch.compile`.

    Args:
        name: "library::op". The op is also `torch.ops.library.op`.
        function: An `nv.Kernel` or an `nv.Host`. The op takes its parameters, less its `outputs`.
        example: A tuple of the op's arguments. It is traced with them, to learn their types and
            which of them it writes. Small CPU tensors will do.
        outputs: Maps a parameter's name to a function that allocates it from the op's arguments.
            The op returns those tensors.
        grid: For a kernel, the grid, or a function of the op's arguments that gives it.
        block, cluster: For a kernel, as for `nv.Kernel.configure`.

    Returns:
        What `torch.library.custom_op` does: call it, or give it a `register_autograd`.

    Limits:
        An op takes only tensors, numbers, strings and None, so make tensor maps in a host program.
        That may return nothing. A call may write only the tensors that the example wrote.
    """
    import torch

    try:
        _check_registration(name, function, example, grid, block, cluster)
        op = _Op(function, example, outputs or {}, grid, {"block": block, "cluster": cluster})
    except Error as error:
        raise for_the_caller(error) from error.__cause__
    registered = torch.library.custom_op(name, op.run, mutates_args=op.mutated, schema=op.schema)
    registered.register_fake(op.run_fake)
    if op.mutated:
        _tell_autograd_of_writes(registered, name, op.mutated_positions)
    return registered


def _tell_autograd_of_writes(registered: Any, name: str, mutated: list[int]) -> None:
    """PyTorch would leave a mutated tensor its old history, and so give a wrong gradient."""
    import torch

    def on_device(key: str) -> None:
        pytorchs = torch.library.get_kernel(name, key)

        def kernel(keys: Any, *args: Any) -> Any:
            inputs = torch_tensors.differentiated(list(filter(is_torch, args)), name)
            result = pytorchs.call_boxed(keys, *args)
            for written in (args[at] for at in mutated) if inputs else ():
                if is_torch(written) and not torch_tensors.is_parameter(written):
                    torch_tensors.tie_without_gradient(name, written, inputs)
            return result

        # The op's own library, so that this goes when the op is registered anew.
        registered._lib.impl(name, kernel, key, with_keyset=True)

    for key in "AutogradCPU", "AutogradCUDA":
        on_device(key)


def _check_registration(
    name: Any, function: Any, example: Any, grid: Any, block: Any, cluster: Any
) -> None:
    if not isinstance(name, str) or [*map(str.isidentifier, name.split("::"))] != [True, True]:
        raise ArgumentError(f"the op's name is {name!r}", 'Give one like "my_library::my_op".')
    if not isinstance(example, tuple | list):
        raise ArgumentError(
            f"the example is {with_article(type(example).__name__)}",
            "Give a tuple of the op's arguments.",
        )
    if not isinstance(function, Kernel | Host):
        raise ArgumentError(
            f"an op cannot be made of {with_article(type(function).__name__)}",
            "Pass an @nv.kernel, or an @nv.host program.",
        )
    if isinstance(function, Kernel) and (grid is None or block is None):
        raise ArgumentError("a kernel's op needs a grid and a block", "Pass grid= and block=.")
    if isinstance(function, Host) and (grid, block, cluster) != (None, None, None):
        raise ArgumentError(
            "a host program shapes its own launches", "Leave out grid, block and cluster."
        )
