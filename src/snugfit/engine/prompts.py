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

from snugfit.data import Message
from snugfit.data.windows import Illustrated, Window
from snugfit.engine.core import Engine
from snugfit.engine.grammar import Grammars
from snugfit.engine.sequence import Sight
from snugfit.model.generation_config import declared_stop_tokens
from snugfit.model.images import Picture, open_picture, picture_size, read_picture
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import IMAGE, Eyes, place_features
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sights: tuple[Sight, ...] = ()


class Prompts:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.skeleton = engine, engine.decoder.skeleton
        self.most_pixels = engine.decoder.seating.costs.settings.max_image_pixels
        self._prepared: tuple[Picture, Mapping[str, Any]] | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.skeleton, most_tokens=self.engine.max_model_len)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return declared_stop_tokens(self.skeleton, self.tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.stop_tokens)

    def text(self, text: str, pictures: list[Picture] | None = None) -> Prompt:
        """With <image> where each picture goes."""
        if not pictures:
            return Prompt(self.tokenizer.encode(text))
        self.require_vision()
        held = list(map(read_picture, pictures))
        layouts = [self._eyes.layout(picture_size(one, self.most_pixels), self.tokenizer.encode_piece) for one in held]
        tokens: list[int] = []
        sights: list[Sight] = []
        unplaced = zip(held, layouts, strict=True)
        for token in self.tokenizer.encode_marked(text, len(held)):
            if token == IMAGE:
                picture, layout = next(unplaced)
                digest, tiles = _digest(picture), _image_runs(layout, len(tokens))
                sights += [Sight(digest, own, partial(self._features, picture, tiles, own)) for own in tiles]
            tokens += layout if token == IMAGE else [token]
        return Prompt(tokens, tuple(sights))

    def chat(self, messages: list[Message], awaiting_answer: bool = True, **variables: Any) -> Prompt:
        """`variables` are the template's, such as tools."""
        parts = (part for m in messages if isinstance(m.get("content"), list) for part in m["content"])
        if pictures := [part.get("image") for part in parts if part.get("type") == "image"]:
            self.require_vision()
        return self.text(self.tokenizer.render(messages, awaiting_answer, **variables), pictures)

    def ids(self, tokens: list[int], pixel_values: Tensor | None = None, image_sizes: Tensor | None = None) -> Prompt:
        sights, vocabulary = [], self.skeleton.config.vocab_size
        if pixel_values is not None:
            self.require_vision()
            seen = self.engine.see(pixel_values, image_sizes)
            tokens, features = place_features(tokens, self.skeleton.model.config.image_token_id, seen)
            sights = [Sight(os.urandom(32), range(tokens.index(IMAGE), len(tokens)), lambda: features)]
        if not all(0 <= token < vocabulary or (token == IMAGE and sights) for token in tokens):
            raise InputError(f"Token ids must be from 0 to {vocabulary - 1}.")
        return Prompt(tokens, tuple(sights))

    def window(self, window: Window) -> Prompt:
        """Of data, in which pictures have their places already."""
        if not isinstance(window, Illustrated):
            return Prompt(window)

        def features() -> Tensor:
            prepared = (self._eyes.prepare(open_picture(one, self.most_pixels)) for one in window.pictures)
            return torch.cat(
                [rows for p in prepared for rows in self.engine.see(p["pixel_values"], p.get("image_sizes"))]
            )

        return Prompt(window, (Sight(os.urandom(32), range(window.index(IMAGE), window.last_feature + 1), features),))

    def require_vision(self) -> None:
        if not self.skeleton.family.sees_images:
            raise InputError("snugfit runs this model on text only. LLaVA and SmolVLM take images.")

    @cached_property
    def _eyes(self) -> Eyes:
        return Eyes(self.skeleton)

    def _features(self, picture: Picture, tiles: list[range], own: range) -> Tensor:
        """Where the prompt names the tiles, each is seen alone: others then wait less, and cached ones are skipped."""
        if not self._prepared or self._prepared[0] is not picture:
            self._prepared = None
            self._prepared = picture, self._eyes.prepare(open_picture(picture, self.most_pixels))
        pixels, sizes = self._prepared[1]["pixel_values"], self._prepared[1].get("image_sizes")
        if own == tiles[-1]:
            self._prepared = None
        if self._eyes.is_tiled and pixels.shape[1] == len(tiles):
            pixels = pixels[:, tiles.index(own), None]
        features = torch.cat(self.engine.see(pixels, sizes))
        if len(features) != len(own):
            raise InputError("An image's pixels do not have the size or turn that its header states. Save it again.")
        return features


def _image_runs(layout: list[int], start: int) -> list[range]:
    runs = (list(run) for is_image, run in groupby(enumerate(layout, start), lambda at: at[1] == IMAGE) if is_image)
    return [range(run[0][0], run[-1][0] + 1) for run in runs]


def _digest(picture: Any) -> bytes:
    if isinstance(picture, bytes):
        return hashlib.sha256(picture).digest()
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()
