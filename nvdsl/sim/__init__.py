"""A simulated GPU: it runs PTX on the CPU, and reports what the kernel does wrong."""

from nvdsl.sim.hardware import GPUS
from nvdsl.sim.isa.library import AssertionFailure, FailedAssert
from nvdsl.sim.profile import LaunchProfile, LineCounts
from nvdsl.sim.simulator import Simulator

__all__ = ["GPUS", "AssertionFailure", "FailedAssert", "LaunchProfile", "LineCounts", "Simulator"]
