"""The one thread that touches the engine."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from snugfit.engine.core import Engine
from snugfit.engine.sequence import Sequence
from snugfit.kernels.cpu.kernels import release_threads
from snugfit.server.errors import APIError
from snugfit.server.generation import Delta, Generation, Outbox
from snugfit.server.metrics import Metrics
from snugfit.utils.errors import RankError, SnugfitError
from snugfit.utils.machine import return_freed_memory

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.5  # between looks at the other ranks


class EngineLoop:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine, self.metrics = engine, metrics
        self.death: APIError | None = None
        self._active: dict[Sequence, tuple[Generation, Outbox]] = {}
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._news: list[tuple[Outbox, Delta | Exception]] = []
        self._thread = threading.Thread(target=self._run, name="snugfit-engine")

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        release_threads()  # that loaded the model
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join()

    def submit(self, generations: list[Generation], outbox: Outbox) -> None:
        self._jobs.put(partial(self._add, generations, outbox))

    def cancel(self, generations: list[Generation]) -> None:
        self._jobs.put(partial(self._drop, generations))

    def give_up(self, why: APIError) -> None:
        self._jobs.put(partial(self._fail_all, why))

    def _run(self) -> None:
        while self._do_jobs():
            try:
                if self.engine.runner.group.is_lost and not self.death:
                    raise RankError("A rank has died, or cannot be reached.")
                if self._active:
                    self._step()
            except Exception as error:  # the cache may be in any state
                cause = str(error) if isinstance(error, SnugfitError) else f"{type(error).__name__}: {error}"
                self.death = APIError(503, f"The engine has stopped: {cause}")
                log.error("%s", self.death)
                self._fail_all(self.death)
            news, self._news = self._news, []
            if news:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(_deliver, news)

    def _fail_all(self, why: APIError) -> None:
        self._news += [(outbox, why) for _, outbox in self._active.values()]
        self._active.clear()

    def _do_jobs(self) -> bool:
        with suppress(queue.Empty):
            while job := self._jobs.get(block=not (self._active or self._news), timeout=_IDLE_SECONDS):
                job()
            return False
        return True

    def _step(self) -> None:
        for sequence in self.engine.step():
            generation, outbox = self._active[sequence]
            known = generation.read
            if news := generation.news():
                self._news.append((outbox, news))
                self.metrics.count(sequence, generation.read - known)
            if sequence.finish_reason:
                self._drop([generation])

    def _add(self, generations: list[Generation], outbox: Outbox) -> None:
        if self.death:
            self._news.append((outbox, self.death))
            return
        for generation in generations:
            self._active[generation.sequence] = generation, outbox
            self.engine.scheduler.add(generation.sequence)

    def _drop(self, generations: list[Generation]) -> None:
        for sequence in (generation.sequence for generation in generations if generation.sequence in self._active):
            del self._active[sequence]
            self.engine.scheduler.remove(sequence)
            self.metrics.finish(sequence)
            if sequence.multimodal_items or sequence.observe or sequence.grammar:  # these leave much on the heap
                sequence.grammar = None
                return_freed_memory()


def _deliver(news: list[tuple[Outbox, Delta | Exception]]) -> None:
    for outbox, item in news:
        outbox.put_nowait(item)
