"""One step of the engine: schedule a batch, run the model on it, and sample the next tokens.

On a GPU the steps overlap. Step n + 1 is launched while step n runs, and takes its tokens from the device.
Only then does the host wait for step n. A sequence that turns out to have ended has one token computed in vain.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor

from snugfit.config.constants import PAGE_SIZE, logits_chunk_size
from snugfit.engine.grammar import mask_of
from snugfit.engine.logprobs import Logprob
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.mtp import Computed
from snugfit.engine.sampler import NO_TOKEN_LEFT, NON_FINITE, SampledTokens, Sampler, SamplingBatch
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.engine.snapshot_pool import SnapshotPool
from snugfit.engine.speculative import Proposer
from snugfit.kernels.transfers import Upload
from snugfit.model.forward_context import ScheduledSequence
from snugfit.utils.errors import ContextError, InputError, NumericalError


@dataclass(slots=True)
class _BatchEntry:
    """One sequence's part of a step."""

    sequence: Sequence
    runs: list[ScheduledSequence]  # of text and of images, with the draft tokens at the end
    draft_tokens: list[int]
    end: int  # without the draft tokens
    is_last_chunk: bool  # whether it reaches the sequence's end
    first_token: int  # its place among the step's tokens
    row: int  # of its logits, which those of its draft tokens follow
    filled_pages: list[int] = field(default_factory=list)  # that join the prefix cache at its launch

    @property
    def samples(self) -> bool:
        return self.is_last_chunk and self.sequence.max_tokens > 0

    def computed(self, pages: list[int]) -> Computed:
        """After the step: its tokens, with the draft tokens that were accepted."""
        num_accepted = min(len(self.draft_tokens), max(0, len(self.sequence.tokens) - 1 - self.end))
        return Computed(self.sequence, range(self.runs[0].start, self.end + num_accepted), self.first_token, pages)


@dataclass(frozen=True)
class _LaunchedStep:
    batch: list[_BatchEntry]
    sampled: SampledTokens


class Stepper:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler, proposer: Proposer | None) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.proposer = proposer
        self.sampler = Sampler(scheduler.max_num_seqs, runner.vocab_size, runner.model.home.device)
        self.overlaps = runner.can_overlap and not proposer  # draft tokens are proposed from the last token
        self._in_flight: _LaunchedStep | None = None
        self._changed: dict[Sequence, None] = {}

    def step(self) -> list[Sequence]:
        """Returns the sequences that have gained a token or ended. One that fails does not stop the others."""
        self._changed = {}
        with self._recompute_if_interrupted():
            batch = self._schedule()
            if batch:
                self._run(batch)
            else:
                self._finish_in_flight()
        return list(self._changed)

    @property
    def _unchecked_pages(self) -> set[int]:
        batch = self._in_flight.batch if self._in_flight else []
        return {page for entry in batch for page in entry.filled_pages}

    def _schedule(self) -> list[_BatchEntry]:
        scheduled_sequences = self.scheduler.schedule(self._unchecked_pages)
        if self.scheduler.snapshots:
            self._copy_snapshots(self.scheduler.snapshots)
        for sequence in [sequence for sequence in scheduled_sequences if sequence.multimodal_items]:
            try:
                scheduled_sequences[sequence] = self._encode_images(sequence, scheduled_sequences[sequence])
            except (InputError, NumericalError) as error:
                del scheduled_sequences[sequence]
                self._fail(sequence, error)
        if self.runner.slots_apart:  # neighbours share a pass
            in_order = sorted(scheduled_sequences, key=lambda sequence: self.runner.pass_of(sequence.adapter))
            scheduled_sequences = {sequence: scheduled_sequences[sequence] for sequence in in_order}
        proposals = {}
        if self.proposer and scheduled_sequences:
            proposals = self.proposer.propose(scheduled_sequences, self.scheduler)
        return _lay_out(scheduled_sequences, proposals)

    def _run(self, batch: list[_BatchEntry]) -> None:
        upload = Upload(self.sampler.device)
        sampling = self.sampler.prepare({entry.row: entry.sequence for entry in batch if entry.samples}, upload)
        logits = self._forward(batch, upload)
        # The device has work now, so the host can wait for the last step's tokens. Grammars and page hashes need them.
        self._finish_in_flight()
        follow_with_mtp = self._prepare_mtp(batch)
        self._sample(batch, logits, sampling)
        if not self.overlaps:
            self._finish_in_flight()
            self._verify_draft_tokens(batch, logits)
        follow_with_mtp()

    def _prepare_mtp(self, batch: list[_BatchEntry]) -> Callable[[], None]:
        """Holds on to what sampling may take: a sequence that ends frees its pages, and one that fails is run again."""
        mtp = self.proposer.mtp if self.proposer else None
        if not mtp:
            return lambda: None
        hidden = self.runner.hidden_states
        tables = [list(entry.sequence.pages) for entry in batch]
        return lambda: mtp.follow([entry.computed(pages) for entry, pages in zip(batch, tables, strict=True)], hidden)

    def _forward(self, batch: list[_BatchEntry], upload: Upload) -> Tensor:
        """Returns each sequence's logits at its last scheduled token and at its draft tokens.

        An unfinished prefill gets logits too, so that an overflow is found in the step that caused it.
        """
        runs = []
        rows: list[int] = []
        for entry in batch:
            runs += entry.runs
            last_token = entry.first_token + entry.end - entry.runs[0].start - 1
            rows += range(last_token, last_token + 1 + len(entry.draft_tokens))
        running = [sequence.id for sequence in self.scheduler.running]
        last_tokens = self._in_flight.sampled.on_device if self._in_flight else None
        logits = self.runner.forward(runs, rows, running, upload, last_tokens)
        for entry in batch:
            if entry.sequence.on_prompt_logits:
                self._observe_prompt_logits(entry, entry.sequence.on_prompt_logits)
        return logits

    def _sample(self, batch: list[_BatchEntry], logits: Tensor, sampling: SamplingBatch) -> None:
        forbidden: dict[int, Tensor] = {}
        for entry in batch:
            if entry.sequence.grammar and entry.samples and entry.sequence.is_active:
                forbidden |= self._forbidden_mask(entry)
        self._in_flight = _LaunchedStep(batch, self.sampler.sample(logits, sampling, forbidden))
        for entry in batch:
            if entry.sequence.is_active:
                self._mark_launched(entry)

    def _mark_launched(self, entry: _BatchEntry) -> None:
        sequence = entry.sequence
        entry.filled_pages = sequence.pages[sequence.num_computed_tokens // PAGE_SIZE : entry.end // PAGE_SIZE]
        self.scheduler.mark_computed(sequence, entry.end)
        if sequence.encoder_cache:
            sequence.drop_computed_images()
        if entry.samples:
            sequence.pending_row = entry.row
            if entry.end == self.runner.spec.long_rope_threshold:
                sequence.num_computed_tokens = 0  # long RoPE now changes every key, so all are recomputed

    def _finish_in_flight(self) -> None:
        if not self._in_flight:
            return
        batch = self._in_flight.batch
        tokens, logprobs = self._in_flight.sampled.wait()
        self._in_flight = None
        for entry in batch:
            if tokens[entry.row] == NON_FINITE:
                self.scheduler.uncache(entry.filled_pages)
            if not entry.sequence.is_active:  # it has ended or been cancelled since
                continue
            entry.sequence.pending_row = None
            try:
                self._finish(entry, tokens[entry.row], logprobs.get(entry.row))
            except (InputError, NumericalError) as error:
                self._fail(entry.sequence, error)

    def _finish(self, entry: _BatchEntry, token: int, logprob: Logprob | None) -> None:
        sequence = entry.sequence
        if token == NON_FINITE:
            self._explain_non_finite(entry)
            return
        if not entry.is_last_chunk:
            return
        if not sequence.max_tokens:
            sequence.finish_reason = "length"
        elif token == NO_TOKEN_LEFT:
            raise InputError("No token is left that may come next.")
        else:
            if logprob:
                sequence.logprobs.append(logprob)
            sequence.append(token)
        self._changed[sequence] = None
        if sequence.finish_reason:
            self.scheduler.remove(sequence)

    def _verify_draft_tokens(self, batch: list[_BatchEntry], logits: Tensor) -> None:
        """A draft token is accepted if it is the one just sampled. Its logits then give one more token."""
        accepted = [entry for entry in batch if _accepts_draft_token(entry)]
        if not accepted:
            return
        rows = [entry.row + 1 for entry in accepted]
        rest = [replace(entry, draft_tokens=entry.draft_tokens[1:], end=entry.end + 1) for entry in accepted]
        upload = Upload(self.sampler.device)
        staged_rows = upload.add_integers(rows)
        sampling = self.sampler.prepare({row: entry.sequence for row, entry in enumerate(rest)}, upload)
        upload.send()
        self._sample([replace(entry, row=row) for row, entry in enumerate(rest)], logits[staged_rows.tensor], sampling)
        self._finish_in_flight()
        self._verify_draft_tokens([replace(entry, row=entry.row + 1) for entry in rest], logits)

    def _forbidden_mask(self, entry: _BatchEntry) -> dict[int, Tensor]:
        """By the entry's row, or nothing if any token may come next."""
        sequence = entry.sequence
        assert sequence.grammar
        try:
            mask = sequence.grammar.forbidden_mask(self.runner.vocab_size)
        except InputError as error:
            self._fail(sequence, error)
            return {}
        if mask is None and sequence.must_go_on:
            mask = mask_of(sequence.stop_tokens, self.runner.vocab_size)
        return {} if mask is None else {entry.row: mask}

    def _observe_prompt_logits(self, entry: _BatchEntry, observe: Callable[[int, Tensor], None]) -> None:
        """Passes on the logits of the step's prompt tokens, in chunks that bound their memory."""
        sequence = entry.sequence
        end = min(entry.end, sequence.num_prompt_tokens)
        row_offset = entry.first_token - entry.runs[0].start
        chunk_size = logits_chunk_size(self.runner.vocab_size, self.runner.head_is_on_gpu)
        for start in range(sequence.num_observed_tokens, end, chunk_size):
            positions = range(start, min(start + chunk_size, end))
            observe(start, self.runner.logits([position + row_offset for position in positions]))
        sequence.num_observed_tokens = max(sequence.num_observed_tokens, end)

    def _encode_images(self, sequence: Sequence, scheduled: ScheduledSequence) -> ScheduledSequence:
        """Tokens that see each other are computed in one pass, and so must all fit in the sliding-window pages."""
        end = sequence.encode_images_until(scheduled.end)
        if end == scheduled.end:
            return scheduled
        scheduled = sequence.scheduled_until(end)
        num_tokens = max(len(run.tokens) for run in sequence.split_at_images(scheduled))
        max_tokens = self.scheduler.max_batched_tokens + self.runner.spec.image_tokens
        if self.runner.sliding_pages_per_seq and num_tokens > max_tokens:
            raise ContextError(f"{num_tokens:,} tokens of the prompt see each other, and a step holds {max_tokens:,}.")
        return scheduled

    def _explain_non_finite(self, entry: _BatchEntry) -> None:
        """Runs its step again to find the layer. If it has lost its pages since, it fails when it is recomputed."""
        sequence = entry.sequence
        if sequence not in self.scheduler.running:
            return
        *runs, last = entry.runs
        if last.token_row is not None:
            last = replace(last, tokens=sequence.tokens[last.start : last.end], token_row=None)
        raise NumericalError(self.runner.explain_non_finite([*runs, last]))

    def _copy_snapshots(self, snapshots: SnapshotPool) -> None:
        try:
            saves, restores = snapshots.take_copies()
            if saves or restores:
                self.runner.copy_snapshots(saves, restores, [sequence.id for sequence in self.scheduler.running])
        except BaseException:  # a copy may be half made
            snapshots.clear()
            raise

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.finish_reason = "error"
        sequence.error = error.with_traceback(None)
        self.scheduler.remove(sequence)
        self._changed[sequence] = None

    @contextmanager
    def _recompute_if_interrupted(self) -> Iterator[None]:
        """After Ctrl-C, other open streams go on. A recurrent state would take in the step's tokens twice."""
        try:
            yield
        except BaseException:
            if self._in_flight:
                self.scheduler.uncache(list(self._unchecked_pages))
            self._in_flight = None
            self.sampler.token_counts.clear()
            self.scheduler.preempt_all()
            for sequence in self.scheduler.waiting:
                sequence.pending_row = None
            raise


def _lay_out(
    scheduled_sequences: dict[Sequence, ScheduledSequence], proposals: dict[Sequence, list[int]]
) -> list[_BatchEntry]:
    batch = []
    first_token = 0
    row = 0
    for sequence, scheduled in scheduled_sequences.items():
        end = scheduled.end
        draft_tokens = proposals.get(sequence, [])
        if draft_tokens:
            scheduled = replace(scheduled, tokens=scheduled.tokens + draft_tokens, has_draft_tokens=True)
        runs = sequence.split_at_images(scheduled)
        batch.append(_BatchEntry(sequence, runs, draft_tokens, end, end == sequence.num_tokens, first_token, row))
        first_token += len(scheduled.tokens)
        row += 1 + len(draft_tokens)
    return batch


def _accepts_draft_token(entry: _BatchEntry) -> bool:
    sequence = entry.sequence
    return bool(entry.draft_tokens) and sequence.is_active and sequence.tokens[-1] == entry.draft_tokens[0]
