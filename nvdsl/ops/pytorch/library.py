"""Registering an operator. `torch.library.custom_op` would silently drop a forward-mode tangent."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import nvdsl as nv
from nvdsl.runtime.torch_tensors import differentiated, tensors_in

_LIBRARY = torch.library.Library("nvdsl", "DEF")


class Gradient(NamedTuple):
    #: Takes the context, the operator's result and its arguments.
    save: Callable[..., None]
    #: Takes the context and each result's gradient. Gives those of the first arguments.
    backward: Callable[..., tuple[Any, ...]]


def operator(
    fake: Callable[..., Any], gradient: Gradient | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function `torch.ops.nvdsl.NAME`, with the schema of its annotations.

    `fake` allocates the results and checks nothing, so that in a compiled graph too it is the op
    that refuses bad input, with its own `ArgumentError`.
    """

    def register(run: Callable[..., Any]) -> Any:
        name = run.__name__
        schema = torch.library.infer_schema(run, mutates_args=(), op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        overload = getattr(torch.ops.nvdsl, name).default
        # The dispatcher leaves out the last arguments where they have their defaults.
        defaults = tuple(each.default for each in inspect.signature(run).parameters.values())

        def run_fake(*args: Any) -> Any:
            if len({tensor.is_meta for tensor in tensors_in(args)}) > 1:
                raise nv.ArgumentError(
                    f"only some of {name}'s tensors are on the meta device",
                    "Put them all on one device.",
                )
            return fake(*args, *defaults[len(args) :])

        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, _autograd_kernel(overload, defaults, gradient), "Autograd")
        torch.library.register_fake(overload, run_fake, lib=_LIBRARY)
        return overload

    return register


def _autograd_kernel(
    overload: Any, defaults: tuple[Any, ...], gradient: Gradient | None
) -> Callable[..., Any]:
    name = overload.name()

    def below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    def forward(context: Any, *args: Any) -> Any:
        result = below_autograd(*args[: len(defaults)])
        if gradient:
            gradient.save(context, result, *args[: len(defaults)])
        return result

    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        if not gradient:
            raise NotImplementedError(f"{name} has no backward pass")
        found = gradient.backward(context, *grads)
        return *found, *[None] * (len(context.needs_input_grad) - len(found))

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.replace("::", "_"), (torch.autograd.Function,), passes)

    def kernel(*args: Any) -> Any:
        may_be = torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0
        if inputs := may_be and differentiated(tensors_in(args), name):
            # Autograd does not look inside a list, so these follow the arguments.
            return function.apply(*args, *defaults[len(args) :], *inputs)
        return below_autograd(*args)

    return kernel


def like(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """A fake result. The ops' are contiguous, where `empty_like` would keep the strides."""
    return x.new_empty(x.shape)
