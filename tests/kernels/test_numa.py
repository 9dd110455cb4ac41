"""Several NUMA nodes, which are pretended: each of this machine's CPUs stands for one."""

import os

import numpy as np
import pytest
import torch

from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.utils import numa
from tests.helpers.matrices import random_weight

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has NUMA nodes here")


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def pretend(nodes_by_cpu):
        for cpu, node in nodes_by_cpu.items():
            (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir(parents=True)
        monkeypatch.setattr(numa, "_CPUS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(nodes_by_cpu))
        monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
        numa.cpus_by_node.cache_clear()

    yield pretend
    numa.cpus_by_node.cache_clear()


def test_each_page_is_first_written_from_its_node_and_the_thread_gets_its_cpus_back(pretend, monkeypatch):
    pretend({0: 0, 1: 0, 4: 2, 5: 3})
    assert numa.node_of_each_cpu() == [0, 0, 0, 0, 1, 2]
    assert numa.STRIPE_BYTES == _native.STRIPE_BYTES
    memory = np.ones(5 * numa.STRIPE_BYTES + 12345, dtype=np.uint8)
    affinities = [None]
    writers = {}

    def move(_, cpus):
        for offset in np.flatnonzero(memory == 0):
            writers.setdefault((memory.ctypes.data + int(offset)) // 4096, affinities[-1])
        affinities.append(cpus)

    monkeypatch.setattr(os, "sched_setaffinity", move)
    numa.spread_over_nodes(memory)
    assert affinities[-1] == {0, 1, 4, 5}
    assert len(writers) >= len(memory) // 4096
    for page, cpus in writers.items():
        assert cpus == [{0, 1}, {4}, {5}][page * 4096 // numa.STRIPE_BYTES % 3]


@pytest.mark.parametrize("nodes_by_cpu", [{0: 0, 1: 1}, {900: 0, 901: 1, 902: 2}])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_panel_is_multiplied_once_wherever_the_threads_run(pretend, monkeypatch, nodes_by_cpu, threads):
    torch.manual_seed(threads + len(nodes_by_cpu) * 9)  # so that no freed memory holds the result
    weight = random_weight(8, 7000, 8, 128)
    x = torch.randn(80, 1024)
    expected = CpuKernels().linear(weight, None)(x)
    pretend(nodes_by_cpu)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert torch.equal(CpuKernels().linear(weight, None)(x), expected)
