"""Samples a whole batch on the device. Its settings go up with the step's inputs, and its results come down as one."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.config.constants import sampler_chunk_size
from snugfit.engine.drawing import Filters, draw, draw_settings
from snugfit.engine.logprobs import Logprob, score_tokens
from snugfit.engine.penalties import TokenCounts, penalty_settings
from snugfit.engine.sequence import Sequence
from snugfit.kernels.transfers import Download, Staged, Upload

# In place of a token
NON_FINITE = -1
NO_TOKEN_LEFT = -2


class _Draw(NamedTuple):
    rows: Staged
    settings: Staged
    filters: Filters


class _Penalty(NamedTuple):
    rows: Staged
    slots: Staged
    settings: Staged


class _Bias(NamedTuple):
    indices: Staged  # into the flattened logits
    amounts: Staged


@dataclass
class SamplingBatch:
    """The work on a step's logits, in chunks of rows that bound its memory."""

    draws: list[_Draw] = field(default_factory=list)
    has_greedy_rows: bool = False
    penalties: list[_Penalty] = field(default_factory=list)
    bias: _Bias | None = None
    scored_chunks: list[Staged] = field(default_factory=list)
    num_logprobs: dict[int, int] = field(default_factory=dict)  # by row


class SampledTokens:
    def __init__(self, tokens: Tensor, results: Tensor, num_logprobs: dict[int, int]) -> None:
        self.on_device = tokens
        self._num_rows = len(tokens)
        self._download = Download(results)
        self._num_logprobs = num_logprobs

    def wait(self) -> tuple[list[int], dict[int, Logprob]]:
        """Returns each row's token or fault, and the logprobs of the rows that want them."""
        results = self._download.wait()
        tokens = [int(token) for token in results[: self._num_rows]]
        scores = results[self._num_rows :]
        logprobs = {}
        for index, (row, num_alternatives) in enumerate(self._num_logprobs.items()):
            width = len(scores) // len(self._num_logprobs)
            logprobs[row] = Logprob.from_scores(scores[index * width : (index + 1) * width], num_alternatives)
        return tokens, logprobs


class Sampler:
    def __init__(self, max_num_seqs: int, vocab_size: int, device: torch.device) -> None:
        self.device = device
        self.token_counts = TokenCounts(max_num_seqs, vocab_size, device)
        self._vocab_size = vocab_size
        self._chunk_size = sampler_chunk_size(vocab_size, on_gpu=device.type != "cpu")

    def prepare(self, sequences: dict[int, Sequence], upload: Upload) -> SamplingBatch:
        """`sequences` are those that get a token, by their row. Their last tokens need not be known yet."""
        batch = SamplingBatch(bias=self._bias(sequences, upload))
        rows_by_filters = defaultdict(list)
        for row, sequence in sequences.items():
            if sequence.sampling.is_greedy:
                batch.has_greedy_rows = True
            else:
                rows_by_filters[Filters.of(sequence.sampling)].append(row)
            if sequence.num_logprobs is not None:
                batch.num_logprobs[row] = sequence.num_logprobs

        for filters, alike in rows_by_filters.items():
            for rows in self._chunks(alike):
                drawn = [sequences[row] for row in rows]
                settings = [draw_settings(sequence.sampling, sequence.uniform()) for sequence in drawn]
                batch.draws.append(_Draw(upload.add_integers(rows), upload.add_floats(settings), filters))
        batch.penalties = self._penalties(sequences, upload)
        batch.scored_chunks = [upload.add_integers(rows) for rows in self._chunks(list(batch.num_logprobs))]
        return batch

    @torch.inference_mode()
    def sample(self, logits: Tensor, batch: SamplingBatch, forbidden: dict[int, Tensor]) -> SampledTokens:
        """`forbidden` has a mask on the host for each row with a grammar. `logits` is not changed."""
        is_processed = batch.penalties or batch.bias or forbidden
        processed = self._process(logits.clone(), batch, forbidden) if is_processed else logits
        tokens = self._choose(processed, batch)
        for penalty in batch.penalties:
            self.token_counts.count(penalty.slots.tensor, tokens[penalty.rows.tensor])

        results = tokens
        if is_processed:
            results = torch.where(processed.amax(1).isfinite(), results, NO_TOKEN_LEFT)
        results = torch.where(logits.sum(1).isfinite(), results, NON_FINITE)
        if batch.num_logprobs:
            max_logprobs = max(batch.num_logprobs.values())
            chunks = [rows.tensor for rows in batch.scored_chunks]
            scores = [score_tokens(logits[rows], tokens[rows], max_logprobs).flatten() for rows in chunks]
            results = torch.cat([results.double(), *scores])
        return SampledTokens(tokens, results, batch.num_logprobs)

    def _process(self, logits: Tensor, batch: SamplingBatch, forbidden: dict[int, Tensor]) -> Tensor:
        self.token_counts.fill_new_slots()
        for rows, slots, settings in batch.penalties:
            penalized = self.token_counts.penalized(logits[rows.tensor], slots.tensor, settings.tensor)
            logits.index_copy_(0, rows.tensor, penalized)
        if batch.bias:
            logits.view(-1).index_add_(0, batch.bias.indices.tensor, batch.bias.amounts.tensor.float())
        if forbidden:
            shape = (len(forbidden), self._vocab_size)
            masks = torch.empty(shape, dtype=torch.bool, device="cpu", pin_memory=not logits.is_cpu)
            torch.stack(list(forbidden.values()), out=masks)
            for row, mask in zip(forbidden, masks.to(self.device, non_blocking=True), strict=True):
                logits[row].masked_fill_(mask, -math.inf)
        return logits

    def _choose(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        tokens = logits.new_zeros(len(logits), dtype=torch.long)
        if batch.has_greedy_rows:
            tokens = logits.max(1).indices
        for rows, settings, filters in batch.draws:
            drawn = draw(logits.index_select(0, rows.tensor), settings.tensor, filters)
            tokens.index_copy_(0, rows.tensor, drawn)
        return tokens

    def _penalties(self, sequences: dict[int, Sequence], upload: Upload) -> list[_Penalty]:
        penalized = {row: sequence for row, sequence in sequences.items() if sequence.sampling.has_penalties}
        slot_by_row = dict(zip(penalized, self.token_counts.slots_for(list(penalized.values())), strict=True))
        penalties = []
        for rows in self._chunks(list(penalized)):
            slots = upload.add_integers([slot_by_row[row] for row in rows])
            settings = upload.add_floats([penalty_settings(sequences[row].sampling) for row in rows])
            penalties.append(_Penalty(upload.add_integers(rows), slots, settings))
        return penalties

    def _bias(self, sequences: dict[int, Sequence], upload: Upload) -> _Bias | None:
        """A request's logit_bias, and the ban on stop tokens that `min_tokens` is."""
        indices = []
        amounts = []
        for row, sequence in sequences.items():
            biases = sequence.sampling.logit_bias
            if sequence.min_tokens and sequence.must_go_on and not sequence.grammar:
                biases += tuple((token, -math.inf) for token in sequence.stop_tokens if token < self._vocab_size)
            for token, amount in biases:
                indices.append(row * self._vocab_size + token)
                amounts.append(amount)
        return _Bias(upload.add_integers(indices), upload.add_floats(amounts)) if indices else None

    def _chunks(self, rows: list[int]) -> Iterator[list[int]]:
        for start in range(0, len(rows), self._chunk_size):
            yield rows[start : start + self._chunk_size]
