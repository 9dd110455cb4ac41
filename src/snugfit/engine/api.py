"""`snugfit.load` and the model that it returns."""

import gc
import os
import random
import sys
import weakref
from collections.abc import Generator, Iterator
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
from snugfit.engine.text import Answer, detokenize_stream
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


def load(model: str | os.PathLike[str], **memory: Any) -> "Model":
    """Loads a model from a folder or the Hugging Face hub. The keywords are the memory flags of the command line.

    With dtype="float32" nothing is rounded: that is the reference path.
    """
    config = Settings(**memory).resolve()
    return Model(load_engine(model, config))


class Model:
    """A loaded model, which `snugfit.load` returns. It may be used in a `with` statement."""

    def __init__(self, loaded: LoadedEngine) -> None:
        self.plan = loaded.plan
        self._close = weakref.finalize(self, loaded.exit_stack.close)
        self._input_processor: InputProcessor | None = InputProcessor(loaded.engine, loaded.config.model)
        self._default_sampling = default_sampling(self._input_processor.meta_model)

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
        """The kernels on the fastest device: triton, avx512, avx2, neon, portable or reference."""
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

    def chat(self, messages: list[Message], **options: Unpack[GenerationOptions]) -> Answer:
        """The assistant's next turn. Content may be a list of parts, with {"type": "image", "image": file or PIL}."""
        sequence = self._chat_sequence(messages, options)
        return self._complete([sequence], continues_text=False)[0]

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerationOptions]) -> Answer: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerationOptions]) -> list[Answer]: ...
    def generate(self, prompt: str | list[str], **options: Unpack[GenerationOptions]) -> Answer | list[Answer]:
        """Continues text, with no chat template. Several prompts run as one batch."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        sequences = [self._text_sequence(text, options) for text in prompts]
        answers = self._complete(sequences, continues_text=True)
        return answers[0] if isinstance(prompt, str) else answers

    def stream(self, prompt: str | list[Message], **options: Unpack[GenerationOptions]) -> Generator[str, None, Answer]:
        """Yields the answer to a text or a chat piece by piece. The generator's return value is the whole Answer."""
        if isinstance(prompt, str):
            return self._stream(self._text_sequence(prompt, options), continues_text=True)
        return self._stream(self._chat_sequence(prompt, options), continues_text=False)

    def logits(
        self, input_ids: Any, pixel_values: Tensor | None = None, image_sizes: Tensor | None = None, **inputs: Any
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
        logits = []
        for tokens in ids.tolist():
            prompt = self._prompts.ids(tokens, inputs)
            logits.append(self._engine.logits(prompt.tokens, prompt.multimodal_items, prompt.position_ids))
        return torch.stack(logits)

    def _text_sequence(self, text: str, options: GenerationOptions) -> Sequence:
        if not isinstance(text, str):
            raise InputError("generate takes a string or a list of strings. For messages, use chat.")
        return self._sequence(self._prompts.text(text), options)

    def _chat_sequence(self, messages: list[Message], options: GenerationOptions) -> Sequence:
        if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
            raise InputError('A chat is a list of messages such as {"role": "user", "content": "Hi"}.')
        return self._sequence(self._prompts.chat(messages), options)

    def _sequence(self, prompt: Prompt, options: GenerationOptions) -> Sequence:
        known = GenerationOptions.__annotations__.keys()
        unknown = options.keys() - known
        if unknown:
            raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(known)}")

        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        max_tokens = given.pop("max_tokens", sys.maxsize)
        seed = given.pop("seed", None)
        ignore_eos = given.pop("ignore_eos", False)
        require_min(1, max_tokens=max_tokens)
        stop_tokens = frozenset() if ignore_eos else self._prompts.stop_tokens
        return Sequence(
            prompt.tokens,
            max_tokens=max_tokens,
            sampling=replace(self._default_sampling, **given),
            stop_tokens=stop_tokens,
            rng=random.Random(seed),
            multimodal_items=prompt.multimodal_items,
            position_ids=prompt.position_ids,
        )

    def _complete(self, sequences: list[Sequence], continues_text: bool) -> list[Answer]:
        answers = []
        with self._engine.submitted(sequences):
            for sequence in sequences:
                text = "".join(self._text_pieces(sequence, continues_text))
                answers.append(Answer._of(text, sequence))
        return answers

    def _stream(self, sequence: Sequence, continues_text: bool) -> Generator[str, None, Answer]:
        text = ""
        with self._engine.submitted([sequence]):
            for piece in self._text_pieces(sequence, continues_text):
                text += piece
                yield piece
        return Answer._of(text, sequence)

    def _text_pieces(self, sequence: Sequence, continues_text: bool) -> Iterator[str]:
        """A continuation is detokenized after its prompt, and so keeps its leading space. A chat's answer is not."""
        prompt = sequence.tokens[: sequence.num_prompt_tokens] if continues_text else []
        tokens = (token for token in self._engine.stream_tokens(sequence) if token not in sequence.stop_tokens)
        yield from detokenize_stream(self._prompts.tokenizer.decode, prompt, tokens)
