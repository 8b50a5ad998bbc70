"""What a worker process does with a point of the catalogue. A failure comes back as its text."""

import os
from collections.abc import Callable
from typing import TypeVar

from benchmarks.published.catalogue import POINTS
from benchmarks.published.points import Point
from benchmarks.published.scores import Prediction, predict

T = TypeVar("T")


def _attempt(action: Callable[[], T]) -> T | str:
    try:
        return action()
    except ModuleNotFoundError as error:
        return f'{error.name} is missing. Run: pip install -e ".[published]"'
    except Exception as error:
        # One kernel's failure must not cost the others' results.
        return " ".join(f"{type(error).__name__}: {error}".split())


def _on_its_gpu(index: int) -> Point:
    os.environ["NVDSL_SIM_GPU"] = POINTS[index].gpu
    return POINTS[index]


def estimate(index: int) -> Prediction | str:
    return _attempt(lambda: predict(_on_its_gpu(index)))


def check(index: int) -> str | None:
    return _attempt(_on_its_gpu(index).check)
