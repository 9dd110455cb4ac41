"""Rank 0, the driver, schedules and samples. It broadcasts each call of its model runner, and the workers repeat it."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.tensors import from_bytes, to_bytes
from snugfit.distributed.group import ProcessGroup
from snugfit.distributed.launch import RankInfo, describe_exits
from snugfit.engine.model_runner import ModelRunner
from snugfit.kernels.transfers import Upload
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.snapshots import SnapshotCopy
from snugfit.planner.planner import Placement
from snugfit.utils.errors import RankError
from snugfit.utils.slow_path_log import SlowPathLog

T = TypeVar("T")


class Driver(ModelRunner):
    def __init__(
        self,
        meta_model: MetaModel,
        placement: Placement,
        rank_info: RankInfo,
        exit_stack: ExitStack,
        slow_paths: SlowPathLog,
    ) -> None:
        super().__init__(meta_model, placement, rank_info.group, exit_stack, slow_paths)
        self._workers = rank_info.workers
        # Calls run in a thread that Ctrl-C does not reach: half a step would leave the workers waiting for ever.
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="snugfit-driver", initializer=self._set_device)

    def forward(
        self,
        batch: list[ScheduledSequence],
        rows: list[int],
        running: Collection[int] = (),
        upload: Upload | None = None,
        last_tokens: Tensor | None = None,
    ) -> Tensor:
        message = {"method": "forward", "batch": _serialize(batch), "rows": rows, "running": list(running)}
        local_call = partial(super().forward, batch, rows, running, upload, last_tokens)
        return self._call_on_all_ranks(message, local_call, batch)

    def capture_graphs(self) -> None:
        self._call_on_all_ranks({"method": "capture_graphs"}, super().capture_graphs)

    def copy_snapshots(self, saves: list[SnapshotCopy], restores: list[SnapshotCopy], running: list[int]) -> None:
        message = {"method": "copy_snapshots", "saves": saves, "restores": restores, "running": running}
        self._call_on_all_ranks(message, partial(super().copy_snapshots, saves, restores, running))

    def logits(self, rows: list[int]) -> Tensor:
        message = {"method": "logits", "rows": rows}
        return self._call_on_all_ranks(message, partial(super().logits, rows))

    def explain_non_finite(self, batch: list[ScheduledSequence]) -> str:
        message = {"method": "explain_non_finite", "batch": _serialize(batch)}
        return self._call_on_all_ranks(message, partial(super().explain_non_finite, batch), batch)

    def stop_workers(self) -> None:
        self._executor.shutdown()
        with suppress(RankError):
            self.group.broadcast_object(None)

    def _call_on_all_ranks(
        self, message: dict[str, Any], local_call: Callable[[], T], batch: Iterable[ScheduledSequence] = ()
    ) -> T:
        def broadcast_and_call() -> T:
            try:
                self.group.broadcast_object(message)
                for scheduled in batch:
                    if scheduled.images:
                        self.group.broadcast_bytes(to_bytes(vars(scheduled.images)))
                return local_call()
            except Exception:
                self.group.is_lost = True  # the workers are in the middle of this call
                raise

        try:
            return self._executor.submit(broadcast_and_call).result()
        except RankError as error:
            reason = describe_exits(self._workers) or error
            raise RankError(f"{reason} The model cannot go on: load it again.") from None

    def _set_device(self) -> None:
        if self.group.device.type == "cuda":
            torch.cuda.set_device(self.group.device)


def worker_loop(runner: ModelRunner) -> None:
    """Repeats the driver's calls, until it broadcasts None."""
    while message := runner.group.broadcast_object(None):
        if message["method"] == "forward":
            runner.forward(_deserialize(message["batch"], runner.group), message["rows"], message["running"])
        elif message["method"] == "copy_snapshots":
            saves = [SnapshotCopy(*fields) for fields in message["saves"]]
            restores = [SnapshotCopy(*fields) for fields in message["restores"]]
            runner.copy_snapshots(saves, restores, message["running"])
        elif message["method"] == "capture_graphs":
            runner.capture_graphs()
        elif message["method"] == "logits":
            runner.logits(message["rows"])
        else:
            runner.explain_non_finite(_deserialize(message["batch"], runner.group))


def _serialize(batch: list[ScheduledSequence]) -> list[dict[str, Any]]:
    """Encoded images are tensors, and so follow the message."""
    return [vars(scheduled) | {"images": bool(scheduled.images)} for scheduled in batch]


def _deserialize(batch: list[dict[str, Any]], group: ProcessGroup) -> list[ScheduledSequence]:
    sequences = []
    for fields in batch:
        fields["images"] = EncodedImages(**from_bytes(group.broadcast_bytes(b""))) if fields["images"] else None
        sequences.append(ScheduledSequence(**fields))
    return sequences
