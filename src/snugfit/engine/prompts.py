"""From text, chats and images to the prompts that the engine takes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.config.engine_config import ModelConfig
from snugfit.data import Message
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.engine.core import Engine
from snugfit.engine.grammar import Grammars
from snugfit.engine.sequence import MultimodalItem
from snugfit.model.generation_config import declared_stop_tokens
from snugfit.model.image_processor import ImageProcessor, place_features
from snugfit.model.images import ImageSource, image_size, open_image, read_image
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    multimodal_items: tuple[MultimodalItem, ...] = ()
    position_ids: list[list[int]] | None = None


class _PreprocessedImage(NamedTuple):
    image: ImageSource
    inputs: Mapping[str, Any]  # from the image processor


class InputProcessor:
    def __init__(self, engine: Engine, config: ModelConfig) -> None:
        self.engine = engine
        self.meta_model = engine.runner.meta_model
        self.max_pixels = config.max_image_pixels
        self._current_image: _PreprocessedImage | None = None  # kept until its last tile is encoded

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.meta_model, max_tokens=self.engine.max_model_len)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return declared_stop_tokens(self.meta_model, self.tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.stop_tokens)

    @cached_property
    def _image_encoder(self) -> ImageProcessor:
        return ImageProcessor(self.meta_model)

    def text(self, text: str, images: list[ImageSource] | None = None) -> Prompt:
        """Makes a prompt of a text, which has <image> where each image goes."""
        if not images:
            return Prompt(self.tokenizer.encode(text))
        self.require_vision()
        loaded_images = [read_image(image) for image in images]
        placeholders = [self._placeholder_tokens(image) for image in loaded_images]
        remaining = zip(loaded_images, placeholders, strict=True)

        tokens: list[int] = []
        multimodal_items: list[MultimodalItem] = []
        for token in self.tokenizer.encode_marked(text, len(loaded_images)):
            if token == IMAGE_TOKEN:
                image, placeholder = next(remaining)
                multimodal_items += self._multimodal_items(image, placeholder, start=len(tokens))
                tokens += placeholder
            else:
                tokens.append(token)
        return Prompt(tokens, tuple(multimodal_items))

    def chat(self, messages: list[Message], add_generation_prompt: bool = True, **variables: Any) -> Prompt:
        """Makes a prompt of a chat. `variables`, such as tools, are passed to the chat template."""
        images = []
        for message in messages:
            if isinstance(message.get("content"), list):
                images += [part.get("image") for part in message["content"] if part.get("type") == "image"]
        if images:
            self.require_vision()
        text = self.tokenizer.render(messages, add_generation_prompt, **variables)
        return self.text(text, images)

    def ids(self, tokens: list[int], pixel_values: Tensor | None = None, image_sizes: Tensor | None = None) -> Prompt:
        """Makes a prompt of the inputs that transformers' processor gives. Its images are encoded at once."""
        multimodal_items: tuple[MultimodalItem, ...] = ()
        if pixel_values is not None:
            self.require_vision()
            encoded_images = self.engine.encode_images(pixel_values, image_sizes)
            image_token_id = self.meta_model.model.config.image_token_id
            tokens, features = place_features(tokens, image_token_id, encoded_images)
            positions = range(tokens.index(IMAGE_TOKEN), len(tokens))
            multimodal_items = (MultimodalItem(_unique_digest(), positions, encode=lambda: features),)

        vocab_size = self.meta_model.config.vocab_size
        for token in tokens:
            is_image = token == IMAGE_TOKEN and multimodal_items
            if not (0 <= token < vocab_size or is_image):
                raise InputError(f"Token ids must be from 0 to {vocab_size - 1}.")
        return Prompt(tokens, multimodal_items)

    def window(self, window: Window) -> Prompt:
        """Makes a prompt of a window of a dataset, which has its image tokens already."""
        if not isinstance(window, MultimodalWindow):
            return Prompt(window)
        positions = range(window.index(IMAGE_TOKEN), window.last_feature + 1)
        item = MultimodalItem(_unique_digest(), positions, encode=partial(self._encode_window, window))
        return Prompt(window, (item,))

    def require_vision(self) -> None:
        if not self.meta_model.takes_images:
            raise InputError("snugfit runs this model on text only. LLaVA and SmolVLM take images.")

    def _placeholder_tokens(self, image: ImageSource) -> list[int]:
        """The tokens that stand for an image: an IMAGE_TOKEN for each feature, and any text around its tiles."""
        return self._image_encoder.layout(image_size(image, self.max_pixels), self.tokenizer.encode_piece)

    def _multimodal_items(self, image: ImageSource, placeholder: list[int], start: int) -> list[MultimodalItem]:
        """If the prompt names the tiles, each is an item: other sequences wait less, and cached tiles are skipped."""
        digest = _image_digest(image)
        tiles = _image_token_runs(placeholder, start)
        return [MultimodalItem(digest, tile, encode=partial(self._encode_tile, image, tiles, tile)) for tile in tiles]

    def _preprocess(self, image: ImageSource) -> Mapping[str, Any]:
        return self._image_encoder.prepare(open_image(image, self.max_pixels))

    def _encode_window(self, window: MultimodalWindow) -> Tensor:
        features = []
        for image in window.images:
            inputs = self._preprocess(image)
            features += self.engine.encode_images(inputs["pixel_values"], inputs.get("image_sizes"))
            del inputs  # freed before the next is made
        return torch.cat(features)

    def _encode_tile(self, image: ImageSource, tiles: list[range], tile: range) -> Tensor:
        """`tile` is one of `tiles`, the positions of the image's items. An image that is not tiled has just one."""
        if not self._current_image or self._current_image.image is not image:
            self._current_image = None  # freed before the next is made
            self._current_image = _PreprocessedImage(image, self._preprocess(image))
        pixel_values = self._current_image.inputs["pixel_values"]
        image_sizes = self._current_image.inputs.get("image_sizes")
        if tile == tiles[-1]:
            self._current_image = None

        if self._image_encoder.is_tiled and pixel_values.shape[1] == len(tiles):
            pixel_values = pixel_values[:, tiles.index(tile), None]
        features = torch.cat(self.engine.encode_images(pixel_values, image_sizes))
        if len(features) != len(tile):
            raise InputError(
                "An image's pixels do not have the size or orientation that its header states. Save it again."
            )
        return features


def _image_token_runs(tokens: list[int], start: int) -> list[range]:
    """The positions of each run of image tokens, where tokens[0] is at position `start`."""
    runs = []
    for token, repeats in groupby(tokens):
        end = start + len(list(repeats))
        if token == IMAGE_TOKEN:
            runs.append(range(start, end))
        start = end
    return runs


def _image_digest(image: Any) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def _unique_digest() -> bytes:
    """For images that are not hashed, and so must never match in the prefix cache."""
    return os.urandom(32)
