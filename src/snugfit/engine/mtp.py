"""Draft tokens from a checkpoint's own multi-token prediction (MTP) layer.

The layer's KV cache has the model's page tables. Its slot i takes the hidden state of token i and the embedding of
token i + 1, and gives a hidden state that predicts token i + 2. Further draft tokens go on from that state.
"""

from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snugfit.architectures.mtp import MTP_INPUT, mtp_model
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.sequence import Sequence
from snugfit.kernels.transfers import Upload
from snugfit.model.forward_context import ScheduledSequence
from snugfit.planner.mtp import draft_step_share
from snugfit.planner.planner import Placement
from snugfit.utils.slow_path_log import SlowPathLog

_FIRST_ACCEPTANCE = 0.75
_LEARNING_RATE = 1 / 16
_MAX_AUTO_TOKENS = 3
_PROBE_INTERVAL = 32  # steps, after which the acceptance is measured although drafting does not pay


class MTPRunner(ModelRunner):
    def __init__(self, main: ModelRunner, placement: Placement, exit_stack: ExitStack, slow_paths: SlowPathLog) -> None:
        vocabulary_of = main.model if placement.ranks[0].costs.shares_vocabulary else None
        super().__init__(mtp_model(main.meta_model), placement, ProcessGroup(), exit_stack, slow_paths, vocabulary_of)
        self._previous = torch.empty(0, device="cpu")
        embedding = self.stage.model.get_submodule(self.meta_model.embedding_name)
        embedding.register_forward_hook(self._join_with_previous)

    @torch.inference_mode()
    def advance(self, batch: list[ScheduledSequence], previous: Tensor) -> Tensor:
        """`previous` has a hidden state for each token. Returns the layer's own for each sequence's last."""
        self._previous = previous
        self.stage.hidden_states = []
        upload = Upload(self.model.home.device)
        self.stage.run(batch, self.stage.upload_inputs(batch, None, upload))
        ends = accumulate(len(scheduled.tokens) for scheduled in batch)
        return self.hidden_states[[end - 1 for end in ends]]

    @torch.inference_mode()
    def likeliest_tokens(self, hidden: Tensor) -> list[int]:
        assert self.model.head
        return self.model.head(hidden)[:, : self.vocab_size].argmax(1).tolist()

    def _join_with_previous(self, module: Any, args: Any, embeddings: Tensor) -> Tensor:
        return self.stage.model.get_submodule(MTP_INPUT)(embeddings, self._previous[None])


class Computed(NamedTuple):
    """The tokens of one sequence that a step has computed and kept."""

    sequence: Sequence
    positions: range
    first_row: int  # among the step's hidden states
    pages: list[int]  # a sequence that has ended has given its own back


class MTPDrafter:
    def __init__(self, main: ModelRunner, layer: MTPRunner) -> None:
        self.layer = layer
        self.acceptance = _FIRST_ACCEPTANCE  # of a first draft token
        self._step_share = draft_step_share(main.device_map.costs.inventory)
        self._idle_steps = 0
        self._hidden: dict[Sequence, Tensor] = {}  # for each sequence of the last step
        self._predicted = WeakKeyDictionary[Sequence, int]()

    def follow(self, step: list[Computed], main_hidden: Tensor) -> None:
        """Call it after every step. It fills the layer's pages, which another sequence may later reuse."""
        batch = []
        rows: list[int] = []
        for sequence, positions, first_row, pages in step:
            next_tokens = sequence.tokens[positions.start + 1 : positions.stop + 1]
            if sequence in self._predicted and next_tokens:
                is_right = self._predicted.pop(sequence) == next_tokens[0]
                self.acceptance += _LEARNING_RATE * (is_right - self.acceptance)
            next_tokens += [0] * (len(positions) - len(next_tokens))  # a prompt that is only scored has no next
            tokens = [max(0, token) for token in next_tokens]  # image tokens are negative
            batch.append(ScheduledSequence(tokens, positions.start, positions.stop, pages, sliding_pages=[]))
            rows += range(first_row, first_row + len(positions))
        hidden = self.layer.advance(batch, main_hidden[rows])
        self._hidden = {computed.sequence: row for computed, row in zip(step, hidden, strict=True)}

    def best_count(self, token_cost: float) -> int:
        """The draft tokens that give the most tokens a second. Each makes the model's step longer by that fraction."""

        def speed(count: int) -> float:
            expected_tokens = sum(self.acceptance**depth for depth in range(count + 1))
            return expected_tokens / (1 + count * (token_cost + self._step_share))

        return max(range(_MAX_AUTO_TOKENS + 1), key=speed)

    def probe(self, sequences: list[Sequence]) -> None:
        """For a step in which drafting does not pay."""
        self._idle_steps += 1
        if self._idle_steps % _PROBE_INTERVAL == 0:
            self.propose(dict.fromkeys(sequences, 1))

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The sequences must have pages for so many draft tokens."""
        proposals: dict[Sequence, list[int]] = {sequence: [] for sequence in counts if sequence in self._hidden}
        hidden = {sequence: self._hidden[sequence] for sequence in proposals}
        while hidden:
            tokens = self.layer.likeliest_tokens(torch.stack(list(hidden.values())))
            batch = {}
            for sequence, token in zip(hidden, tokens, strict=True):
                slot = len(sequence.tokens) - 1 + len(proposals[sequence])
                proposals[sequence].append(token)
                self._predicted[sequence] = proposals[sequence][0]
                if len(proposals[sequence]) < counts[sequence]:
                    batch[sequence] = ScheduledSequence([token], slot, slot + 1, sequence.pages, sliding_pages=[])
            if not batch:
                break
            previous = torch.stack([hidden[sequence] for sequence in batch])
            hidden = dict(zip(batch, self.layer.advance(list(batch.values()), previous), strict=True))
        return proposals
