"""A request while it runs: one generation for each choice, and the deltas that they produce."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from snugfit.chat.parts import Part, text_of
from snugfit.engine.logprobs import Logprob, logprobs_of
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import AnswerText
from snugfit.server.errors import APIError
from snugfit.server.logprobs import ScoredTokens


@dataclass
class Delta:
    """What one choice has gained since its last delta."""

    index: int
    parts: list[Part] = field(default_factory=list)
    scored: ScoredTokens = field(default_factory=list)  # empty unless logprobs were asked for
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    stop_string: str | None = None  # that ended it

    @property
    def text(self) -> str:
        return text_of(self.parts, "content")

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.scored += later.scored
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string


OutputQueue = asyncio.Queue[Delta | Exception]


class Generation:
    """One choice of a request: its sequence, and the text that has been made of it so far."""

    def __init__(self, index: int, sequence: Sequence, text: AnswerText) -> None:
        self.index = index
        self.sequence = sequence
        self.num_sent_tokens = sequence.num_prompt_tokens  # deltas go on from this position
        self.text = text
        self.prompt_logprobs: list[Logprob | None] = [None]  # nothing predicts the first token

    @property
    def scored_prompt(self) -> ScoredTokens:
        return list(zip(self.sequence.tokens, self.prompt_logprobs, strict=False))

    def collect_prompt_logprobs(self, num_logprobs: int) -> None:
        """Has prefill fill `prompt_logprobs`. The positions of an image, whose ids are negative, get None."""
        # The callback holds these and not `self`, so that it makes no reference cycle through the sequence.
        tokens = self.sequence.tokens
        prompt_tokens = self.sequence.num_prompt_tokens
        prompt_logprobs = self.prompt_logprobs

        def observe(start: int, logits: Tensor) -> None:
            end = min(prompt_tokens, start + 1 + len(logits))
            targets = tokens[start + 1 : end]
            logprobs = logprobs_of(logits[: len(targets)], [max(0, token) for token in targets], num_logprobs)
            for token, logprob in zip(targets, logprobs, strict=True):
                prompt_logprobs.append(logprob if token >= 0 else None)

        self.sequence.on_prompt_logits = observe

    def next_output(self) -> Delta | Exception | None:
        """What has happened to the sequence since the last call, if anything. A stop string ends the sequence."""
        sequence = self.sequence
        if sequence.error:
            return sequence.error
        new_tokens = sequence.tokens[self.num_sent_tokens :]
        new_logprobs = sequence.logprobs[self.num_sent_tokens - sequence.num_prompt_tokens :]
        self.num_sent_tokens = len(sequence.tokens)

        may_stop = self.num_sent_tokens >= sequence.num_prompt_tokens + sequence.min_tokens
        parts = self.text.add(new_tokens, is_last=bool(sequence.finish_reason), may_stop=may_stop)
        if self.text.has_stopped:
            sequence.finish_reason = "stop"
        if not new_tokens and not sequence.finish_reason:
            return None
        scored = list(zip(new_tokens, new_logprobs, strict=False))
        finish_reason = self.text.finish_reason(sequence.finish_reason)
        return Delta(self.index, parts, scored, finish_reason, self.text.stops.found)


@dataclass(frozen=True)
class RunningRequest:
    """The event loop's side of a request that the engine has been given."""

    generations: list[Generation]
    output_queue: OutputQueue
    choices_per_prompt: int

    async def deltas(self, keepalive_seconds: float | None = None) -> AsyncIterator[Delta]:
        """Yields until every choice has finished. After `keepalive_seconds` of silence, it yields an empty delta."""
        unfinished = len(self.generations)
        while unfinished:
            try:
                output = await asyncio.wait_for(self.output_queue.get(), keepalive_seconds)
            except TimeoutError:
                output = Delta(index=0)
            if isinstance(output, Exception):
                # Raising one error object in many requests would chain all their tracebacks to it.
                error = APIError.of(output)
                raise APIError(error.status, str(error), error.code)
            if output.finish_reason:
                unfinished -= 1
            yield output

    async def results(self) -> list[Delta]:
        """Waits for the end, and returns each choice as one delta."""
        results = [Delta(generation.index) for generation in self.generations]
        async for delta in self.deltas():
            results[delta.index].extend(delta)
        return results

    @property
    def usage(self) -> dict[str, Any]:
        sequences = [generation.sequence for generation in self.generations]
        one_per_prompt = sequences[:: self.choices_per_prompt]
        prompt_tokens = sum(sequence.num_prompt_tokens for sequence in one_per_prompt)
        cached_tokens = sum(sequence.num_cached_tokens for sequence in one_per_prompt)
        completion_tokens = sum(len(sequence.answer) for sequence in sequences)
        reasoning_tokens = sum(generation.text.num_reasoning_tokens for generation in self.generations)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
