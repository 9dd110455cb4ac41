"""Makes a prompt's MultimodalItems, which decode and encode their images only when a step reaches them."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from snugfit.engine.core import Engine
from snugfit.engine.sequence import MultimodalItem
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.image_inputs import Inputs
from snugfit.model.image_processor import ImageProcessor
from snugfit.model.image_spans import PromptLayout
from snugfit.model.images import ImageSource, open_image
from snugfit.utils.errors import InputError


class _ProcessedImage(NamedTuple):
    image: ImageSource
    parts: list[Inputs]


class ItemFactory:
    def __init__(self, engine: Engine, processor: ImageProcessor, max_pixels: int, adapter: int) -> None:
        self.adapter = adapter
        self.engine = engine
        self.processor = processor
        self.max_pixels = max_pixels
        self._current_image: _ProcessedImage | None = None  # kept until its last tile is encoded

    def of(self, layout: PromptLayout, images: list[ImageSource]) -> tuple[MultimodalItem, ...]:
        digests = [_image_digest(image) for image in images]
        if layout.parts is None:
            if self.processor.vision.is_prefix_lm:  # each token then depends on all the others
                digests.append(repr(layout.tokens).encode())
            digest = hashlib.sha256(b"".join(digests)).digest()
            return (
                whole_prompt_item(self.engine, digest, len(layout.tokens), partial(self._encode_whole, layout, images)),
            )

        items = []
        for image, digest, parts in zip(images, digests, layout.parts, strict=True):
            for index, positions in enumerate(parts):
                items.append(MultimodalItem(digest, positions, partial(self._encode_part, image, parts, index)))
        return tuple(items)

    def _encode_whole(self, layout: PromptLayout, sources: list[ImageSource]) -> EncodedImages:
        images = [open_image(source, self.max_pixels) for source in sources]
        return self.engine.encode_images(self.processor.prompt_inputs(layout.text, images, layout.tokens), self.adapter)

    def _encode_part(self, image: ImageSource, positions: list[range], index: int) -> EncodedImages:
        if not self._current_image or self._current_image.image is not image:
            self._current_image = None  # freed before the next is made
            parts = self.processor.image_parts(open_image(image, self.max_pixels))
            self._current_image = _ProcessedImage(image, parts)
        parts = self._current_image.parts
        if index == len(positions) - 1:
            self._current_image = None
        if [part["input_ids"].shape[1] for part in parts] != [len(part) for part in positions]:
            raise InputError(
                "An image's pixels do not have the size or orientation that its header states. Save it again."
            )
        return self.engine.encode_images(parts[index], self.adapter)


def whole_prompt_item(
    engine: Engine, digest: bytes, num_tokens: int, encode: Callable[[], EncodedImages]
) -> MultimodalItem:
    """With cross-attention, the item lasts through the answer too."""
    vision = engine.runner.spec.vision
    if vision and vision.has_cross_attention:
        num_tokens = engine.max_model_len
    return MultimodalItem(digest, range(num_tokens), encode)


def _image_digest(image: Any) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
