"""From text, chats and images to the prompts that the engine takes."""

import logging
import os
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from snugfit.architectures.adapters.unmerged import UnmergedAdapter
from snugfit.config.engine_config import ModelConfig
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.engine.answering import ChatAnswering
from snugfit.engine.chat import Chat, answer_start, render_chat
from snugfit.engine.core import Engine
from snugfit.engine.grammar import Grammars
from snugfit.engine.multimodal import ItemFactory, whole_prompt_item
from snugfit.engine.sequence import MultimodalItem
from snugfit.model.chat_tokenizer import ChatTokenizer
from snugfit.model.generation_config import declared_stop_tokens
from snugfit.model.image_inputs import Inputs, image_token_id, position_ids_of, require_vision, with_image_tokens
from snugfit.model.image_processor import SAMPLE_SIZES
from snugfit.model.image_spans import PromptLayout
from snugfit.model.images import ImageSource, image_size, read_image
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    multimodal_items: tuple[MultimodalItem, ...] = ()
    position_ids: list[list[int]] | None = None


class InputProcessor:
    def __init__(self, engine: Engine, config: ModelConfig) -> None:
        self.engine = engine
        self.meta_model = engine.runner.meta_model
        self.max_pixels = config.max_image_pixels
        self.adapter = 0  # the slot of the adapter that its prompts are for
        if engine.runner.spec.vision:
            self._warm_up()

    @cached_property
    def adapters(self) -> dict[str, "InputProcessor"]:
        """A processor for each adapter that requests choose by its name."""
        return {adapter.name: _AdapterInputs(self, adapter) for adapter in self.meta_model.adapters if adapter.slot}

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self.meta_model, max_tokens=self.engine.max_model_len)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return declared_stop_tokens(self.meta_model, self.tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.stop_tokens)

    @cached_property
    def _items(self) -> ItemFactory:
        return ItemFactory(self.engine, self.tokenizer.image_processor, self.max_pixels, self.adapter)

    def text(self, text: str, images: list[ImageSource] | None = None) -> Prompt:
        """Makes a prompt of a text, which has <image> or the model's own mark where each image goes."""
        if not images:
            return Prompt(self.tokenizer.encode(text))
        self.require_vision()
        loaded_images = [read_image(image) for image in images]
        layout = self.tokenizer.layout(text, [image_size(image, self.max_pixels) for image in loaded_images])
        return Prompt(layout.tokens, self._items.of(layout, loaded_images), layout.position_ids)

    def chat(self, chat: Chat) -> tuple[Prompt, ChatAnswering]:
        images = chat.images
        if images:
            self.require_vision()
        text = render_chat(chat, self.tokenizer)
        prompt = self.text(text, images)
        start = answer_start(chat, text, self.tokenizer)
        return prompt, ChatAnswering(self.tokenizer, prompt.tokens, chat, text, start)

    def ids(self, tokens: list[int], inputs: Inputs | None = None) -> Prompt:
        """`inputs` are the others that transformers' processor gives. Their images are encoded at once."""
        vocab_size = self.meta_model.config.vocab_size
        token_id = image_token_id(self.meta_model)
        for token in tokens:
            is_image = inputs and token in (token_id, IMAGE_TOKEN)
            if not (0 <= token < vocab_size or is_image):
                raise InputError(f"Token ids must be from 0 to {vocab_size - 1}.")
        if not inputs:
            return Prompt(tokens)

        self.require_vision()
        ids = self._with_token_for_each_feature([token if token >= 0 else token_id for token in tokens], inputs)
        inputs = inputs | {"input_ids": torch.tensor([ids], device="cpu")}
        encoded = self.engine.encode_images(inputs, self.adapter)
        digest = os.urandom(32)  # these images are not hashed, and so must never match in the prefix cache
        item = whole_prompt_item(self.engine, digest, len(ids), encode=lambda: encoded)
        return Prompt(with_image_tokens(ids, token_id), (item,), position_ids_of(self.meta_model.model, inputs))

    def window(self, window: Window) -> Prompt:
        """Makes a prompt of a window of a dataset, which has its image tokens already."""
        if not isinstance(window, MultimodalWindow):
            return Prompt(window)
        position_ids = [axis[: len(window)] for axis in window.position_ids] if window.position_ids else None
        layout = PromptLayout(window.text, window, position_ids, window.parts)
        return Prompt(window, self._items.of(layout, [read_image(image) for image in window.images]), position_ids)

    def require_vision(self) -> None:
        require_vision(self.meta_model)

    def _with_token_for_each_feature(self, ids: list[int], inputs: Inputs) -> list[int]:
        """A caller may give just one token for each image."""
        token_id = image_token_id(self.meta_model)
        num_marks = ids.count(token_id)
        pixel_values = inputs.get("pixel_values")
        if pixel_values is None or num_marks > len(pixel_values) or inputs.keys() - {"pixel_values", "image_sizes"}:
            return ids
        counts = self.engine.count_image_features(inputs)
        if num_marks != len(counts):
            raise InputError(f"The prompt marks {num_marks} places for images, and there are {len(counts)} images.")
        expanded = []
        for token in ids:
            expanded += [token] * counts.pop(0) if token == token_id else [token]
        return expanded

    def _warm_up(self) -> None:
        """Tries an image, so that a misplaced tensor fails now. Text must work even where images cannot."""
        try:
            first_part, *_ = self.tokenizer.image_processor.image_parts(Image.new("RGB", SAMPLE_SIZES[0], "white"))
            self.engine.warm_up(self.engine.encode_images(first_part))
        except InputError as error:
            log.info("Images will be refused. %s", error)


class _AdapterInputs(InputProcessor):
    """It shares the base's tokenizer, unless the adapter has its own chat template or special tokens."""

    def __init__(self, base: InputProcessor, adapter: UnmergedAdapter) -> None:
        self.engine = base.engine
        self.max_pixels = base.max_pixels
        self.adapter = adapter.slot
        self.meta_model = base.meta_model
        self._shared = None if adapter.prompt_folder else base
        if adapter.prompt_folder:
            self.meta_model = copy(base.meta_model)
            self.meta_model.checkpoint = copy(base.meta_model.checkpoint)
            self.meta_model.checkpoint.folder = adapter.prompt_folder

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        return self._shared.tokenizer if self._shared else super().tokenizer

    @cached_property
    def grammars(self) -> Grammars:
        return self._shared.grammars if self._shared else super().grammars
