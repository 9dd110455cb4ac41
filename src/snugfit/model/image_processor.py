"""Preprocesses and encodes images into the features that take the place of tokens in a prompt."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.model.images import ImageSource, open_image
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.errors import InputError

# Models whose prompt names each tile of an image, and their image processors.
_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


def image_processor(meta_model: MetaModel) -> Any:
    checkpoint = meta_model.checkpoint
    config = meta_model.model.config
    folder = checkpoint.vision_encoder_folder or checkpoint.folder
    settings = image_settings(folder)
    if not settings:
        raise InputError(f"{folder} has no preprocessor_config.json, which says how to prepare an image.")
    settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
    if config.model_type in _TILED:
        return getattr(transformers, _TILED[config.model_type])(**settings)
    if config.model_type == "llava_next":
        settings["image_grid_pinpoints"] = config.image_grid_pinpoints
        return transformers.LlavaNextImageProcessorPil(**settings)
    if checkpoint.vision_encoder_folder:
        settings["do_pad"] = checkpoint.stored_config.get("image_aspect_ratio") == "pad"
    return transformers.LlavaImageProcessorPil(**settings)


def image_settings(folder: Path) -> dict[str, Any] | None:
    """Returns the image processor's config, from either of the two files that may hold it."""
    preprocessor_file = folder / "preprocessor_config.json"
    if preprocessor_file.is_file():
        return read_json(preprocessor_file)
    processor_file = folder / "processor_config.json"
    if processor_file.is_file():
        return read_json(processor_file).get("image_processor")
    return None


class ImageProcessor:
    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model = meta_model
        self.processor = image_processor(meta_model)
        self.is_tiled = meta_model.model.config.model_type in _TILED

    def prepare(self, image: ImageSource) -> Mapping[str, Any]:
        return self.processor([open_image(image)], return_tensors="pt")

    def model_inputs(self, tokens: list[int], images: list[Any]) -> dict[str, Any]:
        image_token_id = self.meta_model.model.config.image_token_id
        ids = torch.tensor([[image_token_id if token == IMAGE_TOKEN else token for token in tokens]], device="cpu")
        return {**self.processor(images, return_tensors="pt"), "input_ids": ids}

    def position_ids(self, tokens: list[int], sizes: list[tuple[int, int]]) -> list[list[int]] | None:
        return None

    def layout(self, size: tuple[int, int], encode: Callable[[str], list[int]]) -> list[int]:
        """Returns the tokens of an image of this width and height, with an IMAGE_TOKEN for each feature."""
        width, height = size
        if not self.is_tiled:
            return [IMAGE_TOKEN] * self._count_features(width, height)
        image_token_id = self.meta_model.model.config.image_token_id
        tokens = encode(self._tiled_text(width, height))
        return [IMAGE_TOKEN if token == image_token_id else token for token in tokens]

    def _count_features(self, width: int, height: int) -> int:
        """Runs the vision encoder on the meta device, which gives the count at no cost."""
        model = self.meta_model.model
        side = model.config.vision_config.image_size
        shape = [1, 3, side, side]
        image_sizes = None
        if model.config.model_type == "llava_next":
            max_area = max(math.prod(grid) for grid in model.config.image_grid_pinpoints)
            shape = [1, 1 + max_area // side**2, 3, side, side]
            image_sizes = torch.tensor([[height, width]], device="cpu")
        pixel_values = torch.empty(shape, dtype=self.meta_model.dtype, device="meta")
        return len(image_features(model, pixel_values, image_sizes)[0])

    def _tiled_text(self, width: int, height: int) -> str:
        """Returns Idefics's text for an image: its tiles row by row, and then the thumbnail."""
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        separator = "<fake_token_around_image>"
        tile = IMAGE_MARK * self.meta_model.model.base_model.image_seq_len
        text = ""
        for row in range(rows):
            for column in range(columns):
                text += f"{separator}<row_{row + 1}_col_{column + 1}>{tile}"
            text += "\n"
        if rows:
            text += "\n"
        return text + f"{separator}<global-img>{tile}{separator}"


def image_features(model: Any, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
    """Returns [features, hidden size] for each image, or for each tile where the prompt names the tiles."""

    def encode(*inputs: Tensor) -> list[Tensor]:
        return list(model.base_model.get_image_features(*inputs, return_dict=True).pooler_output)

    if model.config.model_type in _TILED:  # one at a time: seventeen tiles' activations would not be small
        tiles = pixel_values.flatten(0, 1)
        return [encode(tile[None, None])[0].flatten(0, -2) for tile in tiles if tile.any()]
    if model.config.model_type != "llava_next":
        return encode(pixel_values)
    if image_sizes is None:
        raise InputError("LLaVA-NeXT needs image_sizes with pixel_values.")
    return encode(pixel_values, image_sizes)


def place_features(tokens: list[int], mark: int, features: list[Tensor]) -> tuple[list[int], Tensor]:
    """Returns the tokens with an IMAGE_TOKEN for each feature, and all the features in one tensor.

    `tokens` has a `mark` for each image, or already one for each feature.
    """
    marks = (mark, IMAGE_TOKEN)
    num_marks = sum(1 for token in tokens if token in marks)
    feature_counts = [len(image) for image in features]
    if num_marks == len(features):
        tokens_per_mark = iter(feature_counts)
    elif num_marks == sum(feature_counts):
        tokens_per_mark = iter([1] * num_marks)
    else:
        raise InputError(f"The prompt marks {num_marks} places for images, and there are {len(features)} images.")
    placed = []
    for token in tokens:
        if token in marks:
            placed += [IMAGE_TOKEN] * next(tokens_per_mark)
        else:
            placed.append(token)
    return placed, torch.cat(features)


def save_processor(meta_model: MetaModel, tokenizer: Any, folder: Path) -> None:
    """Writes the processor files that transformers and vLLM need, which the original LLaVA layout lacks."""
    config = meta_model.model.config
    is_next = config.model_type == "llava_next"
    processor_class = transformers.LlavaNextProcessor if is_next else transformers.LlavaProcessor
    preprocessor = image_processor(meta_model)
    processor = processor_class(
        image_processor=preprocessor,
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,  # CLIP's class token
    )
    processor.save_pretrained(folder)
    preprocessor.save_pretrained(folder)
