"""The loop that turns scheduled sequences into tokens."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from snugfit.config.constants import logit_rows
from snugfit.config.engine_config import (
    EngineConfig,
)
from snugfit.engine.model_runner import ModelRunner, ScheduledSequence
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sampler import logprobs_of, sample
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import MultimodalItem, Sequence
from snugfit.engine.speculative import Proposer
from snugfit.model.vision import IMAGE_TOKEN, blank_image
from snugfit.utils.errors import ContextError, InputError, NumericalError
from snugfit.utils.machine import return_freed_memory

_WARM_UP_TOKENS = 4


class Engine:
    """Any number of threads and open streams may share one. Whoever needs a token runs the next step for all."""

    def __init__(self, runner: ModelRunner, config: EngineConfig, draft: ModelRunner | None = None) -> None:
        self.runner = runner
        self.max_model_len = runner.cache_size.max_model_len
        self.scheduler = Scheduler(
            config.scheduler,
            pool=PagePool(runner.cache_size.num_pages),
            sliding_pool=PagePool(
                runner.sliding_pages_per_seq * runner.cache_size.num_seqs, runner.sliding_pages_per_seq
            ),
            enable_prefix_caching=config.cache.enable_prefix_caching and not runner.prefix_caching_obstacle,
        )
        self.proposer = None
        if config.scheduler.num_draft_tokens:
            threshold = runner.spec.long_rope_threshold
            if threshold and threshold < self.max_model_len:
                raise InputError(
                    f"With this model's long RoPE, speculative decoding needs --max-model-len {threshold} or less."
                )
            self.proposer = Proposer(config.scheduler, runner.spec.vocab_size, draft)
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """A fault of placement shows now, and not at the first request or the first image."""
        tokens, features = [0] * _WARM_UP_TOKENS, None
        if vision_encoder := self.runner.spec.vision:
            features = self.encode_images(*blank_image(vision_encoder, self.runner.meta_model.model.config))[0][:1]
            tokens[1] = IMAGE_TOKEN
        self.runner.forward([ScheduledSequence(tokens, 0, len(tokens), [0], [0])], [-1], features)

    def encode_images(self, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
        with self._lock:
            features = self.runner.encode_images(pixel_values, image_sizes)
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
            self.fit(sequence)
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

    def fit(self, sequence: Sequence) -> None:
        """Refuses a prompt that the context does not hold, and cuts the answer to what is left."""
        if not (tokens := sequence.prompt_tokens):
            raise InputError("The prompt is empty.")
        if tokens + min(1, sequence.max_tokens) > self.max_model_len:
            raise ContextError(
                f"The prompt has {tokens:,} tokens, and the context holds {self.max_model_len:,} in all."
            )
        sequence.max_tokens = min(sequence.max_tokens, self.max_model_len - tokens)

    def step(self) -> list[Sequence]:
        """Returns those that took part. One that fails does so alone."""
        scheduled = self.scheduler.schedule()
        work, features = {}, {}
        for sequence, end in scheduled:
            with self._failing(sequence):
                work[sequence], features[sequence] = self._work(sequence, end)
        if work:
            self._compute(work, features)
        return [sequence for sequence, _ in scheduled]

    def logits(self, tokens: list[int], multimodal_items: tuple[MultimodalItem, ...] = ()) -> Tensor:
        """[tokens, vocabulary], on the CPU."""

        def keep(start: int, rows: Tensor) -> None:
            result[start : start + len(rows)].copy_(rows)

        self.fit(sequence := Sequence(tokens, 0, multimodal_items=multimodal_items, observe=keep))
        result = torch.empty(len(tokens), self.runner.meta_model.config.vocab_size, device="cpu")
        self.complete([sequence])
        return result

    def _compute(self, work: dict[Sequence, ScheduledSequence], features: dict[Sequence, list[Tensor]]) -> None:
        guesses = self.proposer.propose(work, self.scheduler) if self.proposer else {}
        items = {s: replace(item, tokens=item.tokens + guesses.get(s, [])) for s, item in work.items()}
        # Every span's last token gets logits, so that an overflow is found in the step that caused it.
        ends = list(accumulate(len(item.tokens) for item in items.values()))
        counts = [1 + len(guesses.get(sequence, ())) for sequence in work]
        rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
        logits = self.runner.forward(list(items.values()), rows, _joined(features.values()))
        finite = (all(own.tolist()) for own in logits.sum(1).isfinite().cpu().split(counts))
        is_finite = dict(zip(work, finite, strict=True))
        for (sequence, item), own, end in zip(items.items(), logits.split(counts), ends, strict=True):
            if is_finite[sequence]:
                with self._failing(sequence):
                    self._show_prompt(sequence, work[sequence].end, end - item.end)
                    self._advance(sequence, work[sequence].end, own[0])
                    for place, guess in enumerate(guesses.get(sequence, ()), 1):
                        if sequence.finish_reason or sequence.tokens[-1] != guess:
                            break
                        self._advance(sequence, len(sequence.tokens), own[place])
        for sequence in (sequence for sequence in work if not is_finite[sequence]):
            with self._failing(sequence):
                raise NumericalError(self.runner.explain_non_finite([items[sequence]], _joined([features[sequence]])))

    @contextmanager
    def _failing(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except (InputError, NumericalError) as error:
            sequence.finish_reason, sequence.error = "error", error.with_traceback(None)
            self.scheduler.remove(sequence)

    def _work(self, sequence: Sequence, end: int) -> tuple[ScheduledSequence, list[Tensor]]:
        """With the features of the pictures that it reaches."""
        start, tokens, features, held = sequence.num_computed_tokens, sequence.tokens, [], sequence.features
        sequence.features = {}
        for multimodal_item in (
            multimodal_item
            for multimodal_item in sequence.multimodal_items
            if multimodal_item.places.start < end and start < multimodal_item.places.stop
        ):
            rows, first = (
                held[multimodal_item] if multimodal_item in held else multimodal_item.features(),
                multimodal_item.places.start,
            )
            features.append(rows[tokens[first:start].count(IMAGE_TOKEN) : tokens[first:end].count(IMAGE_TOKEN)])
            if end < multimodal_item.places.stop:
                sequence.features[multimodal_item] = rows
        return ScheduledSequence(
            tokens[start:end], start, len(tokens), sequence.pages, sequence.sliding_pages
        ), features

    def _show_prompt(self, sequence: Sequence, end: int, offset: int) -> None:
        """`offset` turns a position into a row of the step."""
        if sequence.observe:
            end, head = min(end, sequence.prompt_tokens), self.runner.model.head
            count = logit_rows(
                self.runner.meta_model.config.vocab_size, bool(head and head.loader.device.type != "cpu")
            )
            for start in range(sequence.observed, end, count):
                rows = range(start + offset, min(start + count, end) + offset)
                sequence.observe(start, self.runner.logits(list(rows)))
            sequence.observed = max(sequence.observed, end)

    def _advance(self, sequence: Sequence, end: int, logits: Tensor) -> None:
        self.scheduler.computed(sequence, end)
        if end < len(sequence.tokens):
            return
        if sequence.max_tokens:
            sequence.append(_choose(sequence, logits))
        else:
            sequence.finish_reason = "length"
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        elif sequence.num_computed_tokens == self.runner.model.rotary.long_rope_threshold:
            sequence.num_computed_tokens = 0


def _joined(features: Iterable[list[Tensor]]) -> Tensor | None:
    return torch.cat(rows) if (rows := [own for some in features for own in some]) else None


def _choose(sequence: Sequence, logits: Tensor) -> int:
    allowed = logits
    if sequence.grammar:
        allowed = logits.masked_fill(sequence.grammar.forbidden(logits), -math.inf)
    elif len(sequence.tokens) < sequence.prompt_tokens + sequence.min_tokens:
        stops = [token for token in sequence.stop_tokens if token < len(logits)]
        allowed = logits.index_fill(0, torch.tensor(stops, dtype=torch.long, device=logits.device), -math.inf)
    if allowed is not logits and not allowed.max().isfinite():
        raise InputError("No token is left that may come next.")
    token = sample(allowed, sequence.tokens, sequence.sampling, sequence.rng, sequence.prompt_tokens)
    if sequence.num_logprobs is not None:
        sequence.logprobs += logprobs_of(logits[None], [token], sequence.num_logprobs)
    return token
