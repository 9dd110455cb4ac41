"""`snugfit.load` and the model that it returns."""

import logging
import os
import random
import sys
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.data import Message
from snugfit.engine.core import Engine
from snugfit.engine.defaults import declared_stop_tokens, default_sampling
from snugfit.engine.loading import choose_loader, device_that_fits
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import Answer, pieces
from snugfit.errors import InputError, require_at_least
from snugfit.model.decoder import Decoder
from snugfit.model.devices import choose_dtype
from snugfit.model.families import require_known
from snugfit.model.skeleton import Skeleton
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import IMAGE, Eyes, open_picture, place_features

log = logging.getLogger(__name__)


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
    *,
    dtype: str | torch.dtype = "auto",
    device: str = "auto",
    max_model_len: int | None = None,
    max_num_seqs: int = 16,
) -> "Model":
    """Opens a folder or a Hugging Face model. With dtype="float32" nothing is rounded: that is the reference path."""
    chosen_dtype = choose_dtype(dtype)
    require_at_least(1, max_model_len=max_model_len, max_num_seqs=max_num_seqs)
    checkpoint = Checkpoint(model)
    require_known(checkpoint)
    skeleton = Skeleton(checkpoint)
    if max_model_len and max_model_len > (limit := skeleton.config.max_position_embeddings):
        raise InputError(
            f"--max-model-len {max_model_len} is more than the {limit} tokens that the model was made for."
        )
    if skeleton.unknown:
        log.warning(
            "%d stored tensors are not part of the model: %s.", len(skeleton.unknown), ", ".join(skeleton.unknown[:5])
        )
    for problem in skeleton.catalog.problems:
        log.warning("%s snugfit goes by the zero points.", problem)
    if any(entry.scheme and entry.scheme.activations for entry in skeleton.entries.values()):
        log.warning("The checkpoint's activation scales are not applied: snugfit runs its weights alone.")
    loader = choose_loader(skeleton, device_that_fits(skeleton, device), chosen_dtype)
    return Model(Engine(Decoder(loader), max_model_len, max_num_seqs))


class Model:
    """Made by `snugfit.load`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._skeleton = engine.decoder.loader.skeleton
        self._sampling = default_sampling(self._skeleton)

    @property
    def kernels(self) -> str:
        """avx512, avx2, portable or reference."""
        return self._engine.decoder.loader.kernels.name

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
        features = self._engine.decoder.see(pixel_values, sizes)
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
        pictures = [open_picture(part.get("image")) for part in parts if part.get("type") == "image"]
        if not pictures:
            return self._sequence(self._tokenizer.encode_chat(messages, awaiting_answer=True), options)
        self._require_vision()
        tokens = self._tokenizer.encode_chat(messages, awaiting_answer=True, images=len(pictures))
        eyes, decoder = Eyes(self._skeleton), self._engine.decoder
        prepared = [eyes.prepare(picture) for picture in pictures]
        sequence = self._sequence(eyes.place(tokens, prepared, self._tokenizer.encode_piece), options)
        features = [part for one in prepared for part in decoder.see(one["pixel_values"], one.get("image_sizes"))]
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
