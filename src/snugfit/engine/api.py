"""`snugfit.load` and the model that it returns."""

import gc
import os
import random
import sys
import weakref
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor

from snugfit.data import Message
from snugfit.engine.core import Engine
from snugfit.engine.defaults import declared_stop_tokens, default_sampling
from snugfit.engine.loading import Loaded, load_engine
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import Answer, pieces
from snugfit.errors import InputError, require_at_least
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import IMAGE, Eyes, open_picture, place_features
from snugfit.placement.settings import Settings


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
    return Model(load_engine(model, Settings(**memory)))


class Model:
    """Made by `snugfit.load`. It may be used in a `with` statement."""

    def __init__(self, loaded: Loaded) -> None:
        self.plan = loaded.plan
        self._close = weakref.finalize(self, loaded.afterwards.close)
        self._open_engine: Engine | None = loaded.engine
        self._skeleton = loaded.engine.decoder.skeleton
        self._sampling = default_sampling(self._skeleton)

    def close(self) -> None:
        """Stops the other ranks, and frees the memory."""
        self._close()
        self._open_engine = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def kernels(self) -> str:
        """avx512, avx2, portable or reference, on the fastest tier."""
        return self._engine.decoder.parts.blocks[-1].loader.kernels.name

    @property
    def _engine(self) -> Engine:
        if not self._open_engine:
            raise InputError("The model has been closed.")
        return self._open_engine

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
        ids, vocabulary = torch.as_tensor(input_ids, device="cpu"), self._skeleton.config.vocab_size
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or (pixel_values is not None and len(ids) > 1):
            raise InputError("input_ids must be [1, tokens] of integers.")
        rows, images = ids.tolist(), None
        if pixel_values is not None:
            rows[0], images = self._with_images(rows[0], pixel_values, image_sizes)
        if not all(0 <= token < vocabulary or (token == IMAGE and images is not None) for row in rows for token in row):
            raise InputError(f"input_ids must be from 0 to {vocabulary - 1}.")
        return torch.stack([self._engine.logits(row, images) for row in rows])

    def _with_images(self, tokens: list[int], pixel_values: Tensor, sizes: Tensor | None) -> tuple[list[int], Tensor]:
        self._require_vision()
        features = self._engine.see(pixel_values, sizes)
        return place_features(tokens, self._skeleton.model.config.image_token_id, features)

    def _require_vision(self) -> None:
        if not self._skeleton.family.sees_images:
            raise InputError(
                f"snugfit runs {self._skeleton.checkpoint.folder} on text only. LLaVA and SmolVLM take images."
            )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._skeleton)

    @cached_property
    def _stop_tokens(self) -> frozenset[int]:
        end = self._tokenizer.end_token
        return frozenset(declared_stop_tokens(self._skeleton) | (set() if end is None else {end}))

    def _text_sequence(self, text: str, options: GenerationOptions) -> Sequence:
        if not isinstance(text, str):
            raise InputError("generate takes a string or a list of strings. For messages, use chat.")
        return self._sequence(self._tokenizer.encode(text), options)

    def _chat_sequence(self, messages: list[Message], options: GenerationOptions) -> Sequence:
        if not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise InputError('A chat is a list of messages such as {"role": "user", "content": "Hi"}.')
        parts = (part for m in messages if isinstance(m.get("content"), list) for part in m["content"])
        pictures = [part.get("image") for part in parts if part.get("type") == "image"]
        if not pictures:
            return self._sequence(self._tokenizer.encode_chat(messages, awaiting_answer=True), options)
        self._require_vision()
        tokens = self._tokenizer.encode_chat(messages, awaiting_answer=True, images=len(pictures))
        eyes, most = Eyes(self._skeleton), self._engine.decoder.seating.costs.settings.max_image_pixels
        prepared = [eyes.prepare(open_picture(picture, most)) for picture in pictures]
        sequence = self._sequence(eyes.place(tokens, prepared, self._tokenizer.encode_piece), options)
        features = [part for one in prepared for part in self._engine.see(one["pixel_values"], one.get("image_sizes"))]
        return replace(sequence, images=torch.cat(features))

    def _sequence(self, tokens: list[int], options: GenerationOptions) -> Sequence:
        if unknown := options.keys() - GenerationOptions.__annotations__.keys():
            raise TypeError(
                f"unknown option {min(unknown)!r}; there are {', '.join(GenerationOptions.__annotations__)}"
            )
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        max_tokens, seed = given.pop("max_tokens", sys.maxsize), given.pop("seed", None)
        require_at_least(1, max_tokens=max_tokens)
        stop_tokens = frozenset() if given.pop("ignore_eos", False) else self._stop_tokens
        return Sequence(tokens, max_tokens, replace(self._sampling, **given), stop_tokens, random.Random(seed))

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
        yield from pieces(self._tokenizer.decode, before, tokens)
