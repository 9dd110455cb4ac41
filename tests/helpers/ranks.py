from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from snugfit.config.engine_config import EngineConfig
from snugfit.distributed.group import ProcessGroup
from snugfit.distributed.launch import RankInfo
from snugfit.engine.driver import worker_loop
from snugfit.engine.loading import load_rank, open_meta_model


@pytest.fixture
def in_threads(monkeypatch):
    """Runs the workers as threads, which spares each the seconds of importing torch."""

    def spawn(module, worker_args, tp_size, pp_size, exit_stack):
        store = dist.HashStore()
        world_size = tp_size * pp_size
        meta_model = open_meta_model(worker_args["model"])
        config = EngineConfig.from_dict(worker_args["config"])

        def join(rank):
            group = ProcessGroup(store, rank, tp_size, pp_size)
            return RankInfo(group, local_rank=rank, local_world_size=world_size)

        def run_worker(rank):
            with ExitStack() as worker_exit_stack:
                runner, _ = load_rank(meta_model, config, join(rank), worker_exit_stack)
                worker_loop(runner)

        pool = exit_stack.enter_context(ThreadPoolExecutor(world_size))
        for rank in range(1, world_size):
            pool.submit(run_worker, rank)
        return join(0)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("snugfit.engine.ranks.spawn", spawn)
    monkeypatch.setattr("snugfit.distributed.group._HEARTBEAT_SECONDS", 0.01)
