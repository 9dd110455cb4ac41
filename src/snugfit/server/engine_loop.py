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
from snugfit.server.generation import Delta, Generation, OutputQueue
from snugfit.server.metrics import Metrics
from snugfit.utils.errors import RankError, SnugfitError
from snugfit.utils.machine import return_freed_memory

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.5  # how often an idle loop checks that the other ranks are alive

Output = tuple[OutputQueue, Delta | Exception]  # with the queue of the request that it is for


class EngineLoop:
    """Steps the engine in its own thread. Requests send it jobs, and get their outputs through asyncio queues."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine = engine
        self.metrics = metrics
        self.fatal_error: APIError | None = None
        self._group = engine.runner.group
        self._active: dict[Sequence, tuple[Generation, OutputQueue]] = {}
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()  # None stops the thread
        self._outputs: list[Output] = []  # not yet delivered
        self._thread = threading.Thread(target=self._run, name="snugfit-engine")

    def start(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        release_threads()  # this thread's pool loaded the model, and the engine's thread will have its own
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join()

    def submit(self, generations: list[Generation], output_queue: OutputQueue) -> None:
        self._jobs.put(partial(self._add, generations, output_queue))

    def cancel(self, generations: list[Generation]) -> None:
        self._jobs.put(partial(self._remove, generations))

    def abort_all(self, error: APIError) -> None:
        self._jobs.put(partial(self._fail_all, error))

    def _run(self) -> None:
        while True:
            try:
                if not self._run_jobs():
                    return
                if self._group.is_lost and not self.fatal_error:
                    raise RankError("A rank has died, or cannot be reached.")
                if self._active:
                    self._step()
            except BaseException as error:  # a panic in a Rust library is no Exception
                # The KV cache may be in any state, so the engine cannot go on.
                cause = str(error) if isinstance(error, SnugfitError) else f"{type(error).__name__}: {error}"
                self.fatal_error = APIError(503, f"The engine has stopped: {cause}")
                log.error("%s", self.fatal_error)
                self._fail_all(self.fatal_error)
            self._send_outputs()

    def _run_jobs(self) -> bool:
        """Runs the queued jobs, and waits for one if there is nothing else to do. Returns False once told to stop."""
        while True:
            is_idle = not self._active and not self._outputs
            try:
                job = self._jobs.get(block=is_idle, timeout=_IDLE_SECONDS)
            except queue.Empty:
                return True
            if job is None:
                return False
            job()

    def _step(self) -> None:
        for sequence in self.engine.step():
            generation, output_queue = self._active[sequence]
            num_sent_before = generation.num_sent_tokens
            output = generation.next_output()
            if output:
                self._outputs.append((output_queue, output))
                self.metrics.record_tokens(sequence, generation.num_sent_tokens - num_sent_before)
            if sequence.finish_reason:
                self._remove([generation])

    def _send_outputs(self) -> None:
        if not self._outputs:
            return
        with suppress(RuntimeError):  # the event loop has closed
            self._event_loop.call_soon_threadsafe(_deliver, self._outputs)
        self._outputs = []

    def _add(self, generations: list[Generation], output_queue: OutputQueue) -> None:
        if self.fatal_error:
            self._outputs.append((output_queue, self.fatal_error))
            return
        for generation in generations:
            self._active[generation.sequence] = (generation, output_queue)
            self.engine.scheduler.add(generation.sequence)

    def _remove(self, generations: list[Generation]) -> None:
        for generation in generations:
            sequence = generation.sequence
            if sequence not in self._active:
                continue
            del self._active[sequence]
            self.engine.scheduler.remove(sequence)
            self.metrics.record_finish(sequence)
            if (
                sequence.multimodal_items or sequence.on_prompt_logits or sequence.grammar
            ):  # these leave much on the heap
                sequence.grammar = None
                return_freed_memory()

    def _fail_all(self, error: APIError) -> None:
        self._outputs += [(output_queue, error) for _, output_queue in self._active.values()]
        self._active.clear()


def _deliver(outputs: list[Output]) -> None:
    """Runs in the event loop, since asyncio's queues are not thread-safe."""
    for output_queue, output in outputs:
        output_queue.put_nowait(output)
