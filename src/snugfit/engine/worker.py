"""The process of a rank that -tp or -pp started."""

import logging
import os
import traceback
from contextlib import ExitStack

import torch

from snugfit.config.engine_config import (
    EngineConfig,
)
from snugfit.distributed.launch import join_parent
from snugfit.engine.driver import worker_loop
from snugfit.engine.loading import load_rank, open_meta_model
from snugfit.utils.errors import SnugfitError


def main() -> int:
    logging.getLogger("snugfit").addHandler(logging.NullHandler())  # the first rank speaks for all
    member, job = join_parent()
    torch.set_num_threads(max(1, job["threads"] // member.local_count))
    try:
        with ExitStack() as exit_stack:
            worker_loop(
                load_rank(open_meta_model(job["model"]), EngineConfig.from_dict(job["config"]), member, exit_stack)[0]
            )
    except SnugfitError:
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # threads may still be waiting on a rank that has gone
