"""The pytest plugin in a worker, which runs whichever test the parent names next."""

import ctypes
import platform
import re
import resource
import signal
import sys
from importlib import metadata
from multiprocessing.connection import Connection

import pytest

import nvdsl as nv
from nvdsl.arch import architecture, native_target, ptx_runs_on
from nvdsl.compiler import toolchain
from nvdsl.errors import MissingFeature
from nvdsl.runtime import cuda, devices

PR_SET_PDEATHSIG = 1
PACKAGES = ("torch", "cupy-cuda13x", "jax", "triton", "numpy", "cuda-bindings", "cuda-core")
NEEDED_ARCH = re.compile(r"(?:needs|made for) (sm_\d+a?)")
TOO_MUCH_SHARED = re.compile(r"shared memory.*(may have|the limit)|shared_bytes is")


def pytest_addoption(parser):
    parser.addoption("--parent", type=int, help="the descriptor of the connection to the parent")
    parser.addoption("--small", action="store_true")
    parser.addoption("--tune", action="store_true")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # A parent that is killed outright must not leave a kernel spinning on the card.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        if not devices.gpu_count():
            raise nv.DeviceError(
                "no NVIDIA driver with a GPU was found",
                "docs/hardware.md says what runs without one.",
            )
        config.pluginmanager.register(Worker(Connection(config.getoption("--parent"))))
    except nv.Error as error:
        raise pytest.UsageError(str(error)) from None


def machine():
    info = nv.device_info()
    installed = {
        name: each.version for name in PACKAGES for each in metadata.distributions(name=name)
    }
    return {
        "gpu": info.name,
        "arch": native_target(info.compute_capability),
        "sm_count": info.sm_count,
        "memory_gib": round(info.memory_bytes / 2**30),
        "driver": cuda.driver_version(),
        "ptxas": ".".join(map(str, toolchain.ptxas_version())),
        "python": platform.python_version(),
        **installed,
    }


def refusal_in(error, arch):
    """nvdsl's own word that the GPU cannot run a kernel, if that led to `error`."""
    capability = architecture(arch).compute_capability
    # No case asks for more shared memory than an H100 has.
    is_smaller = arch not in ("sm_90a", "sm_100a")
    while error:
        cause = error.cause.partition("\n")[0] if isinstance(error, nv.Error) else ""
        needed = NEEDED_ARCH.search(cause)
        if (
            isinstance(error, MissingFeature)
            or (is_smaller and TOO_MUCH_SHARED.search(cause))
            or (needed and not ptx_runs_on(needed[1], capability))
        ):
            return cause
        error = error.__context__
    return None


def result_of(report):
    if report.failed:
        return {"outcome": "failed", "detail": report.longreprtext}
    if report.skipped:
        reason = getattr(report, "wasxfail", None) or report.longrepr[2]
        return {"outcome": "skipped", "detail": reason.removeprefix("Skipped: ")}
    return {"outcome": "passed"}


class Worker:
    def __init__(self, parent):
        self._parent, self._machine = parent, machine()
        #: The results of files that cannot be imported, or that skip themselves.
        self._uncollected = {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected[report.nodeid] = result_of(report)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        self._parent.send((self._machine, [*self._uncollected, *items]))
        while name := self._parent.recv():
            self._result, self._is_spoiled = self._uncollected.get(name, {}), False
            if name in items:
                # The next test is not known yet, so only the session's fixtures are kept.
                session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=session)
            sys.stdout.flush()
            self._parent.send((self._result, self._is_spoiled))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        result, error = result_of(report), call.excinfo and call.excinfo.value
        if report.failed and (reason := refusal_in(error, self._machine["arch"])):
            result = {"outcome": "skipped", "detail": reason}
        elif report.failed and not (call.when == "call" and isinstance(error, AssertionError)):
            # Only a wrong answer is harmless, and then only if the teardown's wait succeeds.
            self._is_spoiled = True
        so_far = self._result.get("outcome", "passed")
        if so_far == "passed" or (so_far, result["outcome"]) == ("skipped", "failed"):
            self._result |= result
        self._result |= item.user_properties
        return report
