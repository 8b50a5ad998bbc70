"""Work stealing."""

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

X = np.zeros(4, np.int32)


@nv.kernel
def count_visits(visits, workers):
    """Three roles: one lane, whole warps, and part of a warp in one block of the cluster."""
    blocks = nv.work_queue()
    if nv.warp_idx == 1 and nv.elect_one():
        done = 0
        for x, y, z in blocks:
            nv.atomic_add(visits, (0, z, y, x), 1)
            done += 1
        workers[nv.block_idx.z, nv.block_idx.y, nv.block_idx.x] = done
    elif nv.warp_idx >= 2:
        for block in blocks:
            if block.y == 1:
                continue
            nv.atomic_add(visits, (1, block.z, block.y, block.x), 1)
    elif nv.thread_idx.x < 5 and nv.cluster_rank == 0:
        for block in blocks:
            nv.atomic_add(visits, (2, block.z, block.y, block.x), 1)


@pytest.mark.nvdsl_on("b200", "rtx5090")
@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("cluster", [(2, 2, 1), pytest.param((1, 1, 1), marks=pytest.mark.sweep)])
def test_every_role_visits_every_block_once(cluster):
    visits, workers = np.zeros((3, 3, 4, 6), np.int32), np.zeros((3, 4, 6), np.int32)
    run(count_visits, visits, workers, grid=(6, 4, 3), block=128, cluster=cluster)
    expected = np.zeros_like(visits)
    expected[0], expected[1], expected[2, :, :: cluster[1], :: cluster[0]] = 1, 64, 5
    expected[1, :, 1] = 0
    np.testing.assert_array_equal(visits, expected)
    assert workers.sum() == workers.size
    assert workers.max() > 1


def breaks(x):
    for block in nv.work_queue():
        if x[block.x]:
            break


def returns(x):
    for block in nv.work_queue():
        if x[block.x]:
            return


def by_data(x):
    blocks = nv.work_queue()
    if x[0]:
        for _ in blocks:
            pass


def twice(x):
    blocks = nv.work_queue()
    for _ in blocks:
        pass
    for _ in blocks:
        pass


def by_own_index(x):
    for _ in nv.work_queue():
        x[nv.block_idx.x, 0] = 1


def in_one_block(x):
    blocks = nv.work_queue()
    if nv.cluster_rank == 0:
        for _ in blocks:
            pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (breaks, "would be lost"),
        (returns, "would be lost"),
        (by_data, "Choose roles by"),
        (twice, "already"),
        (by_own_index, "Use the loop's variable"),
        (in_one_block, "Give every block a loop"),
        (lambda x: (nv.work_queue(), nv.work_queue()), "one work queue"),
        (lambda x: enumerate(nv.work_queue()), "with a `for` statement"),
    ],
)
def test_misuse_is_refused_with_a_remedy(function, message):
    with refused(message):
        nv.kernel(function).compile(X, cluster=2, arch="sm_121a")


@pytest.mark.parametrize(("arch", "needed"), [("sm_90a", "sm_100 or later"), ("sm_100", "sm_100a")])
def test_a_missing_feature_names_itself_and_the_target(arch, needed):
    with refused(f"nv.work_queue .*needs {needed}.* the target is {arch}"):
        nv.kernel(twice).compile(X, cluster=2, arch=arch)
