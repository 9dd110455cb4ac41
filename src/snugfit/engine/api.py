"""`snugfit.load` and the model that it returns."""

import gc
import os
import random
import sys
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor

from snugfit.chat.parts import Part
from snugfit.checkpoint.reference import reference
from snugfit.config.settings import Settings
from snugfit.data import Message
from snugfit.data.tools import to_tools
from snugfit.engine.answering import Answering
from snugfit.engine.chat import Chat, chosen_tools
from snugfit.engine.core import Engine
from snugfit.engine.defaults import default_sampling
from snugfit.engine.grammar import Structure
from snugfit.engine.loading import LoadedEngine, load_engine
from snugfit.engine.prompts import InputProcessor, Prompt
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import Answer, AnswerText
from snugfit.utils.errors import InputError, require_min


class GenerationOptions(TypedDict, total=False):
    """Sampling options that are left out, or None, come from the model's generation_config.json."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    ignore_eos: bool
    stop: str | list[str] | None
    schema: dict[str, Any] | None  # a JSON schema for the answer's text
    adapter: str | list[str | None] | None  # a name of `lora_modules`. `generate` also takes one for each prompt.


class ChatOptions(GenerationOptions, total=False):
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None  # "auto", "none", "required", or a tool
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: bool
    on_reasoning: Callable[[str], None] | None  # called with each piece of the reasoning


@dataclass(frozen=True)
class _Request:
    sequence: Sequence
    text: AnswerText
    on_reasoning: Callable[[str], None] | None


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    **memory: Any,
) -> "Model":
    """Loads a model from a folder or the Hugging Face hub. The keywords are the memory flags of the command line.

    With dtype="float32" nothing is rounded: that is the reference path.
    """
    config = Settings(**memory).resolve()
    return Model(load_engine(reference(model, revision, base_model), config))


class Model:
    """A loaded model, which `snugfit.load` returns. It may be used in a `with` statement."""

    def __init__(self, loaded: LoadedEngine) -> None:
        self.plan = loaded.plan
        self._close = weakref.finalize(self, loaded.exit_stack.close)
        self._input_processor: InputProcessor | None = InputProcessor(loaded.engine, loaded.config.model)
        processors = [self._input_processor, *self._input_processor.adapters.values()]
        self._default_sampling = {inputs.adapter: default_sampling(inputs.meta_model) for inputs in processors}

    def close(self) -> None:
        """Stops the workers, and frees the memory."""
        self._close()
        self._input_processor = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def kernels(self) -> str:
        """The kernels on the fastest device: humming, triton, reference, or a CPU's instruction set."""
        return self._engine.runner.kernels_name

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    @property
    def _engine(self) -> Engine:
        return self._prompts.engine

    @property
    def _prompts(self) -> InputProcessor:
        if not self._input_processor:
            raise InputError("The model has been closed.")
        return self._input_processor

    def chat(self, messages: list[Message], **options: Unpack[ChatOptions]) -> Answer:
        """The assistant's next turn. Content may be a list of parts, with {"type": "image", "image": file or PIL}."""
        return self._complete([self._chat_request(messages, options)])[0]

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerationOptions]) -> Answer: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerationOptions]) -> list[Answer]: ...
    def generate(self, prompt: str | list[str], **options: Unpack[GenerationOptions]) -> Answer | list[Answer]:
        """Continues text, with no chat template. Several prompts run as one batch."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        given = options.get("adapter")
        adapters = given if isinstance(given, list) else [given] * len(prompts)
        if len(adapters) != len(prompts):
            raise InputError(f"There are {len(adapters)} adapters for {len(prompts)} prompts.")
        requests = []
        for text, adapter in zip(prompts, adapters, strict=True):
            requests.append(self._text_request(text, {**options, "adapter": adapter}))
        answers = self._complete(requests)
        return answers[0] if isinstance(prompt, str) else answers

    def stream(self, prompt: str | list[Message], **options: Unpack[ChatOptions]) -> Generator[str, None, Answer]:
        """Yields the answer to a text or a chat piece by piece. The generator's return value is the whole Answer."""
        if isinstance(prompt, str):
            return self._stream(self._text_request(prompt, options))
        return self._stream(self._chat_request(prompt, options))

    def logits(
        self,
        input_ids: Any,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        *,
        adapter: str | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Returns float32 logits of [batch, tokens, vocabulary] for ids of [batch, tokens].

        For one prompt with images, it takes all that transformers' processor gives.
        """
        inputs |= {"pixel_values": pixel_values, "image_sizes": image_sizes}
        inputs = {name: value for name, value in inputs.items() if value is not None}
        if not torch.as_tensor(inputs.pop("attention_mask", 1), device="cpu").all():
            raise InputError("attention_mask marks padding. Give each prompt by itself.")
        ids = torch.as_tensor(input_ids, device="cpu")
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or (inputs and len(ids) > 1):
            raise InputError("input_ids must be [1, tokens] of integers.")
        prompts = self._prompts_of(adapter)
        logits = []
        for tokens in ids.tolist():
            prompt = prompts.ids(tokens, inputs)
            logits.append(
                self._engine.logits(prompt.tokens, prompt.multimodal_items, prompt.position_ids, prompts.adapter)
            )
        return torch.stack(logits)

    def _prompts_of(self, adapter: object) -> InputProcessor:
        if adapter is None:
            return self._prompts
        adapters = self._prompts.adapters
        if not isinstance(adapter, str) or adapter not in adapters:
            raise InputError(f"There is no adapter {adapter!r}. lora_modules gave {', '.join(adapters) or 'none'}.")
        return adapters[adapter]

    def _text_request(self, text: str, options: GenerationOptions) -> _Request:
        if not isinstance(text, str):
            raise InputError("generate takes a string or a list of strings. For messages, use chat.")
        given = _given(options, GenerationOptions)
        prompts = self._prompts_of(given.pop("adapter", None))
        prompt = prompts.text(text)
        answering = Answering(prompts.tokenizer, prompt.tokens, _take_structure(given))
        return self._request(prompts, prompt, answering, given)

    def _chat_request(self, messages: list[Message], options: ChatOptions) -> _Request:
        given = _given(options, ChatOptions)
        prompts = self._prompts_of(given.pop("adapter", None))
        prompt, answering = prompts.chat(_take_chat(messages, given))
        return self._request(prompts, prompt, answering, given)

    def _request(
        self, prompts: InputProcessor, prompt: Prompt, answering: Answering, given: dict[str, Any]
    ) -> _Request:
        max_tokens = given.pop("max_tokens", sys.maxsize)
        require_min(1, max_tokens=max_tokens)
        seed = given.pop("seed", None)
        stop = given.pop("stop", [])
        on_reasoning = given.pop("on_reasoning", None)
        stop_tokens = frozenset() if given.pop("ignore_eos", False) else prompts.stop_tokens
        grammar = prompts.grammars.compile(answering.structure) if answering.structure else None
        sequence = Sequence(
            prompt.tokens,
            max_tokens=max_tokens,
            sampling=replace(self._default_sampling[prompts.adapter], **given),
            stop_tokens=stop_tokens,
            rng=random.Random(seed),
            multimodal_items=prompt.multimodal_items,
            position_ids=prompt.position_ids,
            grammar=answering.constraint(grammar, stop_tokens),
            adapter=prompts.adapter,
        )
        stops = [stop] if isinstance(stop, str) else stop
        if stops:  # so that it ends at once, though another request's steps carry it along
            sequence.ends_with = answering.text(stops, stop_tokens).stops_at
        return _Request(sequence, answering.text(stops, stop_tokens), on_reasoning)

    def _complete(self, requests: list[_Request]) -> list[Answer]:
        with self._engine.submitted([request.sequence for request in requests]):
            return [_result_of(self._read(request)) for request in requests]

    def _stream(self, request: _Request) -> Generator[str, None, Answer]:
        with self._engine.submitted([request.sequence]):
            return (yield from self._read(request))

    def _read(self, request: _Request) -> Generator[str, None, Answer]:
        parts = []
        for part in self._parts(request):
            parts.append(part)
            if part.kind == "content":
                yield part.text
            elif part.kind == "reasoning" and request.on_reasoning:
                request.on_reasoning(part.text)
        sequence = request.sequence
        return Answer._of(parts, sequence, request.text.finish_reason(sequence.finish_reason))

    def _parts(self, request: _Request) -> Generator[Part, None, None]:
        for token in self._engine.stream_tokens(request.sequence):
            yield from request.text.add([token], is_last=False)
        yield from request.text.add([], is_last=True)


def _given(options: GenerationOptions, kind: type[GenerationOptions]) -> dict[str, Any]:
    known = kind.__annotations__.keys()
    unknown = options.keys() - known
    if unknown:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(known)}")
    return {key: value for key, value in options.items() if value is not None}


def _take_structure(given: dict[str, Any]) -> Structure | None:
    schema = given.pop("schema", None)
    if schema is not None and not isinstance(schema, dict):
        raise InputError("schema must be a JSON schema, as a dict.")
    return None if schema is None else Structure("json", schema)


def _take_chat(messages: list[Message], given: dict[str, Any]) -> Chat:
    """Removes the chat's own options from `given`."""
    choice = given.pop("tool_choice", "auto")
    mode: Literal["none", "auto", "required"] = "required"
    names = None
    if choice in ("none", "auto", "required"):
        mode = choice
    elif isinstance(choice, str):
        names = [choice]
    else:
        names = [tool["function"]["name"] for tool in to_tools(choice)]
    budget = given.pop("thinking_token_budget", None)
    if budget is not None:
        require_min(0, thinking_token_budget=budget)
    return Chat(
        messages,
        tools=chosen_tools(to_tools(given.pop("tools", [])), mode, names),
        must_call=mode == "required",
        structure=_take_structure(given),
        reasoning_effort=given.pop("reasoning_effort", None),
        thinking_token_budget=budget,
        chat_template_kwargs=given.pop("chat_template_kwargs", {}),
        continue_final_message=given.pop("continue_final_message", False),
    )


def _result_of(reading: Generator[str, None, Answer]) -> Answer:
    try:
        while True:
            next(reading)
    except StopIteration as end:
        return end.value
