"""`@nv.autotune`: a kernel, or a function that launches some, in its fastest configuration."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, cast

from typing_extensions import Self, TypeVar

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, Error, with_article
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.frontend.functions import Traceable, by_name
from nvdsl.frontend.signatures import signature_of
from nvdsl.ir.trace import tracing
from nvdsl.jit.kernels import Kernel
from nvdsl.runtime import devices
from nvdsl.runtime.launch import cache_put, grid_and_block
from nvdsl.runtime.observers import Observer, current_observer, is_dry_run, is_intercepted
from nvdsl.runtime.ordering import stream_for
from nvdsl.runtime.signatures import Dims, StreamLike
from nvdsl.specialisation.annotations import COMPILE_TIME
from nvdsl.tuning import results
from nvdsl.tuning.shape_classes import arrays_in, key_text
from nvdsl.tuning.timing import can_measure

if TYPE_CHECKING:
    from nvdsl.tuning.trials import UnrepeatedRun

Config = dict[str, Any]
Basis = Literal["measured", "estimated", "default", "given", "trial"]
R = TypeVar("R", default=Any)
#: A launch's shape, or a function of the configuration that gives it.
TunedDims: TypeAlias = Dims | Callable[[Config], Dims]

_LAUNCH_SHAPES = ("block", "cluster")
# Trials that shared a GPU would time one another.
_tuning = threading.RLock()


class Choice(dict[str, Any]):
    """A configuration that `nv.autotune` chose: a dict from parameters' names to values."""

    def __init__(self, config: Config, basis: Basis = "given") -> None:
        super().__init__(config)
        #: What chose it: "measured" on a GPU, "estimated" without one, "default" where neither
        #: could be done, "given" by the caller, or "trial" if a trial's run stood in for the call.
        self.basis = basis

    def __repr__(self) -> str:
        return super().__repr__() + " (by estimate, not measured)" * (self.basis == "estimated")


class _Decision(NamedTuple):
    position: int
    basis: Basis
    #: A trial that has already been the call.
    made: UnrepeatedRun | None = None


def _stored(key: results.TuningKey, device: Device) -> _Decision | None:
    if device.info.kind == "cuda" and (position := results.read_choice(key)) is not None:
        return _Decision(position, "measured")
    if not can_measure(device) and (position := results.read_estimated_choice(key)) is not None:
        return _Decision(position, "estimated")
    return None


class Autotuned(Generic[R]):
    """What `nv.autotune` makes. Call it as the function that it was, or launch it as the kernel.

    A value that the caller gives is not tuned.
    """

    __name__: str
    __qualname__: str

    def __init__(self, target: Any, configs: list[Config], key: Callable[..., Any] | None) -> None:
        #: A tuple of all the configurations, as dicts. The first is the default.
        self.configs: tuple[Config, ...] = tuple(configs)
        #: The `nv.Choice` of the latest call, or None before the first.
        self.choice: Choice | None = None
        self._kernel = target if isinstance(target, Kernel) else None
        self._function = target.__wrapped__ if self._kernel else target
        if not isinstance(self._function, FunctionType):
            raise ArgumentError(
                f"@nv.autotune is on {with_article(type(target).__name__)}",
                "Put it above @nv.kernel, or on a plain function that launches kernels.",
            )
        functools.update_wrapper(self, self._function, updated=())
        self._key = key
        self._chosen: dict[Any, _Decision] = {}
        self._tuned = {name for config in configs for name in config}
        self._parameters = list(signature_of(self._function).parameters)
        self._positional = self._parameters[: self._function.__code__.co_argcount]
        self._exact = set(self._tuned)
        self._shapes: set[str] = set()
        if self._kernel:
            annotations = zip(self._parameters, self._kernel._parameters.annotations, strict=True)
            self._exact |= {name for name, annotation in annotations if annotation is COMPILE_TIME}
            self._shapes = {*_LAUNCH_SHAPES} & self._tuned - {*self._parameters}
        if unknown := self._tuned - self._shapes - {*self._parameters}:
            raise ArgumentError(
                f"{self.__name__} has no parameter {', '.join(sorted(unknown))} to tune",
                f"Its parameters are ({', '.join(self._parameters)}).",
            )

    def __repr__(self) -> str:
        return f"<{self.__name__}, tuned over {len(self.configs)} configurations>"

    def __reduce__(self) -> Any:
        target = self._kernel or self._function
        return by_name(self) or (Autotuned, (target, list(self.configs), self._key))

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and self._kernel:
            error = ArgumentError("a tuned kernel cannot be a method", "Tune its caller.")
            raise for_the_caller(error)
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if self._kernel:
            self._kernel(*args, **kwargs)

        def run(config: Config) -> Any:
            return self._function(*args, **kwargs | self._not_given(config, args))

        result: R = self._call(run, args, kwargs, kwargs.get("stream"))
        return result

    def __getitem__(
        self, subscript: TunedDims | tuple[TunedDims, TunedDims]
    ) -> Callable[..., None]:
        """`tuned[grid, block](*args)` launches a tuned kernel.

        Args:
            subscript: The grid and the block, or only the grid if the block is tuned. Each may be a
                function of the configuration.
        """
        if "block" in self._shapes:
            return self.configure(grid=cast(TunedDims, subscript))
        try:
            grid, block = grid_and_block(subscript)
        except Error as error:
            raise for_the_caller(error) from None
        return self.configure(grid=grid, block=block)

    def configure(
        self,
        *,
        grid: TunedDims,
        block: TunedDims | None = None,
        cluster: TunedDims | None = None,
        stream: StreamLike = None,
        shared_bytes: int | Callable[[Config], int] = 0,
    ) -> Callable[..., None]:
        """The long form of a tuned kernel's launch.

        Args:
            grid, block, cluster, shared_bytes: As for `nv.Kernel.configure`, or functions of the
                configuration, a dict. Leave out what is tuned.
            stream: An `nv.StreamLike`.
        """
        if (kernel := self._kernel) is None:
            error = ArgumentError(f"{self.__name__} is not a kernel", "Call it as a function.")
            raise for_the_caller(error)
        shape: Config = {
            "grid": grid,
            "block": block,
            "cluster": cluster,
            "shared_bytes": shared_bytes,
        }
        pinned = {name: shape[name] for name in self._shapes if shape[name] is not None}
        if any(map(callable, pinned.values())):
            error = ArgumentError(f"the {' and '.join(pinned)} is tuned", "Leave it out here.")
            raise for_the_caller(error)

        def launch(*args: Any, **kwargs: Any) -> None:
            def run(config: Config) -> None:
                sides = {name: s(config) if callable(s) else s for name, s in shape.items()}
                constants = self._not_given(config, args)
                sides |= {name: constants.pop(name) for name in self._shapes & {*constants}}
                kernel.configure(**sides, stream=stream)(*args, **kwargs | constants)

            self._call(run, args, kwargs | pinned, stream)

        return launch

    def _not_given(self, config: Config, args: Sequence[Any]) -> Config:
        by_position = self._positional[: len(args)]
        return {name: value for name, value in config.items() if name not in by_position}

    def _call(
        self, run: Callable[[Config], Any], args: Sequence[Any], kwargs: Config, stream: Any
    ) -> Any:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        given |= {str(at): args[at] for at in range(len(self._positional), len(args))}
        pinned = {name: given[name] for name in self._tuned & {*given}}

        def fastest() -> _Decision:
            try:
                views = list(arrays_in(given.values()))
            except ArgumentError:
                # Trials could not put such an array back, and the simulator can do without them.
                if devices.default_device().info.kind == "cuda":
                    raise
                return _Decision(0, "default")
            device = next((v.device for v in views if v.device), None) or devices.default_device()
            rest = {name: kwargs[name] for name in kwargs.keys() - self._tuned}
            asked = self._key and (self._key(*args, **rest), *sorted(pinned.items()))
            shape_class = key_text(asked, True) if asked else self._shape_class(given)
            known = self._chosen.get((devices.compiled_for(device), shape_class))
            if known and (known.basis == "measured" or not can_measure(device)):
                return known
            return self._decide(device, shape_class, run, pinned, given.values(), stream)

        found = _Decision(0, "given" if len(pinned) == len(self._tuned) else "default")
        try:
            if found.basis != "given" and not (tracing() or is_dry_run()):
                found = fastest()
        except Error as error:
            raise for_the_caller(error) from error.__cause__
        if found.basis in ("estimated", "default") and is_intercepted():
            cast(Observer, current_observer()).note_untuned()
        if found.made:
            self.choice = Choice(self.configs[found.made.position] | pinned, "trial")
            return found.made.result
        self.choice = choice = Choice(self.configs[found.position] | pinned, found.basis)
        return run(choice)

    def _shape_class(self, given: Config) -> str:
        names = sorted(given.keys() - {"stream"})
        return ", ".join(f"{name}={key_text(given[name], name in self._exact)}" for name in names)

    def _decide(
        self,
        device: Device,
        shape_class: str,
        run: Callable[[Config], Any],
        pinned: Config,
        arguments: Collection[Any],
        stream: Any,
    ) -> _Decision:
        configs = [config | pinned for config in self.configs]
        labels = tuple(key_text(config, True) for config in configs)
        chosen_for = devices.compiled_for(device)
        gpu = f"{chosen_for.info.name}, {chosen_for.info.sm_count} SMs"
        key = results.TuningKey(self.__qualname__, self.revision, gpu, shape_class, labels)
        with _tuning:
            if (found := _stored(key, chosen_for)) is None:
                if observer := current_observer():
                    observer.note_untuned()
                handle = stream_for(stream, device, list(arrays_in(arguments)))
                if device.is_capturing(handle):
                    return _Decision(0, "default")
                found = self._tune(key, configs, run, arguments, device, handle)
        # A failure may be this call's alone. But to the simulator each try costs seconds.
        if found.basis != "default" or not (device.info.kind == "cuda" or is_intercepted()):
            cache_put(self._chosen, (chosen_for, shape_class), found._replace(made=None))
        return found

    def _tune(
        self,
        key: results.TuningKey,
        configs: list[Config],
        run: Callable[[Config], Any],
        arguments: Collection[Any],
        device: Device,
        stream: int,
    ) -> _Decision:
        from nvdsl.tuning.state import is_own, may_keep_state
        from nvdsl.tuning.trials import Trials

        runs = {configs.index(config): functools.partial(run, config) for config in configs}
        values = [*arguments, *(value for config in configs for value in config.values())]
        keeps_state = not self._kernel and may_keep_state(self._function, values)
        if (keeps_state and is_intercepted()) or (len(runs) == 1 and not can_measure(device)):
            return _Decision(0, "default")
        # Other code than nvdsl's may write an argument, though not in the simulator's memory.
        views = () if self._kernel or is_own(self._function) else arrays_in(arguments)
        exposed = [v for v in views if v.device is None or v.device.info.kind == "cuda"]
        trials = Trials(self.__name__, runs, key.configurations.__getitem__, device, stream)
        if (position := trials.choose(exposed, keeps_state)) is None:
            # If all were dropped, running the default raises its own error.
            found = _Decision(0, "default")
        else:
            outcomes = [trials.outcomes[configs.index(config)] for config in configs]
            if can_measure(device):
                found = _Decision(position, "measured")
                results.write_choice(key, position, outcomes)
            else:
                found = _Decision(position, "estimated")
                results.write_estimated_choice(key, position, outcomes)
        return found._replace(made=trials.unrepeated_run)

    @functools.cached_property
    def revision(self) -> str:
        """What stored results belong to. Set it to keep them across edits that change no speed.

        By default it is a digest of the function's source, and of the kernels that it names.
        """
        digest, code = hashlib.sha256(), self._function.__code__
        named = (self._function.__globals__.get(name) for name in code.co_names)
        for function in (self._function, *(f for f in named if isinstance(f, Traceable))):
            with contextlib.suppress(OSError):
                digest.update(inspect.getsource(cast(Any, function)).encode())
        return digest.hexdigest()


def autotune(
    configs: Iterable[Mapping[str, Any]] = ({},),
    /,
    *,
    key: Callable[..., Any] | None = None,
    **choices: Iterable[Any],
) -> Callable[[Callable[..., R]], Autotuned[R]]:
    """Makes a decorator that keeps the fastest configuration for each class of shapes.

    It goes above `@nv.kernel`, or on a plain function that launches kernels. On a GPU it measures,
    and stores the choice on disk. On the simulator it ranks by `nv.estimate`.

    Args:
        configs: A list of dicts, each a whole configuration. The first is the default.
        key: A function of the call's untuned arguments, whose result stands for its shape class. By
            default that is their types and contiguous axes, with sizes rounded up to a power of
            two.
        **choices: For each parameter, a list of values to combine with each of `configs`. For a
            kernel, `block` and `cluster` can be tuned too.

    Returns:
        A decorator that makes an `nv.Autotuned`.

    Limits:
        A tuned function runs many times, so it should only allocate and launch. A configuration
        that raises an `nv.CompileError` or an `nv.ArgumentError` is dropped. A tuned kernel cannot
        be a method.
    """
    remedy = "Write @nv.autotune(tile=[64, 128]), or @nv.autotune([{'tile': 64}, {'tile': 128}])."
    # Without its parentheses, the decorator is given the function here.
    listed = () if callable(configs) else configs
    try:
        combined = [
            {**config, **dict(zip(choices, values, strict=True))}
            for config, *values in itertools.product(listed, *choices.values())
        ]
    except TypeError:
        combined = []
    if not any(combined):
        raise for_the_caller(ArgumentError("there are no configurations to tune over", remedy))
    if key is not None and not callable(key):
        raise for_the_caller(ArgumentError(f"key is {key!r}", "Pass a function of the arguments."))

    def decorate(target: Callable[..., R]) -> Autotuned[R]:
        try:
            return Autotuned(target, combined, key)
        except Error as error:
            raise for_the_caller(error) from None

    return decorate
