"""A simulated H100: it runs PTX on the CPU, and reports what the kernel does wrong."""

from nvdsl.sim.isa.library import AssertionFailure, FailedAssert
from nvdsl.sim.profile import LaunchProfile, LineCounts
from nvdsl.sim.simulator import Simulator

__all__ = ["AssertionFailure", "FailedAssert", "LaunchProfile", "LineCounts", "Simulator"]
