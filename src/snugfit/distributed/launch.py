"""Finding the other ranks: those that torchrun started, or new processes on this machine."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from snugfit.distributed.group import ProcessGroup
from snugfit.utils.errors import InputError, RankError
from snugfit.utils.machine import torchrun_size

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LOADS = itertools.count()  # each model that ranks load together has its own keys in torchrun's store


@dataclass(frozen=True)
class RankInfo:
    group: ProcessGroup
    local_rank: int = 0
    local_count: int = 1
    children: tuple[subprocess.Popen[bytes], ...] = ()

    def deaths(self) -> str:
        """Of the ranks that this one started."""
        time.sleep(0.2)  # a socket closes a moment before its process can be reaped
        ended = {rank: status for rank, child in enumerate(self.children, 1) if (status := child.poll())}
        killed = [f"Rank {rank} was killed by signal {-status}." for rank, status in ended.items() if status < 0]
        return " ".join(killed or [f"Rank {rank} exited with status {status}." for rank, status in ended.items()])


def join_torchrun(tensor: int, pipeline: int) -> RankInfo:
    if tensor * pipeline != torchrun_size():
        raise InputError(f"torchrun started {torchrun_size()} ranks, and -tp times -pp is {tensor * pipeline}.")
    store, rank, _ = next(dist.rendezvous("env://"))
    prefix = f"snugfit-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_LOADS)}"
    group = ProcessGroup(dist.PrefixStore(prefix, store), rank, tensor, pipeline)
    return RankInfo(group, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def spawn(module: str, job: dict[str, Any], tensor: int, pipeline: int, exit_stack: ExitStack) -> RankInfo:
    """Each child runs `module`, which calls `join_parent`. They meet through a file, and talk on loopback."""
    count, path = tensor * pipeline, f"{exit_stack.enter_context(tempfile.TemporaryDirectory())}/store"
    exit_stack.enter_context(_on_loopback())
    children = []
    for rank in range(1, count):
        # In a session of its own, Ctrl-C does not reach it. -P keeps the current folder out of its imports.
        child = subprocess.Popen([sys.executable, "-P", "-m", module], stdin=subprocess.PIPE, start_new_session=True)
        children.append(exit_stack.enter_context(child))
        exit_stack.callback(child.kill)
        assert child.stdin
        child.stdin.write(json.dumps([path, rank, tensor, pipeline, job], default=str).encode() + b"\n")
        child.stdin.flush()
    store = dist.FileStore(path, -1)
    while not store.check([f"started-{rank}" for rank in range(1, count)]):
        if any(child.poll() is not None for child in children):
            raise RankError(f"A rank did not start. {RankInfo(ProcessGroup(), children=tuple(children)).deaths()}")
        time.sleep(0.05)
    return RankInfo(ProcessGroup(store, 0, tensor, pipeline), 0, count, tuple(children))


def join_parent() -> tuple[RankInfo, dict[str, Any]]:
    path, rank, tensor, pipeline, job = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()  # the pipe ends with it
    (store := dist.FileStore(path, -1)).set(f"started-{rank}", "")
    return RankInfo(ProcessGroup(store, rank, tensor, pipeline), rank, tensor * pipeline), job


@contextmanager
def _on_loopback() -> Iterator[None]:
    """gloo would otherwise listen on the address of the host's name."""
    unset = [name for name in _INTERFACES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, socket.if_indextoname(1)))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
