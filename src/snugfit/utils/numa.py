"""Spreads weights over the memory of several sockets. csrc/project.cpp gives each piece to the cores beside it."""

import logging
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

log = logging.getLogger(__name__)

STRIPE_BYTES = 2**21  # a huge page. The one at an address lies on node `address // STRIPE_BYTES % nodes`.
_PAGE_BYTES = 4096
_CPUS = Path("/sys/devices/system/cpu")


@cache
def cpus_by_node() -> list[set[int]]:
    """The CPUs that this process may use. It is empty unless they lie on several NUMA nodes."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    by_name = defaultdict(set)
    for cpu in os.sched_getaffinity(os.getpid()):
        for node in (_CPUS / f"cpu{cpu}").glob("node[0-9]*"):
            by_name[node.name].add(cpu)
    if len(by_name) < 2:
        return []
    try:
        os.sched_setaffinity(0, os.sched_getaffinity(0))
    except OSError as error:  # as in some sandboxes
        log.warning("Weights cannot be placed by the cores that read them: %s.", error)
        return []
    return [by_name[name] for name in sorted(by_name)]


def node_of_each_cpu() -> list[int]:
    nodes = {cpu: node for node, cpus in enumerate(cpus_by_node()) for cpu in cpus}
    return [nodes.get(cpu, 0) for cpu in range(max(nodes, default=-1) + 1)]


def spread_over_nodes(memory: np.ndarray) -> None:
    """Overwrites some of these unused bytes. Linux puts a page on the node that first writes to it.

    That needs no privilege, as a memory policy would in a container, and yields to the user's own `numactl`.
    """
    nodes = cpus_by_node()
    if not nodes:
        return
    address = memory.ctypes.data
    stripes = range(address // STRIPE_BYTES, (address + len(memory) - 1) // STRIPE_BYTES + 1)
    allowed = os.sched_getaffinity(0)
    try:
        for first in stripes[: len(nodes)]:
            os.sched_setaffinity(0, nodes[first % len(nodes)])
            for stripe in range(first, stripes.stop, len(nodes)):
                start = stripe * STRIPE_BYTES - address
                memory[max(0, start) : start + STRIPE_BYTES : _PAGE_BYTES] = 0
    finally:
        os.sched_setaffinity(0, allowed)
