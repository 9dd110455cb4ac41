"""Repetition, presence and frequency penalties, from counts of each sequence's tokens that stay on the device."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.kernels.transfers import Upload

# An entry is 1 if the token is in the prompt, and 2 more for each time that it is in the answer.
_IN_PROMPT = 1
_IN_ANSWER = 2


def penalty_settings(params: SamplingParams) -> tuple[float, ...]:
    return (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)


class TokenCounts:
    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._shape = (num_slots, vocab_size)
        self._device = device
        self._slot_by_id: dict[int, int] = {}  # least recently used first
        self._unfilled: list[Sequence] = []

    @cached_property
    def _table(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def slots_for(self, sequences: list[Sequence]) -> list[int]:
        """A sequence that has no slot takes the one that was used longest ago."""
        for sequence in sequences:
            if sequence.id in self._slot_by_id:
                self._slot_by_id[sequence.id] = self._slot_by_id.pop(sequence.id)
        for sequence in sequences:
            if sequence.id not in self._slot_by_id:
                self._slot_by_id[sequence.id] = self._take_slot()
                self._unfilled.append(sequence)
        return [self._slot_by_id[sequence.id] for sequence in sequences]

    def fill_new_slots(self) -> None:
        """Call it once the host knows all the tokens so far."""
        for sequence in self._unfilled:
            prompt = np.unique(sequence.tokens[: sequence.num_prompt_tokens])
            prompt = prompt[prompt >= 0]  # image tokens are negative
            upload = Upload(self._device)
            tokens = upload.add_integers([*prompt, *sequence.answer])
            amounts = upload.add_integers([_IN_PROMPT] * len(prompt) + [_IN_ANSWER] * len(sequence.answer))
            upload.send()
            self._table[self._slot_by_id[sequence.id]].zero_().index_add_(0, tokens.tensor, amounts.tensor.int())
        self._unfilled = []

    def penalized(self, logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
        """As in transformers, the repetition penalty counts the prompt. As in OpenAI's API, the other two do not."""
        repetition, presence, frequency = settings.float().split(1, dim=1)
        entries = self._table.index_select(0, slots)
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(entries > 0, repeated, logits)
        counts = entries // _IN_ANSWER
        return logits - presence * counts.sign() - frequency * counts

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        amounts = torch.full_like(tokens, _IN_ANSWER, dtype=torch.int32)
        self._table.view(-1).index_add_(0, slots * self._shape[1] + tokens, amounts)

    def clear(self) -> None:
        self._slot_by_id.clear()
        self._unfilled = []

    def _take_slot(self) -> int:
        if len(self._slot_by_id) < self._shape[0]:
            return len(self._slot_by_id)
        return self._slot_by_id.pop(next(iter(self._slot_by_id)))
