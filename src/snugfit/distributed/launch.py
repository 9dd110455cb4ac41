"""Joins the ranks that torchrun started, or spawns workers on this machine."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from snugfit.distributed.group import ProcessGroup
from snugfit.utils.errors import InputError, RankError
from snugfit.utils.machine import torchrun_size

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LOOPBACK_INTERFACE_INDEX = 1
_LOAD_COUNTER = itertools.count()  # each model that the ranks load together gets separate keys in torchrun's store


@dataclass(frozen=True)
class RankInfo:
    group: ProcessGroup
    local_rank: int = 0
    local_world_size: int = 1
    workers: tuple[subprocess.Popen[bytes], ...] = ()  # that this rank spawned, from rank 1 on


def join_torchrun(tp_size: int, pp_size: int) -> RankInfo:
    world_size = tp_size * pp_size
    if world_size != torchrun_size():
        raise InputError(f"torchrun started {torchrun_size()} ranks, and -tp times -pp is {world_size}.")
    store, rank, _ = next(dist.rendezvous("env://"))
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefix = f"snugfit-{restart_count}-{next(_LOAD_COUNTER)}"
    return RankInfo(
        ProcessGroup(dist.PrefixStore(prefix, store), rank, tp_size, pp_size),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def spawn(module: str, worker_args: dict[str, Any], tp_size: int, pp_size: int, exit_stack: ExitStack) -> RankInfo:
    """Makes this process rank 0, and runs `module` for every other rank. That module must call `join_parent`.

    The ranks meet through a file, and talk on loopback.
    """
    world_size = tp_size * pp_size
    folder = exit_stack.enter_context(tempfile.TemporaryDirectory())
    store_path = f"{folder}/store"
    exit_stack.enter_context(_on_loopback())

    workers = []
    for rank in range(1, world_size):
        message = {"store": store_path, "rank": rank, "tp_size": tp_size, "pp_size": pp_size, "args": worker_args}
        workers.append(_start_worker(module, message, exit_stack))

    store = dist.FileStore(store_path, -1)
    started_keys = [_started_key(rank) for rank in range(1, world_size)]
    while not store.check(started_keys):
        if any(worker.poll() is not None for worker in workers):
            raise RankError(f"A rank did not start. {describe_exits(workers)}")
        time.sleep(0.05)
    group = ProcessGroup(store, 0, tp_size, pp_size)
    return RankInfo(group, local_rank=0, local_world_size=world_size, workers=tuple(workers))


def join_parent() -> tuple[RankInfo, dict[str, Any]]:
    """Joins the group from a spawned worker. Also returns the `worker_args` that `spawn` was given."""
    message = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    rank = message["rank"]
    store = dist.FileStore(message["store"], -1)
    store.set(_started_key(rank), "")
    group = ProcessGroup(store, rank, message["tp_size"], message["pp_size"])
    return RankInfo(group, local_rank=rank, local_world_size=group.world_size), message["args"]


def describe_exits(workers: Sequence[subprocess.Popen[bytes]]) -> str:
    """Says which workers have failed, and how. If any was killed, those that exited after it are left out."""
    time.sleep(0.2)  # a socket closes a moment before its process can be reaped
    killed = []
    exited = []
    for rank, worker in enumerate(workers, start=1):
        status = worker.poll()
        if not status:
            continue
        if status < 0:
            killed.append(f"Rank {rank} was killed by signal {-status}.")
        else:
            exited.append(f"Rank {rank} exited with status {status}.")
    return " ".join(killed or exited)


def _start_worker(module: str, message: dict[str, Any], exit_stack: ExitStack) -> subprocess.Popen[bytes]:
    # A new session keeps Ctrl-C from the worker, and -P keeps the current folder out of its imports.
    worker = subprocess.Popen([sys.executable, "-P", "-m", module], stdin=subprocess.PIPE, start_new_session=True)
    exit_stack.enter_context(worker)
    exit_stack.callback(worker.kill)
    assert worker.stdin
    worker.stdin.write(json.dumps(message, default=str).encode() + b"\n")
    worker.stdin.flush()
    return worker


def _started_key(rank: int) -> str:
    return f"started-{rank}"


def _exit_with_parent() -> None:
    sys.stdin.read()  # returns when the parent's end of the pipe closes
    os._exit(0)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """gloo would otherwise listen on the address of the host's name."""
    unset = [name for name in _INTERFACE_VARIABLES if name not in os.environ]
    loopback = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
    os.environ.update(dict.fromkeys(unset, loopback))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
