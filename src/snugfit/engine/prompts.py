"""From text, chats and pictures to the prompts that the engine takes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snugfit.config.engine_config import (
    ModelConfig,
)
from snugfit.data import Message
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.engine.core import Engine
from snugfit.engine.grammar import Grammars
from snugfit.engine.sequence import MultimodalItem
from snugfit.model.generation_config import declared_stop_tokens
from snugfit.model.images import ImageSource, image_size, open_image, read_image
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import IMAGE_TOKEN, ImageEncoder, place_features
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    multimodal_items: tuple[MultimodalItem, ...] = ()


class InputProcessor:
    def __init__(self, engine: Engine, config: ModelConfig) -> None:
        self.engine, self.meta_model = engine, engine.runner.meta_model
        self.max_pixels = config.max_image_pixels
        self._prepared: tuple[ImageSource, Mapping[str, Any]] | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.meta_model, max_tokens=self.engine.max_model_len)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return declared_stop_tokens(self.meta_model, self.tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.stop_tokens)

    def text(self, text: str, images: list[ImageSource] | None = None) -> Prompt:
        """With <image> where each picture goes."""
        if not images:
            return Prompt(self.tokenizer.encode(text))
        self.require_vision()
        held = list(map(read_image, images))
        layouts = [
            self._image_encoder.layout(image_size(one, self.max_pixels), self.tokenizer.encode_piece) for one in held
        ]
        tokens: list[int] = []
        multimodal_items: list[MultimodalItem] = []
        unplaced = zip(held, layouts, strict=True)
        for token in self.tokenizer.encode_marked(text, len(held)):
            if token == IMAGE_TOKEN:
                image, layout = next(unplaced)
                digest, tiles = _digest(image), _image_runs(layout, len(tokens))
                multimodal_items += [
                    MultimodalItem(digest, own, partial(self._features, image, tiles, own)) for own in tiles
                ]
            tokens += layout if token == IMAGE_TOKEN else [token]
        return Prompt(tokens, tuple(multimodal_items))

    def chat(self, messages: list[Message], awaiting_answer: bool = True, **variables: Any) -> Prompt:
        """`variables` are the template's, such as tools."""
        parts = (part for m in messages if isinstance(m.get("content"), list) for part in m["content"])
        if images := [part.get("image") for part in parts if part.get("type") == "image"]:
            self.require_vision()
        return self.text(self.tokenizer.render(messages, awaiting_answer, **variables), images)

    def ids(self, tokens: list[int], pixel_values: Tensor | None = None, image_sizes: Tensor | None = None) -> Prompt:
        multimodal_items, vocabulary = [], self.meta_model.config.vocab_size
        if pixel_values is not None:
            self.require_vision()
            seen = self.engine.encode_images(pixel_values, image_sizes)
            tokens, features = place_features(tokens, self.meta_model.model.config.image_token_id, seen)
            multimodal_items = [
                MultimodalItem(os.urandom(32), range(tokens.index(IMAGE_TOKEN), len(tokens)), lambda: features)
            ]
        if not all(0 <= token < vocabulary or (token == IMAGE_TOKEN and multimodal_items) for token in tokens):
            raise InputError(f"Token ids must be from 0 to {vocabulary - 1}.")
        return Prompt(tokens, tuple(multimodal_items))

    def window(self, window: Window) -> Prompt:
        """Of data, in which pictures have their places already."""
        if not isinstance(window, MultimodalWindow):
            return Prompt(window)

        def features() -> Tensor:
            prepared = (self._image_encoder.prepare(open_image(one, self.max_pixels)) for one in window.images)
            return torch.cat(
                [rows for p in prepared for rows in self.engine.encode_images(p["pixel_values"], p.get("image_sizes"))]
            )

        return Prompt(
            window,
            (MultimodalItem(os.urandom(32), range(window.index(IMAGE_TOKEN), window.last_feature + 1), features),),
        )

    def require_vision(self) -> None:
        if not self.meta_model.family.takes_images:
            raise InputError("snugfit runs this model on text only. LLaVA and SmolVLM take images.")

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self.meta_model)

    def _features(self, image: ImageSource, tiles: list[range], own: range) -> Tensor:
        """Where the prompt names the tiles, each is seen alone: others then wait less, and cached ones are skipped."""
        if not self._prepared or self._prepared[0] is not image:
            self._prepared = None
            self._prepared = image, self._image_encoder.prepare(open_image(image, self.max_pixels))
        pixels, sizes = self._prepared[1]["pixel_values"], self._prepared[1].get("image_sizes")
        if own == tiles[-1]:
            self._prepared = None
        if self._image_encoder.is_tiled and pixels.shape[1] == len(tiles):
            pixels = pixels[:, tiles.index(own), None]
        features = torch.cat(self.engine.encode_images(pixels, sizes))
        if len(features) != len(own):
            raise InputError("An image's pixels do not have the size or turn that its header states. Save it again.")
        return features


def _image_runs(layout: list[int], start: int) -> list[range]:
    runs = (
        list(run) for is_image, run in groupby(enumerate(layout, start), lambda at: at[1] == IMAGE_TOKEN) if is_image
    )
    return [range(run[0][0], run[-1][0] + 1) for run in runs]


def _digest(image: Any) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
