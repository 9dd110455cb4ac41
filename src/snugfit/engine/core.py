"""The loop that turns scheduled sequences into tokens."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from snugfit.engine.pages import PagePool
from snugfit.engine.sampler import sample
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.errors import InputError, NumericalError
from snugfit.machine import return_freed_memory
from snugfit.model.decoder import Decoder, Work
from snugfit.model.vision import IMAGE, blank_picture
from snugfit.placement.limits import logit_rows

_WARM_UP_TOKENS = 4


class Engine:
    """Any number of threads and open streams may share one. Whoever needs a token runs the next step for all."""

    def __init__(self, decoder: Decoder) -> None:
        costs = decoder.seating.costs
        self.decoder, self.max_model_len = decoder, costs.room.context
        rings = PagePool(costs.ring * costs.room.contexts, costs.ring)
        self.scheduler = Scheduler(PagePool(costs.room.pages), rings, costs.settings.sequences, costs.step_tokens)
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """A fault of placement shows now, and not at the first request or the first image."""
        tokens, features = [0] * _WARM_UP_TOKENS, None
        if tower := self.decoder.seating.costs.inventory.shape.tower:
            features = self.see(*blank_picture(tower, self.decoder.skeleton.model.config))[0][:1]
            tokens[1] = IMAGE
        self.decoder.forward([Work(tokens, 0, len(tokens), [0], [0])], [-1], features)

    def see(self, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
        with self._lock:  # the plan has room for a picture or a step, not for both
            features = self.decoder.see(pixel_values, image_sizes)
            return_freed_memory()
            return features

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
            self._check_length(sequence.prompt_tokens, room_to_answer=min(1, sequence.max_tokens))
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
        ends = list(accumulate(end - sequence.cached for sequence, end in step))
        # Every span's last token gets logits, so that an overflow is found in the step that caused it.
        logits = self.decoder.forward(*self._arguments(step, [end - 1 for end in ends]))
        finite = logits.sum(1).isfinite().tolist()
        for (sequence, end), row, last, is_finite in zip(step, logits, ends, finite, strict=True):
            if is_finite:
                self._show_prompt(sequence, end, last - end)
                self._advance(sequence, end, row)
        for sequence, end in (item for item, is_finite in zip(step, finite, strict=True) if not is_finite):
            work, _, features = self._arguments([(sequence, end)], [])
            sequence.finish_reason = "error"
            sequence.error = NumericalError(self.decoder.explain_non_finite(work, features))
            self.scheduler.remove(sequence)

    def logits(self, tokens: list[int], images: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary], on the CPU."""
        self._check_length(len(tokens), room_to_answer=0)
        result = torch.empty(len(tokens), self.decoder.skeleton.config.vocab_size, device="cpu")

        def keep(start: int, rows: Tensor) -> None:
            result[start : start + len(rows)].copy_(rows)

        self.complete([Sequence(tokens, 0, images=images, observe=keep)])
        return result

    def _arguments(
        self, step: list[tuple[Sequence, int]], rows: list[int]
    ) -> tuple[list[Work], list[int], Tensor | None]:
        work = [Work(s.tokens[s.cached : end], s.cached, len(s.tokens), s.pages, s.ring) for s, end in step]
        features = [
            sequence.images[sequence.tokens[: item.start].count(IMAGE) :][:count]
            for (sequence, _), item in zip(step, work, strict=True)
            if sequence.images is not None and (count := item.tokens.count(IMAGE))
        ]
        return work, rows, torch.cat(features) if features else None

    def _show_prompt(self, sequence: Sequence, end: int, offset: int) -> None:
        """`offset` turns a position into a row of the step."""
        if sequence.observe:
            end, head = min(end, sequence.prompt_tokens), self.decoder.parts.head
            count = logit_rows(self.decoder.skeleton.config.vocab_size, bool(head and head.loader.device.type != "cpu"))
            for start in range(sequence.observed, end, count):
                rows = range(start + offset, min(start + count, end) + offset)
                sequence.observe(start, self.decoder.logits(list(rows)))
            sequence.observed = max(sequence.observed, end)

    def _advance(self, sequence: Sequence, end: int, logits: Tensor) -> None:
        sequence.cached = end
        if end < len(sequence.tokens):
            return
        if sequence.max_tokens:
            sequence.append(sample(logits, sequence.tokens, sequence.sampling, sequence.chance))
        else:
            sequence.finish_reason = "length"
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        elif sequence.cached == self.decoder.parts.rotary.switch:
            sequence.cached = 0

    def _check_length(self, tokens: int, room_to_answer: int) -> None:
        if tokens == 0:
            raise InputError("The prompt is empty.")
        if tokens + room_to_answer > self.max_model_len:
            raise InputError(f"The prompt has {tokens:,} tokens, and the context holds {self.max_model_len:,} in all.")
