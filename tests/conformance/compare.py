"""Runs the corpus and our own kernels on a GPU and on the simulator, and compares the results.

python -m tests.conformance.compare [PATTERN ...] [--save [FOLDER]]
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
from collections import Counter
from pathlib import Path

import nvdsl as nv
from nvdsl.runtime.devices import device_info
from tests.conformance import hardware
from tests.conformance.corpus import CASES

HANG_SECONDS = 60


def _use_gpu():
    os.environ["NVDSL_DEVICE"] = "cuda"


def _run_case(name):
    return hardware.raw_outputs(CASES[name].run())


class Gpu:
    """A process that drives the GPU. A fault or a hang spoils it, so then a new one takes over."""

    def __init__(self):
        self._worker = None

    def call(self, function, *args):
        self._worker = self._worker or multiprocessing.get_context("spawn").Pool(1, _use_gpu)
        try:
            return self._worker.apply_async(function, args).get(HANG_SECONDS)
        except multiprocessing.TimeoutError:
            self._worker.terminate()
            self.close()
            raise nv.DeviceError(f"no answer in {HANG_SECONDS} seconds") from None
        except nv.KernelError:
            self.close()
            raise

    def close(self):
        if self._worker:
            self._worker.close()
            self._worker.join()
        self._worker = None


def compare(case, gpu, recording):
    """Returns the verdict, and the details of a failure."""
    stage = "failed on the GPU"
    try:
        raw = gpu.call(_run_case, case.name)
        if sum(map(len, raw)) <= hardware.MOST_BYTES_PER_CASE:
            recording.cases[case.name] = hardware.fingerprint(case.trial()), raw
        stage = "failed on the simulator"
        trial = case.run()
        stage = "differ between the simulator (got) and the GPU (want)"
        hardware.check_against(trial, raw)
        stage = "agree with each other but not with NumPy"
        trial.check()
    except (nv.Error, AssertionError) as error:
        return stage, str(error)
    identical = list(map(bytes, raw)) == list(map(bytes, hardware.raw_outputs(trial)))
    return "are identical" if identical else "differ only where PTX allows", None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'cuda-wgmma-*'")
    parser.add_argument(
        "--save", nargs="?", const=hardware.FOLDER, type=Path, help="keep the GPU's small outputs"
    )
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    if not names:
        parser.error("no case matches")

    os.environ["NVDSL_DEVICE"] = "sim"
    gpu, verdicts, failed = Gpu(), Counter(), False
    try:
        info = gpu.call(device_info)
    except nv.DeviceError as error:
        sys.exit(str(error))
    if info.compute_capability != (9, 0):
        sys.exit(f"The corpus is compiled for sm_90a, which the {info.name} cannot run.")
    if info.name.startswith("Stand-in") and options.save == hardware.FOLDER:
        sys.exit("The stand-in driver is not hardware, so its outputs are not kept as such.")

    recording = hardware.Recording(info.name, {})
    for name in names:
        verdict, details = compare(CASES[name], gpu, recording)
        verdicts[verdict] += 1
        if details:
            failed = True
            print(f"{name}: results {verdict}\n{details}\n", flush=True)
    gpu.close()
    print(f"Of {len(names)} cases on the {info.name} and the simulator:")
    for verdict, count in verdicts.most_common():
        print(f"{count:6} {verdict}")
    if options.save:
        print(f"Saved {len(recording.cases)} cases in {recording.save(options.save)}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
