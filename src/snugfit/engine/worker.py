"""The entry point of a worker process that -tp or -pp started."""

import logging
import os
import traceback
from contextlib import ExitStack

import torch

from snugfit.config.engine_config import EngineConfig
from snugfit.distributed.launch import join_parent
from snugfit.engine.driver import worker_loop
from snugfit.engine.loading import load_rank, open_meta_model
from snugfit.utils.errors import SnugfitError
from snugfit.utils.slow_path_log import print_slow_paths_of_worker


def main() -> int:
    logging.getLogger("snugfit").addHandler(logging.NullHandler())  # only the driver logs
    rank_info, worker_args = join_parent()
    torch.set_num_threads(max(1, worker_args["threads"] // rank_info.local_world_size))
    try:
        with ExitStack() as exit_stack:
            meta_model = open_meta_model(worker_args["model"])
            config = EngineConfig.from_dict(worker_args["config"])
            runner, _ = load_rank(meta_model, config, rank_info, exit_stack)
            print_slow_paths_of_worker(rank_info.group.rank)
            worker_loop(runner)
    except SnugfitError:  # the driver reports these
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # threads may still be waiting on a rank that has gone
