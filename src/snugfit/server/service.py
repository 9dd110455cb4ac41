"""What the routes share: from a request's options to running generations."""

import asyncio
import random
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from snugfit.config.constants import MIB
from snugfit.engine.defaults import default_sampling
from snugfit.engine.loading import LoadedEngine
from snugfit.engine.prompts import InputProcessor, Prompt
from snugfit.engine.sequence import Sequence
from snugfit.server.engine_loop import EngineLoop
from snugfit.server.errors import APIError
from snugfit.server.generation import Delta, Generation, Outbox
from snugfit.server.guards import MemoryQuota, Reservation
from snugfit.server.logprobs import LogprobFormatter
from snugfit.server.metrics import Metrics
from snugfit.server.requests import MAX_CHOICES, Body, Generating
from snugfit.utils.errors import InputError

T = TypeVar("T")

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_PER_TOKEN, _PER_SCORE, _PER_SCHEMA, _PER_SCHEMA_CHARACTER = 48, 800, MIB // 4, 200  # bytes
_DEFAULT_SCORED_TOKENS = 2048


@dataclass(frozen=True)
class ServiceConfig:
    names: list[str]  # of the model
    api_keys: list[str] = field(default_factory=list)
    allowed_media_domains: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=list)
    max_images: int = 16
    max_queue: int = 1024
    seed: int | None = None


@dataclass(frozen=True)
class RequestOptions:
    """What the routes name differently."""

    max_tokens: int | None
    alternatives: int | None = None
    prompt_alternatives: int | None = None
    schema: dict[str, Any] | None = None
    continues_text: bool = False


class Service:
    def __init__(self, loaded: LoadedEngine, options: ServiceConfig) -> None:
        self.engine, self.plan, self.options, self.name = loaded.engine, loaded.plan, options, options.names[0]
        self.prompts, self.allowance = InputProcessor(self.engine, loaded.config.model), MemoryQuota()
        self.sampling = default_sampling(self.prompts.meta_model, always_samples=True)
        self.metrics = Metrics(self.name, self.engine.scheduler)
        self.engine_loop = EngineLoop(self.engine, self.metrics)
        self.unfinished = 0  # sequences
        self._rng = random.Random(options.seed)
        self._reader = ThreadPoolExecutor(1, "snugfit-prompts")  # one prompt's memory at a time
        self._watchers: set[asyncio.Task[None]] = set()

    @cached_property
    def spelling(self) -> LogprobFormatter:
        return LogprobFormatter(self.prompts)

    def check(self, body: Body, sequences: int = 0) -> None:
        if body.model and body.model not in self.options.names:
            raise APIError(404, f"The model {body.model!r:.200} is not served here. {self.name} is.", "model_not_found")
        if self.engine_loop.death:
            raise APIError(503, str(self.engine_loop.death))
        room = self.options.max_queue + self.plan.max_num_seqs
        if sequences > min(room, MAX_CHOICES):
            raise InputError(f"A request may ask for {min(room, MAX_CHOICES)} choices, over all its prompts.")
        if self.unfinished + sequences > room:
            raise APIError(429, f"The queue of {self.options.max_queue} is full. Try again shortly.")

    async def read(self, work: Callable[[], T]) -> T:
        """Templates, tokenizers and grammars would hold up the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, work)

    async def start(
        self, request: Request, body: Generating, prompts: list[Prompt], request_options: RequestOptions
    ) -> "Run":
        """Whenever the connection ends, so do its sequences."""
        generations = await self.read(lambda: self._generations(request.state.ticket, body, prompts, request_options))
        self.check(body, len(generations))
        run = Run(generations, Outbox(), body.n)
        self.unfinished += len(generations)
        self.engine_loop.submit(generations, run.outbox)
        self._watchers.add(watcher := asyncio.create_task(self._end_with(request, run)))
        watcher.add_done_callback(self._watchers.discard)
        return run

    async def _end_with(self, request: Request, run: "Run") -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":  # which also follows a whole response
                pass
        finally:
            self.unfinished -= len(run.generations)
            self.engine_loop.cancel(run.generations)
            run.outbox.put_nowait(APIError(400, "The client left."))

    def _generations(
        self, ticket: Reservation, body: Generating, prompts: list[Prompt], request_options: RequestOptions
    ) -> list[Generation]:
        self.prompts.ids([*body.logit_bias, *body.stop_token_ids])
        given = {key: value for key in _SAMPLING if (value := getattr(body, key)) is not None}
        given |= {"top_k": max(0, given["top_k"])} if "top_k" in given else {}
        sampling = replace(self.sampling, **given, logit_bias=tuple(body.logit_bias.items()))
        stop_tokens = frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else self.prompts.stop_tokens)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        usual = sys.maxsize if request_options.alternatives is None else _DEFAULT_SCORED_TOKENS
        grammar = None
        if request_options.schema is not None:
            ticket.take(_PER_SCHEMA + _PER_SCHEMA_CHARACTER * len(str(request_options.schema)), "Its schema")
            grammar = self.prompts.grammars.for_schema(request_options.schema)
        generations = []
        for index, prompt in enumerate(prompt for prompt in prompts for _ in range(body.n)):
            seed = self._rng.getrandbits(64) if body.seed is None else body.seed % 2**64 + index % body.n * 2**64
            sequence = Sequence(
                prompt.tokens,
                usual if request_options.max_tokens is None else request_options.max_tokens,
                sampling,
                stop_tokens,
                random.Random(seed),
                prompt.multimodal_items,
                body.min_tokens,
                grammar and grammar.copy(),
                request_options.alternatives,
                salt=body.cache_salt.encode(errors="replace"),
            )
            self.engine.fit(sequence)
            ticket.take(_memory_of(sequence, request_options), "Its prompts and log-probabilities")
            generation = Generation(
                index, sequence, self.prompts.tokenizer, stops, request_options.continues_text, body.skip_special_tokens
            )
            if request_options.prompt_alternatives is not None:
                generation.score_prompt(request_options.prompt_alternatives)
            generations.append(generation)
        return generations


@dataclass(frozen=True)
class Run:
    generations: list[Generation]
    outbox: Outbox
    choices: int  # for each prompt

    async def deltas(self, patience: float | None = None) -> AsyncIterator[Delta]:
        """With `patience`, an empty one comes after that many seconds of silence."""
        left = len(self.generations)
        while left:
            try:
                news = await (asyncio.wait_for(self.outbox.get(), patience) if patience else self.outbox.get())
            except TimeoutError:
                news = Delta(0)
            if isinstance(news, Exception):
                raise APIError(*_copied(APIError.of(news)))
            left -= bool(news.finish_reason)
            yield news

    async def whole(self) -> list[Delta]:
        results = [Delta(generation.index) for generation in self.generations]
        async for delta in self.deltas():
            results[delta.index].extend(delta)
        return results

    @property
    def usage(self) -> dict[str, Any]:
        sequences = [generation.sequence for generation in self.generations]
        firsts = sequences[:: self.choices]
        prompt, answer = sum(s.prompt_tokens for s in firsts), sum(len(s.answer) for s in sequences)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.num_cached_tokens for sequence in firsts)},
        }


def _copied(refusal: APIError) -> tuple[int, str, str | None]:
    """Raising one error in many requests would chain all their tracebacks to it."""
    return refusal.status, str(refusal), refusal.code


def _memory_of(sequence: Sequence, request_options: RequestOptions) -> int:
    scored = (
        (sequence.max_tokens, request_options.alternatives),
        (sequence.prompt_tokens, request_options.prompt_alternatives),
    )
    scores = sum(tokens * (1 + alternatives) for tokens, alternatives in scored if alternatives is not None)
    return _PER_TOKEN * sequence.prompt_tokens + _PER_SCORE * scores


async def _service_of(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service_of)]
