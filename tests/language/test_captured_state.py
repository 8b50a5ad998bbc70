"""What a kernel reads from outside is checked at each launch, or refused by name."""

import argparse
import collections
import dataclasses
import decimal
import enum
import fractions
import functools
import io
import itertools
import logging
import math
import os
import re
import sys
import threading
import types
import unittest.mock
from typing import NamedTuple

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused

CASES = []


def case(function):
    """It returns a function that reads some state, and then functions that each change it."""
    CASES.append(function)
    return function


def setter(owner, name, value):
    return lambda: setattr(owner, name, value)


class Settings:
    gain = 1

    def __init__(self):
        self.lock, self.x = threading.Lock(), nv.zeros(1, nv.f32)
        self.inner = argparse.Namespace(offset=10)

    def __call__(self):
        return self.x.numpy()

    @property
    def total(self):
        return self.gain + self.inner.offset

    @functools.cached_property
    def steps(self):
        return [self.gain]


@case
def an_object_with_parts_that_are_never_used():
    class Louder(Settings):
        gain = 7

    settings = Settings()
    return (
        lambda: settings.total + getattr(settings, "extra", 0),
        setter(settings, "__class__", Louder),
        setter(settings.inner, "offset", 20),
        setter(settings, "extra", 100),
        setter(settings, "__dict__", {"inner": argparse.Namespace(offset=0)}),
    )


@case
def a_cached_property_first_read_in_the_kernel():
    settings = Settings()
    return lambda: sum(settings.steps), lambda: settings.steps.append(5)


@case
def the_result_of_a_cache():
    scale = [1]

    @functools.lru_cache(maxsize=4)
    def options():
        return {"scale": scale[0]}

    def forget():
        options.cache_clear()

    return lambda: options()["scale"], lambda: options().update(scale=5), forget


@case
def some_items_of_a_dict():
    table = {"sizes": [1, 2], "lock": threading.Lock(), "order": {"a": 1, "b": 2}}
    return (
        lambda: table["sizes"][-1] * table.get("gain", 10) + next(iter(table["order"].values())),
        lambda: table.update(gain=20),
        lambda: table["sizes"].append(3),
        lambda: table["order"].update(a=table["order"].pop("a")),
    )


@case
def an_object_that_is_passed_on():
    class Base:
        __slots__ = ("width",)

        def area(self):
            return self.width

    class Box(Base):
        def __init__(self):
            self.width, self.lock = 2, threading.Lock()

        def __len__(self):
            return self.depth

        def area(self):
            return super().area() * 3

    box, Box.depth = Box(), 1
    measure = functools.partial(lambda shape, by: shape.area() * len(shape) * by, by=2)
    return (
        lambda: measure(box),
        setter(box, "width", 4),
        setter(Box, "depth", 5),
        setter(Base, "area", lambda self: 1),
    )


@case
def computed_names_and_fallbacks():
    class Proxy:
        def __getattr__(self, name):
            return getattr(target, name, 1)

    proxy, target = Proxy(), types.SimpleNamespace()
    return lambda: getattr(proxy, "a" + str(1)), setter(target, "a1", 2)


@case
def defaults_enums_and_named_tuples():
    class Mode(enum.Enum):
        FAST = (1,)

        def cost(self):
            return self.value[0] * factor[0]

    class Plan(NamedTuple):
        mode: Mode
        sizes: list

    factor, plan = [2], Plan(Mode.FAST, [3])

    def cost(*, extra=0):
        return plan.mode.cost() + plan.sizes[0] + extra

    return (
        lambda: cost(),
        lambda: factor.insert(0, 7),
        lambda: plan.sizes.insert(0, 9),
        lambda: cost.__kwdefaults__.update(extra=100),
    )


@case
def names_in_text_and_marks_on_functions():
    def step():
        pass

    def weight(function):
        return getattr(function, "weight", 0)

    size = argparse.Namespace(rows=1)
    return (
        lambda: int("{0.rows}".format(size)) + weight(step),  # noqa: UP030, UP032
        setter(size, "rows", 2),
        setter(step, "weight", 10),
    )


@case
def names_in_a_template():
    template, size = "{0.rows}", argparse.Namespace(rows=1)
    return lambda: int(template.format(size)), setter(size, "rows", 2)


@case
def constants_of_libraries():
    pattern, third, log = re.compile("a+"), fractions.Fraction(1, 3), logging.getLogger("kernel")
    limits, sizes = np.iinfo(np.int8), collections.deque([1])

    def read():
        log.debug("tracing")
        return len(pattern.match("aab")[0]) + float(third * 3) + limits.max + math.prod(sizes)

    return read, lambda: sizes.append(4)


@case
def the_layout_of_a_device_array():
    settings = Settings()
    return (
        lambda: len(settings.x) + settings.x.dtype.itemsize,
        setter(settings, "x", nv.zeros(3, nv.f32)),
        setter(settings, "x", nv.zeros(3, nv.f64)),
    )


@case
def the_layout_of_parameters():
    torch = pytest.importorskip("torch")

    def size_of(layer, name):
        weight = layer.weight
        return len(weight) * weight.stride(0) * weight.dtype.itemsize * getattr(layer, name)

    layer = torch.nn.Linear(2, 3)
    layer.gain = layer.weight.gain = 1
    return (
        lambda: size_of(layer, "gain") + (layer.bias is None) + layer.weight.gain,
        setter(layer, "bias", None),
        setter(layer, "gain", 2),
        setter(layer.weight, "gain", 5),
        setter(layer.weight, "data", torch.ones(5, 7)),
        layer.double,
    )


@case
def an_optimizer():
    torch = pytest.importorskip("torch")

    class Descent(torch.optim.Optimizer):
        def rate(self):
            return self.defaults["lr"] + self.param_groups[0].get("lr")

    # Its constructor takes seconds to import PyTorch's compiler.
    optimizer = Descent.__new__(Descent)
    optimizer.defaults, optimizer.param_groups = {"lr": 1}, [{"lr": 2, "params": [torch.ones(1)]}]
    return (
        lambda: optimizer.rate(),
        lambda: optimizer.defaults.update(lr=3),
        lambda: optimizer.param_groups[0].update(lr=7),
    )


@case
def a_test_case_and_a_log_file():
    test, log = unittest.TestCase(), io.BufferedWriter(io.BytesIO())
    test.size, test.is_verbose = 1, False

    def read():
        test.assertGreater(test.size, 0)
        if test.is_verbose:
            print("tracing", file=log)
        return test.size

    return read, setter(test, "size", 2)


@case
def the_environment_under_another_name():
    variables = os.environ
    return (
        lambda: int(variables.get("KERNEL_GAIN", 1)),
        lambda: variables.update(KERNEL_GAIN="2"),
        lambda: variables.pop("KERNEL_GAIN"),
    )


@case
def namespaces_as_wholes():
    left, right = argparse.Namespace(x=1), argparse.Namespace(x=1)
    return (
        lambda: (left == right) + 2 * ("bias" in left),
        setter(right, "x", 2),
        setter(left, "bias", 0),
    )


def a_refilled_cache(maxsize):
    value_of = functools.lru_cache(maxsize)(functools.partial(os.getenv, default="1"))

    def refill(text):
        with unittest.mock.patch.dict(os.environ, SECOND_GAIN=text):
            value_of.cache_clear()
            value_of("FIRST_GAIN"), value_of("SECOND_GAIN")

    return lambda: int(value_of("FIRST_GAIN") + value_of("SECOND_GAIN")), lambda: refill("2")


case(lambda: a_refilled_cache(None)).__name__ = "a_refilled_cache"
case(lambda: a_refilled_cache(8)).__name__ = "a_refilled_bounded_cache"


@case
def attributes_of_libraries_objects():
    log, context, thread = logging.Logger("kernel"), decimal.Context(prec=3), threading.Thread()
    return (
        lambda: log.level + context.prec + len(thread.name),
        lambda: log.setLevel(10),
        setter(context, "prec", 5),
        setter(thread, "name", ""),
    )


@case
def a_logger_that_is_passed_on():
    log = logging.Logger("kernel")
    log.parent = logging.Logger("package", logging.INFO)

    def is_verbose(logger):
        return logger.getEffectiveLevel() <= logging.DEBUG

    return lambda: is_verbose(log), lambda: log.parent.setLevel(1), lambda: log.setLevel(30)


@case
def a_logger_that_is_asked_for_by_name():
    return (
        lambda: logging.getLogger("a kernel's own").isEnabledFor(2),
        lambda: logging.getLogger("a kernel's own").setLevel(1),
    )


@case
def attributes_of_a_cached_object_of_an_unknown_kind():
    context = functools.cache(lambda: decimal.Context(prec=3))
    return lambda: context().prec, lambda: setattr(context(), "prec", 5)


@case
def settings_of_pytorch():
    torch = pytest.importorskip("torch")

    def flip(owner, name):
        return lambda: setattr(owner, name, not getattr(owner, name))

    flips = flip(torch.backends.cuda.matmul, "allow_tf32"), flip(torch.backends.cudnn, "benchmark")
    return (
        lambda: torch.backends.cuda.matmul.allow_tf32 + 2 * torch.backends.cudnn.benchmark,
        *flips * 2,
    )


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_change_compiles_anew_and_nothing_else_does(make):
    (read, *changes), traces, out, seen = make(), [], nv.zeros(1, nv.f64), set()

    @nv.kernel
    def kernel(out):
        traces.append(None)
        if nv.thread_idx.x == 0:
            out[0] = read()

    for change in [lambda: None, *changes]:
        change()
        for _ in range(3):
            kernel[1, 1](out)
            assert out.numpy()[0] == read()
        seen.add(read())
    assert len(traces) == 1 + len(changes)
    assert len(seen) > 1


def test_pytests_rewriting_of_assert_changes_nothing():
    def checked(settings):
        gain = settings.gain
        assert gain > 0, "no gain"
        return gain

    class Amplifier(Settings):
        @nv.kernel
        def apply(self, out):
            assert self.gain == len(out)
            out[0] = checked(self)

    out = np.zeros(1)
    Amplifier().apply[1, 1](out)
    assert out[0] == 1


def test_what_calling_a_model_reads_counts_only_if_the_kernel_calls_it():
    def output_of(model):
        return model()

    class Model(Settings):
        @nv.kernel
        def apply(self, out):
            out[0] = output_of(self)[0]

    with refused("`self.x` is an array from outside", "self.x.numpy()"):
        Model().apply[1, 1](np.zeros(1))


def test_a_module_that_a_helper_imports_first(tmp_path, monkeypatch):
    (tmp_path / "late_options.py").write_text("SIZES = [1]\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LATE_OFFSET", "0")

    @nv.kernel
    def kernel(out):
        if nv.thread_idx.x == 0:
            from late_options import SIZES

            out[0] = SIZES[0] + int(os.environ["LATE_OFFSET"])

    out = np.zeros(3)
    kernel[1, 1](out)
    sys.modules["late_options"].SIZES[0] = 2
    kernel[1, 1](out[1:])
    monkeypatch.setenv("LATE_OFFSET", "10")
    kernel[1, 1](out[2:])
    del sys.modules["late_options"]
    assert out.tolist() == [1, 2, 12]


def test_a_method_of_a_torch_module():
    torch = pytest.importorskip("torch")

    def scale_of(layer):
        return layer.scale * layer.norm.eps

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.norm, self.kind = 2, torch.nn.LayerNorm(1, eps=1), torch.float32
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, x):
            self.multiply[1, 1](x, self.weight.detach().numpy())

        @nv.kernel
        def multiply(self, x, weight):
            x[0] *= weight[0] * scale_of(self) * self.kind.itemsize

        @nv.kernel
        def count(self, x):
            x[0] = sum(p.item() for p in self.parameters())

    layer, x = Layer(), np.ones(1)
    layer(x)
    layer.norm.eps = 3
    layer(x)
    assert x[0] == 8 * 24
    with refused(r"`self\..*` is an array from outside"):
        layer.count[1, 1](x)


@dataclasses.dataclass
class Job:
    size: int
    source: object


@pytest.mark.parametrize(
    "source",
    [collections.UserList([1]), iter([1]), memoryview(b"a")],
    ids=lambda s: type(s).__name__,
)
def test_an_unknown_kind_is_refused_only_if_it_is_used(source):
    def size_of(job):
        return job.size

    @nv.kernel
    def ignores(out, job: nv.Const[Job]):
        out[0] = size_of(job)

    @nv.kernel
    def reads(out, job: nv.Const[Job]):
        out[0] = next(iter(job.source))

    out, name = np.zeros(1), type(source).__name__
    ignores[1, 1](out, Job(3, source))
    assert out[0] == 3
    with refused(f"`job.source` is or holds a {name}", "job.source"):
        reads[1, 1](out, Job(3, source))


def test_a_loop_may_use_the_plain_attributes_of_an_object_that_holds_an_iterator():
    class Context:
        def __init__(self):
            self.ids, self.step, self.total = itertools.count(5), 2, 0

        @property
        def fresh(self):
            return next(self.ids)

    @nv.kernel
    def sums(out, n):
        context = Context()
        start = next(context.ids)
        for _ in range(n):
            context.total += start * context.step
        out[0] = context.total

    @nv.kernel
    def draws(out, n, is_direct: nv.Const[bool]):
        context = Context()
        if is_direct:
            for _ in range(n):
                out[0] += next(context.ids)
        for _ in range(n):
            out[0] += context.fresh

    out = np.zeros(1)
    sums[1, 1](out, 3)
    assert out[0] == 30
    for is_direct in True, False:
        with refused("`context.*`, which is or holds a count"):
            draws[1, 1](out, 3, is_direct)
