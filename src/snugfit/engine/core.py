"""The loop that turns scheduled sequences into tokens."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snugfit.engine.pages import PagePool, pages_for
from snugfit.engine.sampler import sample
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.errors import DoesNotFitError, InputError, NumericalError
from snugfit.kernels.interface import PAGE, Span
from snugfit.machine import format_size
from snugfit.model.decoder import Decoder, Work
from snugfit.model.devices import free_memory

log = logging.getLogger(__name__)

STEP_TOKENS = 512
_TYPICAL_TOKENS = 2048  # the cache holds this much for every sequence, and at least one full context
_CACHE_SHARE = 0.7  # of the memory that the weights leave


class Engine:
    """Any number of threads and open streams may share one. Whoever needs a token runs the next step for all."""

    def __init__(self, decoder: Decoder, max_model_len: int | None, max_num_seqs: int) -> None:
        self.decoder = decoder
        pages, self.max_model_len = _size_cache(decoder, max_model_len, max_num_seqs)
        decoder.allocate_cache(pages)
        self.scheduler = Scheduler(PagePool(pages), max_num_seqs, max(STEP_TOKENS, max_num_seqs))
        self._lock = threading.RLock()

    def complete(self, sequences: list[Sequence], after_step: Callable[[], None] = lambda: None) -> None:
        with self.submitted(sequences), self._lock:
            for sequence in sequences:
                while not sequence.finish_reason:
                    self.step()
                    after_step()
                if sequence.error:
                    raise sequence.error

    @contextmanager
    def submitted(self, sequences: list[Sequence]) -> Iterator[None]:
        """Leaving early frees the sequences' slots and pages."""
        for sequence in sequences:
            self._check_length(sequence.prompt_tokens, room_to_answer=1)
            sequence.max_tokens = min(sequence.max_tokens, self.max_model_len - sequence.prompt_tokens)
        with self._lock:
            for sequence in sequences:
                self.scheduler.add(sequence)
        try:
            yield
        finally:
            with self._lock:
                for sequence in sequences:
                    self.scheduler.remove(sequence)

    def tokens_of(self, sequence: Sequence) -> Iterator[int]:
        position = sequence.prompt_tokens
        while True:
            with self._lock:
                while position == len(sequence.tokens) and not sequence.finish_reason:
                    self.step()
            if position == len(sequence.tokens):
                break
            yield sequence.tokens[position]
            position += 1
        if sequence.error:
            raise sequence.error

    def step(self) -> None:
        step = self.scheduler.schedule()
        work, keep, ready, offset = [], [], [], 0
        for sequence, end in step:
            work.append(Work(sequence.tokens, Span(sequence.cached, end, sequence.pages), sequence.images))
            offset += end - sequence.cached
            if end == len(sequence.tokens):
                keep.append(offset - 1)
                ready.append(sequence)
        try:
            logits = self.decoder.forward(work, keep)
        except NumericalError as error:
            for sequence, _ in step:
                sequence.finish_reason, sequence.error = "error", error
                self.scheduler.remove(sequence)
            return
        for sequence, end in step:
            sequence.cached = end
        for sequence, row in zip(ready, logits, strict=True):
            sequence.append(sample(row, sequence.tokens, sequence.sampling, sequence.chance))
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
            elif sequence.cached == self.decoder.rope_switch:
                sequence.cached = 0

    def logits(self, tokens: list[int], images: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary], on the CPU."""
        self._check_length(len(tokens), room_to_answer=0)
        pages: list[int] = []
        with self._lock:
            while not self.scheduler.pool.grow(pages, len(tokens)):
                self.step()
            try:
                parts = []
                for start in range(0, len(tokens), STEP_TOKENS):
                    span = Span(start, min(start + STEP_TOKENS, len(tokens)), pages)
                    parts.append(
                        self.decoder.forward([Work(tokens, span, images)], list(range(span.end - start))).cpu()
                    )
                return torch.cat(parts)
            finally:
                self.scheduler.pool.release(pages)

    def _check_length(self, tokens: int, room_to_answer: int) -> None:
        if tokens == 0:
            raise InputError("The prompt is empty.")
        if tokens + room_to_answer > self.max_model_len:
            raise InputError(f"The prompt has {tokens:,} tokens, and the context holds {self.max_model_len:,} in all.")


def _size_cache(decoder: Decoder, max_model_len: int | None, max_num_seqs: int) -> tuple[int, int]:
    """Pages, and the context that they allow."""
    wanted = max_model_len or decoder.loader.skeleton.config.max_position_embeddings
    affordable = int(free_memory(decoder.loader.device) * _CACHE_SHARE) // decoder.page_bytes
    if affordable < pages_for(wanted):
        need = f"A context of {wanted:,} tokens needs {format_size(pages_for(wanted) * decoder.page_bytes)} of cache"
        if max_model_len or not affordable:
            raise DoesNotFitError(f"{need}, and {affordable * PAGE:,} tokens fit. Lower --max-model-len.")
        wanted = affordable * PAGE
        log.warning("%s. Using %s tokens, which fit.", need, f"{wanted:,}")
    return min(affordable, max(pages_for(wanted), max_num_seqs * pages_for(min(wanted, _TYPICAL_TOKENS)))), wanted
