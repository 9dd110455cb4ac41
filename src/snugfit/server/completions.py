"""/v1/completions, /tokenize and /detokenize."""

from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.engine.answering import Answering
from snugfit.engine.prompts import InputProcessor, Prompt
from snugfit.server.chat import chat_prompt
from snugfit.server.chat_body import TokenizeBody
from snugfit.server.errors import json_response
from snugfit.server.generation import Delta, Generation, RunningRequest
from snugfit.server.requests import CompletionBody, DetokenizeBody
from snugfit.server.served_model import ServedModel
from snugfit.server.service import RequestOptions, Service, ServiceDep
from snugfit.server.streaming import Choice, envelope, streaming_response
from snugfit.utils.errors import InputError

router = APIRouter()

RawPrompt = str | list[int]  # text or token ids


@router.post("/v1/completions")
async def complete(body: CompletionBody, request: Request, service: ServiceDep) -> Response:
    raw_prompts = _raw_prompts(body)
    service.check(body, len(raw_prompts) * body.n)
    if body.best_of not in (None, body.n):
        raise InputError("best_of is not supported. Ask for n choices with logprobs.")
    running = await _start(service, request, body, raw_prompts)
    model = service.model_of(body)
    formatter = _ChoiceFormatter(model, body, raw_prompts, running.generations)

    head = envelope("cmpl", "text_completion", model.name)
    if body.stream:
        return await streaming_response(running, body, head, formatter.choice)

    results = await running.results()

    def build_response() -> Response:
        choices = [formatter.choice(result) for result in results]
        return json_response(head | {"choices": choices, "usage": running.usage})

    return await service.in_thread(build_response)


def _raw_prompts(body: CompletionBody) -> list[RawPrompt]:
    """The `prompt` field holds one prompt or a list of them."""
    prompt: Any = body.prompt
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    return list(prompt)


async def _start(
    service: Service, request: Request, body: CompletionBody, raw_prompts: list[RawPrompt]
) -> RunningRequest:
    num_prompt_logprobs = body.prompt_logprobs
    if body.echo and body.logprobs is not None:
        num_prompt_logprobs = max(body.logprobs, num_prompt_logprobs or 0)
    options = RequestOptions(
        max_tokens=body.max_tokens,
        num_logprobs=body.logprobs,
        num_prompt_logprobs=num_prompt_logprobs,
    )

    model = service.model_of(body)

    def encode_all() -> list[tuple[Prompt, Answering]]:
        prompts = [_encode(model.processor, prompt, body.add_special_tokens) for prompt in raw_prompts]
        return [(prompt, Answering(model.tokenizer, prompt.tokens, body.structure)) for prompt in prompts]

    prompts = await service.in_thread(encode_all)
    return await service.start(request, body, prompts, options)


def _encode(processor: InputProcessor, prompt: RawPrompt, add_special_tokens: bool) -> Prompt:
    if not isinstance(prompt, str):
        return processor.ids(prompt)
    if add_special_tokens:
        return processor.text(prompt)
    return Prompt(processor.tokenizer.encode_piece(prompt))


class _ChoiceFormatter:
    """Writes one request's deltas as OpenAI's choices. The first of each choice carries what concerns the prompt."""

    def __init__(
        self, model: ServedModel, body: CompletionBody, raw_prompts: list[RawPrompt], generations: list[Generation]
    ) -> None:
        self.model = model
        self.body = body
        self.raw_prompts = raw_prompts
        self.generations = generations
        self.offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts in its text

    def choice(self, delta: Delta) -> Choice:
        body = self.body
        generation = self.generations[delta.index]
        is_first = delta.index not in self.offsets
        offset = self.offsets.get(delta.index, 0)
        text = delta.text
        scored = delta.scored
        if is_first and body.echo:
            text = self._prompt_text(delta.index) + text
            scored = generation.scored_prompt + scored
            if body.logprobs is not None:
                offset = self._first_offset(text, first_token=scored[0][0])

        logprobs = None
        if body.logprobs is not None:
            logprobs = self.model.logprob_formatter.for_completion(scored, offset)
            offset += sum(map(len, logprobs["tokens"]))
        self.offsets[delta.index] = offset

        choice: Choice = {
            "index": delta.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if is_first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self.model.logprob_formatter.for_prompt(generation.scored_prompt)
        return choice

    def _prompt_text(self, index: int) -> str:
        prompt = self.raw_prompts[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt, skip_special=False)

    def _first_offset(self, text: str, first_token: int) -> int:
        """Negative if the prompt has a start token that the echoed text lacks, so that the next token is at 0."""
        token_text = self.model.logprob_formatter.token_text(first_token)
        return 0 if text.startswith(token_text) else -len(token_text)


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request, service: ServiceDep) -> Response:
    service.check(body)
    model = service.model_of(body)
    text = body.prompt
    if text is not None:
        encode = model.tokenizer.encode if body.add_special_tokens else model.tokenizer.encode_piece
        tokens = await service.in_thread(lambda: encode(text))
    elif body.messages:
        prompt, _ = await chat_prompt(service, request, body)
        # The engine marks an image's positions with a negative id, and clients expect the model's.
        tokens = [token if token >= 0 else service.image_token_id for token in prompt.tokens]
    else:
        raise InputError("Give prompt or messages.")
    return json_response({"count": len(tokens), "max_model_len": service.engine.max_model_len, "tokens": tokens})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: ServiceDep) -> Response:
    service.check(body)
    model = service.model_of(body)

    def decode() -> str:
        prompt = model.processor.ids(body.tokens)  # this refuses ids outside the vocabulary
        return model.tokenizer.decode(prompt.tokens, skip_special=False)

    text = await service.in_thread(decode)
    return json_response({"prompt": text})
