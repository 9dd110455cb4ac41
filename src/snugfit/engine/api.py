"""`snugfit.load` and the model that it returns."""

import gc
import os
import random
import sys
import weakref
from collections.abc import Generator
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor

from snugfit.config.settings import Settings
from snugfit.data import Message
from snugfit.engine.core import Engine
from snugfit.engine.defaults import default_sampling
from snugfit.engine.loading import LoadedEngine, load_engine
from snugfit.engine.prompts import InputProcessor, Prompt
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import Answer, pieces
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


def load(
    model: str | os.PathLike[str],
    **memory: Any,
) -> "Model":
    """Opens a folder or a Hugging Face model, within a plan for the memory options, which are the flags as keywords.

    With dtype="float32" nothing is rounded: that is the reference path.
    """
    return Model(load_engine(model, Settings(**memory).resolve()))


class Model:
    """Made by `snugfit.load`. It may be used in a `with` statement."""

    def __init__(self, loaded: LoadedEngine) -> None:
        self.plan = loaded.plan
        self._close = weakref.finalize(self, loaded.exit_stack.close)
        self._open_prompts: InputProcessor | None = InputProcessor(loaded.engine, loaded.config.model)
        self._sampling = default_sampling(loaded.engine.runner.meta_model)

    def close(self) -> None:
        """Stops the other ranks, and frees the memory."""
        self._close()
        self._open_prompts = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def kernels(self) -> str:
        """triton, avx512, avx2, neon, portable or reference, on the fastest tier."""
        return self._engine.runner.model.blocks[-1].loader.kernels.name

    @property
    def _engine(self) -> Engine:
        return self._prompts.engine

    @property
    def _prompts(self) -> InputProcessor:
        if not self._open_prompts:
            raise InputError("The model has been closed.")
        return self._open_prompts

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    def chat(self, messages: list[Message], **options: Unpack[GenerationOptions]) -> Answer:
        """The assistant's next turn. Content may be a list of parts, with {"type": "image", "image": file or PIL}."""
        return self._complete([self._chat_sequence(messages, options)], continues_text=False)[0]

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerationOptions]) -> Answer: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerationOptions]) -> list[Answer]: ...
    def generate(self, prompt: str | list[str], **options: Unpack[GenerationOptions]) -> Answer | list[Answer]:
        """Continues text, with no chat template. Several prompts run as one batch."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        answers = self._complete([self._text_sequence(text, options) for text in prompts], continues_text=True)
        return answers[0] if isinstance(prompt, str) else answers

    def stream(self, prompt: str | list[Message], **options: Unpack[GenerationOptions]) -> Generator[str, None, Answer]:
        """Yields the answer to a text or a chat piece by piece. The generator's return value is the whole Answer."""
        if isinstance(prompt, str):
            return self._stream(self._text_sequence(prompt, options), continues_text=True)
        return self._stream(self._chat_sequence(prompt, options), continues_text=False)

    def logits(self, input_ids: Any, pixel_values: Tensor | None = None, image_sizes: Tensor | None = None) -> Tensor:
        """Float32 [batch, tokens, vocabulary] for ids [batch, tokens]."""
        ids = torch.as_tensor(input_ids, device="cpu")
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or (pixel_values is not None and len(ids) > 1):
            raise InputError("input_ids must be [1, tokens] of integers.")
        prompts = (self._prompts.ids(row, pixel_values, image_sizes) for row in ids.tolist())
        return torch.stack([self._engine.logits(prompt.tokens, prompt.multimodal_items) for prompt in prompts])

    def _text_sequence(self, text: str, options: GenerationOptions) -> Sequence:
        if not isinstance(text, str):
            raise InputError("generate takes a string or a list of strings. For messages, use chat.")
        return self._sequence(self._prompts.text(text), options)

    def _chat_sequence(self, messages: list[Message], options: GenerationOptions) -> Sequence:
        if not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise InputError('A chat is a list of messages such as {"role": "user", "content": "Hi"}.')
        return self._sequence(self._prompts.chat(messages), options)

    def _sequence(self, prompt: Prompt, options: GenerationOptions) -> Sequence:
        if unknown := options.keys() - GenerationOptions.__annotations__.keys():
            raise TypeError(
                f"unknown option {min(unknown)!r}; there are {', '.join(GenerationOptions.__annotations__)}"
            )
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        max_tokens, seed = given.pop("max_tokens", sys.maxsize), given.pop("seed", None)
        require_min(1, max_tokens=max_tokens)
        stop_tokens = frozenset() if given.pop("ignore_eos", False) else self._prompts.stop_tokens
        sampling = replace(self._sampling, **given)
        return Sequence(prompt.tokens, max_tokens, sampling, stop_tokens, random.Random(seed), prompt.multimodal_items)

    def _complete(self, sequences: list[Sequence], continues_text: bool) -> list[Answer]:
        with self._engine.submitted(sequences):
            return [Answer._of("".join(self._pieces(s, continues_text)), s) for s in sequences]

    def _stream(self, sequence: Sequence, continues_text: bool) -> Generator[str, None, Answer]:
        text = ""
        with self._engine.submitted([sequence]):
            for piece in self._pieces(sequence, continues_text):
                text += piece
                yield piece
        return Answer._of(text, sequence)

    def _pieces(self, sequence: Sequence, continues_text: bool) -> Generator[str, None, None]:
        before = sequence.tokens[: sequence.prompt_tokens] if continues_text else []
        tokens = (token for token in self._engine.tokens_of(sequence) if token not in sequence.stop_tokens)
        yield from pieces(self._prompts.tokenizer.decode, before, tokens)
