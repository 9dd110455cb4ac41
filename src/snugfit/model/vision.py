"""From pictures to the features that stand in a prompt in place of tokens."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from snugfit.checkpoint.jsonfile import read_json
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton

IMAGE = -200  # in a list of tokens, the place of one image feature
MAX_PIXELS = 100_000_000
Picture = Image.Image | str | os.PathLike[str]


def open_picture(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    try:
        with Image.open(picture) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, AttributeError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {picture} cannot be read: {error}.") from None


def image_processor(skeleton: Skeleton) -> Any:
    checkpoint, config = skeleton.checkpoint, skeleton.model.config
    folder = checkpoint.tower_folder or checkpoint.folder
    own, shared = folder / "preprocessor_config.json", folder / "processor_config.json"
    settings = (
        read_json(own) if own.is_file() else read_json(shared).get("image_processor") if shared.is_file() else None
    )
    if not settings:
        raise InputError(f"{folder} has no preprocessor_config.json, which says how to prepare an image.")
    settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
    if config.model_type == "llava_next":
        return transformers.LlavaNextImageProcessorPil(
            **settings | {"image_grid_pinpoints": config.image_grid_pinpoints}
        )
    if checkpoint.tower_folder:
        settings["do_pad"] = checkpoint.stored_config.get("image_aspect_ratio") == "pad"
    return transformers.LlavaImageProcessorPil(**settings)


def image_features(model: Any, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
    """[features, hidden size] for each image."""
    if model.config.model_type != "llava_next":
        return list(model.base_model.get_image_features(pixel_values, return_dict=True).pooler_output)
    if image_sizes is None:
        raise InputError("LLaVA-NeXT needs image_sizes with pixel_values.")
    return list(model.base_model.get_image_features(pixel_values, image_sizes, return_dict=True).pooler_output)


def place_features(tokens: list[int], mark: int, features: list[Tensor]) -> tuple[list[int], Tensor]:
    """`tokens` has a mark for each image, or already one for each feature."""
    marks, counts = sum(token in (mark, IMAGE) for token in tokens), [len(image) for image in features]
    if marks not in (len(counts), sum(counts)):
        raise InputError(f"The prompt marks {marks} places for images, and there are {len(counts)} images.")
    sizes = iter(counts if marks == len(counts) else [1] * marks)
    placed = [new for token in tokens for new in ([IMAGE] * next(sizes) if token in (mark, IMAGE) else [token])]
    return placed, torch.cat(features)


def save_processor(skeleton: Skeleton, tokenizer: Any, folder: Path) -> None:
    """The files that transformers and vLLM need to prepare a prompt, which the original LLaVA layout lacks."""
    config = skeleton.model.config
    processor = transformers.LlavaNextProcessor if config.model_type == "llava_next" else transformers.LlavaProcessor
    images = image_processor(skeleton)
    processor(
        image_processor=images,
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,  # CLIP's class token
    ).save_pretrained(folder)
    images.save_pretrained(folder)
