"""Our own kernels as cases: those of the tutorials, at sizes with ragged edges and several laps."""

import dataclasses
import functools
from unittest import mock

import nvdsl as nv
from nvdsl.device import Image
from nvdsl.sim import Simulator
from tests.conformance.arrays import blank, product, summable
from tests.conformance.case import Case, Output, Trial, gpu_for, simulating
from tutorials import (
    ch1_saxpy,
    ch2_tma_saxpy,
    ch3_gemm_tile,
    ch4_multistage_gemm,
    ch5_warp_specialised_gemm,
    ch6_blackwell_gemm,
)

CHAPTERS: list[Case] = []


@dataclasses.dataclass(frozen=True)
class TracedTrial(Trial):
    """Launched as a user would, through the host program. Changed PTX runs on the simulator."""

    traced: nv.Kernel = None
    #: What the chapter is about. A real GPU compiles it for itself.
    target: str = "sm_90a"

    def compile(self):
        shape = {"block": self.block, "cluster": self.cluster}
        return self.traced.compile(*self.args, **shape, arch=self.target).ptx

    def launch(self, ptx):
        with simulating(gpu_for(self.target)):
            self._launch(ptx)

    def _launch(self, ptx):
        configured = self.traced.configure(grid=self.grid, block=self.block, cluster=self.cluster)
        run = functools.partial(configured, *self.args)
        if ptx == self.compile():
            return run()
        image, launch = Image(ptx), Simulator.launch

        def launch_instead(simulator, _, *rest, **named):
            launch(simulator, simulator.load(image, self.kernel), *rest, **named)

        with mock.patch.object(Simulator, "launch", launch_instead):
            return run()


def chapter(build):
    def ptx():
        return case.trial().compile()

    case = Case(f"nvdsl-{build.__name__}", functools.cache(ptx), build)
    CHAPTERS.append(case)


def trial(kernel, args, output, grid, block, **more):
    return TracedTrial(kernel.__name__, args, [output], grid, block, traced=kernel, **more)


def matrices(rng, m, n, k):
    a, b, c = summable(rng, (m, k), "f16"), summable(rng, (k, n), "f16"), blank((m, n), "f32")
    return a, b, c, Output(c, product(a, b))


@chapter
def ch1(rng):
    x, y = summable(rng, (2, 20, 44), "f32")
    return trial(ch1_saxpy.saxpy, (2.5, x, y), Output(y, 2.5 * x + y), (2, 3), ch1_saxpy.BLOCK)


@chapter
def ch2(rng):
    x, y = summable(rng, (2, 20, 44), "f32")
    box = ch2_tma_saxpy.ROWS, ch2_tma_saxpy.COLUMNS
    maps = [nv.TensorMap(array, box, swizzle=None) for array in (x, y)]
    return trial(ch2_tma_saxpy.saxpy, (2.5, *maps), Output(y, 2.5 * x + y), (2, 3), box[::-1])


@chapter
def ch3(rng):
    a, b, c, output = matrices(rng, ch3_gemm_tile.M, ch3_gemm_tile.N, ch3_gemm_tile.K)
    args = nv.TensorMap(a, a.shape), nv.TensorMap(b, b.shape), c
    return trial(ch3_gemm_tile.gemm_tile, args, output, 1, 128)


@chapter
def ch4(rng):
    *arrays, output = matrices(rng, 136, 128, 440)
    args = *ch4_multistage_gemm.arguments(*arrays), 3
    return trial(ch4_multistage_gemm.gemm, args, output, (2, 1), 128)


@chapter
def ch5(rng):
    *arrays, output = matrices(rng, 120, 264, 440)
    module = ch5_warp_specialised_gemm
    return trial(module.gemm, (*module.arguments(*arrays), 3), output, (1, 2), module.THREADS)


@chapter
def ch6(rng):
    """One pair takes all three tiles, so both rings go round."""
    *arrays, output = matrices(rng, 136, 520, 104)
    args, threads = (*ch6_blackwell_gemm.arguments(*arrays), 2), ch6_blackwell_gemm.THREADS
    return trial(
        ch6_blackwell_gemm.gemm, args, output, (2, 3), threads, cluster=2, target="sm_100a"
    )
