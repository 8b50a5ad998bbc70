"""Outputs of a real GPU, kept so that machines with none can hold the simulator to them."""

import base64
import dataclasses
import hashlib
import json
import re
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "hardware"
FORMAT = 1
MOST_BYTES_PER_CASE = 4096


def fingerprint(trial):
    """Changes when a case's inputs do, which makes what was recorded for it stale."""
    arrays = [arg for arg in trial.args if isinstance(arg, np.ndarray)]
    arrays += [output.want for output in trial.outputs if output.exact]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def raw_outputs(trial):
    return [np.frombuffer(output.got.tobytes(), np.uint8) for output in trial.outputs]


def as_text(data):
    return base64.b64encode(zlib.compress(data)).decode()


def from_text(text):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)


def check_against(trial, raw):
    """Holds a trial that has run to another device's outputs."""
    theirs = [
        data.view(output.array.dtype).reshape(output.got.shape)
        for output, data in zip(trial.outputs, raw, strict=True)
    ]
    # Where PTX allows an error, the two devices may err in opposite directions.
    outputs = [
        dataclasses.replace(output, want=want, rtol=2 * output.rtol, atol=2 * output.atol)
        for output, want in zip(trial.outputs, theirs, strict=True)
    ]
    dataclasses.replace(trial, outputs=outputs).check()


@dataclasses.dataclass
class Recording:
    gpu: str
    #: By case, its fingerprint and the bytes of each output.
    cases: dict

    def path(self, folder):
        return folder / f"{re.sub(r'[^a-z0-9]+', '-', self.gpu.lower())}.npz"

    def save(self, folder):
        """Adds to what the folder already holds for this GPU."""
        path = self.path(folder)
        cases = (Recording.load(path).cases if path.exists() else {}) | self.cases
        index = {name: [mark, len(raw)] for name, (mark, raw) in cases.items()}
        arrays = {f"{name}/{n}": a for name, (_, raw) in cases.items() for n, a in enumerate(raw)}
        folder.mkdir(parents=True, exist_ok=True)
        about = json.dumps({"format": FORMAT, "gpu": self.gpu, "cases": index})
        np.savez_compressed(path, about=about, **arrays)
        return path

    @staticmethod
    def load(path):
        with np.load(path) as file:
            about = json.loads(file["about"].item())
            assert about["format"] == FORMAT, f"{path} is from a later version"
            cases = {
                name: (mark, [file[f"{name}/{n}"] for n in range(count)])
                for name, (mark, count) in about["cases"].items()
            }
        return Recording(about["gpu"], cases)

    def outputs_for(self, name, trial):
        """For a trial that has not run yet. None if the case is missing or has since changed."""
        mark, raw = self.cases.get(name, (None, None))
        return raw if mark == fingerprint(trial) else None


def recordings(folder=FOLDER):
    return [Recording.load(path) for path in sorted(folder.glob("*.npz"))]


def verify(case, recorded):
    """Runs a case, and holds it to NumPy and to every GPU that has run it."""
    trial = case.trial()
    references = [recording.outputs_for(case.name, trial) for recording in recorded]
    trial.launch(case.ptx())
    trial.check()
    for raw in filter(None, references):
        check_against(trial, raw)
