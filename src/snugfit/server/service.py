"""The state that all routes use, and the way from a request's options to its running generations."""

import asyncio
import hashlib
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from snugfit.engine.answering import Answering
from snugfit.engine.grammar import Grammar
from snugfit.engine.loading import LoadedEngine
from snugfit.engine.prompts import InputProcessor, Prompt
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.model.chat_tokenizer import ChatTokenizer
from snugfit.server.engine_loop import EngineLoop
from snugfit.server.errors import APIError
from snugfit.server.generation import Generation, OutputQueue, RunningRequest
from snugfit.server.grammars import GrammarCompiler
from snugfit.server.guards import MemoryQuota
from snugfit.server.metrics import Metrics
from snugfit.server.requests import MAX_CHOICES, Body, SamplingBody
from snugfit.server.served_model import ServedModel
from snugfit.utils.errors import InputError

T = TypeVar("T")

_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_BYTES_PER_TOKEN = 48
_BYTES_PER_LOGPROB = 800
_MAX_TOKENS_WITH_LOGPROBS = 2048  # the default, since memory for the logprobs is reserved in advance


@dataclass(frozen=True)
class ServiceConfig:
    names: list[str]  # of the model
    api_keys: list[str] = field(default_factory=list)
    allowed_media_domains: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=list)
    on_loopback: bool = True  # if so, only `allowed_origins` and holders of a key may name another host or origin
    max_images: int = 16
    max_queue: int = 1024
    seed: int | None = None


@dataclass(frozen=True)
class RequestOptions:
    """The options that each route reads from other fields of its body."""

    max_tokens: int | None
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None


class Service:
    def __init__(self, loaded: LoadedEngine, config: ServiceConfig) -> None:
        self.config = config
        self.name = config.names[0]
        self.engine = loaded.engine
        self.plan = loaded.plan
        self.processor = InputProcessor(self.engine, loaded.config.model)
        self.memory_quota = MemoryQuota()

        meta_model = self.processor.meta_model
        self.models = dict.fromkeys(config.names, ServedModel(self.name, self.processor))
        self.models |= {name: ServedModel(name, processor) for name, processor in self.processor.adapters.items()}
        self.image_token_id: Any = getattr(meta_model.model.config, "image_token_id", None)
        self.use_im_start_end = bool(meta_model.checkpoint.stored_config.get("mm_use_im_start_end"))

        self.metrics = Metrics(self.name, self.engine.scheduler)
        self.engine_loop = EngineLoop(self.engine, self.metrics)
        self.num_unfinished = 0  # sequences
        self._grammar_compiler = GrammarCompiler()
        self._rng = random.Random(config.seed)
        self._executor = ThreadPoolExecutor(1, "snugfit-prompts")  # one prompt's memory at a time
        self._disconnect_tasks: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly

    @property
    def tokenizer(self) -> ChatTokenizer:
        return self.processor.tokenizer

    def model_of(self, body: Body) -> ServedModel:
        name = body.model or self.name
        if name not in self.models:
            served = ", ".join([self.name, *self.processor.adapters])
            verb = "are" if self.processor.adapters else "is"
            raise APIError(404, f"The model {name!r:.200} is not served here. {served} {verb}.", "model_not_found")
        return self.models[name]

    def check(self, body: Body, num_sequences: int = 0) -> None:
        """Raises unless the body's model is served here, the engine is alive, and the queue takes the sequences."""
        self.model_of(body)
        if self.engine_loop.fatal_error:
            raise APIError(503, str(self.engine_loop.fatal_error))
        capacity = self.config.max_queue + self.plan.max_num_seqs
        max_choices = min(capacity, MAX_CHOICES)
        if num_sequences > max_choices:
            raise InputError(f"A request may ask for {max_choices} choices, over all its prompts.")
        if self.num_unfinished + num_sequences > capacity:
            raise APIError(429, f"The queue of {self.config.max_queue} is full. Try again shortly.")

    async def in_thread(self, function: Callable[[], T]) -> T:
        """Runs what would hold up the event loop, such as a template or a tokenizer."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def start(
        self, request: Request, body: SamplingBody, prompts: list[tuple[Prompt, Answering]], options: RequestOptions
    ) -> RunningRequest:
        """Submits `body.n` sequences for each prompt. Whenever the connection ends, so do they."""
        _, answering = prompts[0]
        grammar = None
        if answering.structure:  # which all the prompts share
            processor = self.model_of(body).processor
            grammar = await self._grammar_compiler.compile(processor, answering.structure, request.state.reservation)
        generations = await self.in_thread(lambda: self._make_generations(request, body, prompts, options, grammar))
        self.check(body, len(generations))  # again, since other requests may have filled the queue meanwhile
        running = RunningRequest(generations, OutputQueue(), choices_per_prompt=body.n)
        self.num_unfinished += len(generations)
        self.engine_loop.submit(generations, running.output_queue)

        task = asyncio.create_task(self._cancel_on_disconnect(request, running))
        self._disconnect_tasks.add(task)
        task.add_done_callback(self._disconnect_tasks.discard)
        return running

    async def _cancel_on_disconnect(self, request: Request, running: RunningRequest) -> None:
        """ASGI also reports a disconnect once the whole response is sent, so this ends every request."""
        try:
            message = await request.receive()
            while message["type"] != "http.disconnect":
                message = await request.receive()
        finally:
            self.num_unfinished -= len(running.generations)
            self.engine_loop.cancel(running.generations)
            running.output_queue.put_nowait(APIError(400, "The client left."))

    def _make_generations(
        self,
        request: Request,
        body: SamplingBody,
        prompts: list[tuple[Prompt, Answering]],
        options: RequestOptions,
        grammar: Grammar | None,
    ) -> list[Generation]:
        processor = self.model_of(body).processor
        processor.ids([*body.logit_bias, *body.stop_token_ids])  # this refuses ids outside the vocabulary
        sampling = self._sampling_params(body)
        stop_tokens = frozenset(body.stop_token_ids)
        if not body.ignore_eos:
            stop_tokens |= processor.stop_tokens
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        # Clients with different keys share no cached prefix.
        cache_salt = hashlib.sha256(request.state.api_key).digest() + body.cache_salt.encode(errors="replace")

        generations: list[Generation] = []
        for prompt, answering in prompts:
            for choice in range(body.n):
                sequence = Sequence(
                    tokens=prompt.tokens,
                    max_tokens=_max_tokens(options),
                    sampling=sampling,
                    stop_tokens=stop_tokens,
                    rng=random.Random(self._seed(body.seed, choice)),
                    multimodal_items=prompt.multimodal_items,
                    position_ids=prompt.position_ids,
                    min_tokens=body.min_tokens,
                    grammar=answering.constraint(grammar, stop_tokens),
                    num_logprobs=options.num_logprobs,
                    cache_salt=cache_salt,
                    adapter=processor.adapter,
                )
                self.engine.fit_to_context(sequence)
                request.state.reservation.reserve(_memory_of(sequence, options), "Its prompts and log-probabilities")
                text = answering.text(stops, stop_tokens, body.skip_special_tokens)
                generation = Generation(len(generations), sequence, text)
                if options.num_prompt_logprobs is not None:
                    generation.collect_prompt_logprobs(options.num_prompt_logprobs)
                generations.append(generation)
        return generations

    def _sampling_params(self, body: SamplingBody) -> SamplingParams:
        """The model's defaults, with the fields that the request gives in their place."""
        overrides = {}
        for name in _SAMPLING_FIELDS:
            value = getattr(body, name)
            if value is not None:
                overrides[name] = value
        if body.top_k == -1:  # vLLM's way to turn it off
            overrides["top_k"] = 0
        if body.top_p == 0:  # only the likeliest token is left
            overrides |= {"top_p": 1, "top_k": 1}
        return replace(self.model_of(body).default_sampling, **overrides, logit_bias=tuple(body.logit_bias.items()))

    def _seed(self, request_seed: int | None, choice: int) -> int:
        """The choice's number goes above the request's 64 bits, so that no two pairs of them give the same seed."""
        if request_seed is None:
            return self._rng.getrandbits(64)
        return request_seed % 2**64 + choice * 2**64


def _max_tokens(options: RequestOptions) -> int:
    if options.max_tokens is not None:
        return options.max_tokens
    return sys.maxsize if options.num_logprobs is None else _MAX_TOKENS_WITH_LOGPROBS


def _memory_of(sequence: Sequence, options: RequestOptions) -> int:
    """The bytes that a sequence's prompt and logprobs may come to."""
    logprobs = 0
    if options.num_logprobs is not None:
        logprobs += sequence.max_tokens * (1 + options.num_logprobs)
    if options.num_prompt_logprobs is not None:
        logprobs += sequence.num_prompt_tokens * (1 + options.num_prompt_logprobs)
    return _BYTES_PER_TOKEN * sequence.num_prompt_tokens + _BYTES_PER_LOGPROB * logprobs


async def _service_of(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service_of)]  # FastAPI passes the Service to a parameter of this type
