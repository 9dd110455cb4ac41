"""The first rank schedules and samples. It tells the others each call that it makes to its decoder."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.distributed.launch import RankInfo
from snugfit.engine.model_runner import ModelRunner, ScheduledSequence
from snugfit.planner.planner import Placement
from snugfit.utils.errors import RankError
from snugfit.utils.slow_path_log import SlowPathLog


class Driver(ModelRunner):
    def __init__(
        self,
        meta_model: MetaModel,
        placement: Placement,
        member: RankInfo,
        exit_stack: ExitStack,
        slow_paths: SlowPathLog,
    ) -> None:
        super().__init__(meta_model, placement, member.group, exit_stack, slow_paths)
        self.member, self.exit_stack = member, exit_stack
        # Calls run in a thread that Ctrl-C does not reach: half a step would leave the others waiting for ever.
        self.caller = ThreadPoolExecutor(1, "snugfit-leader", self._choose_gpu)

    def leading(self) -> Self:
        """Once the others follow."""
        self.exit_stack.callback(self._dismiss)
        return self

    def forward(self, work: list[ScheduledSequence], rows: list[int], features: Tensor | None = None) -> Tensor:
        return self._together(["forward", _plain(work), rows], super().forward, work, rows, features)

    def logits(self, rows: list[int]) -> Tensor:
        return self._together(["logits", None, rows], super().logits, rows)

    def explain_non_finite(self, work: list[ScheduledSequence], features: Tensor | None = None) -> str:
        return self._together(["explain_non_finite", _plain(work), None], super().explain_non_finite, work, features)

    def _together(self, message: list[Any], call: Callable[..., Any], *arguments: Any) -> Any:
        def run() -> Any:
            try:
                self.group.broadcast_object(message)
                return call(*arguments)
            except Exception:
                self.group.is_lost = True  # the others are in the middle of this call
                raise

        try:
            return self.caller.submit(run).result()
        except RankError as error:
            raise RankError(f"{self.member.deaths() or error} The model cannot go on: load it again.") from None

    def _choose_gpu(self) -> None:
        if self.group.device.type == "cuda":
            torch.cuda.set_device(self.group.device)

    def _dismiss(self) -> None:
        self.caller.shutdown()
        with suppress(RankError):
            self.group.broadcast_object(None)


def worker_loop(decoder: ModelRunner) -> None:
    while message := decoder.group.broadcast_object(None):
        name, work, rows = message
        arguments = [[ScheduledSequence(*item) for item in work]] if work else []
        getattr(decoder, name)(*arguments, *([] if rows is None else [rows]))


def _plain(work: list[ScheduledSequence]) -> list[Any]:
    return [list(vars(item).values()) for item in work]
