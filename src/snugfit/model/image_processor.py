"""Runs a model's own processor: for the tokens of a prompt with images, and for the tensors of those images."""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.processors import build_processor
from snugfit.architectures.tensors import map_tensors
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.model.image_inputs import (
    Inputs,
    image_token_id,
    position_ids_of,
    require_vision,
    token_inputs,
    with_image_tokens,
)
from snugfit.model.image_spans import PromptLayout, find_parts, find_run, split_image
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.errors import ContextError, InputError

Size = tuple[int, int]

SAMPLE_SIZES = ((448, 112), (120, 360))  # narrow images have few tiles
_MAX_KEPT_SIZES = 256
_MAX_SMALL_ELEMENTS = 256


@dataclass(frozen=True)
class _Expansion:
    """What the processor makes of any image of one size."""

    text: str  # that takes the place of its mark. It is empty if the processor does not tell.
    small_inputs: Inputs  # such as its grid of patches
    parts: list[list[int]]  # the ids of each part that is encoded alone

    @property
    def ids(self) -> list[int]:
        return [token for part in self.parts for token in part]


class ImageProcessor:
    """A prompt is laid out from its images' sizes, so that no image need be decoded before a step reaches it."""

    def __init__(self, meta_model: MetaModel, tokenizer: Any) -> None:
        self.vision = require_vision(meta_model)
        self.meta_model = meta_model
        self.processor = build_processor(meta_model.checkpoint, meta_model.model, tokenizer)
        self.mark = str(getattr(self.processor, "image_token", None) or "")
        if not self.mark:
            raise InputError("snugfit runs this model on text only: its prompts have no token for an image.")
        self._placeholder = _placeholder_in_template(tokenizer, self.mark)
        self.token_id = image_token_id(meta_model)
        self._special_ids = set(self.processor.tokenizer.get_added_vocab().values())
        self._expansions: dict[Size, _Expansion] = {}
        self._lock = threading.RLock()  # the memory plan counts one image in the processor

    def marked(self, text: str, num_images: int) -> str:
        """Returns the text with the model's own mark for each image. It may have IMAGE_MARK instead."""
        mark = self.mark if self.mark in text else IMAGE_MARK
        if text.count(mark) != num_images:
            raise InputError(f"The prompt marks {text.count(mark)} places with {mark}, for {num_images} images.")
        return text if mark == self.mark else text.replace(mark, self._placeholder)

    def require_few_images(self, num_images: int) -> None:
        """The memory of a prompt that is encoded as a whole grows with each image."""
        if num_images > self.vision.max_joint_images and not self._takes_images_apart:
            raise self._too_many(num_images)

    def _too_many(self, num_images: int) -> InputError:
        return InputError(
            f"The prompt has {num_images:,} images. This model encodes a prompt's images together, "
            f"so it takes at most {self.vision.max_joint_images}."
        )

    def require_room(self, sizes: list[Size], max_tokens: int) -> None:
        """Stops at the first image that passes the context, however many follow."""
        num_tokens = 0
        for count, size in enumerate(sizes, start=1):
            num_tokens += len(self._expansion(size).ids)
            if num_tokens > max_tokens and not self._takes_images_apart:  # together they may have fewer
                blanks = [_blank(size) for size in sizes[: max(2, count)]]
                num_tokens = self._process(self._placeholder * len(blanks), blanks)["input_ids"].shape[1]
            if num_tokens > max_tokens:
                raise ContextError(
                    f"The prompt has {num_tokens:,} tokens in {count} of its {len(sizes)} images, "
                    f"and the context holds {max_tokens:,} in all."
                )

    def layout(self, text: str, sizes: list[Size]) -> PromptLayout:
        if self._takes_images_apart:
            return self._layout(text, self._compose(text, sizes), sizes)
        return self._layout(text, self._process(text, [_blank(size) for size in sizes]), sizes=None)

    def layout_between(self, pieces: list[list[int]], text: str, sizes: list[Size]) -> PromptLayout:
        """`pieces` are the tokens before, between and after the images."""
        ids = list(pieces[0])
        for size, piece in zip(sizes, pieces[1:], strict=True):
            ids += self._expansion(size).ids + piece
        return self._layout(text, {"input_ids": torch.tensor([ids], device="cpu")}, sizes)

    def image_parts(self, image: Image.Image) -> list[Inputs]:
        """The model's inputs for each part of an image, as `layout` places them."""
        return self._process_alone(image)[1]

    def prompt_inputs(self, text: str, images: list[Image.Image], tokens: list[int]) -> Inputs:
        """The model's inputs for a whole prompt. `tokens` are those of its layout, and may have been cut short."""
        inputs = self._process(text, images)
        inputs |= {name: tensor[:, : len(tokens)] for name, tensor in token_inputs(inputs).items()}
        ids = [token if token >= 0 else self.token_id for token in tokens]
        return inputs | {"input_ids": torch.tensor([ids], device="cpu")}

    def _layout(self, text: str, inputs: Inputs, sizes: list[Size] | None) -> PromptLayout:
        parts = None
        if sizes:
            parts = find_parts(inputs, [self._expansion(size).parts for size in sizes], self.token_id)
            if parts is None and len(sizes) > self.vision.max_joint_images:
                raise self._too_many(len(sizes))
        tokens = with_image_tokens(inputs["input_ids"][0].tolist(), self.token_id)
        if IMAGE_TOKEN not in tokens:
            raise InputError(f"The model's processor does not give token {self.token_id}, which marks its images.")
        return PromptLayout(text, tokens, position_ids_of(self.meta_model.model, inputs), parts)

    @cached_property
    def _takes_images_apart(self) -> bool:
        """Whether a sample prompt, composed from what each of its images gives alone, is what the processor gives."""
        sizes = list(SAMPLE_SIZES)
        if not self._expansion(sizes[0]).text:
            return False
        text = f"See {self._placeholder} and\n{self._placeholder}."
        model = self.meta_model.model
        try:
            whole = self._process(text, [_blank(size) for size in sizes])
            composed = self._compose(text, sizes)
            same_positions = position_ids_of(model, composed) == position_ids_of(model, whole)
        except InputError:
            return False
        same_tokens = all(name in composed and composed[name].equal(t) for name, t in token_inputs(whole).items())
        return same_tokens and same_positions

    def _compose(self, text: str, sizes: list[Size]) -> Inputs:
        """The processor does all its work on the text, and is given each image's expansion in place of its pixels."""
        expansions = [self._expansion(size) for size in sizes]
        small_inputs = _concatenate([expansion.small_inputs for expansion in expansions])

        def process_images(*_: Any, **__: Any) -> tuple[Inputs, list[str]]:
            return small_inputs, [expansion.text for expansion in expansions]

        return self._process(text, [_blank((1, 1))] * len(sizes), process_images)

    def _expansion(self, size: Size) -> _Expansion:
        with self._lock:
            if size not in self._expansions:
                if len(self._expansions) == _MAX_KEPT_SIZES:
                    del self._expansions[next(iter(self._expansions))]
                self._expansions[size] = self._process_alone(_blank(size))[0]
            return self._expansions[size]

    def _process_alone(self, image: Image.Image) -> tuple[_Expansion, list[Inputs]]:
        texts: list[str] = []
        small_inputs: Inputs = {}

        def process_images(*args: Any, **kwargs: Any) -> tuple[Inputs, list[str]]:
            image_inputs, replacements = self.processor._process_images(*args, **kwargs)
            texts.extend(replacements)
            small_inputs.update(map_tensors(_without_pixels, dict(image_inputs)))
            return image_inputs, replacements

        inputs = self._process(self._placeholder, [image], process_images)
        ids = inputs["input_ids"][0].tolist()
        text = "".join(texts)
        run = find_run(ids, self._special_run(text))
        if run is None or self.vision.is_prefix_lm or self.vision.has_cross_attention:
            return _Expansion("", {}, [ids]), [inputs]
        parts = split_image(inputs, run, self.token_id, may_split=not self.vision.is_two_way)
        return _Expansion(text, small_inputs, [part["input_ids"][0].tolist() for part in parts]), parts

    def _special_run(self, text: str) -> list[int]:
        """The ids from the first special token to the last. Text outside them may merge with what is around it."""
        ids = self.processor.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        special = [position for position, token in enumerate(ids) if token in self._special_ids]
        return self._model_ids(ids[special[0] : special[-1] + 1]) if special else []

    def _model_ids(self, ids: list[int]) -> list[int]:
        """The original LLaVA's tokenizer was given its image token here, and the config may number it otherwise."""
        if not self.meta_model.checkpoint.vision_encoder_folder:
            return ids
        return [self.token_id if token == self.processor.image_token_id else token for token in ids]

    def _process(
        self, text: str, images: list[Image.Image], process_images: Callable[..., Any] | None = None
    ) -> Inputs:
        processor = copy.copy(self.processor)
        if process_images:
            processor._process_images = process_images
        options = {"return_tensors": "pt", "padding": False}
        bos_token = processor.tokenizer.bos_token
        if bos_token and text.startswith(bos_token):
            options["add_special_tokens"] = False
        try:
            with self._lock, torch.device("cpu"):
                inputs = dict(processor(text=[text], images=[images], **options))
        except Exception as error:  # its code may raise anything
            raise InputError(f"The model's processor refused the prompt: {error!s:.300}") from error
        inputs.pop("attention_mask", None)
        inputs.pop("labels", None)
        inputs["input_ids"] = torch.tensor([self._model_ids(inputs["input_ids"][0].tolist())], device="cpu")
        return inputs


def save_processor(meta_model: MetaModel, tokenizer: Any, folder: Path) -> None:
    """Writes the processor files that transformers and vLLM need, which the original LLaVA layout lacks."""
    processor = build_processor(meta_model.checkpoint, meta_model.model, tokenizer)
    processor.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)


def _placeholder_in_template(tokenizer: Any, mark: str) -> str:
    """What the chat template writes for an image. Some processors refuse the mark without the tokens around it."""
    parts = [{"type": "text", "text": "SNUG"}, {"type": "image"}, {"type": "text", "text": "FIT"}]
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
    except Exception:  # there may be no template, and one may raise anything
        return mark
    between = text.partition("SNUG")[2].partition("FIT")[0].strip()
    return between if between.count(mark) == 1 else mark


def _blank(size: Size) -> Image.Image:
    return Image.new("RGB", size, "white")


def _without_pixels(tensor: Tensor) -> Tensor:
    """A large tensor keeps only its length, as a processor may still slice it."""
    return tensor if tensor.numel() <= _MAX_SMALL_ELEMENTS else tensor.new_empty(len(tensor), 0)


def _concatenate(each_image: list[Inputs]) -> Inputs:
    """Joins what has an entry for each image, and leaves out the rest."""
    joined: Inputs = {}
    for name in each_image[0]:
        values = [inputs.get(name) for inputs in each_image]
        if all(isinstance(value, list) for value in values):
            joined[name] = [item for inputs in each_image for item in inputs[name]]
        elif all(isinstance(value, Tensor) for value in values):
            with suppress(RuntimeError):
                joined[name] = torch.cat([inputs[name] for inputs in each_image])
    return joined
