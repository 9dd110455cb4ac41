"""/v1/completions, /tokenize and /detokenize."""

from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.engine.prompts import Prompt
from snugfit.server.chat import chat_prompt
from snugfit.server.errors import json_response
from snugfit.server.generation import Delta
from snugfit.server.requests import CompletionBody, DetokenizeBody, TokenizeBody
from snugfit.server.responses import Choice, envelope, scored_prompt, streamed
from snugfit.server.service import RequestOptions, Served
from snugfit.utils.errors import InputError

router = APIRouter()


@router.post("/v1/completions")
async def complete(body: CompletionBody, request: Request, service: Served) -> Response:
    is_single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    given: list[Any] = [body.prompt] if is_single else list(body.prompt)
    service.check(body, len(given) * body.n)
    if body.best_of not in (None, body.n):
        raise InputError("best_of is not supported. Ask for n choices with logprobs.")
    tokenizer = service.prompts.tokenizer

    def read(one: Any) -> Prompt:
        if not isinstance(one, str):
            return service.prompts.ids(one)
        return service.prompts.text(one) if body.add_special_tokens else Prompt(tokenizer.encode_piece(one))

    counts = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
    request_options = RequestOptions(
        body.max_tokens, body.logprobs, max(counts, default=None), body.answer_schema, continues_text=True
    )
    run = await service.start(request, body, await service.read(lambda: list(map(read, given))), request_options)
    offsets: dict[int, int] = {}

    def choice(delta: Delta) -> Choice:
        generation, own = run.generations[delta.index], given[delta.index // body.n]
        text, scored, more = delta.text, delta.scored, {}
        if delta.index not in offsets:
            offsets[delta.index] = 0
            if body.echo:
                text = (own if isinstance(own, str) else tokenizer.decode(own, False)) + text
                scored = scored_prompt(generation) + scored
                if body.logprobs is not None and not text.startswith(first := service.spelling.text(scored[0][0])):
                    offsets[delta.index] = -len(first)  # a start token that the text does not have
            if body.prompt_logprobs is not None:
                more = {"prompt_logprobs": service.spelling.for_prompt(scored_prompt(generation))}
        logprobs = None if body.logprobs is None else service.spelling.for_completion(scored, offsets[delta.index])
        offsets[delta.index] += sum(map(len, logprobs["tokens"])) if logprobs else 0
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason} | more

    head = envelope("cmpl", "text_completion", service.name)
    if body.stream:
        return await streamed(run, body, head, lambda delta: [choice(delta)])
    results = await run.whole()
    return await service.read(lambda: json_response(head | {"choices": list(map(choice, results)), "usage": run.usage}))


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request, service: Served) -> Response:
    service.check(body)
    tokenizer = service.prompts.tokenizer
    if (text := body.prompt) is not None:
        tokens = await service.read(
            lambda: (tokenizer.encode if body.add_special_tokens else tokenizer.encode_piece)(text)
        )
    elif body.messages:
        tokens = (await chat_prompt(service, request, body.messages, body, body.tools)).tokens
        tokens = [token if token >= 0 else service.prompts.meta_model.model.config.image_token_id for token in tokens]
    else:
        raise InputError("Give prompt or messages.")
    return json_response({"count": len(tokens), "max_model_len": service.engine.max_model_len, "tokens": tokens})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: Served) -> Response:
    service.check(body)
    prompts = service.prompts
    return json_response(
        {"prompt": await service.read(lambda: prompts.tokenizer.decode(prompts.ids(body.tokens).tokens, False))}
    )
