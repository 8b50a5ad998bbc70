"""Runs tests in worker processes, so that a fault or a hang costs one test and no more."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe, wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
START_SECONDS = 180
MOST_CHARACTERS = 4000


class CannotStart(Exception):
    """A worker ended or hung before it had collected its tests."""


class Worker:
    """A new pytest process, never a fork, which could not use CUDA. See worker.py."""

    def __init__(self, arguments, environment):
        self._connection, theirs = Pipe()
        self.fileno, self._log = self._connection.fileno, tempfile.TemporaryFile()  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        command = [sys.executable, "-m", "pytest", "-p", "tests.hardware.worker"]
        options = ["-qqs", "--tb=short", "-p", "no:cacheprovider", f"--parent={theirs.fileno()}"]
        # The parent keeps the time, and a killed worker cannot remove its own files.
        settings = {"PYTEST_TIMEOUT": "0", "PYTEST_ADDOPTS": "", "TMPDIR": self._scratch.name}
        with theirs:
            self._process = subprocess.Popen(
                [*command, *options, *arguments],
                cwd=ROOT,
                env=environment | settings,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._begin(None, START_SECONDS)

    def _begin(self, test, seconds):
        self.test, self.began = test, time.monotonic()
        self.deadline, self._log_start = self.began + seconds, self._log.tell()

    def run(self, test, seconds):
        self._begin(test, seconds)
        # If it has died, the next `receive` says so.
        with contextlib.suppress(ConnectionError):
            self._connection.send(test)

    def receive(self):
        """Its answer, or else a sentence on why none came."""
        try:
            if self._connection.poll():
                return self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            return f"the process ended with status {self._process.returncode}"
        # Python's fault handler answers this with each thread's stack.
        self._process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        return f"no answer in {self.deadline - self.began:.0f} seconds"

    def output(self):
        """What it has printed since its test began."""
        printed = os.pread(self._log.fileno(), 2**24, self._log_start)
        return abridged(printed.decode(errors="replace").strip())

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self):
        self.kill()
        # A process that is stuck in the driver may outlive even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._connection.close()
        self._log.close()
        self._scratch.cleanup()


def abridged(text):
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


class Pool:
    """Workers that all collect the same tests. Nothing runs past `deadline`."""

    def __init__(self, arguments, environment, deadline):
        self._start = lambda: Worker(arguments, environment)
        self.deadline, self._workers = deadline, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.close()

    def collect(self):
        """Starts the first worker, and returns its machine's description and its tests' names."""
        self._workers.append(first := self._start())
        first.deadline = min(first.deadline, self.deadline)
        wait([first], first.deadline - time.monotonic())
        if isinstance(answer := first.receive(), str):
            raise CannotStart(first.output() or answer)
        return answer

    def run(self, tests, jobs, seconds_each):
        """Yields each test's result. One that the deadline cuts short has none."""
        waiting, idle = collections.deque(tests), list(self._workers)
        while (now := time.monotonic()) < self.deadline:
            while waiting and idle:
                idle.pop().run(waiting.popleft(), seconds_each)
            busy = [worker for worker in self._workers if worker not in idle]
            running = sum(worker.test is not None for worker in busy)
            if not waiting and not running:
                return
            if len(self._workers) < min(jobs, running + len(waiting)):
                self._workers.append(self._start())
                continue
            ready = wait(busy, min(self.deadline, *(worker.deadline for worker in busy)) - now)
            for worker in busy:
                if worker not in ready and worker.deadline > time.monotonic():
                    continue
                answer = worker.receive()
                is_sound = not isinstance(answer, str)
                if worker.test:
                    yield self._result(worker, answer)
                    is_sound = is_sound and not answer[1]
                elif not is_sound and not (jobs := jobs - 1):
                    # The card may have room for fewer, so only the last one's failure is final.
                    raise CannotStart(worker.output() or answer)
                if is_sound:
                    worker.test = None
                    idle.append(worker)
                else:
                    self._workers.remove(worker)
                    worker.close()

    @staticmethod
    def _result(worker, answer):
        result = {"outcome": "failed", "detail": answer} if isinstance(answer, str) else answer[0]
        if result["outcome"] == "failed":
            result |= {"detail": abridged(result["detail"]), "output": worker.output()}
        return {"case": worker.test, "seconds": round(time.monotonic() - worker.began, 2), **result}
