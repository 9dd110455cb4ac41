"""The engine's loop: each step schedules a batch, runs the model on it, and samples the next tokens."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.config.constants import logits_chunk_size
from snugfit.config.engine_config import EngineConfig
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sampler import logprobs_of, sample
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import MultimodalItem, Sequence
from snugfit.engine.snapshot_pool import SnapshotPool
from snugfit.engine.speculative import Proposer
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence
from snugfit.utils.errors import ContextError, InputError, NumericalError
from snugfit.utils.machine import return_freed_memory

_WARM_UP_TOKENS = 4


@dataclass
class _BatchEntry:
    """One sequence's part of a step."""

    sequence: Sequence
    scheduled: ScheduledSequence
    draft_tokens: list[int]
    first_row: int = 0  # of its tokens among all those of the step

    def runs(self) -> list[ScheduledSequence]:
        """Its runs of text and of images, with the draft tokens at the end."""
        scheduled = self.scheduled
        if self.draft_tokens:
            scheduled = replace(scheduled, tokens=scheduled.tokens + self.draft_tokens)
        return self.sequence.split_at_images(scheduled)


class Engine:
    """Any number of threads and open streams may share an engine. Whoever needs a token runs the next step for all."""

    def __init__(self, runner: ModelRunner, config: EngineConfig, draft: ModelRunner | None = None) -> None:
        self.runner = runner
        cache_size = runner.cache_size
        self.max_model_len = cache_size.max_model_len
        num_sliding_pages = runner.sliding_pages_per_seq * cache_size.num_seqs
        self.scheduler = Scheduler(
            replace(config.scheduler, max_num_seqs=runner.placement.max_num_seqs),
            pool=PagePool(cache_size.num_pages),
            sliding_pool=PagePool(num_sliding_pages, max_pages_per_seq=runner.sliding_pages_per_seq),
            enable_prefix_caching=config.cache.enable_prefix_caching and not runner.prefix_caching_obstacle,
            snapshots=SnapshotPool(cache_size.num_snapshots) if cache_size.num_snapshots else None,
        )
        self.proposer = None
        if config.scheduler.num_draft_tokens and not runner.spec.has_state:
            threshold = runner.spec.long_rope_threshold
            if threshold and threshold < self.max_model_len:
                raise InputError(
                    f"With this model's long RoPE, speculative decoding needs --max-model-len {threshold} or less."
                )
            self.proposer = Proposer(config.scheduler, runner.spec.vocab_size, draft)
        self._lock = threading.RLock()

    def warm_up(self, images: EncodedImages | None = None) -> None:
        """Runs a few tokens of text or of `images`, so that a misplaced tensor fails now and not at a request."""
        tokens = [0] * _WARM_UP_TOKENS
        if images:
            tokens = tokens[: images.num_tokens]
            images = replace(images, two_way_masks={}).part(range(len(tokens)))
        scheduled = ScheduledSequence(tokens, start=0, seq_len=len(tokens), pages=[0], sliding_pages=[0], images=images)
        self.runner.forward([scheduled], [-1])

    def encode_images(self, inputs: dict[str, Any]) -> EncodedImages:
        with self._lock:
            encoded = self.runner.encode_images(inputs)
            return_freed_memory()
            return encoded

    def count_image_features(self, inputs: dict[str, Any]) -> list[int]:
        assert self.runner.model.image_encoder
        with self._lock, torch.inference_mode():
            return self.runner.model.image_encoder.count_features(inputs)

    def fit_to_context(self, sequence: Sequence) -> None:
        """Refuses a prompt that is too long for the context, and lowers `max_tokens` to what is left of it."""
        num_tokens = sequence.num_prompt_tokens
        if not num_tokens:
            raise InputError("The prompt is empty.")
        if num_tokens + min(1, sequence.max_tokens) > self.max_model_len:
            raise ContextError(
                f"The prompt has {num_tokens:,} tokens, and the context holds {self.max_model_len:,} in all."
            )
        sequence.max_tokens = min(sequence.max_tokens, self.max_model_len - num_tokens)

    @contextmanager
    def submitted(self, sequences: list[Sequence]) -> Iterator[None]:
        """Queues the sequences. Leaving the block aborts the unfinished ones, and frees their pages."""
        for sequence in sequences:
            self.fit_to_context(sequence)
        with self._lock:
            for sequence in sequences:
                self.scheduler.add(sequence)
        try:
            yield
        finally:
            with self._lock:
                for sequence in sequences:
                    self.scheduler.remove(sequence)

    def complete(self, sequences: list[Sequence], after_step: Callable[[], None] = lambda: None) -> None:
        """Submits the sequences, and steps until all have finished."""
        with self.submitted(sequences), self._lock:
            for sequence in sequences:
                while not sequence.finish_reason:
                    self.step()
                    after_step()
                if sequence.error:
                    raise sequence.error

    def stream_tokens(self, sequence: Sequence) -> Iterator[int]:
        """Yields the answer of a submitted sequence, and steps whenever it needs another token."""
        position = sequence.num_prompt_tokens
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

    def logits(
        self,
        tokens: list[int],
        multimodal_items: tuple[MultimodalItem, ...] = (),
        position_ids: list[list[int]] | None = None,
    ) -> Tensor:
        """The logits of a whole prompt: [tokens, vocabulary], on the CPU."""

        def store(start: int, logits: Tensor) -> None:
            result[start : start + len(logits)].copy_(logits)

        sequence = Sequence(
            tokens, max_tokens=0, multimodal_items=multimodal_items, position_ids=position_ids, on_prompt_logits=store
        )
        self.fit_to_context(sequence)  # before the result is allocated
        result = torch.empty(len(tokens), self.runner.vocab_size, device="cpu")
        self.complete([sequence])
        return result

    def step(self) -> list[Sequence]:
        """Runs one batch, and returns the sequences that were scheduled. One that fails does not stop the others."""
        scheduled_sequences = self.scheduler.schedule()
        if self.scheduler.snapshots:
            self._copy_snapshots(self.scheduler.snapshots)
        batch = []
        for sequence, scheduled in scheduled_sequences.items():
            with self._finish_on_error(sequence):
                end = sequence.encode_images_until(scheduled.end)
                if end > scheduled.end:
                    scheduled = sequence.scheduled_until(end)
                    self._require_sliding_pages(sequence.split_at_images(scheduled))
                batch.append(_BatchEntry(sequence, scheduled, draft_tokens=[]))
        if batch:
            if self.proposer:
                self._add_draft_tokens(batch, self.proposer)
            with self._recompute_if_interrupted():
                logits = self._forward(batch)
                self._process_logits(batch, logits)
        return list(scheduled_sequences)

    def _copy_snapshots(self, snapshots: SnapshotPool) -> None:
        try:
            saves, restores = snapshots.take_copies()
            if saves or restores:
                self.runner.copy_snapshots(saves, restores, [sequence.id for sequence in self.scheduler.running])
        except BaseException:  # a copy may be half made
            snapshots.clear()
            self.scheduler.preempt_all()
            raise

    @contextmanager
    def _recompute_if_interrupted(self) -> Iterator[None]:
        """Pages can be written twice. A recurrent state cannot: it would take in the step's tokens again."""
        try:
            yield
        except BaseException:
            if self.runner.spec.has_state:
                self.scheduler.preempt_all()
            raise

    def _require_sliding_pages(self, runs: list[ScheduledSequence]) -> None:
        """Tokens that see each other are computed in one pass, and so must all fit in the sliding-window pages."""
        num_tokens = max(len(run.tokens) for run in runs)
        max_tokens = self.scheduler.max_batched_tokens + self.runner.spec.image_tokens
        if self.runner.sliding_pages_per_seq and num_tokens > max_tokens:
            raise ContextError(f"{num_tokens:,} tokens of the prompt see each other, and a step holds {max_tokens:,}.")

    def _add_draft_tokens(self, batch: list[_BatchEntry], proposer: Proposer) -> None:
        proposals = proposer.propose({entry.sequence: entry.scheduled for entry in batch}, self.scheduler)
        for entry in batch:
            entry.draft_tokens = proposals.get(entry.sequence, [])

    def _forward(self, batch: list[_BatchEntry]) -> Tensor:
        """Returns each sequence's logits at its last scheduled token and at its draft tokens.

        An unfinished prefill gets logits too, so that an overflow is found in the step that caused it.
        """
        inputs = []
        rows: list[int] = []
        num_rows = 0
        for entry in batch:
            inputs += entry.runs()
            entry.first_row = num_rows
            num_rows += len(entry.scheduled.tokens) + len(entry.draft_tokens)
            rows += range(num_rows - len(entry.draft_tokens) - 1, num_rows)
        return self.runner.forward(inputs, rows, running=[sequence.id for sequence in self.scheduler.running])

    def _process_logits(self, batch: list[_BatchEntry], logits: Tensor) -> None:
        row_counts = [1 + len(entry.draft_tokens) for entry in batch]
        finite_rows = logits.sum(1).isfinite().cpu().split(row_counts)
        non_finite = []
        for entry, seq_logits, is_finite in zip(batch, logits.split(row_counts), finite_rows, strict=True):
            if not all(is_finite.tolist()):
                non_finite.append(entry)
                continue
            with self._finish_on_error(entry.sequence):
                self._observe_prompt_logits(entry)
                self._advance(entry.sequence, entry.scheduled.end, seq_logits[0])
                if entry.draft_tokens:
                    self._verify_draft_tokens(entry.sequence, entry.draft_tokens, seq_logits)

        # These come last: finding the layer runs the model again, which replaces the step's hidden states.
        for entry in non_finite:
            with self._finish_on_error(entry.sequence):
                raise NumericalError(self.runner.explain_non_finite(entry.runs()))

    def _observe_prompt_logits(self, entry: _BatchEntry) -> None:
        """Passes the logits of the step's prompt tokens to `on_prompt_logits`, in chunks that bound their memory."""
        sequence = entry.sequence
        if not sequence.on_prompt_logits:
            return
        end = min(entry.scheduled.end, sequence.num_prompt_tokens)
        row_offset = entry.first_row - entry.scheduled.start
        chunk_size = logits_chunk_size(self.runner.vocab_size, self.runner.head_is_on_gpu)
        for start in range(sequence.num_observed_tokens, end, chunk_size):
            positions = range(start, min(start + chunk_size, end))
            rows = [position + row_offset for position in positions]
            sequence.on_prompt_logits(start, self.runner.logits(rows))
        sequence.num_observed_tokens = max(sequence.num_observed_tokens, end)

    def _verify_draft_tokens(self, sequence: Sequence, draft_tokens: list[int], seq_logits: Tensor) -> None:
        """A draft token is accepted if it is the one just sampled. Its logits then give one more token."""
        for row, draft_token in enumerate(draft_tokens, start=1):
            if sequence.finish_reason or sequence.tokens[-1] != draft_token:
                return
            self._advance(sequence, len(sequence.tokens), seq_logits[row])

    def _advance(self, sequence: Sequence, end: int, logits: Tensor) -> None:
        """Marks the tokens before `end` as computed, and samples the next token if there are no more."""
        self.scheduler.mark_computed(sequence, end)
        sequence.drop_computed_images()
        if end < len(sequence.tokens):  # chunked prefill goes on
            return
        if sequence.max_tokens:
            sequence.append(_sample_next_token(sequence, logits))
        else:
            sequence.finish_reason = "length"
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        elif sequence.num_computed_tokens == self.runner.spec.long_rope_threshold:
            sequence.num_computed_tokens = 0  # long RoPE now changes every key, so all are recomputed

    @contextmanager
    def _finish_on_error(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except (InputError, NumericalError) as error:
            sequence.finish_reason = "error"
            sequence.error = error.with_traceback(None)
            self.scheduler.remove(sequence)


def _sample_next_token(sequence: Sequence, logits: Tensor) -> int:
    """Samples the next token from those that the grammar or `min_tokens` allows, and keeps its logprobs."""
    masked = logits
    forbidden = sequence.grammar.forbidden_mask(logits) if sequence.grammar else None
    if forbidden is not None:
        masked = logits.masked_fill(forbidden, -math.inf)
    elif len(sequence.tokens) < sequence.num_prompt_tokens + sequence.min_tokens:
        stop_tokens = [token for token in sequence.stop_tokens if token < len(logits)]
        masked = logits.index_fill(0, torch.tensor(stop_tokens, dtype=torch.long, device=logits.device), -math.inf)
    if masked is not logits and not masked.max().isfinite():
        raise InputError("No token is left that may come next.")

    token = sample(masked, sequence.tokens, sequence.sampling, sequence.rng, sequence.num_prompt_tokens)
    if sequence.num_logprobs is not None:
        sequence.logprobs += logprobs_of(logits[None], [token], sequence.num_logprobs)
    return token
